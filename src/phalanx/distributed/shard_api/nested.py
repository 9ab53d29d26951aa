"""Finds the tensors and containers within whatever a module takes, returns or keeps."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import is_dataclass
from functools import cache
from itertools import islice
from types import MemberDescriptorType, ModuleType
from typing import Any

from torch import Tensor, nn

MAX_DEPTH, MAX_ITEMS = 6, 1000
"""These limit the search for tensors. A module may keep a vocabulary or a long history. Of a long list, the newest
items are searched."""
_PLAIN = frozenset([int, float, bool, str, bytes, type(None)])
_OF_EVERY_MODULE = frozenset(vars(nn.Module())) - {"_buffers"}


def attributes_of(modules: Iterable[nn.Module]) -> list[Any]:
    return [value for module in modules for name, value in vars(module).items() if name not in _OF_EVERY_MODULE]


def tensors_in(values: Iterable[Any]) -> Iterator[Tensor]:
    seen: set[int] = set()
    for _ in range(MAX_DEPTH):
        level, values = values, []
        for value in level:
            if type(value) in _PLAIN or id(value) in seen:
                continue
            seen.add(id(value))
            if isinstance(value, Tensor):
                yield value
            elif not isinstance(value, nn.Module | type | ModuleType):
                values += _members(value)


def _members(value: Any) -> list[Any]:
    members = [*getattr(value, "__dict__", {}).values()]
    members += [getattr(value, name, None) for name in _slots(type(value))]  # type: ignore[arg-type]
    if isinstance(value, list | tuple | dict):
        members += islice(reversed(value.values() if isinstance(value, dict) else value), MAX_ITEMS)
    return members


def write_backs(original: Any, copy: Any) -> Iterator[Callable[[], None]]:
    """Yields functions to call after a module, which do to the caller's containers what the module did to its copies,
    such as appending a loss. FSDP2 hands a module copies of the containers among its arguments, in which it has
    replaced tensors.

    Called after the module, these functions do to the caller's containers what the module did to the copies, such as
    appending a loss.
    """
    if copy is original:
        return
    theirs, given = _entries(original), _entries(copy)
    if theirs is None or given is None:
        return
    for key in theirs.keys() & given.keys():
        yield from write_backs(theirs[key], given[key])
    originals = {id(given[key]): theirs[key] for key in theirs.keys() & given.keys()}

    def write_back() -> None:
        now = _entries(copy) or {}
        if now.keys() == given.keys() and all(now[key] is given[key] for key in now):
            return
        entries = {key: originals.get(id(value), value) for key, value in now.items()}
        if isinstance(original, list):
            original[:] = entries.values()
        elif isinstance(original, dict):
            original.clear()
            original.update(entries)
        else:
            for name, value in entries.items():
                setattr(original, name, value)

    yield write_back


def _entries(container: Any) -> dict[Any, Any] | None:
    if isinstance(container, list | tuple):
        return dict(enumerate(container))
    if isinstance(container, dict):
        return dict(container)
    if is_dataclass(container):
        names = [*getattr(container, "__dict__", ()), *_slots(type(container))]  # type: ignore[arg-type]
        return {name: getattr(container, name, None) for name in names}
    return None


@cache
def _slots(kind: type) -> list[str]:
    with_slots = (vars(each) for each in kind.__mro__ if "__slots__" in vars(each))
    return [name for names in with_slots for name, value in names.items() if isinstance(value, MemberDescriptorType)]
