import random
from types import SimpleNamespace

import pytest
from torch.distributed import pipelining

from phalanx.plan.time import schedules
from phalanx.plan.time.schedules import (
    StageSeconds,
    finish_times,
    forward_only_length,
    lower_bounds,
    rank_actions,
    simulate,
)
from phalanx.spec.layout.layout import Layout

SCHEDULES = [("gpipe", 1), ("1f1b", 1), ("interleaved", 3), ("zero-bubble", 1), ("zero-bubble", 2), ("dualpipe", 2)]


@pytest.mark.parametrize("pp", [2, 4, 7])
@pytest.mark.parametrize("multiple", [2, 9])
@pytest.mark.parametrize(
    ("schedule", "chunks", "idle"),
    [
        ("gpipe", 1, lambda p, f, b, w: (p - 1) * (f + b)),
        ("1f1b", 1, lambda p, f, b, w: (p - 1) * (f + b)),
        ("interleaved", 3, lambda p, f, b, w: (p - 1) * (f + b) / 3),
        ("zero-bubble", 1, lambda p, f, b, w: (p - 1) * (f + b - 2 * w)),
        # DualPipe's formula, on twice as many stages of half the size, with F&B = F + B.
        ("dualpipe", 2, lambda p, f, b, w: (p - 1) * (f + b + b - 3 * w) / 2),
    ],
)
def test_equal_stages_idle_as_published(schedule, chunks, idle, pp, multiple):
    layout = Layout(pp=pp, schedule=schedule, chunks=chunks)
    stages = [StageSeconds(1 / chunks, 1 / chunks, 1 / chunks)] * layout.stages
    measured = max(finish_times(layout, multiple * pp, stages, 0)) - 3 * multiple * pp
    if schedule == "dualpipe":  # its formula is for pairs that hand on only when both halves are done
        assert (pp - 1) / 2 - 1e-9 <= measured <= idle(pp, 1, 2, 1) + 1e-9
    else:
        assert measured == pytest.approx(idle(pp, 1, 2, 1))


@pytest.mark.parametrize(("pp", "num_micro_batches"), [(2, 4), (3, 8), (4, 10), (5, 15)])
@pytest.mark.parametrize(
    ("schedule", "chunks", "theirs"),
    [
        ("interleaved", 3, pipelining.ScheduleInterleaved1F1B),
        ("zero-bubble", 1, pipelining.ScheduleInterleavedZeroBubble),
        ("zero-bubble", 2, pipelining.ScheduleInterleavedZeroBubble),
        ("dualpipe", 2, pipelining.ScheduleDualPipeV),
    ],
)
def test_the_order_is_pytorchs(schedule, chunks, theirs, pp, num_micro_batches):
    kinds = {"F": schedules.FORWARD, "I": schedules.INPUT_GRAD, "W": schedules.WEIGHT_GRAD, "B": schedules.BACKWARD}
    sizes = SimpleNamespace(
        pp_group_size=pp,
        n_local_stages=chunks,
        _n_microbatches=num_micro_batches,
        microbatches_per_round=num_micro_batches // (num_micro_batches // pp),
    )
    for rank in range(pp):
        actions = filter(None, theirs._calculate_single_rank_operations(sizes, rank))
        halves = [half for action in actions for half in action.sub_actions or [action]]
        expected = [(kinds[half.computation_type.value], half.stage_index) for half in halves]
        assert rank_actions(schedule, pp, chunks, num_micro_batches, rank) == expected


@pytest.mark.parametrize(("schedule", "chunks"), SCHEDULES)
def test_the_steady_state_stands_for_the_whole_step(schedule, chunks):
    generator = random.Random(0)
    for pp in (2, 3, 8):
        layout = Layout(pp=pp, schedule=schedule, chunks=chunks)
        sizes = [generator.uniform(0.5, 1.5) for _ in range(layout.stages)]
        stages = [StageSeconds(size, 1.2 * size, 0.9 * size) for size in sizes]
        whole = max(simulate(layout, 24 * pp, stages, 0.2))
        assert max(finish_times(layout, 24 * pp, stages, 0.2)) == pytest.approx(whole, rel=0.015)
        assert max(fixed + 24 * pp * each for fixed, each in lower_bounds(layout, stages)) <= whole


def test_one_slow_stage_sets_the_pace():
    stages = [StageSeconds(1, 1, 1)] * 3 + [StageSeconds(2, 2, 2)]
    assert max(finish_times(Layout(pp=4), 100, stages, 0)) == pytest.approx(100 * 6 + 3 * 3)


@pytest.mark.parametrize(("chunks", "num_micro_batches"), [(1, 4), (1, 11), (3, 4), (3, 20)])
def test_a_forward_only_pass_goes_at_the_busiest_ranks_pace(chunks, num_micro_batches):
    layout = Layout(pp=4, schedule="interleaved" if chunks > 1 else "1f1b", chunks=chunks)
    ticks = [
        max(sum(0 <= tick - stage < num_micro_batches for stage in layout.stages_of(rank)) for rank in range(4))
        for tick in range(num_micro_batches + layout.stages - 1)
    ]
    assert forward_only_length(layout, num_micro_batches) == pytest.approx(sum(ticks) / chunks)
