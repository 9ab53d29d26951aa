"""Step times of `phalanx train` on real CPU ranks, beside what `phalanx doctor` measured just before."""

import json
import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from pydantic import TypeAdapter

from benchmarks import trial, works
from benchmarks.planner.published import Run
from benchmarks.suites import Contestant
from phalanx.doctor.check import examine_node
from phalanx.plan.hardware import Hardware
from phalanx.plan.trainer import PHALANX
from phalanx.plan.work import Work
from phalanx.spec.layout import Layout
from phalanx.spec.planned_families import planned_shape_of

RECORD = Path(__file__).with_name("cpu_times.jsonl")
"""The measurement behind the errors that the planner states for CPU ranks: a line for each calibration."""
PACE = trial.Pace(warmup=3, steps=5, timeout=300)
DOCTOR_SECONDS = 8


def _llama(hidden: int, layers: int, heads: int, kv_heads: int, mlp: int, vocab: int) -> dict:
    keys = ("hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads", "intermediate_size")
    sizes = dict(zip(keys, (hidden, layers, heads, kv_heads, mlp), strict=True))
    return {"model_type": "llama", "vocab_size": vocab, "max_position_embeddings": 1024, **sizes}


MODELS = {
    "small": _llama(128, 4, 4, 2, 384, 256),
    "medium": _llama(256, 4, 4, 2, 768, 4096),
    "wide": _llama(512, 2, 8, 4, 1408, 2048),
    "experts": _llama(256, 2, 4, 2, 384, 1024)
    | {"model_type": "mixtral", "num_local_experts": 8, "num_experts_per_tok": 2, "router_aux_loss_coef": 0.01},
}


@dataclass(frozen=True)
class Case:
    config: dict
    seq_len: int
    global_batch: int
    micro_batch: int
    layout: dict
    compiled: bool = False


CASES = [
    Case(MODELS["medium"], 256, 8, 2, {"dp": 2}),
    Case(MODELS["medium"], 256, 8, 4, {"tp": 2}),
    Case(MODELS["medium"], 256, 8, 2, {"pp": 2}),
    Case(MODELS["medium"], 512, 4, 2, {"cp": 2}),
    Case(MODELS["medium"], 256, 8, 4, {"dp": 1}),
    Case(MODELS["small"], 128, 16, 4, {"dp": 2}),
    Case(MODELS["small"], 128, 16, 4, {"dp": 2, "tp": 2}),
    Case(MODELS["wide"], 128, 8, 1, {"dp": 2, "zero": 3}),
    Case(MODELS["wide"], 128, 8, 2, {"dp": 2, "zero": 1, "recompute": "full"}),
    Case(MODELS["experts"], 256, 8, 4, {"dp": 2, "ep": 2}),
    Case(MODELS["medium"], 256, 8, 2, {"dp": 2}, compiled=True),
    Case(MODELS["medium"], 256, 8, 2, {"pp": 2}, compiled=True),
    Case(MODELS["small"], 128, 16, 4, {"dp": 2}, compiled=True),
]
BATCHES = [CASES[:5], CASES[5:10], CASES[10:]]
"""A machine's speed drifts, so each batch has its own calibration."""


def measure(cases: Sequence[Case]) -> str:
    """A line of the record."""
    hardware = examine_node("cpu", None, DOCTOR_SECONDS).hardware
    runs = [{**asdict(case), "seconds": round(_step_seconds(case, hardware), 4)} for case in cases]
    return json.dumps({"version": 1, "hardware": asdict(hardware), "runs": runs}) + "\n"


def runs_of(record: str) -> list[Run]:
    runs = []
    for line in map(json.loads, record.splitlines()):
        hardware = TypeAdapter(Hardware).validate_python(line["hardware"])
        for each in line["runs"]:
            shape = planned_shape_of(dict(each["config"]))
            work = Work(shape, each["seq_len"], each["global_batch"], "fp32", each["compiled"])
            runs.append(
                Run({}, work, Layout(**each["layout"]), each["micro_batch"], hardware, PHALANX, each["seconds"])
            )
    return runs


def _step_seconds(case: Case, hardware: Hardware) -> float:
    ranks = Layout(**case.layout).ranks
    overrides = {f"layout.{key}": value for key, value in {"dp": 1, **case.layout}.items()}
    overrides |= {"train.compile": case.compiled, "train.threads": hardware.devices_per_node if ranks == 1 else 1}
    work = works.Work(case.config, case.seq_len, case.global_batch, case.micro_batch, ranks)
    return statistics.median(trial.run(Contestant("", "phalanx", overrides=overrides), work, PACE, None).step_seconds)
