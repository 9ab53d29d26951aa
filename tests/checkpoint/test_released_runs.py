"""A run that the released commit stored, with experts, a rollback and an anneal, still resumes, exports and reports.

One such run is kept beside this file, and is tested in any checkout. Where Git has the released commit, that commit
also trains another on this machine, so that the resumed run's bits can be compared. To make the kept run anew, run this
file with `PYTHONPATH=tests`.
"""

import json
import os
import random
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support.command import TINY_MODEL, events, write_tiny_run
from support.warm import phalanx

from phalanx.checkpoint.directory import list_checkpoints

RELEASE = "0b13eb7"
REPOSITORY = Path(__file__).parents[2]
KEPT_RUN = Path(__file__).with_name("released_run.tar.xz")
EXPERTS = {"model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2, "router_aux_loss_coef": 0.01}
SMALL_ENOUGH_TO_KEEP = {"hidden_size": 8, "intermediate_size": 4, "num_hidden_layers": 1, "num_attention_heads": 2}
SETTINGS = (
    *("train.steps=44", "layout.ep=2", "data.validation=0.05", "train.eval_samples=16"),
    *("optimizer.lr=1e-2", "optimizer.schedule=constant", "optimizer.anneal=0.2"),
    "checkpoint={every: 4, keep: 20, anneal_keep: 3}",
    *("guard.rollback_steps=5", "guard.skip_batches=12", "faults=[{kind: bad_batch, step: 30, steps: 5}]"),
)
BEFORE_THE_SKIPPED_DATA = 20


def git(*words, **options):
    return subprocess.run(["git", "-C", REPOSITORY, *words], check=True, stdout=subprocess.PIPE, **options).stdout


def has_the_release():
    """A Git that fails is an error, so that nothing but the commit's absence can skip a test."""
    return (REPOSITORY / ".git").exists() and b"missing" not in git("cat-file", "--batch-check", input=RELEASE.encode())


def train_with_the_release(run_file, scratch):
    git("archive", f"--output={scratch / 'release.tar'}", RELEASE, "src")
    with tarfile.open(scratch / "release.tar") as tar:
        tar.extractall(scratch / "release", filter="data")
    environment = os.environ | {"PYTHONPATH": str(scratch / "release/src")}
    command = [sys.executable, "-m", "phalanx", "train", run_file, *SETTINGS]
    subprocess.run(command, env=environment, check=True, timeout=240)


def tensors_of(checkpoint):
    return {path.name: path.read_bytes() for path in checkpoint.path.glob("*.safetensors")}


def final_norm_of(checkpoint):
    """It is read without Phalanx. Each rank that saved rows of it comes after those with the rows before."""
    files = map(load_file, sorted(checkpoint.path.glob("*.safetensors")))
    return torch.cat([file["weights/model.norm.weight"] for file in files if "weights/model.norm.weight" in file])


def steps_by_number(run_dir):
    return {record["step"]: record for record in events(run_dir, "step")}


def check_export_and_report(folder):
    run_dir = folder / "run"
    checkpoints = list_checkpoints(run_dir)
    assert all("history" not in each.manifest.meta for each in checkpoints), "the release wrote this run"
    assert any(".experts.3." in name for name in checkpoints[0].shapes)
    assert events(run_dir, "rollback") and checkpoints[0].metadata.skipped
    annealed = [each for each in checkpoints if each.metadata.spared]
    assert len(annealed) == 3

    exported = json.loads(phalanx("export", run_dir, "--average", 3, "--out", folder / "model", "--json").stdout)
    assert exported["steps"] == [each.step for each in annealed]
    weights = load_file(folder / "model/model.safetensors")
    mean = torch.stack([final_norm_of(each) for each in annealed]).double().mean(0)
    torch.testing.assert_close(weights["model.norm.weight"], mean.float())
    assert "model.layers.0.block_sparse_moe.experts.3.w1.weight" in weights

    phalanx("report", run_dir, "--out", folder / "report.html")
    assert "rolled back to step" in (folder / "report.html").read_text()
    assert json.loads(phalanx("status", run_dir, "--json").stdout)["step"] == 44


def resume_from_before_the_skipped_data(folder, has_moved):
    """So the release's ledger of rollbacks must be obeyed too. Returns the new last checkpoint."""
    for checkpoint in list_checkpoints(folder / "run"):
        if checkpoint.step > BEFORE_THE_SKIPPED_DATA:
            shutil.rmtree(checkpoint.path)
    said = phalanx("train", folder / "run.yaml", *SETTINGS).stdout
    assert events(folder / "run", "start")[-1]["step"] == BEFORE_THE_SKIPPED_DATA
    assert ("Changed since" in said) == has_moved, "only a move changes any setting, by changing its paths"
    last = list_checkpoints(folder / "run")[0]
    assert last.metadata.history.changed_at == ()
    return last


def test_the_kept_run_exports_reports_and_resumes_with_the_same_data_and_schedule(tmp_path):
    with tarfile.open(KEPT_RUN) as tar:
        tar.extractall(tmp_path, filter="data")
    run_dir = tmp_path / "run"
    check_export_and_report(tmp_path)
    released, steps = list_checkpoints(run_dir)[0].metadata, steps_by_number(run_dir)

    resumed, again = resume_from_before_the_skipped_data(tmp_path, has_moved=True).metadata, steps_by_number(run_dir)
    assert (resumed.tokens, resumed.skipped, resumed.rollbacks) == (released.tokens, released.skipped, 1)
    assert resumed.position.drawn == released.position.drawn
    for step in range(BEFORE_THE_SKIPPED_DATA + 1, 45):
        assert again[step]["time"] > steps[step]["time"] and again[step]["lr"] == pytest.approx(steps[step]["lr"])
        assert again[step]["loss"] == pytest.approx(steps[step]["loss"], abs=0.01)  # Processors round differently.


def test_a_run_that_the_release_trains_here_exports_reports_replays_and_resumes_bitwise(tmp_path):
    if not has_the_release():
        pytest.skip(f"a shallow clone or an archive lacks commit {RELEASE}, so only the kept run is tested")
    run_file = write_tiny_run(tmp_path)
    (tmp_path / "model.json").write_text(json.dumps(TINY_MODEL | EXPERTS))
    train_with_the_release(run_file, tmp_path)
    check_export_and_report(tmp_path)
    phalanx("replay", tmp_path / "run", "--step", 44)
    expected = tensors_of(list_checkpoints(tmp_path / "run")[0])
    assert tensors_of(resume_from_before_the_skipped_data(tmp_path, has_moved=False)) == expected


def make_the_kept_run(scratch):
    folder = scratch / "kept"
    folder.mkdir()
    run_file, dice = write_tiny_run(folder), random.Random(0)
    model = TINY_MODEL | EXPERTS | SMALL_ENOUGH_TO_KEEP | {"tie_word_embeddings": True}
    (folder / "model.json").write_text(json.dumps(model))
    (folder / "corpus.txt").write_text(" ".join(dice.choices(["one", "two", "three", "four"], k=3000)))
    train_with_the_release(run_file, scratch)
    for checkpoint in list_checkpoints(folder / "run"):
        if checkpoint.step != BEFORE_THE_SKIPPED_DATA and not checkpoint.metadata.spared:
            shutil.rmtree(checkpoint.path)
    (folder / "run/.lock").unlink()  # It names the machine.
    with tarfile.open(KEPT_RUN, "w:xz") as tar:
        tar.add(folder, arcname=".")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        make_the_kept_run(Path(name))
