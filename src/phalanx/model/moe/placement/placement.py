"""`moe.placement`: where the experts are. Only an applied update changes that, and every rank makes the same calls."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from phalanx.distributed.collectives import all_gather_into
from phalanx.distributed.mesh import Mesh
from phalanx.model.block import Block
from phalanx.model.moe.dispatch.dispatcher import TokenDispatcher
from phalanx.model.moe.experts import ExpertParallelExperts
from phalanx.model.moe.placement.affinity import regroup, rows, sample_of
from phalanx.model.moe.placement.migration import migrate
from phalanx.model.moe.placement.replicas import Prices, lay_out
from phalanx.model.moe.sharded_experts import ShardedExperts
from phalanx.model.stage import Stage
from phalanx.spec.job import Job
from phalanx.spec.layout.layout import even_split
from phalanx.train.optim.state import TrainState

SAMPLED_TOKENS = 8192


class ExpertPlacement:
    """`fixed`: whole experts, cut into equal runs in their own order or in that of `moe.limit`."""

    migrates_experts = False
    """Whether it decides which pieces a rank has, and so must be restored before them."""

    def __init__(
        self, job: Job, mesh: Mesh, token_dispatcher: TokenDispatcher, stages: Sequence[Stage], state: TrainState
    ) -> None:
        self.job, self.mesh, self.token_dispatcher, self.state = job, mesh, token_dispatcher, state
        blocks = [block for stage in stages for block in stage.blocks if isinstance(block, Block)]
        self.blocks = {block.unit.layer: block for block in blocks if block.experts}
        self.size = job.shape.layers, len(state.expert_load)
        # Exact numerics keep their bits on any number of nodes.
        self.node_ranks = job.layout.ep if job.run.train.numerics == "exact" else job.node_ranks
        self.event_fields: dict[str, Any] = {}
        """The fields of a `placement` event, if the latest step makes one."""
        self._order = np.tile(np.arange(self.size[1]), (self.size[0], 1))
        """The expert in each of a layer's slots."""
        for layer in range(self.size[0]):
            if job.shape.experts and (listed := job.shape.experts.order_in(layer)):
                self._order[layer] = listed
        self.set_up()
        self.adopt()

    def set_up(self) -> None:
        if self.mesh.ep.size > 1 and (self._order != np.arange(self.size[1])).any():
            self._rank_context()

    def adopt(self) -> None:
        """Follows its own state, which has been loaded or zeroed. No values move."""

    def begin_pass(self, tokens: int) -> None:
        """Before each pass with gradients over a batch of `tokens`."""

    def update(self, layer_load: Tensor, norm: Tensor) -> None:
        """After the optimizer's. Changes nothing if `norm` is not finite."""

    def shuffle(self, generator: np.random.Generator) -> None:
        """Takes a placement at random, for checks that must not depend on routing that asks for one."""

    def _rank_context(self) -> None:
        for layer, block in self.blocks.items():
            slot_of = torch.from_numpy(self._order[layer].argsort())
            cast(ExpertParallelExperts, block.experts).slot_of = slot_of.to(self.mesh.device)
            for at in self._shards_of(layer):
                self.state.shards[at].experts = self._order[layer].tolist()
        self.state.follow_experts()

    def _shards_of(self, layer: int) -> list[int]:
        own = set(map(id, cast(ExpertParallelExperts, self.blocks[layer].experts).unit.fused_parameters))
        return [at for at, shard in enumerate(self.state.shards) if id(shard.fused_parameter) in own]

    def _kept(self, name: str, *size: int) -> np.ndarray:
        """A part of the training state. Its size must not depend on the layout, and zeros must be a fresh start."""
        self.state.placement[name] = torch.zeros(size, dtype=torch.float64).view(-1)
        return self.state.placement[name].numpy().reshape(size)


