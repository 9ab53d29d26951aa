"""The diagnosis, on records made by playing each rank's list of calls until nobody can move."""

import sys
from collections import Counter
from dataclasses import dataclass, replace
from itertools import product

import pytest

from phalanx.health.flight_recorder import CollectiveCall, FlightRecord
from phalanx.health.hangs import diagnose, find_mismatch

STUCK = "stuck"


@dataclass(frozen=True)
class Step:
    channel: str
    ranks: range
    operation: str
    site: str
    payload: str = "8 x float32"


def message(operation, source, target):
    ranks = range(min(source, target), max(source, target) + 1, abs(source - target))
    return Step(f"rank {source} to rank {target}", ranks, operation, f"{operation} in pipeline")


def program(rank, pp, dp, tp):
    """Two training steps of a rank, with tensor ranks innermost."""
    stage, width = rank // (dp * tp), dp * tp
    tensor, data = (
        range(rank - rank % tp, rank - rank % tp + tp),
        range(stage * width + rank % tp, (stage + 1) * width, tp),
    )
    layer = [Step(f"dp {data[0]}", data, "all_gather", "weights"), Step(f"tp {tensor[0]}", tensor, "all_reduce", "mlp")]
    before = [rank - width] if stage > 0 else []
    after = [rank + width] if stage < pp - 1 else []
    forward = [*(message("recv", each, rank) for each in before), *layer, *(message("send", rank, e) for e in after)]
    backward = [*(message("recv", each, rank) for each in after), *layer, *(message("send", rank, e) for e in before)]
    return [*forward, *backward, Step("world", range(pp * width), "all_reduce", "norm")] * 2


def programs(pp=2, dp=3, tp=4):
    return [program(rank, pp, dp, tp) for rank in range(pp * dp * tp)]


def fly(all_steps, dead=None, ahead=0):
    """A call ends when all its members are in it alike. `ahead`: the host has queued this many more on a device."""
    at, done = [0] * len(all_steps), Counter()

    def key(rank):
        step = all_steps[rank][at[rank]] if at[rank] < len(all_steps[rank]) else STUCK
        return step != STUCK and (step.channel, step.payload, step.operation.replace("recv", "send"))

    while True:
        here = Counter(map(key, range(len(at))))
        keys = [key(rank) for rank in range(len(at))]
        moving = [r for r, each in enumerate(keys) if each and here[each] == len(all_steps[r][at[r]].ranks)]
        if not (moving := [rank for rank in moving if (keys[rank][0], done[keys[rank][0]] + 1) != dead]):
            return [flight_of(rank, steps, at[rank], ahead) for rank, steps in enumerate(all_steps)]
        done.update({keys[rank][0] for rank in moving})
        for rank in moving:
            at[rank] += 1


def flight_of(rank, steps, at, ahead):
    issued, calls = Counter(), []
    for index, step in enumerate(steps[: at + 1 + ahead]):
        if step == STUCK:
            break
        issued[step.channel] += 1
        members, number = (step.ranks.start, step.ranks.stop, step.ranks.step), issued[step.channel]
        calls.append(
            CollectiveCall(step.channel, members, number, step.operation, step.payload, step.site, index >= at)
        )
    return FlightRecord(rank, "training", False, f"stack of {rank}", dict(issued), tuple(calls))


@pytest.mark.parametrize("ahead", [0, 5])
def test_any_rank_stuck_anywhere_is_named_behind_its_victims(ahead):
    for rank, at in product(range(12), range(14)):
        steps = programs(3, 2, 2)
        steps[rank].insert(at, STUCK)
        found = diagnose(fly(steps, ahead=ahead))
        assert (found.kind, found.rank) == ("stuck", rank), (at, found)
        assert found.evidence.endswith(f"stack of {rank}") and "waits for it to join" in found.evidence


