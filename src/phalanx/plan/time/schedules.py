"""Pipeline schedules, simulated: each rank takes its actions in PyTorch's order, as soon as their inputs arrive."""

from collections import deque
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from phalanx.spec.layout.layout import Layout, Schedule

FORWARD, INPUT_GRAD, WEIGHT_GRAD, BACKWARD = range(4)
Action = tuple[int, int]
"""A kind and a stage. Every stage meets the micro-batches in order, so they need no number."""


class ScheduledAction(NamedTuple):
    rank: int
    stage: int
    kind: int
    awaited: int


class StageSeconds(NamedTuple):
    """For one micro-batch."""

    forward: float
    input_grad: float
    weight_grad: float


def finish_times(layout: Layout, rounds: int, stages: Sequence[StageSeconds], hop: float) -> list[float]:
    """When each pipeline rank is done, if a send takes `hop`.

    Once the pipeline is full every further micro-batch adds the same time, so long steps are not played out.
    """
    turn = layout.pp * max(1, 8 // layout.pp)
    if rounds <= 4 * turn:
        return simulate(layout, rounds, stages, hop)
    shorter, longer = simulate(layout, 2 * turn, stages, hop), simulate(layout, 3 * turn, stages, hop)
    busiest = max(sum(sum(stages[stage]) for stage in layout.stages_of(rank)) for rank in range(layout.pp))
    period = max((max(longer) - max(shorter)) / turn, busiest)
    return [end + (rounds - 3 * turn) * period for end in longer]


def simulate(layout: Layout, rounds: int, stages: Sequence[StageSeconds], hop: float) -> list[float]:
    seconds = [(*stage, stage.input_grad + stage.weight_grad) for stage in stages]
    ends, free = [0.0], [0.0] * layout.pp
    for rank, stage, kind, awaited in execution_order(layout.schedule, layout.pp, layout.stages_per_rank, rounds):
        start = free[rank]
        if awaited and (arrival := ends[awaited] + hop) > start:
            start = arrival
        free[rank] = end = start + seconds[stage][kind]
        ends.append(end)
    return free


def least_finish(layout: Layout, stages: Sequence[StageSeconds]) -> list[tuple[float, float]]:
    """Lines (fixed, each round) that no schedule gets under: a rank must wait for its first input, then do its work."""
    lines, lead = [], 0.0
    for rank in range(layout.pp):
        lines.append((lead, sum(sum(stages[stage]) for stage in layout.stages_of(rank))))
        # Without late weight gradients a rank's last action must still travel back to the first stage.
        lead += stages[rank].forward if layout.splits_backward else sum(stages[rank])
    return lines


def lockstep_turns(layout: Layout, rounds: int) -> float:
    """A forward-only trip, in units of the time that a rank takes for one micro-batch on all its stages."""
    widest = min(rounds, layout.stages)
    ramp = sum(-(-busy // layout.pp) for busy in range(1, widest))
    level = (rounds + layout.stages - 1 - 2 * (widest - 1)) * -(-widest // layout.pp)
    return (2 * ramp + level) / layout.stages_per_rank


def rank_actions(schedule: Schedule, pp: int, chunks: int, rounds: int, rank: int) -> list[Action]:
    if schedule == "dualpipe":
        return _dualpipe(pp, rounds, rank)
    group = rounds // max(1, rounds // pp) if chunks > 1 else 1
    visits = [turn // group % chunks for turn in range(rounds * chunks)]
    forwards = [(FORWARD, chunk * pp + rank) for chunk in visits]
    back = [(chunks - 1 - chunk) * pp + rank for chunk in visits]
    behind = pp - 1 - rank
    ahead = len(visits) if schedule == "gpipe" else (chunks - 1) * group + behind * (1 + (schedule == "interleaved"))
    actions, weights_done = forwards[:ahead], 0
    for turn, stage in enumerate(back):
        actions += forwards[ahead + turn : ahead + turn + 1]
        actions.append((INPUT_GRAD if schedule == "zero-bubble" else BACKWARD, stage))
        if schedule == "zero-bubble" and turn >= rank:
            actions.append((WEIGHT_GRAD, back[weights_done]))
            weights_done += 1
    return actions + [(WEIGHT_GRAD, stage) for stage in back[weights_done:] if schedule == "zero-bubble"]


def _dualpipe(pp: int, rounds: int, rank: int) -> list[Action]:
    """DeepSeek's DualPipeV. PyTorch runs the two halves of an overlapped pair one after the other."""
    down, up, behind = rank, 2 * pp - 1 - rank, pp - 1 - rank
    actions = [(FORWARD, down)] * (2 * behind) + [(FORWARD, down), (FORWARD, up)] * (rank + 1)
    actions += [(INPUT_GRAD, up), (WEIGHT_GRAD, up), (FORWARD, up)] * behind
    actions += [(FORWARD, down), (BACKWARD, up), (FORWARD, up), (BACKWARD, down)] * (rounds - 2 * pp + rank + 1)
    actions += [(BACKWARD, up), (FORWARD, up), (BACKWARD, down)] * behind
    last = [up, down] * (rank + 1)
    late = deque(last[rank + 1 :])
    actions += [(BACKWARD, stage) for stage in last[: rank + 1]] + [(INPUT_GRAD, stage) for stage in late]
    for _ in range(behind):
        actions += [(WEIGHT_GRAD, late.popleft()), (INPUT_GRAD, down)]
        late.append(down)
    return actions + [(WEIGHT_GRAD, stage) for stage in late]


@lru_cache(maxsize=256)
def execution_order(schedule: Schedule, pp: int, chunks: int, rounds: int) -> list[ScheduledAction]:
    """All ranks' actions, each after what it waits for: its rank, its cost, and the sender's number (0 for none)."""
    layout = Layout(pp=pp, schedule=schedule, chunks=chunks)
    rank_of = {stage: rank for rank in range(pp) for stage in layout.stages_of(rank)}
    waiting = [deque(rank_actions(schedule, pp, chunks, rounds, rank)) for rank in range(pp)]
    sent: dict[tuple[int, int], deque[int]] = {(stage, way): deque() for stage in rank_of for way in (1, -1)}
    program: list[ScheduledAction] = []
    woken = [0]
    while woken:
        rank = woken.pop()
        actions = waiting[rank]
        while actions:
            kind, stage = actions[0]
            way, awaited = 1 if kind == FORWARD else -1, 0
            if kind != WEIGHT_GRAD:
                if rank_of.get(stage - way, rank) != rank:
                    if not sent[stage - way, way]:
                        break
                    awaited = sent[stage - way, way].popleft()
                if (receiver := rank_of.get(stage + way, rank)) != rank:
                    sent[stage, way].append(len(program) + 1)
                    woken.append(receiver)
            program.append(ScheduledAction(rank, stage, kind, awaited))
            actions.popleft()
    assert not any(waiting), f"{schedule} cannot run {rounds} micro-batches on {pp} ranks"
    return program
