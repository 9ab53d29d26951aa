"""`scripts/gpu` is seldom run, and then on costly time. These tests need no GPU."""

import json
import os
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from benchmarks.gpu import speed, trace
from benchmarks.gpu.results import Results

SCRIPT = Path(__file__).parents[2] / "scripts" / "gpu"


def gpu_script(*words, python=sys.executable):
    environment = os.environ | {"PYTHON": str(python)}
    return subprocess.run([SCRIPT, *words], env=environment, capture_output=True, text=True, timeout=240)


def test_a_rehearsal_writes_each_parts_results(tmp_path):
    ended = gpu_script("2", "3", "--rehearse=cpu", "--out", tmp_path, "--only", "fp64[pp-dualpipe]", "defaults")
    assert ended.returncode == 0, ended.stdout + ended.stderr
    assert ended.stdout.count("1 of 1 cases passed") == 2
    files = {path.name for path in tmp_path.iterdir()}
    assert files == {"part2.jsonl", "part2.log", "part3.jsonl", "part3.log", speed.TRACE}
    row = json.loads((tmp_path / "part3.jsonl").read_text().splitlines()[-1])
    assert len(row["step_seconds"]) == speed.STEPS and row["peak_tensor_bytes"] and row["profile"]["shares"]["matmuls"]
    assert "The planner expected a step of" in (tmp_path / "part3.log").read_text()


def test_a_missing_package_stops_it_with_one_message(tmp_path):
    venv.create(tmp_path / "bare")
    (site,) = (tmp_path / "bare").glob("lib/*/site-packages")
    (site / "torch-2.11.0.dist-info").mkdir()
    ended = gpu_script("--out", tmp_path / "out", "--wheels", tmp_path, python=tmp_path / "bare" / "bin" / "python")
    (message,) = ended.stderr.splitlines()
    assert ended.returncode == 2 and "pydantic" in message and "scripts/gpu wheels" in message
    assert not (tmp_path / "out").exists()


def test_a_case_that_failed_skipped_or_never_ended_fails_the_part(tmp_path):
    results = Results(tmp_path / "results.jsonl")
    results.expect(["a", "b", "c", "d"])
    results.add("a", "failed", 1, reason="a wrong sum")
    results.add("b", "passed", 1)
    results.add("c", "skipped", 0, reason="no device")
    lines = ["  a: failed: a wrong sum", "  c: skipped: no device", "  d: it did not end in time"]
    assert results.summary() == (False, ["1 of 4 cases passed", *lines])


def test_a_trace_is_split_by_kind_of_kernel(tmp_path):
    spans = [
        ("cpu_op", "aten::mm", 0, 500),
        ("kernel", "nvjet_tst_256x128_64x4_1x2_h_bz_coopA_TNT", 100, 50),
        ("gpu_memcpy", "Memcpy DtoH (Device -> Pinned)", 110, 10),
        ("kernel", "fmha_cutlassF_bf16_aligned_64x64_rf_sm80", 170, 30),
    ]
    events = [dict(zip(("cat", "name", "ts", "dur"), span, strict=True)) for span in spans]
    (tmp_path / "trace.json").write_text(json.dumps({"traceEvents": events}))
    shares = trace.summarise(tmp_path / "trace.json")["shares"]
    assert shares == pytest.approx({"matmuls": 0.5, "attention": 0.3, "copies": 0.1, "idle": 0.2})


def test_the_targets_are_judged_by_their_figures():
    plan = {"memory_bytes": 96 * 2**20, "step_seconds": 1.0}
    ours = {"mfu": 0.51, "tokens_per_s": 119, "start": {"plan": plan}, "peak_tensor_bytes": 100 * 2**20}
    rows = {speed.DEFAULTS: ours | {"step_seconds": [1.1]}, speed.PEER: {"tokens_per_s": 100}}
    mfu, speedup, memory = speed.targets(rows)[2:5]
    assert mfu.split()[0] == "met"
    assert "NOT MET" in speedup and "1.19x" in speedup
    assert "NOT MET" in memory and "-4.0%" in memory
    assert "compile: +19.0%" in "".join(speed.costs(rows | {"eager": {"tokens_per_s": 100}}))
