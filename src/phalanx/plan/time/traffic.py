"""The bytes that the busiest device sends along each axis in one step.

An all-reduce counts as a ring, and experts as if they took equal shares of the tokens. The few numbers that all ranks
sum each step (the loss, the gradient's norm, the experts' loads) belong to no axis and are left out.
"""

from dataclasses import dataclass

from phalanx.plan.memory.in_flight import stage_gathers
from phalanx.plan.memory.placement import Mode, all_reduced, placements, sent
from phalanx.plan.memory.sizes import (
    ParameterGroup,
    StageSizes,
    context_length,
    fullest_tensor_rank,
    rank_stages,
    stage_groups,
    units,
    widths,
)
from phalanx.plan.time.expert_routes import Passes, Tiers, layer_bytes
from phalanx.plan.workload import PHALANX, Trainer, Workload
from phalanx.spec.layout.layout import Layout
from phalanx.spec.layout.rules import gradient_accumulation_steps
from phalanx.spec.layout.sharding import tensor_ranges

_FP64 = 8


@dataclass(frozen=True)
class Traffic:
    dp: int
    """All of ZeRO's traffic, which also runs between context ranks."""
    tp: int
    pp: int
    cp: int
    ep: int


def traffic(workload: Workload, layout: Layout, micro_batch: int, trainer: Trainer = PHALANX) -> Traffic:
    step = _Step(workload, layout, micro_batch, trainer)
    by_rank = [step.of(rank, stages) for rank, stages in enumerate(rank_stages(workload, layout, trainer))]
    return Traffic(*map(max, zip(*by_rank, strict=True)))


def expert_traffic(workload: Workload, layout: Layout, micro_batch: int) -> Tiers:
    step = _Step(workload, layout, micro_batch, PHALANX)
    return max(map(step.experts, rank_stages(workload, layout, PHALANX)), key=sum)


def routing_rounds(workload: Workload, layout: Layout, rounds: int, trainer: Trainer = PHALANX) -> int:
    """Micro-batches that a global balance loss first sends forward alone, to learn how the batch is routed."""
    experts = workload.shape.experts
    if not (experts and experts.balance_weight and workload.balance == "global" and trainer.routing_pass):
        return 0
    return rounds - (layout.pp == 1 and not workload.exact)


