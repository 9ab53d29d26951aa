"""Counts the micro-batches that a pipeline rank has in flight, in the order that `torch.distributed.pipelining` runs
them.

GPipe, 1F1B, interleaved and zero-bubble follow one pattern: a warm-up of forward passes, and then forward and backward
passes in alternation. A rank moves to its next stage (Megatron's model chunk) after each group of micro-batches.
"""

from functools import lru_cache
from typing import NamedTuple

from phalanx.spec.layout.layout import PipelineSchedule

GATHERED_STAGES = 3
"""PyTorch keeps the weights of only the next so many stages of a rank gathered."""


class InFlight(NamedTuple):
    """A rank's progress at the start of a backward pass. The tuples have an entry for each of its stages."""

    stage: int
    """Holds the stage whose backward pass starts."""
    forwards: tuple[int, ...]
    """Holds the forward passes that have finished."""
    backwards: tuple[int, ...]
    """Holds the backward passes that have finished."""
    deferred: tuple[int, ...]
    """Holds the finished backward passes whose weight gradients are still to be computed."""


class _PassOrder(NamedTuple):
    """The order of one rank's passes. Its forward passes are numbered from 0 over all stages, and so are the others."""

    stages: int
    num_micro_batches: int
    group_size: int
    """Holds the number of micro-batches that go through one stage before the rank moves to the next."""
    warm_up: int
    weight_grad_delay: int
    """Holds the number of backward passes by which a weight gradient is deferred."""

    @property
    def passes(self) -> int:
        return self.stages * self.num_micro_batches

    @property
    def cycle(self) -> int:
        """Returns the number of passes that take a group through all of the rank's stages."""
        return self.stages * self.group_size

    def forward_stage(self, index: int) -> int:
        return index // self.group_size % self.stages

    def backward_stage(self, index: int) -> int:
        return self.stages - 1 - self.forward_stage(index)

    def forwards_by_stage(self, passes: int) -> tuple[int, ...]:
        """Returns how the first so many forward passes divide among the stages."""
        cycles, rest = divmod(max(min(passes, self.passes), 0), self.cycle)
        stages_ahead, part = divmod(rest, self.group_size)
        done = cycles * self.group_size
        return (done + self.group_size,) * stages_ahead + (done + part,) + (done,) * (self.stages - stages_ahead - 1)

    def backwards_by_stage(self, passes: int) -> tuple[int, ...]:
        return self.forwards_by_stage(passes)[::-1]


@lru_cache(maxsize=8192)
def peak_candidates(
    schedule: PipelineSchedule, pp: int, stages: int, num_micro_batches: int, rank: int
) -> tuple[InFlight, ...]:
    """Returns the moments at which memory can peak: where the rank moves from one stage to another, late
    in the step.
    """
    if schedule == "dualpipe" and pp > 1:
        return _dualpipe_candidates(pp, num_micro_batches, rank)
    order = _pass_order(schedule, pp, stages, num_micro_batches, rank)
    delay, cycle, group = order.weight_grad_delay, order.cycle, order.group_size
    # This backward pass follows the rank's last forward pass, and so ends the steady state.
    last_full = max(order.passes - order.warm_up - 1, 0)
    indices = {last_full, last_full + 1, delay, delay + 1, order.passes - 1}
    if stages > 1:
        indices.update(range(last_full, last_full - cycle, -group))
        start = max(last_full - cycle, 0) // group * group
        indices.update(range(start, max(last_full, cycle) + group, group))
        if last_full < cycle:
            indices.update(range(delay + 1, cycle, group))
    candidates = []
    for index in sorted(index for index in indices if 0 <= index < order.passes):
        forwards = order.forwards_by_stage(index + order.warm_up + 1)
        backwards = order.backwards_by_stage(index)
        weight_grads = order.backwards_by_stage(index - delay)
        deferred = tuple(started - done for started, done in zip(backwards, weight_grads, strict=True))
        candidates.append(InFlight(order.backward_stage(index), forwards, backwards, deferred))
    return tuple(candidates)


