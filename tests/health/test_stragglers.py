"""Verdicts on made-up timings, in which the cause is known."""

import json

import numpy as np
import pytest
from support.engines import make_job
from support.models import write_config

from phalanx.health.step_timings import COLUMNS, TimingComparison, TimingWindow, median_of_others
from phalanx.health.stragglers import StragglerDetector
from phalanx.spec.layout.layout import Layout

STEPS, TOTAL_STEPS = 5, 10_000


@pytest.fixture(scope="module")
def shape(tmp_path_factory):
    """Three KV heads and five experts, which two ranks cannot share evenly."""
    return make_job(write_config(tmp_path_factory.mktemp("model"), "mixtral", num_key_value_heads=3)).shape


@pytest.fixture
def judged(shape):
    def judged(layout, timings, on_cpu=False, windows=40, last_axis=None):
        """`timings(n)` gives the columns of window n. Early ranks wait on `last_axis` or the outermost one."""
        events = {"incident": [], "pace": []}
        comparison = TimingComparison(layout, shape, on_cpu)
        detector = StragglerDetector(comparison, TOTAL_STEPS, lambda event, **fields: events[event].append(fields))
        outermost = next(axis for axis in ("pp", "dp", "tp", "cp") if getattr(layout, axis) > 1)
        for number in range(windows):
            given = {"steps": STEPS, "micro_batches": 8 * STEPS, "running": 1.0, "probe": 1e-4} | timings(number)
            table = table_of(given, layout.ranks)
            column = dict(zip(COLUMNS, table.T, strict=True))
            column["compute"] += given["running"] + column["queued"] + column["stopped"]
            column["total_queued"] += column["queued"]
            busy = sum(column[name] for name in ("compute", "data", "dp", "tp", "ep", "pp"))
            column[last_axis or outermost] += busy.max() - busy + 0.02
            column["span"] += busy.max() + 0.02
            detector.add(TimingWindow.of(table), (number + 1) * STEPS, STEPS)
        detector.finish()
        json.dumps(events, allow_nan=False)
        return events["incident"], events["pace"]

    return judged


def table_of(given, ranks):
    return np.array([np.broadcast_to(given.get(name, 0.0), ranks) for name in COLUMNS], float).T


def only(rank, ranks, value, others=0.0):
    return np.where(np.arange(ranks) == rank, value, others)


def blamed(incidents):
    return [(each["kind"], each.get("rank")) for each in incidents]


