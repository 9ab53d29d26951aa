"""Checks the arguments of `phalanx.shard` before any rank is joined, and chooses its FSDP units from them."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from phalanx.distributed import torch_private
from phalanx.errors import InputError

HOOKED = "a hook from register_hook on {} would never be called. Change its .grad after the backward pass instead"

Units = type[nn.Module] | nn.Module | Iterable[type[nn.Module] | nn.Module]


def refusal(problem: str) -> InputError:
    return InputError(f"phalanx.shard: {problem}.")


def check_arguments(model: nn.Module, zero: int, replicas: int, bf16: bool, offload: bool) -> None:
    if not isinstance(model, nn.Module) or not has_forward(model):
        raise refusal(f"the model must be an nn.Module with a forward method, not {type(model).__name__}")
    if type(zero) is not int or not 0 <= zero <= 3:
        raise refusal(f"zero must be 0, 1, 2 or 3, not {zero!r}")
    if type(replicas) is not int or replicas < 1:
        raise refusal(f"replicas must be a whole number, 1 or more, not {replicas!r}")
    if zero == 0 and replicas > 1:
        raise refusal(f"replicas={replicas} needs sharding, but zero=0 keeps a full copy on every rank")
    for name, value in (("bf16", bf16), ("offload", offload)):
        if not isinstance(value, bool):
            raise refusal(f"{name} must be True or False, not {value!r}")
    weights = list(model.parameters())
    if not weights:
        raise refusal("the model has no parameters")
    if isinstance(model, FSDPModule | nn.parallel.DistributedDataParallel) or any(map(is_shard, weights)):
        raise refusal("the model is already distributed. Pass the plain module, once")
    if any(map(nn.parameter.is_lazy, weights)):
        raise refusal("the model has lazy parameters. Run one forward pass first")
    for name, weight in model.named_parameters():
        if torch_private.count_gradient_hooks(weight):
            raise refusal(HOOKED.format(name))
    if not bf16:
        check_trainable_dtypes(weights)


def check_trainable_dtypes(weights: Iterable[Tensor]) -> None:
    dtypes = {str(weight.dtype) for weight in weights if weight.requires_grad}
    if len(dtypes) > 1:
        raise refusal(f"the trainable parameters mix {' and '.join(sorted(dtypes))}. Cast them, or pass bf16=True")


def has_forward(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def is_shard(weight: object) -> bool:
    return isinstance(weight, DTensor)


def choose_units(model: nn.Module, units: Units | None, bf16: bool) -> list[nn.Module]:
    """Returns the modules that are gathered one at a time: inner ones first, and last the model, for what is left."""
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
    """Yields the members of the outermost lists in which a class comes more than once."""
    is_list = isinstance(module, nn.ModuleList | nn.Sequential)
    kinds = Counter(map(type, module.children()))
    for child in module.children():
        if is_list and kinds[type(child)] > 1 and has_forward(child):
            yield child
        else:
            yield from _repeated_blocks(child)


def _named_units(model: nn.Module, units: Any) -> set[nn.Module]:
    chosen = set()
    if isinstance(units, str) or not isinstance(units, Iterable):
        units = [units]
    for unit in units:
        found = {
            each for each in model.modules() if each is unit or (isinstance(unit, type) and isinstance(each, unit))
        }
        if not found:
            name = type(unit).__name__ if isinstance(unit, nn.Module) else getattr(unit, "__name__", repr(unit))
            raise refusal(f"units takes modules of the model, or their classes, and {name} matches none")
        chosen |= found
    return chosen


def needs_fp32(module: nn.Module) -> bool:
    """Returns whether the module must stay in fp32, as batch norm must: its kernels want its
    running statistics' dtype.
    """
    return torch_private.keeps_running_statistics(module)
