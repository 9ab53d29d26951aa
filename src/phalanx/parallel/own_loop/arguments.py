"""What `phalanx.shard` refuses before any rank is joined."""

from collections.abc import Iterable

from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from phalanx.comm import torch_private
from phalanx.errors import InputError

HOOKED = "a hook from register_hook on {} would never be called. Change its .grad after the backward pass instead"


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
    if len(dtypes := {str(weight.dtype) for weight in weights if weight.requires_grad}) > 1:
        raise refusal(f"the trainable parameters mix {' and '.join(sorted(dtypes))}. Cast them, or pass bf16=True")


def has_forward(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def is_shard(weight: object) -> bool:
    return isinstance(weight, DTensor)
