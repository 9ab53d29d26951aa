"""Saves while the run's folder is away, lost, or emptied of its checkpoints."""

import shutil
import threading
import time

import pytest
import torch
import torch.distributed as dist
from support.metadata import metadata

from phalanx.checkpoint import async_save
from phalanx.checkpoint.async_save import AsyncCheckpointWriter, SaveFailed, SaveSucceeded
from phalanx.checkpoint.directory import list_checkpoints
from phalanx.distributed.shards import TensorShard
from phalanx.storage import claim
from phalanx.storage.lock import claim_run_dir
from phalanx.train.checkpointing import disk


@pytest.fixture
def held(tmp_path):
    with claim_run_dir(tmp_path / "run") as lock:
        yield lock.claim


def save(held, *steps):
    writer = AsyncCheckpointWriter(held.path, 0, 1, dist.HashStore(), keep=1, claim=held)
    for step in steps:
        writer.save(step, [TensorShard("a", (4,), (0,), torch.zeros(4))], metadata())
    return writer.wait()


def steps_in(folder):
    return [checkpoint.step for checkpoint in list_checkpoints(folder)]


def test_a_save_waits_for_a_folder_that_is_away(held, tmp_path, monkeypatch):
    monkeypatch.setattr(claim, "AWAY_SECONDS", 60.0)
    away = held.path.rename(tmp_path / "away")
    threading.Timer(0.3, away.rename, [held.path]).start()
    save(held, 1)
    assert steps_in(held.path) == [1] and list(tmp_path.iterdir()) == [held.path]


def test_a_copy_that_takes_the_folders_place_during_a_save_is_not_changed(held, tmp_path, monkeypatch):
    monkeypatch.setattr(claim, "AWAY_SECONDS", 0.1)
    save(held, 1)
    write_tensor_shards, copied = async_save.write_tensor_shards, []

    def write_and_replace(*arguments):
        report = write_tensor_shards(*arguments)
        if not copied:
            shutil.copytree(held.path.rename(tmp_path / "old"), held.path)
            copied.extend(sorted(held.path.rglob("*")))
        return report

    monkeypatch.setattr(async_save, "write_tensor_shards", write_and_replace)
    assert [type(outcome) for outcome in save(held, 2, 3)] == [SaveFailed, SaveSucceeded]
    assert sorted(held.path.rglob("*")) == copied
    assert (steps_in(held.path), steps_in(held.rescue_folder())) == ([1], [3])


def test_the_removal_of_every_checkpoint_is_noticed(held, monkeypatch):
    monkeypatch.setattr(disk, "POLL_SECONDS", 0.02)
    save(held, 1)
    watch = disk.RemovalWatch(held)
    watch.expected = True
    time.sleep(0.2)
    assert not watch.removed
    shutil.rmtree(held.path / "checkpoints")
    deadline = time.monotonic() + 60
    while not watch.removed:
        assert time.monotonic() < deadline
        time.sleep(0.01)
    watch.expected = False
    save(held, 2)
    assert steps_in(held.path) == [2]
