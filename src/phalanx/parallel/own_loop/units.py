"""Which modules are gathered and reduced one at a time."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn

from phalanx.comm import torch_private
from phalanx.parallel.own_loop.arguments import has_forward, refusal

Units = type[nn.Module] | nn.Module | Iterable[type[nn.Module] | nn.Module]


def choose_units(model: nn.Module, units: Units | None, bf16: bool) -> list[nn.Module]:
    """Inner units come first, and the model itself, which takes whatever is left, comes last."""
    paths = Counter(module for _, module in model.named_modules(remove_duplicate=False))

    def uses(module: nn.Module) -> Counter[int]:
        return Counter(id(weight) for _, weight in module.named_parameters(remove_duplicate=False))

    everywhere = uses(model)

    def stands_alone(module: nn.Module) -> bool:
        return all(everywhere[weight] == count * paths[module] for weight, count in uses(module).items())

    chosen = set(filter(stands_alone, _repeated_blocks(model))) if units is None else _named_units(model, units)
    for name, module in model.named_modules():
        if module in chosen and not has_forward(module):
            raise refusal(f"the unit {name} has no forward method. Name the modules inside it")
        if module in chosen and not stands_alone(module):
            raise refusal(f"the unit {name} shares a parameter with a module outside it. Leave it out of units")
    if bf16:
        chosen |= {module for module in model.modules() if needs_fp32(module) and stands_alone(module)}
    inner = [(name, module) for name, module in model.named_modules() if name and module in chosen and uses(module)]
    return [*(module for _, module in sorted(inner, key=lambda item: -item[0].count("."))), model]


def _repeated_blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The members of the outermost lists in which a class comes more than once."""
    is_list = isinstance(module, nn.ModuleList | nn.Sequential)
    kinds = Counter(map(type, module.children()))
    for child in module.children():
        if is_list and kinds[type(child)] > 1 and has_forward(child):
            yield child
        else:
            yield from _repeated_blocks(child)


def _named_units(model: nn.Module, units: Any) -> set[nn.Module]:
    chosen = set()
    for unit in units if isinstance(units, Iterable) and not isinstance(units, str) else [units]:
        found = {
            each for each in model.modules() if each is unit or (isinstance(unit, type) and isinstance(each, unit))
        }
        if not found:
            name = type(unit).__name__ if isinstance(unit, nn.Module) else getattr(unit, "__name__", repr(unit))
            raise refusal(f"units takes modules of the model, or their classes, and {name} matches none")
        chosen |= found
    return chosen


def needs_fp32(module: nn.Module) -> bool:
    """Batch norm's kernels want weights of the dtype of their running statistics."""
    return torch_private.keeps_running_statistics(module)