class BalancedPlacement(ExpertPlacement):
    """A step's layout follows from the load of the steps before it, each of which counts half as much as the next."""

    def set_up(self) -> None:
        self._recent = self._kept("placement/recent_load", *self.size)

    def adopt(self) -> None:
        shape, layout = self.job.shape, self.job.layout
        if shape.experts and self.blocks:
            prices = Prices.of(shape.hidden, shape.experts.width, layout.recompute == "full")
            load, slots = (
                self._recent[list(self.blocks)].astype(np.int64),
                self.job.run.moe.slots_among(layout.ep, shape.experts),
            )
            layouts = lay_out(load, layout.ep, slots, layout.ep // self.node_ranks, prices)
            for block, each in zip(self.blocks.values(), layouts, strict=True):
                cast(ShardedExperts, block.experts).adopt(each, self.node_ranks)

    def update(self, layer_load: Tensor, norm: Tensor) -> None:
        if norm.isfinite():
            self._recent[:] = self._recent // 2 + layer_load.cpu().numpy()
            self.adopt()

    def shuffle(self, generator: np.random.Generator) -> None:
        self._recent[:] = generator.integers(10, size=self.size) ** 4
        self.adopt()


class AffinityPlacement(ExpertPlacement):
    """A step that ends in a placement samples its own routing, so no counts are kept from one step to the next."""

    migrates_experts = True

    def set_up(self) -> None:
        experts, ranks = self.size[1], self.mesh.ep.size
        self._updates = self._kept("placement/updates", 1)
        self._shifts = self._kept("placement/shifts", *self.size)
        """The order now, less the first."""
        self._first_order = self._order
        self._rank_of_slot = np.arange(ranks).repeat([len(even_split(experts, ranks, at)) for at in range(ranks)])
        self._samples: dict[int, list[Tensor]] = defaultdict(list)
        self._share = 0.0
        for block in self.blocks.values():
            block.register_forward_hook(self._sample)

    def adopt(self) -> None:
        self._order = self._first_order + self._shifts.astype(np.int64)
        self._rank_context()

    def begin_pass(self, tokens: int) -> None:
        """Routing changes fastest at the start, so updates 1, 2, 4, 8 and so on come before the first interval ends."""
        number, every = int(self._updates[0]) + 1, self.job.run.moe.place_every
        due = number % every == 0 or (number < every and number.bit_count() == 1)
        self._share, self.event_fields = due * SAMPLED_TOKENS / tokens, {}
        self._samples.clear()

    def update(self, layer_load: Tensor, norm: Tensor) -> None:
        if norm.isfinite():
            self._updates += 1
            if self._share:
                self._place()

    def shuffle(self, generator: np.random.Generator) -> None:
        self._move(generator.permuted(self._order, axis=1))

    def _sample(self, block: Block, inputs: tuple[Any, ...], outputs: tuple[Any, ...]) -> None:
        """The same places in every micro-batch, whichever rank has it. A first column tells what each row is for."""
        if self._share and torch.is_grad_enabled():
            chosen, counted = outputs[1].chosen, inputs[4]
            places = np.random.default_rng(0).permutation(len(chosen))[: max(2, int(self._share * len(chosen)))]
            taken = torch.from_numpy(places).to(chosen.device)
            halves = (1 + torch.arange(len(taken), device=chosen.device) % 2) * counted[taken]
            self._samples[block.unit.layer].append(torch.cat([halves[:, None], chosen[taken]], 1).int())

    def _place(self) -> None:
        """The ranks of a stage share out its layers. All meet after each, or a long silence would pass for a hang."""
        stage_ranks, (layers, experts) = self.job.layout.stage_ranks, self.size
        found = np.zeros((layers, experts + 3), np.int64)
        own = list(zip(self.blocks, self._drawn(), strict=True))[dist.get_rank() % stage_ranks :: stage_ranks]
        for turn in range(-(-layers // stage_ranks)):
            for layer, drawn in own[turn : turn + 1]:
                found[layer] = self._regrouped(layer, drawn)
            dist.barrier()
        everyone = torch.from_numpy(found).to(self.mesh.device)
        dist.all_reduce(everyone)
        changes, figures = np.split(everyone.cpu().numpy(), [experts], axis=1)
        if changes.any():
            self._move(self._order + changes)
        before, after = (figures[:, 1:].sum(0) / max(figures[:, 0].sum(), 1)).tolist()
        self.event_fields = {"moved": int(np.count_nonzero(changes)), "rows_before": before, "rows_after": after}
        if changes.any() and self.job.shape.experts:
            self.event_fields["order"] = self._order[list(self.job.shape.experts.layers)].tolist()

    def _regrouped(self, layer: int, drawn: np.ndarray) -> list[int]:
        """The change to each slot's expert; then the tokens held out, and their rows before and after."""
        sample, held_out = (sample_of(drawn[drawn[:, 0] == half, 1:], self.size[1]) for half in (1, 2))
        order = self._order[layer].copy()
        old = self._rank_of_slot[order.argsort()]
        new = regroup(sample, held_out, old, self.node_ranks)
        moving = np.flatnonzero(old != new)
        order[old[order] != new[order]] = moving[new[moving].argsort(kind="stable")]
        return [*(order - self._order[layer]), len(held_out), rows(held_out, old), rows(held_out, new)]

    def _drawn(self) -> np.ndarray:
        """All the stage's samples, as [layers, tokens, columns]."""
        if not self.blocks:
            return np.empty(0)
        drawn = torch.stack([torch.cat(self._samples[layer]) for layer in self.blocks], 1)
        for group in (self.mesh.ep.group, *self.mesh.experts.get_all_groups()):
            own, drawn = drawn, drawn.new_empty(group.size() * len(drawn), *drawn.shape[1:])
            all_gather_into(drawn, own, group)
        return drawn.transpose(0, 1).cpu().numpy()

    def _move(self, order: np.ndarray) -> None:
        self.state.wait_for_copies()
        optimizer = self.state.optimizer
        for layer in self.blocks:
            came_from = self._order[layer].argsort()[order[layer]].tolist()
            for at in self._shards_of(layer) if came_from != sorted(came_from) else ():
                shard = self.state.shards[at]
                tensors = shard.weight, optimizer.exp_avg[at], optimizer.exp_avg_sq[at]
                migrate(shard, tensors, came_from, self.mesh, self.token_dispatcher)
        self._shifts[:] = order - self._first_order
        self.adopt()


def placement_of(job: Job) -> type[ExpertPlacement]:
    kinds = {"fixed": ExpertPlacement, "balanced": BalancedPlacement, "affinity": AffinityPlacement}
    return kinds[job.run.moe.placement] if job.layout.ep > 1 else ExpertPlacement
