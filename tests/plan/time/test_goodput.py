"""Checkpoint intervals and goodput, against a simulated run."""

import math
import random
from dataclasses import replace

import pytest

from phalanx.plan.cluster.hardware import load_hardware
from phalanx.plan.time.goodput import forecast, goodput, save_interval, young_daly_seconds
from phalanx.plan.workload import Workload
from phalanx.spec.layout.layout import Layout
from phalanx.spec.model.parameters import parameter_count
from phalanx.spec.model.shape import ModelShape

SHAPE = ModelShape("llama", vocab=32_000, hidden=4096, layers=32, heads=32, kv_heads=8, head_dim=128, mlp_width=14336)
WORKLOAD, H100 = Workload(SHAPE, 4096, 1024), load_hardware("h100-sxm")
CASES = [(3, 120, 11_160), (60, 600, 11_160), (300, 300, 3600)]


def simulated_goodput(interval, stall, restart, between_failures):
    chance, kept, elapsed = random.Random(0), 0.0, 0.0
    for _ in range(40_000):
        uptime = chance.expovariate(1 / between_failures)
        kept += max(uptime - restart, 0) // (interval + stall) * interval
        elapsed += uptime
    return kept / elapsed


@pytest.mark.parametrize(("stall", "restart", "between"), CASES)
def test_goodput_is_what_a_simulated_run_keeps(stall, restart, between):
    interval = young_daly_seconds(stall, between)
    expected = simulated_goodput(interval, stall, restart, between)
    assert goodput(interval, stall, restart, between) == pytest.approx(expected, rel=0.005)


@pytest.mark.parametrize(("stall", "restart", "between"), CASES)
def test_no_other_interval_keeps_more(stall, restart, between):
    best = max(range(10, 5000), key=lambda interval: goodput(interval, stall, restart, between))
    assert young_daly_seconds(stall, between) == pytest.approx(best, rel=0.005)


def test_the_interval_at_the_extremes():
    assert young_daly_seconds(0, 3600) == 0
    assert young_daly_seconds(100, 40) == 40
    assert young_daly_seconds(1, math.inf) == math.inf


def test_snapshots_stretch_an_interval_as_far_as_half_an_hour():
    often, seldom, rarely = (
        [save_interval(1, between, covered) for covered in (False, True)] for between in (2e4, 5e5, 8e6)
    )
    assert often == pytest.approx([200, 894], rel=0.01)
    assert seldom == pytest.approx([1000, 1800], rel=0.01)
    assert rarely == pytest.approx([4000, 4000], rel=0.01)


def test_a_larger_cluster_fails_more_saves_sooner_and_keeps_less():
    small, large = (forecast(WORKLOAD, Layout(dp=dp), H100, 5.0, 0.1, None) for dp in (64, 16_384))
    assert large.failures_per_day == pytest.approx((2048 * 2.34e-3, 2048 * 6.5e-3))
    assert large.interval_seconds[1] < small.interval_seconds[0] and large.goodput[1] < small.goodput[0]
    assert small.checkpoint_bytes == 12 * parameter_count(SHAPE)
    assert small.days is None and small.dollars is None


def test_days_and_cost_follow_from_the_step():
    faultless = replace(H100, failures_per_1000_node_days=(0, 0), price_per_hour=(2, 3))
    exact, with_margin = (
        forecast(WORKLOAD, Layout(dp=64), faultless, 10.0, e, 8640 * WORKLOAD.step_tokens) for e in (0, 0.25)
    )
    assert exact.days == pytest.approx((1, 1), rel=1e-4)
    assert exact.dollars == pytest.approx((64 * 24 * 2, 64 * 24 * 3), rel=1e-4)
    assert with_margin.days == pytest.approx((0.8, 1.25), rel=1e-4)


def test_a_cluster_that_fails_faster_than_it_restarts_still_gets_finite_figures():
    hopeless = replace(H100, failures_per_1000_node_days=(1e9, 1e9))
    predicted = forecast(WORKLOAD, Layout(dp=64), hopeless, 10.0, 0.1, 10**12)
    assert predicted.goodput[1] < 1e-3 and math.isfinite(predicted.dollars[1])