class _Step:
    def __init__(self, workload: Workload, layout: Layout, micro_batch: int, trainer: Trainer) -> None:
        self.workload, self.shape, self.layout, self.trainer = workload, workload.shape, layout, trainer
        self.placed, self.units = placements(layout, trainer), units(workload.shape, layout)
        self.number, self.master, self.sum = widths(workload, trainer)
        self.rounds = gradient_accumulation_steps(layout, workload.global_batch, micro_batch)
        self.routed = routing_rounds(workload, layout, self.rounds, trainer)
        self.tokens = micro_batch * context_length(workload.seq_len, layout.tp, layout.cp)
        self.hidden = self.tokens // layout.tp * workload.shape.hidden * self.number
        # Every collective in a layer runs forward, has a mirror image backward, and may be run again.
        self.redone = self.rounds * (self.placed.activations.in_step is Mode.RECOMPUTED)
        self.forwards = self.rounds + self.routed + self.redone
        self.context = self._context()

    def of(self, rank: int, stages: tuple[StageSizes, ...]) -> tuple[int, ...]:
        layout = self.layout
        if layout.pp == 1:
            zero = self._data_alone(stages[0])
        else:
            gathers = stage_gathers(layout.schedule, layout.pp, len(stages), self.rounds, rank)
            zero = sum(
                count * self._keep_in_step(group, times if self.trainer.torch_pipelining else 1)
                for stage, times in zip(stages, gathers, strict=True)
                for group, count in stage_groups(stage, self.units)
            )
        dense, sparse = (sum(stage.layers(kind) for stage in stages) for kind in (False, True))
        tensor, experts = self._tensor(stages, dense, sparse), round(sum(self.experts(stages)))
        return zero, tensor, self._pipeline(rank, stages), (dense + sparse) * self.context, experts

    def _keep_in_step(self, group: ParameterGroup, gathers: int) -> int:
        return sent(group.spread, gathers, self.placed.scatters(self.rounds), self.number, self.sum)

    def _data_alone(self, stage: StageSizes) -> int:
        layer, embedding, head = self.placed.gathers(self.rounds), 1, 1
        if self.placed.parameters.in_step is Mode.GATHERED:
            # The head's backward pass comes at once, and the embedding's needs no weights.
            layer, head = layer + self.routed, self.rounds
            embedding = self.rounds + (0 if self.shape.tied else self.routed)
        if self.trainer.sharding == "fsdp" and self.rounds > 1 and not self.shape.tied:
            head += 1  # FSDP2 prefetches it for nothing during the embedding's last backward pass
        layers = sum(count * self._keep_in_step(group, layer) for group, count in stage_groups(stage, self.units)[1:-1])
        return layers + self._keep_in_step(self.units.embedding, embedding) + self._keep_in_step(self.units.head, head)

    def _tensor(self, stages: tuple[StageSizes, ...], dense: int, sparse: int) -> int:
        layout, rounds = self.layout, self.rounds
        mlps = dense + (sparse if self.shape.experts and self.shape.experts.shared_width else 0)
        halves = dense + sparse + mlps
        moves = 2 * halves * (self.forwards + rounds)
        if not (self.workload.compiled and not layout.splits_backward) and self.trainer.sharding == "fsdp":
            moves -= dense * self.redone  # eager recomputation stops before a layer's last sum
            # Under FarSkip it does so in each half of a layer.
            rewired = sum(stage.rewired[0] + stage.rewired[1] * (1 + (mlps > dense)) for stage in stages)
            moves -= rewired * self.redone
        if layout.recompute == "selective" and self.trainer.flash_attention:
            moves += halves * rounds
        if self.trainer.sequence_parallel and not self.trainer.keeps_gathered_tokens:
            moves += halves * rounds
        moves += (2 * rounds + self.routed) * stages[0].first + 2 * rounds * stages[-1].last
        losses = rounds * stages[-1].last * (2 if layout.pp > 1 and layout.schedule == "gpipe" else 1)
        shared = sum(count * group.shared for stage in stages for group, count in stage_groups(stage, self.units))
        gathered = moves * self.hidden + losses * self.tokens * self.master
        return (layout.tp - 1) * gathered + all_reduced(shared * _FP64, layout.tp)

    def _pipeline(self, rank: int, stages: tuple[StageSizes, ...]) -> int:
        layout = self.layout
        folds = layout.pp > 1 and layout.schedule == "dualpipe"
        turns_here = folds and rank == layout.pp - 1
        onward = sum(stage.streams[1] for stage in stages if not stage.last) - turns_here * stages[0].streams[1]
        back = sum(stage.streams[0] for stage in stages if not stage.first) - turns_here * stages[0].streams[1]
        messages = onward * (self.rounds + self.routed) + back * self.rounds
        ties = self.shape.tied and stages[0].first != stages[-1].last
        rows = -(-self.shape.vocab // (layout.tp * layout.dense_shards))
        return messages * self.hidden + ties * rows * self.shape.hidden * self.master

    def _context(self) -> int:
        shape, tp, cp = self.shape, self.layout.tp, self.layout.cp
        own = tensor_ranges(shape, tp, fullest_tensor_rank(shape, tp))
        head = self.tokens * (shape.head_dim + shape.value_dim) * self.number
        if self.trainer.context == "all-to-all":
            return (self.forwards + self.rounds) * (len(own["heads"]) + len(own["kv_heads"])) * head * (cp - 1) // cp
        return (self.forwards + self.rounds) * len(own["kv_heads"]) * head * (cp - 1)

    def experts(self, stages: tuple[StageSizes, ...]) -> Tiers:
        experts, ep = self.shape.experts, self.layout.ep
        if experts is None or ep == 1:
            return Tiers(0, 0)
        sparse, rewired = sum(stage.layers(True) for stage in stages), sum(stage.rewired[1] for stage in stages)
        # FarSkip recomputes between the trips. Otherwise recomputation stops at the experts, unless more follows them.
        once, again = sparse * (self.rounds + self.routed), (sparse - rewired) * self.redone
        back = once + again * bool(experts.shared_width)
        passes = Passes(once + again, sparse * self.forwards, back, sparse * self.rounds)
        return layer_bytes(self.workload, experts, ep, self.tokens // self.layout.tp, self.number, passes)
