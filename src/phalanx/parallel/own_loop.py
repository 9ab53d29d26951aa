"""`phalanx.shard`: ZeRO for any module, under a training loop that the user keeps."""

import atexit
import hashlib
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, TypeVar, cast
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.utils import _apply_to_tensors
from torch.optim.optimizer import register_optimizer_step_pre_hook

from phalanx.comm.values import gather_json
from phalanx.errors import InputError
from phalanx.parallel.zero import expect_backward, release_gathered, use_direct_transport
from phalanx.spec.unbuilt import under_torchrun

Model = TypeVar("Model", bound=nn.Module)
Units = type[nn.Module] | nn.Module | Iterable[type[nn.Module] | nn.Module]


def shard(
    model: Model,
    zero: int = 3,
    *,
    units: Units | None = None,
    replicas: int = 1,
    bf16: bool = False,
    offload: bool = False,
    device: str | torch.device | None = None,
) -> Model:
    """Shards `model` in place, starting from rank 0's values, and returns it. Every rank calls this together.

    Gradients are averaged over the ranks, as with DDP, and the model gains DDP's `no_sync`. Make the optimizer
    afterwards.

    Args:
        zero: the ZeRO stage, 0 to 3.
        units: the modules, or classes of modules, that are gathered one at a time. The default is the repeated blocks.
        replicas: how many full copies the ranks hold between them.
        bf16: compute in bf16, and keep trainable weights and their gradients in fp32.
        offload: keep the shards, and so the gradients and the optimizer, in host memory.
        device: where this rank computes. The default is its accelerator if there is one.
    """
    _check_arguments(model, zero, replicas, bf16, offload)
    modules = _choose_units(model, units, bf16)
    device = _join_ranks(model, device)
    _check_ranks_agree(model, modules, (zero, replicas, bf16, offload), device)
    mesh = _build_mesh(zero, replicas, device)
    scalars = {name for name, weight in model.named_parameters(remove_duplicate=False) if weight.ndim == 0}
    for name in scalars:
        path, _, attribute = name.rpartition(".")
        _present_as_scalar(model.get_submodule(path), attribute)
    for buffer in model.buffers():
        _take_rank_zeros(buffer, device, buffer.dtype)
    weights = []
    for module in modules:
        keep_gathered = zero < 3 or module is model
        weights.append(_shard_unit(module, mesh, device, keep_gathered, bf16, offload))
    steward = _Steward(model, modules, weights, zero, device.type if bf16 else None)
    vars(model).update(no_sync=steward.no_sync, zero_grad=steward.zero_grad, _scalar_names=scalars)
    _guard_optimizers()
    return model


def full_state_dict(model: nn.Module) -> dict[str, Any]:
    """Whole tensors in host memory, as the unsharded model loads them. Every rank calls this; only rank 0 gets them."""
    if not hasattr(model, "_scalar_names"):
        raise InputError("phalanx.full_state_dict takes the model that phalanx.shard returned.")
    state = model.state_dict(keep_vars=True)
    gathered: dict[int, Any] = {}
    for name, value in state.items():
        if id(value) in gathered or not isinstance(value, Tensor):
            continue
        whole = value.detach()
        if isinstance(whole, DTensor):
            whole = cast(DTensor, whole.to(whole.device_mesh.device_type)).full_tensor()
        if dist.get_rank() == 0:
            whole = (whole.view(()) if name in vars(model)["_scalar_names"] else whole).to("cpu", copy=True)
        gathered[id(value)] = whole if dist.get_rank() == 0 else None
    return {name: gathered.get(id(value), value) for name, value in state.items() if dist.get_rank() == 0}


def _refusal(problem: str) -> InputError:
    return InputError(f"phalanx.shard: {problem}.")


