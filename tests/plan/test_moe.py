"""TerraceMoE's published table, and the planner's costs for each way to reach the experts."""

import json
import random
from dataclasses import replace

import pytest

from benchmarks.terrace_published import ASCEND, Geometry
from phalanx.errors import InputError
from phalanx.model.moe.dispatch.cost_model import breakeven, gate, likely_range
from phalanx.plan import plan
from phalanx.plan.time.expert_routes import destinations_per_token
from phalanx.spec.model.shape import MoeShape

MODEL = {
    "model_type": "qwen3_moe",
    "hidden_size": 2048,
    "num_hidden_layers": 8,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 256,
}


@pytest.mark.parametrize(
    ("chain", "ratio", "gains"),
    [
        (ASCEND.chain, 3.979, [0.630, 1.003, 1.599, 2.142]),
        (12e-9, 1.492, [1.177, 1.672, 2.274, 2.686]),
        (0, 1.097, [1.366, 1.870, 2.437, 2.800]),
    ],
)
def test_the_published_breakeven_table(chain, ratio, gains):
    machine, gain = replace(ASCEND, chain=chain), Geometry().gain
    assert breakeven(gain, machine) == pytest.approx(ratio, abs=0.005)
    assert [gain(machine.at_ratio(each)) for each in (2, 4, 9, 18)] == pytest.approx(gains, abs=0.005)


def test_the_draws_leave_the_breakeven_in_doubt_and_a_large_ratio_not():
    low, high = likely_range(Geometry().gain, ASCEND.at_ratio(3.98))
    assert 0.85 < low < 1 < high < 1.15
    assert likely_range(Geometry().gain, ASCEND.at_ratio(9))[0] > 1.4
    assert breakeven(Geometry().gain, ASCEND, most=3.9) is None


def test_the_gate_bounds_both_the_median_and_the_worst():
    verdicts = [gate((each, 1) for each in run).passed for run in ([1, 0.81, 1.34], [1, 1, 1.36], [1, 0.79, 1.21])]
    assert verdicts == [True, False, False]


@pytest.mark.parametrize(("groups", "top_groups", "destinations"), [(1, 1, 4), (8, 3, 2), (8, 3, 8), (4, 2, 16)])
def test_the_destinations_that_a_token_needs_against_random_tokens(groups, top_groups, destinations):
    chance, size = random.Random(0), 64 // groups

    def needed():
        allowed = [group * size + each for group in chance.sample(range(groups), top_groups) for each in range(size)]
        return len({expert * destinations // 64 for expert in chance.sample(allowed, 8)})

    experts = MoeShape(64, 8, 1, (0,), groups=groups, top_groups=top_groups)
    assert destinations_per_token(experts, destinations) == pytest.approx(
        sum(needed() for _ in range(3000)) / 3000, rel=0.015
    )


@pytest.fixture
def planned(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(MODEL))
    usual = {"gpus": 16, "global_batch": 64, "micro_batch": 2, "layout": "ep=16,zero=1", "network_gbps": 200}
    return lambda **options: plan(tmp_path, **usual | options)


def test_each_method_is_costed_by_tier_and_the_best_is_advised(planned):
    found = planned()
    methods = {each["name"]: each for each in found["moe_methods"]}
    plain, two_hop = methods["plain"], methods["two-hop"]
    assert plain["step_seconds"] == found["plans"][0]["step_seconds"]
    assert plain["bytes_between_nodes"] / plain["bytes_in_node"] == pytest.approx(8 / 7)
    assert plain["bytes_between_nodes"] / two_hop["bytes_between_nodes"] == pytest.approx(4, rel=0.02)
    assert methods["two-hop, FarSkip"]["exposed_seconds"] < two_hop["exposed_seconds"] < plain["exposed_seconds"]
    assert any("moe.dispatch=two-hop" in text for text in found["advice"])
    asked = planned(dispatch="two-hop", farskip=1)["plans"][0]
    assert asked["step_seconds"] == methods["two-hop, FarSkip"]["step_seconds"]
    assert "moe: {dispatch: two-hop, farskip: 1.0}" in asked["run_file"]


def test_within_a_node_nothing_crosses_and_nothing_is_advised(planned):
    found = planned(layout="ep=8,zero=1")
    assert {each["bytes_between_nodes"] for each in found["moe_methods"]} == {0} and not found["advice"]


@pytest.mark.parametrize("option", [{"dispatch": "fast"}, {"farskip": 2}, {"placement": "x"}])
def test_a_bad_option_is_named(planned, option):
    with pytest.raises(InputError, match=f"--{next(iter(option))}"):
        planned(**option)