def test_the_median_of_the_others_is_that_of_each_list_without_the_value():
    for count in range(2, 9):
        values = np.random.default_rng(count).integers(4, size=(20, count))
        expected = [[np.sort(np.delete(row, at))[(count - 2) // 2] for at in range(count)] for row in values]
        assert median_of_others(values).tolist() == expected


def test_a_slow_device_is_reported_once_with_what_it_costs(judged):
    (incident,), paces = judged(Layout(dp=4), lambda n: {"running": only(2, 4, 2.0, 1.0)})
    assert (incident["kind"], incident["rank"], incident["slowdown"]) == ("device", 2, 2.0)
    assert incident["lost_share"] == pytest.approx(1 / 2.02, abs=0.001)
    assert incident["seconds_left"] == pytest.approx((TOTAL_STEPS - incident["step"]) * 2.02 / STEPS, abs=0.1)
    assert paces[-1]["suspects"] == [{"rank": 2, "kind": "device", "slowdown": 2.0, "lateness": 0.495}]
    assert paces[-1]["split"] == {"compute": [50, 50, 99, 50], "dp": [50, 50, 1, 50]}


@pytest.mark.parametrize("layout", [Layout(dp=2), Layout(tp=2), Layout(pp=2), Layout(dp=2, tp=2, pp=2)], ids=str)
@pytest.mark.parametrize("start", [0, 15])
def test_stops_are_found_on_a_noisy_host_even_on_the_lighter_stage(judged, layout, start):
    random, ranks = np.random.default_rng(0), layout.ranks
    work = np.repeat([1.0, 2.0][: layout.pp], ranks // layout.pp)

    def timings(n):
        running, queued = work * random.choice([1, 1.4], ranks), work * random.uniform(0.3, 0.8, ranks)
        return {
            "running": running,
            "queued": queued,
            "stopped": only(0, ranks, 0.3 * (n >= start)) * (running + queued),
        }

    incidents, paces = judged(layout, timings, on_cpu=True)
    assert blamed(incidents) == [("device", 0)]
    assert incidents[0]["slowdown"] == pytest.approx(1.3, abs=0.1)
    assert paces[-1]["suspects"][0]["rank"] == 0
    if layout.pp > 1:
        assert incidents[0]["lost_share"] < 0.03


def test_a_noisy_host_with_a_ramp_and_pauses_blames_nobody(judged):
    random = np.random.default_rng(1)

    def timings(n):
        micro_batches, core = 1 + n // 80, only(n // 30 % 4, 4, 1.6, 1.0)
        running = micro_batches * core * np.array([1, 1, 1.5, 1.5]) * random.uniform(0.9, 1.1, 4)
        paused = only(0, 4, 5.0 * (n % 9 == 0))
        queued = running * only(1, 4, 1.0, 0.1)
        waits = running.max() * (1 + 3 * (n % 80 > 40))
        timed = {"running": running, "stopped": paused, "queued": queued, "data": paused[::-1], "probe": core**1.7}
        return timed | {"micro_batches": micro_batches * STEPS, "dp": waits, "total_queued": waits / 3}

    assert judged(Layout(dp=2, pp=2), timings, on_cpu=True, windows=160)[0] == []


def test_queueing_is_a_ranks_fault_only_on_cores_of_its_own(judged):
    queued = {"queued": only(1, 2, 0.33)}
    assert judged(Layout(pp=2), lambda n: queued, on_cpu=True)[0] == []
    (incident,), _ = judged(Layout(pp=2), lambda n: queued | {"pool": [7, 8]}, on_cpu=True)
    assert incident["rank"] == 1
    assert "busy neighbour" in incident["evidence"]


def test_a_rank_that_mostly_stands_still_is_reported_within_four_windows(judged):
    incidents, _ = judged(Layout(tp=2), lambda n: {"running": 0.5, "stopped": only(1, 2, 0.5)}, on_cpu=True, windows=5)
    assert blamed(incidents) == [("device", 1)]


UNEVEN = {
    "stages": (Layout(pp=2), {"running": np.array([2.0, 1.0])}),
    "stages with peers": (Layout(pp=2, dp=2), {"running": np.array([2.0, 2.0, 1.0, 1.0])}),
    "heads": (Layout(tp=2), {"running": np.array([1.8, 1.0])}),
    "hot experts": (Layout(dp=5, ep=5), {"running": only(0, 5, 2.5, 1.0), "rows": only(0, 5, 3000, 1000)}),
}


@pytest.mark.parametrize("case", UNEVEN)
def test_more_work_is_no_fault_but_does_not_hide_one(judged, case):
    layout, timings = UNEVEN[case]
    assert judged(layout, lambda n: timings)[0] == []
    slow = only(0, layout.ranks, 1.3, 1.0)
    throttled = timings | {"running": timings["running"] * slow, "probe": 1e-4 * slow}
    assert blamed(judged(layout, lambda n: throttled)[0]) == [("device", 0)]


def test_a_lone_stage_is_held_to_its_own_history_but_not_across_a_ramp(judged):
    def later(**changes):
        return lambda n: {"running": np.array([1.0, 2.0])} | (changes if n > 15 else {})

    assert blamed(judged(Layout(pp=2), later(running=np.array([1.3, 2.0])))[0]) == [("device", 0)]
    assert judged(Layout(pp=2), later(running=np.array([1.5, 3.9]), micro_batches=16 * STEPS))[0] == []


def test_slow_data_is_told_from_a_slow_device(judged):
    assert blamed(judged(Layout(dp=4), lambda n: {"data": only(3, 4, 0.5)})[0]) == [("data", 3)]
    assert blamed(judged(Layout(dp=4), lambda n: {"data": 0.5})[0]) == [("data", None)]


def test_a_slow_link_is_found_against_other_groups_or_the_past(judged):
    layout, pair = Layout(dp=2, tp=3), np.array([0, 1, 0, 0, 1, 0])
    (incident,), _ = judged(layout, lambda n: {"dp": 0.6 * pair}, last_axis="all")
    assert blamed([incident]) == [("link", None)]
    assert "dp group (1, 4)" in incident["evidence"]
    crossing = {"dp": 0.6 * pair, "tp": np.repeat([0.01, 0.6], 3)}
    assert blamed(judged(layout, lambda n: crossing, last_axis="all")[0]) == [("link", 4)]
    assert blamed(judged(Layout(dp=2), lambda n: {"dp": 0.6 * (n > 15)})[0]) == [("link", None)]
    assert judged(Layout(dp=2), lambda n: {"dp": 0.6})[0] == []


def test_a_link_that_slows_early_is_found_on_a_host_that_is_always_crowded(judged):
    def timings(n):
        return {"running": np.array([1.0, 1.2]), "queued": 0.2, "dp": 0.3 + 0.6 * (n > 2)}

    assert blamed(judged(Layout(dp=2), timings, on_cpu=True)[0]) == [("link", None)]


def test_a_bubble_that_grows_with_every_stages_time_is_no_slow_link(judged):
    def timings(n):
        return {"running": 1 + 2.0 * (n > 15), "pp": 1 + 2.0 * (n > 15)}

    assert judged(Layout(pp=2), timings)[0] == []


def test_a_second_episode_is_a_second_incident_and_a_short_one_is_none(judged):
    def slow_in(*spells):
        return lambda n: {"running": only(1, 2, 1.3 if any(n in spell for spell in spells) else 1.0, 1.0)}

    assert len(judged(Layout(dp=2), slow_in(range(10, 30), range(60, 80)), windows=80)[0]) == 2
    assert judged(Layout(dp=2), slow_in(range(10, 16)))[0] == []


def test_one_slow_rank_among_16384_unevenly_loaded_ones(judged):
    layout, random = Layout(dp=512, tp=1, pp=32), np.random.default_rng(2)

    def timings(n):
        return {"running": random.lognormal(0, 0.1, layout.ranks) * only(9000, layout.ranks, 1.8, 1.0)}

    incidents, paces = judged(layout, timings, windows=16)
    assert blamed(incidents) == [("device", 9000)]
    assert paces[-1]["ranks_per_lane"] == 2048
    assert len(json.dumps(paces[-1])) < 600


@pytest.mark.parametrize(
    ("timings", "needed"),
    [
        ({"compute": [1, 2], "pp": 3}, False),
        ({"queued": [0, 0.5], "total_queued": 0.5, "dp": 2}, False),
        ({"stopped": [0, 0.2]}, True),
        ({"data": [0, 0.3]}, True),
        ({"dp": 2}, True),
    ],
)
def test_every_step_is_timed_only_while_something_looks_wrong(timings, needed):
    assert TimingWindow.of(table_of({"steps": 1, "compute": 1} | timings, 2)).needs_a_closer_look() == needed


def test_a_run_of_one_window_still_reports_its_split(judged):
    _, (pace,) = judged(Layout(dp=2), lambda n: {}, windows=1)
    assert (pace["step"], pace["suspects"], pace["split"]["compute"]) == (STEPS, [], [98, 98])