def _check_arguments(model: nn.Module, zero: int, replicas: int, bf16: bool, offload: bool) -> None:
    if not isinstance(model, nn.Module) or not _has_forward(model):
        raise _refusal(f"the model must be an nn.Module with a forward method, not {type(model).__name__}")
    if type(zero) is not int or not 0 <= zero <= 3:
        raise _refusal(f"zero must be 0, 1, 2 or 3, not {zero!r}")
    if type(replicas) is not int or replicas < 1:
        raise _refusal(f"replicas must be a whole number, 1 or more, not {replicas!r}")
    if zero == 0 and replicas > 1:
        raise _refusal(f"replicas={replicas} needs sharding, but zero=0 keeps a full copy on every rank")
    for name, value in (("bf16", bf16), ("offload", offload)):
        if not isinstance(value, bool):
            raise _refusal(f"{name} must be True or False, not {value!r}")
    weights = list(model.parameters())
    if not weights:
        raise _refusal("the model has no parameters")
    if isinstance(model, FSDPModule | nn.parallel.DistributedDataParallel) or any(map(_is_shard, weights)):
        raise _refusal("the model is already distributed. Pass the plain module, once")
    if any(map(nn.parameter.is_lazy, weights)):
        raise _refusal("the model has lazy parameters. Run one forward pass first")
    if not bf16 and len(dtypes := {str(weight.dtype) for weight in weights if weight.requires_grad}) > 1:
        raise _refusal(f"the trainable parameters mix {' and '.join(sorted(dtypes))}. Cast them, or pass bf16=True")


