"""What a pipeline rank has in flight as its schedule runs, in the order that `torch.distributed.pipelining` uses.

GPipe, 1F1B, interleaved and zero-bubble are one pattern: some forward passes, then forward and backward passes in turn,
moving to the rank's next stage after each round of micro-batches.
"""

from functools import lru_cache
from typing import NamedTuple

from phalanx.spec.layout.layout import Schedule

GATHERED_STAGES = 3
"""PyTorch keeps the weights of only the next so many stages of a rank gathered."""


class Moment(NamedTuple):
    """The start of a backward pass. Tuples have an entry for each of the rank's stages."""

    stage: int
    forwards: tuple[int, ...]
    backwards: tuple[int, ...]
    """Passes finished so far."""
    waiting: tuple[int, ...]
    """Finished backward passes whose weight gradients are still to be computed."""


class _Order(NamedTuple):
    stages: int
    rounds: int
    round: int
    warm_up: int
    delay: int

    def forward_stage(self, turn: int) -> int:
        return turn // self.round % self.stages

    def backward_stage(self, turn: int) -> int:
        return self.stages - 1 - self.forward_stage(turn)

    def counts(self, turns: int) -> tuple[int, ...]:
        laps, rest = divmod(max(min(turns, self.stages * self.rounds), 0), self.stages * self.round)
        whole, part = divmod(rest, self.round)
        done = laps * self.round
        return (*[done + self.round] * whole, done + part, *[done] * (self.stages - whole - 1))


def _order(schedule: Schedule, pp: int, stages: int, rounds: int, rank: int) -> _Order:
    later = pp - 1 - rank
    if schedule in ("gpipe", "1f1b") or pp == 1:
        return _Order(1, rounds, rounds, rounds if schedule == "gpipe" and pp > 1 else later, 0)
    size = rounds // max(rounds // pp, 1)
    warm_up = (stages - 1) * size + later * (2 if schedule == "interleaved" else 1)
    return _Order(stages, rounds, size, min(warm_up, stages * rounds), rank if schedule == "zero-bubble" else 0)


@lru_cache(maxsize=8192)
def fullest_moments(schedule: Schedule, pp: int, stages: int, rounds: int, rank: int) -> tuple[Moment, ...]:
    """The moments at which memory can peak: where the rank turns from one stage to another, late in the step."""
    if schedule == "dualpipe" and pp > 1:
        return _dualpipe_moments(pp, rounds, rank)
    order = _order(schedule, pp, stages, rounds, rank)
    total, lap = stages * rounds, stages * order.round
    last_full = max(total - order.warm_up - 1, 0)
    turns = {last_full, last_full + 1, order.delay, order.delay + 1, total - 1}
    if stages > 1:
        turns.update(range(last_full, last_full - lap, -order.round))
        start = max(last_full - lap, 0) // order.round * order.round
        turns.update(range(start, max(last_full, lap) + order.round, order.round))
        turns.update(range(order.delay + 1, lap, order.round) if last_full < lap else ())
    moments = []
    for turn in sorted(turn for turn in turns if 0 <= turn < total):
        backwards, weighed = order.counts(turn)[::-1], order.counts(turn - order.delay)[::-1]
        waiting = tuple(map(int.__sub__, backwards, weighed))
        moments.append(Moment(order.backward_stage(turn), order.counts(turn + order.warm_up + 1), backwards, waiting))
    return tuple(moments)


def _dualpipe_moments(pp: int, rounds: int, rank: int) -> tuple[Moment, ...]:
    """Three around the end of the steady state, and the end of the stretch in which weight gradients are put off."""
    down, up, later = 2 * pp - rank, rank + 1, pp - rank - 1
    steady = rounds - later
    moments = [
        Moment(1, (rounds, steady - 1), (rounds - down, steady - 1 - up), (0, 0)),
        Moment(0, (rounds, steady), (rounds - down, steady - up), (0, 0)),
        Moment(0, (rounds, min(steady + 1, rounds)), (rounds - down + 1, steady - up + 1), (0, 0)),
        Moment(1, (rounds, rounds), (steady - up, rounds - up), (0, 0)),
        Moment(0, (rounds, rounds), (steady - 1, rounds), (rank // 2, (rank + 1) // 2)),
    ]
    return tuple(moment for moment in moments if min(moment.backwards) >= 0)


@lru_cache(maxsize=8192)
def stage_gathers(schedule: Schedule, pp: int, stages: int, rounds: int, rank: int) -> tuple[int, ...]:
    """How often each of a rank's stages has its weights gathered in a step."""
    if stages <= GATHERED_STAGES:
        return (1,) * stages
    order = _order(schedule, pp, stages, rounds, rank)
    laps, enough = rounds // order.round, 4
    if laps <= enough:
        return _count_gathers(order)
    # Every further lap of the steady state adds as many as the one before.
    fewer, more = (_count_gathers(order._replace(rounds=n * order.round)) for n in (enough - 1, enough))
    return tuple(b + (b - a) * (laps - enough) for a, b in zip(fewer, more, strict=True))


def _count_gathers(order: _Order) -> tuple[int, ...]:
    """Keeping the next few stages is, with time reversed, keeping the few that were used last."""
    total, uses = order.stages * order.rounds, []
    for turn in range(-order.warm_up, total + order.delay):
        uses += [order.forward_stage(turn + order.warm_up)] if turn + order.warm_up < total else []
        uses += [order.backward_stage(each) for each in (turn, turn - order.delay) if 0 <= each < total]
    kept: list[int] = []
    gathers = [0] * order.stages
    for stage in reversed(uses):
        gathers[stage] += stage not in kept
        kept = [stage, *(each for each in kept if each != stage)][:GATHERED_STAGES]
    return tuple(gathers)
