"""The bytes of live tensors on the busiest device at its peak, and whether they fit."""

from dataclasses import dataclass
from functools import lru_cache
from operator import mul, sub
from typing import Literal, NamedTuple

from phalanx.plan.memory.activations import activations
from phalanx.plan.memory.in_flight import GATHERED_STAGES, fullest_moments
from phalanx.plan.memory.peak import PeakMemoryTracker, Rank, Turn
from phalanx.plan.memory.placement import Mode, placements
from phalanx.plan.memory.sizes import StageSizes, rank_stages, stage_groups, units, widths
from phalanx.plan.workload import PHALANX, Trainer, Workload
from phalanx.spec.layout.layout import Layout
from phalanx.spec.layout.rules import gradient_accumulation_steps

Verdict = Literal["safe", "tight", "oom"]
SAFE_SHARE = 0.8
"""Fujii, Watanabe and Yokota (arXiv 2411.06465) saw no run fail below this share of the device."""


@dataclass(frozen=True)
class Memory:
    """The first five add up to `total`. Each state counts at its fullest, as far as the peak leaves room for it."""

    parameters: int
    gradients: int
    optimizer: int
    activations: int
    buffers: int
    """What passes: gathered weights, gradients on their way to be reduced, logits, and a pipeline's messages."""
    total: int
    offloaded: int
    """Host memory, beside `total`."""
    stage: int
    """The pipeline rank of the busiest device."""
    snapshot: int
    """One copy of the rank's weights and optimizer state."""


def verdict(memory: Memory, device_bytes: int) -> Verdict:
    if memory.total <= SAFE_SHARE * device_bytes:
        return "safe"
    return "tight" if memory.total <= device_bytes else "oom"


def memory(
    workload: Workload, layout: Layout, micro_batch: int, on_cpu: bool = False, trainer: Trainer = PHALANX
) -> Memory:
    placed = placements(layout, trainer, on_cpu)
    rank = Rank(
        placed,
        widths(workload, trainer),
        units(workload.shape, layout),
        activations(workload, layout, micro_batch, on_cpu, trainer),
        workload.shape.tied,
        workload.compiled,
        workload.exact,
        layout.splits_backward,
        trainer.sharding == "flat" and placed.parameters.in_step is not Mode.GATHERED,
        on_cpu,
    )
    rounds = gradient_accumulation_steps(layout, workload.global_batch, micro_batch)
    step, stages = (
        _Step(rank, layout, rounds, trainer, workload.optimizer_states),
        rank_stages(workload, layout, trainer),
    )
    return max(
        (step.on(index, stages[index]) for index in _contenders(stages, layout.splits_backward)),
        key=lambda each: each.total,
    )


@lru_cache(maxsize=1024)
def _contenders(stages: tuple[tuple[StageSizes, ...], ...], late_weights: bool) -> list[int]:
    """Of the ranks with the same numbers of layers, the first has most in flight, and the last most put off."""
    first: dict[tuple[int, int], int] = {}
    last = {}
    for index, own in enumerate(stages[1:-1], 1):
        layers = sum(stage.layers(False) for stage in own), sum(stage.layers(True) for stage in own)
        first.setdefault(layers, index)
        last[layers] = index
    return sorted({0, len(stages) - 1, *first.values(), *(last.values() if late_weights else ())})


class _Sizes(NamedTuple):
    """A stage's elements, and then the bytes that one micro-batch leaves in it."""

    size: int
    whole: int
    shard: int
    kept: int
    offloaded: int
    waiting: int