def _has_forward(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def _is_shard(weight: Tensor) -> bool:
    return isinstance(weight, DTensor)


def _choose_units(model: nn.Module, units: Units | None, bf16: bool) -> list[nn.Module]:
    """Inner units come first, and the model itself, which takes whatever is left, comes last."""
    paths = Counter(module for _, module in model.named_modules(remove_duplicate=False))

    def uses(module: nn.Module) -> Counter[int]:
        return Counter(id(weight) for _, weight in module.named_parameters(remove_duplicate=False))

    everywhere = uses(model)

    def stands_alone(module: nn.Module) -> bool:
        return all(everywhere[weight] == count * paths[module] for weight, count in uses(module).items())

    chosen = set(filter(stands_alone, _repeated_blocks(model))) if units is None else _named_units(model, units)
    for name, module in model.named_modules():
        if module in chosen and not _has_forward(module):
            raise _refusal(f"the unit {name} has no forward method. Name the modules inside it")
        if module in chosen and not stands_alone(module):
            raise _refusal(f"the unit {name} shares a parameter with a module outside it. Leave it out of units")
    if bf16:
        chosen |= {module for module in model.modules() if _needs_fp32(module) and stands_alone(module)}
    inner = [(name, module) for name, module in model.named_modules() if name and module in chosen and uses(module)]
    return [*(module for _, module in sorted(inner, key=lambda item: -item[0].count("."))), model]


def _repeated_blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The members of the outermost lists in which a class comes more than once."""
    is_list = isinstance(module, nn.ModuleList | nn.Sequential)
    kinds = Counter(map(type, module.children()))
    for child in module.children():
        if is_list and kinds[type(child)] > 1 and _has_forward(child):
            yield child
        else:
            yield from _repeated_blocks(child)


def _named_units(model: nn.Module, units: Any) -> set[nn.Module]:
    chosen = set()
    for unit in units if isinstance(units, Iterable) and not isinstance(units, str) else [units]:
        found = {each for each in model.modules() if each is unit or (isinstance(unit, type) and isinstance(each, unit))}
        if not found:
            name = type(unit).__name__ if isinstance(unit, nn.Module) else getattr(unit, "__name__", repr(unit))
            raise _refusal(f"units takes modules of the model, or their classes, and {name} matches none")
        chosen |= found
    return chosen


def _needs_fp32(module: nn.Module) -> bool:
    """Batch norm's kernels want weights of the dtype of their running statistics."""
    return isinstance(module, nn.modules.batchnorm._NormBase) and module.track_running_stats


def _join_ranks(model: nn.Module, asked: str | torch.device | None) -> torch.device:
    if asked is None and (placed := next(model.parameters()).device).type not in ("cpu", "meta"):
        asked = placed
    if asked is None and not (dist.is_initialized() and dist.get_backend() == "gloo"):
        asked = torch.accelerator.current_accelerator(check_available=True)
    try:
        device = torch.device(asked or "cpu")
    except (RuntimeError, TypeError):
        raise _refusal(f"device must be a device, such as 'cpu' or 'cuda', not {asked!r}") from None
    backend = "gloo"
    if device.type != "cpu":
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        if accelerator is None or accelerator.type != device.type:
            raise _refusal(f"there is no {device.type} device here. Leave device out")
        if device.index is None:
            local_rank = os.environ.get("LOCAL_RANK", torch.accelerator.current_device_index())
            device = torch.device(device.type, int(local_rank))
        torch.accelerator.set_device_index(device)
        # Offloaded gradients are clipped on the host.
        backend = f"cpu:gloo,{device.type}:{dist.get_default_backend_for_device(device)}"
    if not dist.is_initialized():
        if under_torchrun():
            dist.init_process_group(backend)
        else:
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
    return device


def _check_ranks_agree(model: nn.Module, units: list[nn.Module], settings: Any, device: torch.device) -> None:
    tensors = [*model.named_parameters(), *model.named_buffers()]
    outline = [(name, tensor.shape, tensor.dtype, tensor.requires_grad) for name, tensor in tensors]
    names = [name for name, module in model.named_modules() if module in units]
    digest = hashlib.sha256(repr((outline, names, settings)).encode()).hexdigest()
    reports = gather_json([digest, next((name for name, tensor in tensors if tensor.is_meta), None)], device)
    if others := [rank for rank, (theirs, _) in enumerate(reports) if theirs != reports[0][0]]:
        raise _refusal(f"rank {others[0]} has other tensors or arguments than rank 0. Build the same model on each")
    if empty := reports[0][1]:
        raise _refusal(f"{empty} is on the meta device on rank 0, whose values every rank takes. Give it values there")


def _build_mesh(zero: int, replicas: int, device: torch.device) -> DeviceMesh:
    ranks = dist.get_world_size()
    if ranks % replicas:
        raise _refusal(f"replicas={replicas} does not divide the number of ranks ({ranks})")
    copies = replicas if zero else ranks
    if copies == 1:
        return init_device_mesh(device.type, (ranks,), mesh_dim_names=("shards",))
    return init_device_mesh(device.type, (copies, ranks // copies), mesh_dim_names=("copies", "shards"))


def _present_as_scalar(owner: nn.Module, name: str) -> None:
    """FSDP2 cuts rows, so a 0-dim parameter is kept as one row. The module's own code still sees a scalar."""

    def read(module: Any) -> Tensor:
        weight = module._parameters[name]
        return weight if _is_shard(weight) else weight.view(())

    kind = type(owner)
    owner.__class__ = type(kind.__name__, (kind,), {name: property(read), "__module__": kind.__module__})


def _take_rank_zeros(tensor: Tensor, device: torch.device, dtype: torch.dtype) -> None:
    if tensor.is_meta:
        empty = torch.empty_like(tensor, device=device)
        is_weight = isinstance(tensor, nn.Parameter)
        torch.utils.swap_tensors(tensor, nn.Parameter(empty, tensor.requires_grad) if is_weight else empty)
    tensor.data = tensor.data.to(device, dtype).contiguous()
    dist.broadcast(tensor.data.view(-1).view(torch.uint8), src=0)


@dataclass
class _Weight:
    shard: nn.Parameter
    whole: nn.Parameter
    """The same object at every gathering; in between it holds no memory."""
    used: bool = False
    had_no_grad: bool = False

    def note_use(self, _: Tensor) -> None:
        self.used = True


def _shard_unit(
    module: nn.Module, mesh: DeviceMesh, device: torch.device, keep_gathered: bool, bf16: bool, offload: bool
) -> list[_Weight]:
    own = {name: weight for name, weight in module.named_parameters() if not _is_shard(weight)}
    for weight in own.values():
        weight.grad = None
        _take_rank_zeros(weight, device, torch.float32 if bf16 and weight.requires_grad else weight.dtype)
        weight.data = torch.atleast_1d(weight.data)
        vars(weight)["_replaced_by_shard"] = True
    halved = bf16 and not _needs_fp32(module)
    fully_shard(
        module,
        mesh=mesh,
        reshard_after_forward=not keep_gathered,
        mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32) if halved else MixedPrecisionPolicy(),
        offload_policy=CPUOffloadPolicy(pin_memory=device.type != "cpu") if offload else OffloadPolicy(),
    )
    if not own:
        return []
    sharded = cast(FSDPModule, module)
    sharded.set_force_sum_reduction_for_comms(True)
    use_direct_transport(sharded, mesh)
    shards = dict(module.named_parameters())
    # Made now, because a first forward pass under `inference_mode` would make whole weights that can never train.
    sharded.unshard()
    weights = [_Weight(shards[name], whole) for name, whole in module.named_parameters() if name in own]
    sharded.reshard()
    for weight in weights:
        if weight.whole.is_floating_point() or weight.whole.is_complex():
            weight.whole.requires_grad_().register_post_accumulate_grad_hook(weight.note_use)
    return weights


class _Steward:
    """Hooks that close the gaps between FSDP2 and what a DDP loop expects.

    Ranks that disagree on the next collective would hang, so they first compare notes, host to host, which does not
    make a host wait for its device.
    """

    def __init__(
        self, model: nn.Module, units: list[nn.Module], weights: list[list[_Weight]], zero: int, autocast: str | None
    ) -> None:
        self.model, self.by_unit, self.zero, self.autocast = model, weights, zero, autocast
        self.weights = [weight for unit in weights for weight in unit]
        self.hosts = dist.new_group(backend="gloo")
        names = {module: name or "the model" for name, module in model.named_modules()}
        self.places = [f"{where} {names[unit]}" for unit in units for where in ("entering", "going back through")]
        self.places += ["ending the forward pass", "ending the backward pass"]
        self.wants_sync = self.syncs = True
        self.in_this_backward: set[int] = set()
        self.unsynced: set[int] = set()
        self.casting = ExitStack()
        eager = torch.compiler.disable
        # Prepended, so that these run before FSDP2's hooks, as do the backward hooks that they add.
        for index, unit in enumerate(units):
            unit.register_forward_pre_hook(eager(partial(self._before_unit, index)), prepend=True)
            unit.register_forward_hook(eager(partial(self._after_unit, index)), prepend=True)
        model.register_forward_pre_hook(eager(self._before_forward), prepend=True)
        model.register_forward_hook(eager(self._after_forward))
        model.register_forward_hook(eager(lambda *_: self.casting.close()), always_call=True)
        _STEWARDS.add(self)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Forward passes in here are not the last of their step, so their backward passes send less."""
        before, self.wants_sync = self.wants_sync, False
        try:
            yield
        finally:
            self.wants_sync = before

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Between a forward and a backward pass the modules hold the whole weights, but the shards have the grads."""
        if any(weight.shard.grad is not None for weight in self.weights):
            release_gathered(self.model)
            type(self.model).zero_grad(self.model, set_to_none)

    def _before_forward(self, *_: Any) -> None:
        if not self.unsynced:
            # Left by a forward pass that had no backward pass, they may predate an update.
            release_gathered(self.model)
        for weight in self.weights:
            weight.whole.requires_grad = weight.shard.requires_grad
        if torch.is_grad_enabled() and self.syncs != self.wants_sync:
            self.syncs = self.wants_sync
            expect_backward(self.model, self.zero, last=self.syncs)
        if self.autocast:
            self.casting.enter_context(torch.autocast(self.autocast, torch.bfloat16))

    def _before_unit(self, index: int, *_: Any) -> None:
        self._meet_in_forward(2 * index)

    def _after_unit(self, index: int, module: nn.Module, inputs: Any, output: Any) -> None:
        outputs: list[Tensor] = []
        _apply_to_tensors(lambda tensor: outputs.append(tensor) or tensor, output)  # type: ignore[func-returns-value]
        if torch.is_grad_enabled() and (outputs := [tensor for tensor in outputs if tensor.requires_grad]):
            torch.autograd.graph.register_multi_grad_hook(outputs, partial(self._before_backward, index), mode="any")

    def _after_forward(self, *_: Any) -> None:
        self._meet_in_forward(len(self.places) - 2)
        if not torch.is_grad_enabled():
            release_gathered(self.model)

    def _before_backward(self, index: int, _: Tensor) -> None:
        self._meet(2 * index + 1)
        if not self.in_this_backward:
            _when_backward_ends(self._before_last_reductions)
        self.in_this_backward.add(index)
        self._start_from_zeros(index)

    def _start_from_zeros(self, index: int) -> None:
        """FSDP2 sends only the gradients that exist, and every rank must send the same ones."""
        for weight in self.by_unit[index]:
            weight.had_no_grad |= weight.shard.grad is None
            if weight.whole.requires_grad and weight.whole.grad is None:
                weight.whole.grad = torch.zeros_like(weight.whole)

    def _before_last_reductions(self) -> None:
        ran, self.in_this_backward = self.in_this_backward, set()
        self._meet(len(self.places) - 1)
        if not self.syncs:
            self.unsynced |= ran
            return
        for index in self.unsynced - ran:
            self._start_from_zeros(index)
        self.unsynced.clear()
        _when_backward_ends(self._drop_unused_grads)

    def _drop_unused_grads(self) -> None:
        """As on one device, a parameter that no rank used has no gradient, and so no weight decay."""
        used = torch.tensor([weight.used for weight in self.weights], dtype=torch.uint8, device="cpu")
        dist.all_reduce(used, dist.ReduceOp.MAX, self.hosts)
        for weight, used_anywhere in zip(self.weights, used.tolist(), strict=True):
            if weight.had_no_grad and not used_anywhere:
                weight.shard.grad = None
            weight.used = weight.had_no_grad = False

    def _meet_in_forward(self, place: int) -> None:
        # Stage 0 gathers nothing, so one rank may evaluate alone.
        if self.zero or torch.is_grad_enabled():
            self._meet(place)

    def _meet(self, place: int) -> None:
        extremes = torch.tensor([place, -place], device="cpu")
        dist.all_reduce(extremes, dist.ReduceOp.MAX, self.hosts)
        last, first = extremes.abs().tolist()
        if first != last:
            raise _refusal(
                f"one rank is {self.places[first]} while another is {self.places[last]}. All must run the same units "
                "in the same order. Leave the modules that only some ranks use out of units; units=[] always works"
            )


_STEWARDS: WeakSet[_Steward] = WeakSet()


def _when_backward_ends(callback: Any) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


@cache
def _guard_optimizers() -> None:
    """Two mistakes after which a loop would run on and quietly learn nothing."""

    def check(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        held = [weight for group in optimizer.param_groups for weight in group["params"]]
        if any(hasattr(weight, "_replaced_by_shard") for weight in held):
            raise _refusal("this optimizer holds the parameters from before sharding. Make it after phalanx.shard")
        waiting = {id(weight.shard) for steward in _STEWARDS if steward.unsynced for weight in steward.weights}
        if not waiting.isdisjoint(map(id, held)):
            raise _refusal("the gradients are not yet averaged. Run a step's last micro-batch outside no_sync")

    register_optimizer_step_pre_hook(check)
