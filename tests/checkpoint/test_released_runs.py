"""A run that the released commit stored opens whole, and goes on with the bits that the release would have given."""

import json
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
from support.command import TINY_MODEL, events, write_tiny_run
from support.warm import phalanx

from phalanx.checkpoint.directory import list_checkpoints

RELEASE = "0b13eb7"
EXPERTS = {"model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2, "router_aux_loss_coef": 0.01}
SETTINGS = (
    *("train.steps=44", "layout.ep=2", "data.validation=0.05", "train.eval_samples=16"),
    *("optimizer.lr=1e-2", "optimizer.schedule=constant", "optimizer.anneal=0.2", "checkpoint={every: 4, keep: 20}"),
    *("guard.rollback_steps=5", "guard.skip_batches=12", "faults=[{kind: bad_batch, step: 30, steps: 5}]"),
)


@pytest.fixture
def released_phalanx(tmp_path):
    archive = tmp_path / "release.tar"
    words = ["git", "-C", Path(__file__).parents[2], "archive", f"--output={archive}", RELEASE, "src"]
    if not shutil.which("git") or subprocess.run(words, capture_output=True).returncode:
        pytest.skip(f"it needs commit {RELEASE} in this checkout's history")
    with tarfile.open(archive) as tar:
        tar.extractall(tmp_path / "release", filter="data")
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "release/src")}
    return lambda *words: subprocess.run(
        [sys.executable, "-m", "phalanx", *map(str, words)], env=environment, check=True, timeout=240
    )


def tensors_of(checkpoint):
    return {path.name: path.read_bytes() for path in checkpoint.path.glob("*.safetensors")}


def test_a_run_with_experts_a_rollback_and_an_anneal_resumes_exports_and_reports(released_phalanx, tmp_path):
    run_file, run_dir = write_tiny_run(tmp_path), tmp_path / "run"
    (tmp_path / "model.json").write_text(json.dumps(TINY_MODEL | EXPERTS))
    released_phalanx("train", run_file, *SETTINGS)
    last, *earlier = list_checkpoints(run_dir)
    assert last.metadata.history is None and events(run_dir, "rollback"), "the release wrote this run"
    expected = tensors_of(last)

    phalanx("export", run_dir, "--average", 5, "--out", tmp_path / "model")
    phalanx("report", run_dir)
    assert json.loads(phalanx("status", run_dir, "--json").stdout)["step"] == 44
    phalanx("replay", run_dir, "--step", 44)

    # Back to before the rollback's skipped data, so that the ledger must be obeyed too.
    for checkpoint in (last, *earlier):
        if checkpoint.step > 20:
            shutil.rmtree(checkpoint.path)
    said = phalanx("train", run_file, *SETTINGS).stdout
    assert "Changed since" not in said and events(run_dir, "start")[-1]["step"] == 20
    assert tensors_of(list_checkpoints(run_dir)[0]) == expected
