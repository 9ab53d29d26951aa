"""A model's shape as checkpoints store it, and whether a stored shape is still the same model."""

import json
import math
from collections.abc import Iterator
from dataclasses import MISSING, asdict, fields, is_dataclass
from typing import Any

from phalanx.spec.shape import ModelShape

# These may change on resume: they alter neither the tensors nor what the model computes from them.
_FREE = {"init_std", "eos_tokens", "experts.balance_weight"}


def shape_to_json(shape: ModelShape) -> dict[str, Any]:
    return json.loads(json.dumps(asdict(shape)))


def shape_differences(saved_json: dict[str, Any], shape: ModelShape) -> list[str]:
    """One phrase for each change, such as `layers was 4, is now 6`. A field that was not saved had its default."""
    return list(_differences(saved_json, shape, ""))


def _differences(saved: dict[str, Any], current: Any, prefix: str) -> Iterator[str]:
    for field in fields(current):
        name, now = prefix + field.name, getattr(current, field.name)
        if name in _FREE:
            continue
        default = None if field.default is MISSING else field.default
        was = saved.get(field.name, default if field.default_factory is MISSING else asdict(field.default_factory()))
        if is_dataclass(now) and isinstance(was, dict):
            yield from _differences(was, now, f"{name}.")
        elif not _same(was, now):
            yield f"{name} was {_text(was)}, is now {_text(now)}"
    for unknown in sorted(saved.keys() - {field.name for field in fields(current)}):
        yield f"{prefix}{unknown} was {_text(saved[unknown])}, which this release does not know"


def _same(was: Any, now: Any) -> bool:
    if isinstance(was, float) and isinstance(now, float):
        # Yarn's attention factor comes from a logarithm, whose last bit depends on the platform.
        return math.isclose(was, now, rel_tol=1e-12)
    return _text(was) == _text(now) or was == now


def _text(value: Any) -> str:
    return json.dumps(value, default=asdict)