@lru_cache(maxsize=8192)
def stage_gathers(
    schedule: PipelineSchedule, pp: int, stages: int, num_micro_batches: int, rank: int
) -> tuple[int, ...]:
    """Returns how often each of a rank's stages has its weights all-gathered in a step."""
    if stages <= GATHERED_STAGES:
        return (1,) * stages
    order = _pass_order(schedule, pp, stages, num_micro_batches, rank)
    cycles, simulated = num_micro_batches // order.group_size, 4
    if cycles <= simulated:
        return _count_gathers(order)
    # Every further cycle of the steady state adds as many as the one before.
    shorter = _count_gathers(order._replace(num_micro_batches=(simulated - 1) * order.group_size))
    longer = _count_gathers(order._replace(num_micro_batches=simulated * order.group_size))
    return tuple(more + (more - fewer) * (cycles - simulated) for fewer, more in zip(shorter, longer, strict=True))


def _pass_order(schedule: PipelineSchedule, pp: int, stages: int, num_micro_batches: int, rank: int) -> _PassOrder:
    later_ranks = pp - 1 - rank
    if schedule in ("gpipe", "1f1b") or pp == 1:
        warm_up = num_micro_batches if schedule == "gpipe" and pp > 1 else later_ranks
        return _PassOrder(1, num_micro_batches, num_micro_batches, warm_up, weight_grad_delay=0)
    group_size = num_micro_batches // max(num_micro_batches // pp, 1)
    warm_up = (stages - 1) * group_size + later_ranks * (2 if schedule == "interleaved" else 1)
    delay = rank if schedule == "zero-bubble" else 0
    return _PassOrder(stages, num_micro_batches, group_size, min(warm_up, stages * num_micro_batches), delay)


def _dualpipe_candidates(pp: int, num_micro_batches: int, rank: int) -> tuple[InFlight, ...]:
    """Returns three moments around the end of the steady state, and two around the stretch that defers weight
    gradients.

    A rank has one stage on the way down the V, and one on the way up.
    """
    total = num_micro_batches
    in_flight_down, in_flight_up = 2 * pp - rank, rank + 1
    steady = total - (pp - rank - 1)
    done_down, done_up = total - in_flight_down, steady - in_flight_up
    candidates = [
        InFlight(1, forwards=(total, steady - 1), backwards=(done_down, done_up - 1), deferred=(0, 0)),
        InFlight(0, forwards=(total, steady), backwards=(done_down, done_up), deferred=(0, 0)),
        InFlight(0, forwards=(total, min(steady + 1, total)), backwards=(done_down + 1, done_up + 1), deferred=(0, 0)),
        InFlight(1, forwards=(total, total), backwards=(done_up, total - in_flight_up), deferred=(0, 0)),
        InFlight(0, forwards=(total, total), backwards=(steady - 1, total), deferred=(rank // 2, (rank + 1) // 2)),
    ]
    return tuple(each for each in candidates if min(each.backwards) >= 0)


def _count_gathers(order: _PassOrder) -> tuple[int, ...]:
    """Counts the all-gathers of each stage. Keeping the next few stages gathered is, with time reversed, a
    least-recently-used cache.
    """
    uses = []
    for index in range(-order.warm_up, order.passes + order.weight_grad_delay):
        if index + order.warm_up < order.passes:
            uses.append(order.forward_stage(index + order.warm_up))
        for backward in (index, index - order.weight_grad_delay):
            if 0 <= backward < order.passes:
                uses.append(order.backward_stage(backward))
    gathered: list[int] = []
    gathers = [0] * order.stages
    for stage in reversed(uses):
        if stage in gathered:
            gathered.remove(stage)
        else:
            gathers[stage] += 1
        gathered = [stage, *gathered][:GATHERED_STAGES]
    return tuple(gathers)
