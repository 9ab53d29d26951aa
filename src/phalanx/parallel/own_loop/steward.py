"""The hooks that make a sharded model behave as a DDP loop expects."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from phalanx.comm import torch_private
from phalanx.parallel.own_loop.arguments import refusal
from phalanx.parallel.own_loop.order import CallOrder
from phalanx.parallel.own_loop.weights import Weight
from phalanx.parallel.zero import expect_backward, release_gathered


class Steward:
    """Hooks that close the gaps between FSDP2 and what a DDP loop expects."""

    def __init__(
        self,
        model: nn.Module,
        units: list[nn.Module],
        weights: list[list[Weight]],
        zero: int,
        device: torch.device,
        bf16: bool,
    ) -> None:
        self.model, self.by_unit, self.zero, self.device = model, weights, zero, device
        self.autocast = device.type if bf16 else None
        self.weights = [weight for unit in weights for weight in unit]
        self.hosts = dist.new_group(backend="gloo")
        names = {module: name or "the model" for name, module in model.named_modules()}
        self.places = [f"{where} {names[unit]}" for unit in units for where in ("entering", "going back through")]
        self.places += ["ending the forward pass", "ending the backward pass"]
        self.order = CallOrder(self.places, self.hosts, remember=device.type != "cpu")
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
        torch_private.apply_to_tensors(lambda tensor: outputs.append(tensor) or tensor, output)  # type: ignore[func-returns-value]
        if torch.is_grad_enabled() and (outputs := [tensor for tensor in outputs if tensor.requires_grad]):
            torch.autograd.graph.register_multi_grad_hook(outputs, partial(self._before_backward, index), mode="any")

    def _after_forward(self, *_: Any) -> None:
        self._meet_in_forward(len(self.places) - 2, ends_a_pass=True)
        if not torch.is_grad_enabled():
            release_gathered(self.model)

    def _before_backward(self, index: int, _: Tensor) -> None:
        self.order.reach(2 * index + 1)
        if not self.in_this_backward:
            torch_private.after_backward(self._before_last_reductions)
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
        self.order.reach(len(self.places) - 1, ends_a_pass=True)
        if not self.syncs:
            self.unsynced |= ran
            return
        for index in self.unsynced - ran:
            self._start_from_zeros(index)
        self.unsynced.clear()
        torch_private.after_backward(self._drop_unused_grads)
        if self.device.type != "cpu" and any(weight.shard.is_cpu for weight in self.weights):
            # FSDP2 waits only for the gradients. A prefetch may still be reading shards that the host will now update.
            torch_private.after_backward(partial(torch.accelerator.synchronize, self.device))

    def _drop_unused_grads(self) -> None:
        """As on one device, a parameter that no rank used has no gradient, and so no weight decay."""
        used = torch.tensor([weight.used for weight in self.weights], dtype=torch.uint8, device="cpu")
        dist.all_reduce(used, dist.ReduceOp.MAX, self.hosts)
        for weight, used_anywhere in zip(self.weights, used.tolist(), strict=True):
            if weight.had_no_grad and not used_anywhere:
                weight.shard.grad = None
            weight.used = weight.had_no_grad = False

    def _meet_in_forward(self, place: int, ends_a_pass: bool = False) -> None:
        # Stage 0 gathers nothing, so one rank may evaluate alone.
        if self.zero or torch.is_grad_enabled():
            self.order.reach(place, ends_a_pass)


_STEWARDS: WeakSet[Steward] = WeakSet()


@cache
def guard_optimizers() -> None:
    """Two mistakes after which a loop would run on and quietly learn nothing."""

    def check(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        held = [weight for group in optimizer.param_groups for weight in group["params"]]
        if any(hasattr(weight, "_replaced_by_shard") for weight in held):
            raise refusal("this optimizer holds the parameters from before sharding. Make it after phalanx.shard")
        waiting = {id(weight.shard) for steward in _STEWARDS if steward.unsynced for weight in steward.weights}
        if not waiting.isdisjoint(map(id, held)):
            raise refusal("the gradients are not yet averaged. Run a step's last micro-batch outside no_sync")

    register_optimizer_step_pre_hook(check)