class _Step:
    def __init__(self, rank: Rank, layout: Layout, rounds: int, trainer: Trainer, optimizer_states: float) -> None:
        self.optimizer_states = optimizer_states
        self.rank, self.layout, self.rounds, self.trainer = rank, layout, rounds, trainer
        self._known: dict[StageSizes, _Sizes] = {}
        self._passes: dict[tuple[StageSizes, bool], int] = {}

    def on(self, index: int, stages: tuple[StageSizes, ...]) -> Memory:
        rank, placed = self.rank, self.rank.placed
        number, master, summed = rank.widths
        sizes = [self._sizes(stage) for stage in stages]
        size, shard = sum(each.size for each in sizes), sum(each.shard for each in sizes)
        if rank.flat:
            parameters = number * placed.parameters.at_rest.held(size, shard)
            gradients = summed * placed.gradients.at_rest.held(size, shard)
            # Beside weights of a lower precision, the master weights count as optimizer state.
            tensors = self.optimizer_states + 1 if number < master else self.optimizer_states
            optimizer = round(tensors * master * placed.optimizer.at_rest.held(size, shard))
            lasting = parameters + gradients + optimizer + self._placeholders(stages)
        else:
            parameters = master * placed.parameters.at_rest.held(size, shard)
            optimizer = round(self.optimizer_states * master * placed.optimizer.at_rest.held(size, shard))
            gradients = summed * placed.gradients.at_rest.held(size, shard)
            lasting = parameters + optimizer
            if placed.parameters.in_step is Mode.REPLICATED:
                parameters += number * sum(sorted(each.whole for each in sizes)[-GATHERED_STAGES:])
            if placed.gradients.in_step is Mode.REPLICATED and self.rounds > 1:
                gradients = summed * size
        if self.layout.pp == 1 and not rank.flat:
            peak, saved, offloaded = self._accumulating(stages[0], sizes[0], gradients), *sizes[0][3:5]
        else:
            peak, saved, offloaded = self._pipelined(index, stages, sizes)
        total = left = lasting + peak
        parts = []
        for part in (optimizer, parameters, gradients, saved):
            parts.append(min(part, left))
            left -= parts[-1]
        states = ((placed.parameters, 1), (placed.gradients, 1), (placed.optimizer, self.optimizer_states))
        offloaded += round(master * shard * sum(count for state, count in states if state.at_rest is Mode.OFFLOADED))
        snapshot = round((1 + self.optimizer_states) * master * shard)
        return Memory(parts[1], parts[2], parts[0], parts[3], left, total, offloaded, index, snapshot)

    def _accumulating(self, stage: StageSizes, sizes: _Sizes, gradients: int) -> int:
        """The peak without a pipeline. A micro-batch in the middle of the step stands for all that are there."""
        placed, rounds = self.rank.placed, self.rounds
        regathers = placed.parameters.in_step is Mode.GATHERED
        reduces = placed.gradients.in_step is Mode.SHARDED
        peak = 0
        for first, last in [(True, True)] if rounds == 1 else [(rounds == 2, False), (False, True)]:
            turn = Turn(first, last, regathers or first, reduces or last, regathers or last)
            before = 0 if first else gradients + (0 if regathers else sizes.whole * self.rank.widths.compute)
            peak = max(peak, before + PeakMemoryTracker(self.rank, stage, turn).run().peak)
        return peak

    def _pipelined(self, index: int, stages: tuple[StageSizes, ...], sizes: list[_Sizes]) -> tuple[int, int, int]:
        """The peak, and the most that is saved on the device and on the host."""
        rank, layout, rounds = self.rank, self.layout, self.rounds
        number, _, summed = (0, 0, 0) if rank.flat else rank.widths
        hidden = rank.activations.hidden
        size, whole, _, kept, offloaded, waiting = zip(*sizes, strict=True)
        steady = number * sum(sorted(whole)[-GATHERED_STAGES:])
        outputs, inputs = (
            [hidden * stage.streams[1] * (not stage.last) for stage in stages],
            [hidden * stage.streams[0] * (not stage.first) for stage in stages],
        )
        # PyTorch has a buffer for every message of the step, and most of its schedules keep what they have sent.
        receives = self.trainer.torch_pipelining and layout.pp > 1
        keeps_sent = receives and layout.schedule != "1f1b"
        if receives:
            steady += rounds * (sum(outputs) + sum(inputs))
            if rank.placed.activations.at_rest is not Mode.OFFLOADED:
                kept = tuple(map(sub, kept, inputs))
            if not keeps_sent:
                kept = tuple(map(sum, zip(kept, outputs, strict=True)))
        peak = saved = on_host = 0
        for at, forwards, backwards, put_off in fullest_moments(layout.schedule, layout.pp, len(stages), rounds, index):
            held, weighed = list(map(sub, forwards, backwards)), list(map(sub, backwards, put_off))
            alive = sum(map(mul, held, kept)) + sum(map(mul, put_off, waiting))
            saved, on_host = max(saved, alive), max(on_host, sum(map(mul, held, offloaded)))
            if keeps_sent:
                alive += sum(map(mul, forwards, outputs)) + sum(map(mul, backwards, inputs))
            alive += summed * sum(map(mul, size, map(bool, weighed)))
            peak = max(peak, alive + self._pass(stages[at], first=not weighed[at]))
        if not rank.flat:
            level = summed * sum(size) + (rounds * (sum(outputs) + sum(inputs)) if keeps_sent else 0)
            for stage in reversed(stages):
                ledger = PeakMemoryTracker(rank, stage, Turn(first=False, last=True)).reduce_all()
                peak, level = max(peak, level + ledger.peak), level + ledger.level
        return steady + peak, saved, on_host

    def _pass(self, stage: StageSizes, first: bool) -> int:
        """How far one micro-batch's passes rise above the level between them."""
        if (stage, first) not in self._passes:
            ledger = PeakMemoryTracker(self.rank, stage, Turn(first, last=False)).run()
            self._passes[stage, first] = ledger.peak - ledger.kept
        return self._passes[stage, first]

    def _sizes(self, stage: StageSizes) -> _Sizes:
        if stage not in self._known:
            rank, made = self.rank, self.rank.activations
            size = whole = shard = saved = waiting = 0
            for group, count in stage_groups(stage, rank.units):
                size += count * group.size
                whole += count * group.spread.whole
                shard += count * group.spread.shard
            for sparse, count in stage.runs:
                saved += count * rank.kept(sparse)
                waiting += count * sum(trace.waiting for trace in rank.traces(sparse))
            offloaded = saved if rank.placed.activations.at_rest is Mode.OFFLOADED else 0
            kept = saved - offloaded + made.masks + (made.loss.saved if stage.last else 0)
            self._known[stage] = _Sizes(size, whole, shard, kept, offloaded, waiting)
        return self._known[stage]

    def _placeholders(self, stages: tuple[StageSizes, ...]) -> int:
        if not self.trainer.placeholder_gradients:
            return 0
        kinds = {sparse for stage in stages for sparse, _ in stage.runs}
        return self.rank.widths.compute * sum(
            (self.rank.units.sparse if sparse else self.rank.units.dense)[0].size for sparse in kinds
        )