def test_a_rank_frozen_inside_a_collective_is_not_taken_for_a_dead_link():
    records = fly(programs(), dead=("tp 16", 2))
    records[17] = replace(records[17], frozen=True)
    found = diagnose(records)
    assert (found.kind, found.rank) == ("frozen", 17)
    assert "all_reduce of 8 x float32 (call 2 on tp 16, from mlp)" in found.evidence


@pytest.mark.parametrize("ahead", [0, 5])
@pytest.mark.parametrize("dead", [("tp 16", 2), ("dp 13", 3), ("rank 5 to rank 17", 1), ("rank 17 to rank 5", 2)])
def test_a_dead_link_is_found_in_the_right_call(dead, ahead):
    found = diagnose(fly(programs(), dead, ahead))
    assert (found.kind, found.rank) == ("link", None)
    assert f"call {dead[1]} on {dead[0]}," in found.evidence


@pytest.mark.parametrize("ahead", [0, 5])
@pytest.mark.parametrize("change", [{"operation": "broadcast"}, {"payload": "9 x float32"}, {"payload": "8 x int64"}])
def test_the_rank_that_made_another_call_is_named(change, ahead):
    steps = programs()
    steps[18][2] = replace(steps[18][2], **change)
    found = diagnose(fly(steps, ahead=ahead))
    assert (found.kind, found.rank) == ("mismatch", 18)
    assert next(iter(change.values())) in found.evidence and "ranks 16, 17, 19 made all_reduce" in found.evidence


def test_a_send_of_the_wrong_size_is_a_mismatch_that_blames_neither_end():
    steps = programs()
    steps[5][2] = replace(steps[5][2], payload="9 x float32")
    found = diagnose(fly(steps))
    assert (found.kind, found.rank) == ("mismatch", None)
    assert "send of 9 x float32" in found.evidence and "recv of 8 x float32" in found.evidence


@pytest.mark.parametrize("ahead", [0, 5])
@pytest.mark.parametrize("rank", range(12))
def test_two_calls_in_the_wrong_order_are_a_mismatch_and_no_dead_link(rank, ahead):
    tensor = range(rank - rank % 4, rank - rank % 4 + 4)
    steps = programs()
    for each in tensor:
        steps[each].insert(2, Step("extra", tensor, "all_gather", "router"))
    steps[rank][1:3] = steps[rank][2:0:-1]
    found = diagnose(fly(steps, ahead=ahead))
    assert (found.kind, found.rank) == ("mismatch", rank)
    assert all(word in found.evidence for word in ("order", "router", "mlp", f"stack of {rank}"))


def test_a_rank_that_has_left_is_named():
    steps = programs()
    steps[7].insert(3, STUCK)
    found = diagnose([record for record in fly(steps) if record.rank != 7])
    assert (found.kind, found.rank) == ("stuck", 7)


def test_outside_any_call_the_odd_stack_is_named():
    records = [FlightRecord(rank, "starting", False, "in connect", {}, ()) for rank in range(4)]
    assert diagnose(records).rank is None
    assert diagnose([*records[:3], replace(records[3], stack="in import")]).rank == 3
    assert diagnose(records[:1]).rank == 0
    assert diagnose([]).rank is None


def test_healthy_calls_are_no_mismatch():
    assert find_mismatch(fly(programs(), dead=("world", 1))) is None


@pytest.mark.parametrize("wrong", ["stuck", "link"])
def test_the_work_is_linear_up_to_16384_ranks(wrong):
    """Counts the lines that run, which no other load on the machine can change."""

    def lines(ranks):
        world, count = Step("world", range(ranks), "all_reduce", "norm"), 0
        records = [flight_of(rank, [world], 0, 0) for rank in range(ranks - 1)]
        records.append(flight_of(ranks - 1, [STUCK if wrong == "stuck" else world], 0, 0))

        def trace(*_):
            nonlocal count
            count += 1
            assert count < 1000 * ranks
            return trace

        before = sys.gettrace()
        sys.settrace(trace)
        try:
            assert diagnose(records).kind == wrong
        finally:
            sys.settrace(before)
        return count

    assert lines(16_384) < 17 * lines(1024)
