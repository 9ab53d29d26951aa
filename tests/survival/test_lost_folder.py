"""A live run's folder is removed, moved or copied. No trained step is lost, and no other job is touched."""

import os
import shlex
import shutil
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest
from support import warm
from support.command import events, running, write_tiny_run
from support.drill import Drill, undisturbed

from phalanx.checkpoint.directory import list_checkpoints
from phalanx.runtime.rendezvous import client, lease
from phalanx.storage import claim

RUN = ("train.steps=70", "train.numerics=exact", "train.micro_batch=1", "train.global_batch=2", "train.threads=1")
RUN += ("checkpoint.every=5",)
TWO_NODES = ("cluster.rendezvous=127.0.0.1:0", "cluster.nodes=2")


@pytest.fixture(scope="module")
def twin(tmp_path_factory):
    return undisturbed(tmp_path_factory.mktemp("twin"), *RUN, "layout.dp=1", "checkpoint.every=70")


@pytest.fixture
def impatient(monkeypatch):
    """The commands are forked from this process."""
    monkeypatch.setattr(claim, "AWAY_SECONDS", 1.0)
    monkeypatch.setattr(lease, "AWAY_SECONDS", 1.0)


def begin(drill, names):
    drill.slow(True)
    for name in names:
        drill.start(name)
    drill.wait_until(lambda: drill.events("checkpoint"))


def remove(folder):
    """As `rm -rf`, which someone would repeat if a save got in its way."""
    while folder.exists():
        shutil.rmtree(folder, ignore_errors=True)


def rescue_of(said):
    """The folder that the one message names. It holds the last step that was trained."""
    assert said.count("error: ") == 1 and "Traceback" not in said, said
    *words, run_file = shlex.split(said.strip().rpartition(": ")[2])
    assert words == ["phalanx", "train"], said
    folder = Path(run_file).parent
    steps = [record["step"] for record in events(folder, "step")]
    assert sorted(set(steps)) == list(range(1, list_checkpoints(folder)[0].step + 1))
    return folder


def result_of_resuming(drill, folder, *overrides):
    warm.phalanx("train", folder / "resolved.yaml", "checkpoint.every=70", "layout.dp=1", *overrides)
    drill.run_dir = folder
    return drill.result()


def test_a_fresh_job_in_the_place_of_a_removed_one_meets_nothing_of_it(twin, tmp_path, impatient):
    with Drill(tmp_path, *RUN, "layout.dp=1") as drill:
        begin(drill, "a")
        remove(drill.run_dir)
        fresh = ("seed=1", "train.steps=12", "checkpoint.every=4", "checkpoint.keep=3", "layout.dp=1")
        warm.phalanx("train", drill.run_file, *fresh)
        rescue = rescue_of(drill.nodes["a"].ends_with(1))
    assert [each.step for each in list_checkpoints(drill.run_dir)] == [12, 8, 4]
    assert [record["step"] for record in drill.events("step")] == list(range(1, 13))
    assert not drill.events("incident")
    assert (rescue / "tokenizer" / "tokenizer.json").is_file()
    assert result_of_resuming(drill, rescue) == twin


@pytest.mark.parametrize("gone", ["run", "run/.fleet/baton*"])
def test_two_nodes_save_elsewhere_and_end(twin, tmp_path, impatient, gone):
    with Drill(tmp_path, *RUN, *TWO_NODES) as drill:
        begin(drill, "ab")
        [path] = tmp_path.glob(gone)
        remove(path) if path.is_dir() else path.unlink()
        [rescue] = {rescue_of(node.ends_with(1)) for node in drill.nodes.values()}
    assert not list(tmp_path.glob(gone))
    assert result_of_resuming(drill, rescue, "cluster.nodes=1", "cluster.min_nodes=1") == twin


def test_a_rank_that_dies_with_the_folder_gone_is_saved_from_its_snapshot(twin, tmp_path, impatient):
    with Drill(tmp_path, *RUN, "layout.dp=1") as drill:
        begin(drill, "a")
        [worker] = drill.events("start")[0]["workers"]
        drill.run_dir.rename(tmp_path / "moved")
        os.kill(worker["pid"], signal.SIGKILL)
        assert "phalanx train" in drill.nodes["a"].ends_with(1)
    [rescue] = tmp_path.glob("run-rescued-*")
    assert not drill.run_dir.exists()
    assert result_of_resuming(drill, rescue) == twin
    assert drill.events("start")[-1]["restored_from"] == "disk"


def test_a_node_with_neither_folder_nor_coordinator_ends(tmp_path, impatient, monkeypatch):
    monkeypatch.setattr(client, "LOST_SECONDS", 3.0)
    with Drill(tmp_path, *RUN, *TWO_NODES) as drill:
        begin(drill, "ab")
        coordinator = drill.coordinator()
        drill.run_dir.rename(tmp_path / "moved")
        drill.kill(coordinator)
        [last] = drill.nodes.values()
        assert "lost its run_dir" in last.ends_with(1)
    assert not drill.run_dir.exists()


def test_two_nodes_train_on_through_a_short_absence_a_copy_and_the_removal_of_their_checkpoints(twin, tmp_path):
    with Drill(tmp_path, *RUN, *TWO_NODES, "checkpoint.every=1000") as drill:
        drill.slow(True)
        with Drill(tmp_path, *RUN, "checkpoint.every=2") as first:
            first.start()
            first.wait_until(lambda: first.events("checkpoint"))
        for name in "ab":
            drill.start(name)
        drill.wait_for_steps(on="ab")
        drill.run_dir.rename(tmp_path / "away")
        time.sleep(1)
        (tmp_path / "away").rename(drill.run_dir)
        drill.wait_for_steps(on="ab")
        with suppress(shutil.Error):
            shutil.copytree(drill.run_dir, tmp_path / "copy")
        remove(drill.run_dir / "checkpoints")
        with Drill(tmp_path / "other", *RUN, *TWO_NODES) as copy:
            copy.run_dir, copy.run_file, copy.overrides = tmp_path / "copy", tmp_path / "copy" / "resolved.yaml", ()
            for name in "ab":
                copy.start(name)
            drill.wait_until(lambda: list_checkpoints(drill.run_dir))
            assert copy.finish().result() == twin
        drill.slow(False)
        assert drill.finish().result() == twin
    assert len(drill.events("start")) == 2
    assert [incident["action"] for incident in drill.events("incident")] == ["saved at once"]
    assert not list(tmp_path.glob("*-rescued-*"))


def test_under_torchrun_the_ranks_save_elsewhere(tmp_path):
    torchrun = (sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d")
    torchrun += ("--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", "-m", "phalanx")
    with running("train", write_tiny_run(tmp_path), "train.steps=100000", program=torchrun) as job:
        job.wait_until(lambda: events(tmp_path / "run", "checkpoint"))
        remove(tmp_path / "run")
        [message] = [line for line in job.ends_with(1).splitlines() if line.startswith("error: ")]
    assert rescue_of(message).parent == tmp_path
    assert not (tmp_path / "run").exists()
