"""The planner against the engine itself: the allocator's peak, and the bytes handed to gloo."""

from dataclasses import asdict

import pytest

from benchmarks.planner.engine_cases import DENSE, EXPERTS, TIED, Case
from benchmarks.planner.engine_meter import measure
from phalanx.plan.memory.estimate import memory
from phalanx.plan.time.traffic import traffic

SHORT = {"num_hidden_layers": 3}
CASES = [
    Case(DENSE | SHORT, {"dp": 2, "zero": 0}, 32, 1, rounds=2),
    Case(TIED | SHORT, {"dp": 3, "zero": 2}, 32, 1, precision="bf16"),
    Case(DENSE | SHORT, {"dp": 2, "tp": 2, "recompute": "full"}, rounds=2),
    Case(TIED | SHORT, {"cp": 2, "recompute": "selective"}, 256, rounds=1, document_mask=True),
    Case(TIED, {"pp": 2, "dp": 2, "zero": 1}, rounds=2),
    Case(DENSE, {"pp": 2, "schedule": "interleaved"}, rounds=4),
    Case(DENSE, {"pp": 2, "schedule": "zero-bubble"}, rounds=4),
    Case(EXPERTS | {"num_hidden_layers": 2}, {"dp": 2, "ep": 2}, rounds=2),
    Case(EXPERTS, {"dp": 2, "ep": 2, "pp": 2}, rounds=2, moe={"dispatch": "dedup", "farskip": 0.75}),
    Case(EXPERTS | {"num_hidden_layers": 1}, {"dp": 4, "ep": 4}, rounds=1, moe={"dispatch": "rail", "node_ranks": 2}),
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_traffic_is_exact_and_memory_is_within_five_percent(case):
    asked, reading = (case.workload, case.job.layout, case.micro_batch), measure(case)
    assert asdict(traffic(*asked)) == reading.sent
    assert memory(*asked, on_cpu=True).total == pytest.approx(reading.peak, rel=0.05)
