from dataclasses import replace

import pytest
from support.outside import shared_file

from benchmarks.planner import fit
from phalanx.plan.cluster.hardware import Link, load_hardware
from phalanx.plan.cluster.this_machine import guess_hardware
from phalanx.plan.time.error_bounds import error_bounds, validated
from phalanx.plan.workload import Workload
from phalanx.spec.layout.layout import Layout
from phalanx.spec.model.shape import ModelShape

WORKLOAD = Workload(ModelShape("llama", 32_000, 4096, 32, 32, 8, 128, 14_336), 4096, 512)
H100 = load_hardware("h100-sxm")


def test_the_stated_errors_are_those_of_todays_model():
    """If this fails, run `python -m benchmarks.planner --quick --refit`."""
    shared_file("data/runs")
    now = fit.by_kind(fit.held_out_runs())
    assert now.keys() == validated().keys()
    for kind, seen in now.items():
        errors = {name: pytest.approx(seen[name], abs=1e-3) for name in ("mean", "tail")}
        assert validated()[kind] == seen | errors


def test_a_plan_among_the_measured_runs_states_their_error():
    found = error_bounds(WORKLOAD, Layout(dp=64), H100)
    assert (found.kind, found.extrapolation, found.ratios_only) == ("data parallel", [], False)
    assert f"{validated()['data parallel']['mean']:.1%}" in found.why


@pytest.mark.parametrize(
    ("workload", "layout", "hardware", "reason"),
    [
        (WORKLOAD, Layout(dp=4096), H100, "ranks is 4,096"),
        (WORKLOAD, Layout(dp=2, tp=2), H100, "ranks is 4, and the measured runs had only 8"),
        (WORKLOAD, Layout(dp=64), replace(H100, memory_bandwidth=1e12), "memory_bandwidth is 1 TB/s"),
        (WORKLOAD, Layout(dp=64), replace(H100, node_link=Link(32e9, 2e-6)), "node_link is 32 GB/s"),
        (WORKLOAD, Layout(dp=64), replace(H100, rail_link=Link(1e9, 1e-5)), "rail_link is 1 GB/s"),
        (WORKLOAD, Layout(dp=64), load_hardware("mi300x"), "mi300x"),
        (WORKLOAD, Layout(dp=64, offload=("optimizer",)), H100, "offloaded optimizer"),
        (WORKLOAD, Layout(dp=8, pp=8, schedule="dualpipe"), H100, "dualpipe"),
        (replace(WORKLOAD, precision="fp32"), Layout(dp=64), H100, "fp32"),
        (replace(WORKLOAD, precision="fp32"), Layout(dp=2), guess_hardware("cpu", None, None, None), "assumed rates"),
    ],
)
def test_a_plan_outside_them_says_how(workload, layout, hardware, reason):
    assert reason in " ".join(error_bounds(workload, layout, hardware).extrapolation)


@pytest.mark.parametrize(
    ("seen", "why"), [({"runs": 4}, "only 4"), ({"mean": 0.151}, "15.1%"), ({"tail": 0.31}, "one held-out run in ten")]
)
def test_a_kind_that_misses_an_accuracy_limit_gets_ratios_only(monkeypatch, seen, why):
    kinds = {"data parallel": validated()["data parallel"] | seen}
    monkeypatch.setattr("phalanx.plan.time.error_bounds.validated", lambda: kinds)
    found = error_bounds(WORKLOAD, Layout(dp=64), H100)
    assert found.ratios_only
    assert why in found.why
