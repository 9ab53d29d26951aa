"""Holds the hooks that make a sharded model behave as it would on one device."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from phalanx.distributed import torch_private
from phalanx.distributed.fsdp import expect_backward, release_gathered
from phalanx.distributed.shard_api.arguments import is_shard, refusal
from phalanx.distributed.shard_api.call_order import CallOrder
from phalanx.distributed.shard_api.gradients import NOT_AVERAGED, Weight
from phalanx.distributed.shard_api.nested import attributes_of, tensors_in, write_backs
from phalanx.distributed.shard_api.units import ShardedUnit

CALL_THE_MODEL = "Call the model, and not a part or a method"


class DdpCompatibility:
    """Gives a model that FSDP2 has sharded the gradients and the `no_sync` of DDP.

    FSDP2 learns of a unit's backward pass only from the outputs that it can see, and misses a loss that leaves the unit
    in any other way. So here the pass may also begin at any tensor that the unit has made, and at its weights.
    """

    def __init__(self, model: nn.Module, units: list[ShardedUnit], zero: int, device: torch.device, bf16: bool) -> None:
        self.model, self.units, self.zero, self.device = model, units, zero, device
        self.autocast = device.type if bf16 else None
        self.weights = [weight for unit in units for weight in unit.weights]
        self.shards = {id(weight.shard) for weight in self.weights}
        self.known = self.shards | {id(weight.whole) for weight in self.weights}
        self.hosts = dist.new_group(backend="gloo")
        names = {module: name or "the model" for name, module in model.named_modules()}
        points = [f"{where} {names[unit.module]}" for unit in units for where in ("entering", "going back through")]
        self.points = [*points, "ending the forward pass", "ending the backward pass"]
        self.order = CallOrder(self.points, self.hosts, remember=device.type != "cpu")
        self.wants_sync = self.syncs = True
        self.has_run = False
        """Says whether the whole model has run. FSDP2 takes the first unit that runs for the whole model."""
        self.in_this_backward: set[int] = set()
        self.unsynced: set[int] = set()
        self.arriving: set[Weight] = set()
        """Holds the weights for which this backward pass has computed a gradient, and not yet added it to `.grad`."""
        self.forward = ExitStack()
        self.first_nodes = [0] * len(units)
        """Holds autograd's count of its nodes when each unit was last entered."""
        self.arguments: list[Any] = [None] * len(units)
        self.write_backs: list[list[Callable[[], None]]] = [[] for _ in units]
        self.members = _members_by_unit(units)
        for index in range(len(units)):
            self._hook_unit(index, names)
        eager = torch.compiler.disable
        model.register_forward_pre_hook(eager(self._before_forward), prepend=True)
        model.register_forward_hook(eager(self._after_forward))
        model.register_forward_hook(eager(lambda *_: self.forward.close()), always_call=True)
        model.register_state_dict_pre_hook(self._follow_freezing)
        model.register_load_state_dict_pre_hook(self._follow_freezing)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Marks forward passes that are not the last of their step, so that their backward passes send less."""
        before, self.wants_sync = self.wants_sync, False
        try:
            yield
        finally:
            self.wants_sync = before

    def before_step(self, held: set[int]) -> None:
        """Checks the gradients and frees gathered weights before an optimizer steps. `held` has its parameters' ids."""
        if self.shards.isdisjoint(held) or torch_private.in_backward():
            return
        if any(weight.awaits_averaging for weight in self.weights if id(weight.shard) in held):
            raise refusal(NOT_AVERAGED)
        self._check_between_passes()
        for unit in self.units:
            unit.fsdp.release()

    def _hook_unit(self, index: int, names: dict[nn.Module, str]) -> None:
        unit, eager = self.units[index], torch.compiler.disable
        # Those that are prepended run before FSDP2's hooks, as do the backward hooks that they add.
        unit.module.register_forward_pre_hook(eager(partial(self._before_unit, index)), prepend=True, with_kwargs=True)
        unit.module.register_forward_pre_hook(eager(partial(self._note_copies, index)), with_kwargs=True)
        unit.module.register_forward_hook(eager(partial(self._after_unit, index)), prepend=True, with_kwargs=True)
        for member in self.members[index][1:]:
            if own := next((name for name, _ in member.named_parameters(recurse=False)), None):
                member.register_forward_pre_hook(partial(_refuse_a_call_on_shards, names[member], own))
                member.register_forward_hook(partial(self._after_member, index), prepend=True)
        for weight in unit.weights:
            if weight.whole.is_floating_point() or weight.whole.is_complex():
                weight.whole.requires_grad_().register_hook(partial(self._before_accumulating, index, weight))
                weight.whole.register_post_accumulate_grad_hook(partial(self._after_accumulating, weight))

    def _check_between_passes(self) -> None:
        if self.in_this_backward:
            raise refusal("an earlier backward pass failed midway, and left its gradients half sent. Start again")
        for unit in self.units:
            unit.refuse_what_would_have_no_effect()

    def _show_shards(self, show: bool) -> None:
        for weight in self.weights:
            weight.show_shard_through_whole(show)

    def _follow_freezing(self, *_: Any) -> None:
        for unit in self.units:
            unit.follow_freezing()

    # The forward pass.

    def _before_forward(self, *_: Any) -> None:
        if self.autocast:
            self.forward.enter_context(torch.autocast(self.autocast, torch.bfloat16))
        if torch_private.in_backward():  # The whole model is being recomputed.
            return
        self._check_between_passes()
        for name, parameter in self.model.named_parameters():
            if id(parameter) not in self.known:
                raise refusal(f"{name} was added or replaced after sharding. Give the model all its parameters first")
        if not self.unsynced:
            # Left by a forward pass that had no backward pass, they may predate an update.
            release_gathered(self.model)
        self._show_shards(False)
        self.forward.callback(self._leave_forward)
        self._follow_freezing()
        self.has_run = True
        if torch.is_grad_enabled():
            self.syncs = self.wants_sync

    def _before_unit(self, index: int, module: nn.Module, args: Any, kwargs: Any) -> None:
        if not self.has_run:
            raise refusal(f"this rank is {self.points[2 * index]} before the model has run. {CALL_THE_MODEL}")
        self._check_order_in_forward(2 * index)
        self.first_nodes[index], self.arguments[index] = torch_private.next_node_number(), (args, kwargs)

    def _note_copies(self, index: int, module: nn.Module, args: Any, kwargs: Any) -> None:
        given, self.arguments[index] = self.arguments[index], None
        pairs = [*zip(given[0], args, strict=False), *((given[1].get(name), value) for name, value in kwargs.items())]
        self.write_backs[index] = [each for original, copy in pairs for each in write_backs(original, copy)]

    def _after_member(self, index: int, module: nn.Module, args: Any, output: Any) -> None:
        # A compiled unit is one node of autograd's, and a hook here would break its graph.
        if not torch.compiler.is_compiling() and isinstance(output, Tensor) and not torch_private.in_backward():
            self._watch(index, [output])

    def _after_unit(self, index: int, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        while self.write_backs[index]:
            self.write_backs[index].pop(0)()
        if torch.is_grad_enabled():
            self._watch(index, tensors_in([output, *args, *kwargs.values(), *attributes_of(self.members[index])]))

    def _watch(self, index: int, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            # A view loses its hooks when it is changed in place, and its base does not.
            for each in (tensor, torch_private.base_of(tensor)):
                if (
                    each is not None
                    and each.grad_fn
                    and torch_private.number_of(each.grad_fn) >= self.first_nodes[index]
                ):
                    each.register_hook(partial(self._enter_backward, index))

    def _after_forward(self, *_: Any) -> None:
        self._check_order_in_forward(len(self.points) - 2, ends_a_pass=True)
        if not torch.is_grad_enabled():
            release_gathered(self.model)

    def _leave_forward(self) -> None:
        """Ends the forward pass in every unit. It runs after an error too, from which the loop may go on."""
        for unit in self.units:
            unit.fsdp.leave_forward()
        self._show_shards(True)

    def _check_order_in_forward(self, point: int, ends_a_pass: bool = False) -> None:
        # Stage 0 gathers nothing, so one rank may evaluate alone.
        if self.zero or torch.is_grad_enabled():
            self.order.reach(point, ends_a_pass)

    # The backward pass.

    def _enter_backward(self, index: int, grad: Tensor) -> None:
        unit, root = self.units[index], len(self.units) - 1
        if index in self.in_this_backward and not unit.fsdp.has_reduced():
            return
        if not self.in_this_backward:
            if index != root:
                self._enter_backward(root, grad)
            else:
                self._begin_backward()
        self.in_this_backward.add(index)
        self.order.reach(2 * index + 1)
        unit.start_from_zeros()
        unit.fsdp.enter_backward(grad)

    def _begin_backward(self) -> None:
        self._check_between_passes()
        self._show_shards(False)
        self._follow_freezing()
        for weight in self.weights:
            weight.has_grad = weight.shard.grad is not None
            weight.restore_grad()
        expect_backward(self.model, self.zero, last=self.syncs)
        if torch.is_grad_enabled():  # With create_graph, as for a gradient penalty, a later pass needs these weights.
            self.model.set_reshard_after_backward(False)  # type: ignore[operator]
        torch_private.after_backward(self._before_last_reductions)

    def _before_accumulating(self, index: int, weight: Weight, grad: Tensor) -> None:
        self._enter_backward(index, grad)
        if weight.whole.requires_grad:
            self.arriving.add(weight)

    def _after_accumulating(self, weight: Weight, _: Tensor) -> None:
        weight.has_grad |= weight.whole.requires_grad
        self.arriving.discard(weight)

    def _before_last_reductions(self) -> None:
        self.order.reach(len(self.points) - 1, ends_a_pass=True)
        if self.syncs:
            for index in self.unsynced - self.in_this_backward:
                self.units[index].start_from_zeros()
        torch_private.after_backward(self._end_backward)

    def _end_backward(self) -> None:
        """Settles the gradients after a backward pass. As on one device, a parameter that no rank used has no gradient,
        and so no weight decay.
        """
        flags = torch.tensor([weight.has_grad for weight in self.weights], dtype=torch.uint8, device="cpu")
        dist.all_reduce(flags, dist.ReduceOp.MAX, self.hosts)
        self.unsynced = set() if self.syncs else self.unsynced | self.in_this_backward
        self.in_this_backward = set()
        for weight, has_grad in zip(self.weights, flags.tolist(), strict=True):
            if not has_grad:
                weight.shard.grad = None
            elif not self.syncs:
                weight.hide_grad()
        if self.syncs:
            for unit in self.units:
                unit.end_accumulation()
            if self.device.type != "cpu" and any(weight.shard.is_cpu for weight in self.weights):
                # FSDP2 waits only for the gradients. A prefetch may still be reading shards that the host will update.
                torch.accelerator.synchronize(self.device)
        self._show_shards(True)
        lost, self.arriving = sorted(weight.name for weight in self.arriving), set()
        if lost:
            raise refusal(f"torch.autograd.grad would give only this rank's gradient of {lost[0]}. Use backward()")


def _members_by_unit(units: list[ShardedUnit]) -> list[list[nn.Module]]:
    """Returns each unit's own module first, and then those within it that are in no inner unit."""
    taken: set[nn.Module] = set()
    members = []
    for unit in units:
        members.append([module for module in unit.module.modules() if module not in taken])
        taken.update(members[-1])
    return members


def _refuse_a_call_on_shards(path: str, parameter: str, module: nn.Module, _: Any) -> None:
    if not torch.compiler.is_compiling() and is_shard(getattr(module, parameter, None)):
        raise refusal(f"{path} was called while its parameters are sharded. {CALL_THE_MODEL}")
