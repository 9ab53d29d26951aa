"""A run's folder on a disk that is nearly full, and after it was copied or moved."""

import errno
import os
import shutil
import subprocess
import sys
import threading
from unittest.mock import MagicMock

import pytest
from support.command import events, write_tiny_run
from support.training import train
from support.warm import phalanx

from phalanx.checkpoint import async_save
from phalanx.checkpoint.directory import list_checkpoints
from phalanx.checkpoint.retention import bytes_on_disk
from phalanx.events.sink_process import follow
from phalanx.spec.config.load import load_run

WITH_ANCHORS = "layout.dp=1", "checkpoint={every: 4, keep: 3}", "guard.rollback_steps=16", "train.steps=48"


def steps_of(run_dir):
    return [checkpoint.step for checkpoint in list_checkpoints(run_dir)]


@pytest.fixture
def disk_for(tmp_path):
    """Mounts a disk with room for that many of the tiny run's checkpoints, and 100 kB for its other files."""
    disk = tmp_path / "disk"
    disk.mkdir()
    train(tmp_path / "sample", "layout.dp=1", "train.steps=1")
    each = bytes_on_disk(list_checkpoints(tmp_path / "sample/run")[0])

    def mount(count):
        words = ["mount", "-t", "tmpfs", "-o", f"size={int(count * each) + 100_000}", "tmpfs", disk]
        if subprocess.run(words, capture_output=True).returncode:
            pytest.skip("needs the privilege to mount a tmpfs")
        return disk / "run"

    yield mount
    subprocess.run(["umount", "--lazy", disk], capture_output=True)


def test_anchors_give_way_to_a_new_save_and_too_small_a_disk_is_refused(disk_for, tmp_path):
    run_file, run_dir = write_tiny_run(tmp_path), disk_for(4.4)
    settings = *WITH_ANCHORS, f"run_dir={run_dir}"
    said = phalanx("train", run_file, *settings, "checkpoint.keep=4", status=2).stderr
    assert "5 checkpoints" in said and "checkpoint.keep (4)" in said and not run_dir.exists()
    assert "will give way" in phalanx("train", run_file, *settings).stdout
    assert [each["step"] for each in events(run_dir, "checkpoint")] == list(range(4, 49, 4))
    assert steps_of(run_dir)[:3] == [48, 44, 40] and not events(run_dir, "incident")


def test_under_a_quota_an_anchor_gives_way_and_the_save_is_tried_again(tmp_path, monkeypatch):
    write_tensor_shards = async_save.write_tensor_shards

    def within_quota(*args):
        if len(steps_of(tmp_path / "run")) >= 4:
            raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))
        return write_tensor_shards(*args)

    monkeypatch.setattr(async_save, "write_tensor_shards", within_quota)
    ran = train(tmp_path, *WITH_ANCHORS, "train.steps=34")
    assert {each["action"] for each in ran.of("incident")} == {"gave up an anchor to try again"}
    assert not ran.error and steps_of(tmp_path / "run")[0] == 34 and len(steps_of(tmp_path / "run")) >= 3


def test_a_copy_is_a_run_of_its_own_and_a_moved_run_is_the_same_run(tmp_path, monkeypatch):
    def sent_to_wandb(run_dir):
        wandb, dismissed = MagicMock(__version__="0.32.0"), threading.Event()
        dismissed.set()
        with monkeypatch.context() as patch:
            patch.setitem(sys.modules, "wandb", wandb)
            follow("wandb", run_dir, "trial", dismissed)
        logged = [call.args[0] for call in wandb.init.return_value.log.call_args_list]
        return wandb.init.call_args.kwargs["id"], [each["step"] for each in logged if "train/loss" in each]

    run_dir, copy, moved = (tmp_path / name for name in ("run", "copy", "moved"))
    phalanx("train", write_tiny_run(tmp_path), "layout.dp=1", "train.steps=2")
    original, _ = sent_to_wandb(run_dir)
    shutil.copytree(run_dir, copy, copy_function=os.link)  # As `cp -al`, which shares the files.
    log = (run_dir / "events.jsonl").read_bytes()

    assert f"a copy of {run_dir}" in phalanx("train", copy / "resolved.yaml", "train.steps=3").stdout
    assert (run_dir / "events.jsonl").read_bytes() == log and (steps_of(run_dir)[0], steps_of(copy)[0]) == (2, 3)
    own, steps = sent_to_wandb(copy)
    assert own != original and steps == [1, 2, 3]
    phalanx("train", copy / "resolved.yaml", "train.steps=4")
    assert sent_to_wandb(copy) == (own, [4])

    assert load_run(shutil.copy(run_dir / "resolved.yaml", copy / "mine.yaml")).run_dir == copy
    assert load_run(copy / "mine.yaml", [f"run_dir={run_dir}"]).run_dir == run_dir

    edited = (copy / "resolved.yaml").read_text().replace(f"run_dir: {copy}", f"run_dir: {tmp_path / 'chosen'}")
    (copy / "resolved.yaml").write_text(edited)
    assert load_run(copy / "resolved.yaml").run_dir == tmp_path / "chosen"

    run_dir.rename(moved)
    phalanx("train", moved / "resolved.yaml", "train.steps=3")
    assert sent_to_wandb(moved) == (original, [3]) and not run_dir.exists()
