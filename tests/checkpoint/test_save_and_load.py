import ctypes
import gc
import json
import multiprocessing
import os
import signal
import subprocess
import time
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from support.metadata import metadata
from support.ranks import run_ranks

from phalanx.checkpoint import save
from phalanx.checkpoint.async_save import AsyncCheckpointWriter, SaveFailed, SaveSucceeded
from phalanx.checkpoint.directory import Checkpoint, DamagedCheckpoint, list_checkpoints, set_aside
from phalanx.checkpoint.load import load
from phalanx.distributed.shards import TensorShard
from phalanx.errors import InputError
from phalanx.storage.files import checksum, compact

SHAPES = {"weights/a": (23, 7), "weights/b": (5, 11), "exp_avg/a": (23, 7), "weights/norm": (13,), "tiny": (1,)}


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    """So that these small tensors span several checksum blocks."""
    monkeypatch.setattr(save, "BLOCK_BYTES", 64)


def state(step, shapes=SHAPES):
    generator = torch.Generator().manual_seed(step)
    dtypes = (torch.float32, torch.float64)
    return {n: torch.randn(s, generator=generator, dtype=dtypes[i % 2]) for i, (n, s) in enumerate(shapes.items())}


def tensor_shards_of(tensors, rank=0, count=1, dim=0):
    """This rank's ragged share of each tensor, as views."""
    tensor_shards = []
    for name, whole in tensors.items():
        along = min(dim, whole.ndim - 1)
        parts = whole.tensor_split(count, along)
        start = sum(part.shape[along] for part in parts[:rank])
        if parts[rank].numel():
            offset = tuple(start if d == along else 0 for d in range(whole.ndim))
            tensor_shards.append(TensorShard(name, tuple(whole.shape), offset, parts[rank]))
    return tensor_shards


def assert_loads(checkpoint, expected, *sharding):
    blank = {name: torch.full_like(whole, torch.nan) for name, whole in expected.items()}
    tensor_shards = tensor_shards_of(blank, *sharding)
    load(checkpoint, tensor_shards)
    assert all(
        torch.equal(tensor_shard.data, expected[tensor_shard.name][tensor_shard.box]) for tensor_shard in tensor_shards
    )
    assert sum(int((~t.isnan()).sum()) for t in blank.values()) == sum(
        tensor_shard.data.numel() for tensor_shard in tensor_shards
    )


def saver_of(run_dir, keep=3, **options):
    store = dist.distributed_c10d._get_default_store()
    return AsyncCheckpointWriter(run_dir, dist.get_rank(), dist.get_world_size(), store, keep, **options)


def save_alone(run_dir, step, keep=3, tensors=None):
    saver = AsyncCheckpointWriter(run_dir, 0, 1, dist.HashStore(), keep)
    saver.save(step, tensor_shards_of(tensors or state(step)), metadata(tokens=step))
    [outcome] = saver.wait()
    assert isinstance(outcome, SaveSucceeded), outcome
    return Checkpoint.expected(run_dir, step)


def save_on_ranks(run_dir, count, step=1):
    def work(rank):
        saver = saver_of(run_dir)
        saver.save(step, tensor_shards_of(state(step), rank, count), metadata())
        saver.wait()

    run_ranks(count, work)
    return list_checkpoints(run_dir)[0]


def steps(run_dir):
    return [checkpoint.step for checkpoint in list_checkpoints(run_dir)]


def folders(run_dir):
    return sorted(path.name for path in (run_dir / "checkpoints").iterdir())


def flip(file, position):
    data = bytearray(file.read_bytes())
    data[position] ^= 1
    file.write_bytes(data)


def test_three_ranks_save_rows_and_two_load_columns(tmp_path):
    def save(rank):
        saver = saver_of(tmp_path, keep=2)
        for step in (1, 2, 3):
            tensors, meta = state(step), metadata(data={"sample": step})
            copy = TensorShard("weights/a", (23, 7), (0, 0), torch.zeros(23, 7), primary=False)
            saver.save(step, [*tensor_shards_of(tensors, rank, 3), copy], meta)
            # Training goes on while the thread writes.
            meta.data["sample"] = -1
            for tensor in tensors.values():
                tensor.zero_()
        return saver.wait(), saver.poll(), steps(tmp_path)

    (outcomes, again, seen), *others = run_ranks(3, save)
    assert [(type(outcome), outcome.step) for outcome in outcomes] == [
        (SaveSucceeded, 1),
        (SaveSucceeded, 2),
        (SaveSucceeded, 3),
    ]
    assert (again, seen, others) == ([], [3, 2], [([], [], [3, 2])] * 2)
    newest = list_checkpoints(tmp_path)[0]
    assert newest.path == outcomes[-1].path == tmp_path / "checkpoints" / "step-00000003"
    assert newest.metadata == metadata(data={"sample": 3})
    files = sorted(newest.path.glob("*.safetensors"))
    assert outcomes[-1].bytes == sum(file.stat().st_size for file in files)
    assert torch.equal(torch.cat([load_file(file)["weights/b"] for file in files]), state(3)["weights/b"])
    run_ranks(2, lambda rank: assert_loads(newest, state(3), rank, 2, 1))


def test_any_box_loads_from_a_grid_of_boxes(tmp_path):
    whole = state(1)["weights/a"]

    def save(rank):
        rows, columns = (slice(0, 9), slice(9, 23))[rank // 2], (slice(0, 4), slice(4, 7))[rank % 2]
        saver = saver_of(tmp_path)
        saver.save(1, [TensorShard("a", (23, 7), (rows.start, columns.start), whole[rows, columns])], metadata())
        saver.wait()

    run_ranks(4, save)
    [checkpoint] = list_checkpoints(tmp_path)

    def spans(size):
        return st.lists(st.integers(0, size), min_size=2, max_size=2, unique=True).map(sorted)

    @settings(derandomize=True, deadline=None, max_examples=40, database=None)
    @given(st.lists(st.tuples(spans(23), spans(7)), min_size=1, max_size=2))
    def check(boxes):
        # Two boxes of one name are what a rank with both ends of a tied model holds.
        tensor_shards = [
            TensorShard("a", (23, 7), (r[0], c[0]), torch.empty(r[1] - r[0], c[1] - c[0]).double()) for r, c in boxes
        ]
        load(checkpoint, tensor_shards)
        assert all(torch.equal(tensor_shard.data, whole[tensor_shard.box].double()) for tensor_shard in tensor_shards)

    check()


def test_a_rank_reads_only_the_files_and_blocks_that_it_needs(tmp_path):
    checkpoint = save_on_ranks(tmp_path, 3)
    for file in checkpoint.path.glob("rank-0000[02].*"):
        file.unlink()
    assert_loads(checkpoint, state(1), 1, 3)
    with pytest.raises(DamagedCheckpoint, match=r"rank-00000\.safetensors"):
        assert_loads(checkpoint, state(1))
    entry = checkpoint.index(1).entries["weights/a"]
    flip(checkpoint.data_file(1), entry.start)
    load(checkpoint, [TensorShard("weights/a", (23, 7), (entry.offset[0] + entry.block_rows, 0), torch.empty(1, 7))])
    with pytest.raises(DamagedCheckpoint, match="checksum of weights/a"):
        load(checkpoint, [TensorShard("weights/a", (23, 7), entry.offset, torch.empty(1, 7))])


@pytest.mark.parametrize("name", ["rank-00000.safetensors", "rank-00000.json", "manifest.json"])
def test_a_flipped_byte_or_a_cut_anywhere_is_found_and_named(tmp_path, name):
    older, file = save_alone(tmp_path, 1), save_alone(tmp_path, 2).path / name
    good = file.read_bytes()

    def assert_damaged():
        with pytest.raises(DamagedCheckpoint, match=name):
            assert_loads(list_checkpoints(tmp_path)[0], state(2))
        file.write_bytes(good)

    for position in [*range(0, len(good), len(good) // 40), -1]:
        flip(file, position)
        assert_damaged()
    for length in (0, len(good) // 2, len(good) - 1):
        os.truncate(file, length)
        assert_damaged()
    assert_loads(older, state(1))


def forge(checkpoint, change):
    """Edits the manifest and gives it a valid checksum."""
    file = checkpoint.path / "manifest.json"
    fields = json.loads(file.read_bytes())
    del fields["checksum"]
    change(fields)
    file.write_bytes(compact({**fields, "checksum": checksum(compact(fields))}))
    return replace(checkpoint)


@pytest.mark.parametrize(
    "change",
    [
        lambda m: m["ranks"].update({"../../elsewhere": m["ranks"]["0"]}),
        lambda m: m["groups"][0]["boxes"][0].__setitem__(0, "../elsewhere"),
        lambda m: m["groups"][0]["boxes"][0].__setitem__(0, 7),
        lambda m: m["groups"][0]["boxes"][0].__setitem__(1, -1),
        lambda m: m["groups"][0]["boxes"][0].__setitem__(3, 10**30),
        lambda m: m["groups"][0]["boxes"][0].__setitem__(3, 22),
        lambda m: m["groups"][0]["boxes"][0].pop(),
        lambda m: m.update(step=9),
        lambda m: m.update(meta=[]),
    ],
)
def test_a_forged_manifest_is_damage(tmp_path, change):
    checkpoint = forge(save_alone(tmp_path, 1), lambda manifest: None)
    assert_loads(checkpoint, state(1))
    with pytest.raises(DamagedCheckpoint, match=r"manifest\.json"):
        assert_loads(forge(checkpoint, change), state(1))


def test_another_model_is_bad_input_and_not_damage(tmp_path):
    checkpoint = save_alone(tmp_path, 1)
    with pytest.raises(InputError, match=r"weights/a as \[24, 7\].*\[23, 7\]"):
        load(checkpoint, tensor_shards_of({"weights/a": torch.empty(24, 7)}))
    with pytest.raises(InputError, match=r"weights/c.*does not have it"):
        load(checkpoint, tensor_shards_of({"weights/c": torch.empty(2)}))


def test_a_killed_save_does_not_count_and_is_cleared_away(tmp_path):
    def work(rank):
        saver = saver_of(tmp_path, keep=1)
        saver.save(1, tensor_shards_of(state(1), rank, 2), metadata())
        saver.wait()
        dist.barrier()
        if rank == 0:
            saver.save(2, tensor_shards_of(state(2), rank, 2), metadata())
            saver.wait()
        while not list(tmp_path.glob("checkpoints/.partial-*/rank-00000.json")):
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGKILL)

    with pytest.raises(AssertionError, match="rank 1 died"):
        run_ranks(2, work)
    assert len(folders(tmp_path)) == 2
    [checkpoint] = list_checkpoints(tmp_path)
    assert_loads(checkpoint, state(1))
    save_alone(tmp_path, 2)
    assert folders(tmp_path) == ["step-00000001", "step-00000002"]


@pytest.mark.parametrize("rename", [1, 2, 3, 4])
def test_replacing_a_step_survives_a_kill_at_every_rename(tmp_path, rename):
    def work():
        real, calls = Path.rename, iter(range(1, 100))

        def dying(path, target):
            if next(calls) == rename:
                os.kill(os.getpid(), signal.SIGKILL)
            return real(path, target)

        Path.rename = dying
        save_alone(tmp_path, 1, tensors=state(100))

    save_alone(tmp_path, 1)
    process = multiprocessing.get_context("fork").Process(target=work)
    process.start()
    process.join()
    assert process.exitcode == (0 if rename == 4 else -signal.SIGKILL)
    expected = state(1 if rename <= 2 else 100)
    [checkpoint] = list_checkpoints(tmp_path)
    assert_loads(checkpoint, expected)
    save_alone(tmp_path, 2)
    assert folders(tmp_path) == ["step-00000001", "step-00000002"]
    assert_loads(list_checkpoints(tmp_path)[1], expected)


def test_a_full_disk_fails_the_save_and_spares_the_last_good_one(tmp_path):
    def work(rank):
        saver, outcomes = saver_of(tmp_path, keep=1), []
        for step in (1, 2, 3):
            tensor_shards = tensor_shards_of(state(step), rank, 2)
            if (step, rank) == (2, 1):
                tensor_shards += tensor_shards_of({"large": torch.zeros(1 << 16)})
            saver.save(step, tensor_shards, metadata())
            outcomes += saver.wait()
            assert folders(tmp_path) == [f"step-0000000{3 if step == 3 else 1}"]
            assert_loads(list_checkpoints(tmp_path)[0], state(3 if step == 3 else 1))
            dist.barrier()
        return outcomes

    def on_a_small_disk():
        # In a mount namespace of its own, so that the tmpfs goes with this process.
        mounts = [["--make-rprivate", "/"], ["-t", "tmpfs", "-o", "size=128k", "tmpfs", tmp_path]]
        if ctypes.CDLL(None).unshare(0x20000) or any(subprocess.call(["mount", *words]) for words in mounts):
            os._exit(77)
        (first, second, third), _ = run_ranks(2, work)
        assert (type(first), type(second), type(third)) == (SaveSucceeded, SaveFailed, SaveSucceeded)
        assert "No space left" in second.message

    process = multiprocessing.get_context("fork").Process(target=on_a_small_disk)
    process.start()
    process.join()
    if process.exitcode == 77:
        pytest.skip("mounting a tmpfs needs a privilege that this process lacks")
    assert process.exitcode == 0


def test_saves_that_cannot_be_whole_fail_without_hanging(tmp_path):
    (tmp_path / "file").touch()

    def work(rank):
        blocked, gappy, impatient = saver_of(tmp_path / "file"), saver_of(tmp_path), saver_of(tmp_path, timeout=0.1)
        blocked.save(1, tensor_shards_of(state(1), rank, 2), metadata())
        gappy.save(1, tensor_shards_of(state(1), rank, 3), metadata())
        outcomes = blocked.wait() + gappy.wait()
        if rank == 0:
            impatient.save(1, tensor_shards_of(state(1), rank, 2), metadata())
        return outcomes + impatient.wait()

    (blocked, gappy, impatient), _ = run_ranks(2, work)
    assert "Not a directory" in blocked.message
    assert "saved 112 values of exp_avg/a, which has 161" in gappy.message
    assert "ranks [1] had not written" in impatient.message
    assert folders(tmp_path) == []


def test_replicas_write_nothing_and_the_store_does_not_grow(tmp_path):
    server = multiprocessing.get_context("fork").SimpleQueue()

    def work(rank):
        store = dist.TCPStore("127.0.0.1", server.get() if rank else 0, is_master=rank == 0, wait_for_workers=False)
        if rank == 0:
            server.put(store.port)
        saver, keys = AsyncCheckpointWriter(tmp_path, rank, 2, store, 1), []
        for step in (1, 2, 3):
            saver.save(
                step,
                [replace(tensor_shard, primary=rank == 1) for tensor_shard in tensor_shards_of(state(step))],
                metadata(),
            )
            saver.wait()
            keys.append(store.num_keys())
            dist.barrier()
        return keys

    assert len(set(run_ranks(2, work)[0])) == 1
    [checkpoint] = list_checkpoints(tmp_path)
    assert {file.stem for file in checkpoint.path.iterdir()} == {"manifest", "rank-00001"}
    assert_loads(checkpoint, state(3))


def test_no_host_copy_outlives_a_save(tmp_path):
    def copies():
        return sum(type(thing) is torch.Tensor and thing.shape == (1237,) for thing in gc.get_objects())

    saver, tensor_shards = (
        AsyncCheckpointWriter(tmp_path, 0, 1, dist.HashStore(), 1),
        [TensorShard("a", (1237,), (0,), torch.zeros(1237))],
    )
    saver.save(1, tensor_shards, metadata())
    saver.wait()
    assert copies() == 1


def test_damaged_checkpoints_never_push_out_good_ones(tmp_path):
    _, second, third = (save_alone(tmp_path, step) for step in (1, 2, 3))
    flip(second.path / "manifest.json", 40)
    os.truncate(third.data_file(0), 10)
    save_alone(tmp_path, 4, keep=2)
    assert steps(tmp_path) == [4, 3, 2, 1]
    aside = set_aside(third)
    save_alone(tmp_path, 5, keep=2)
    assert folders(tmp_path) == [aside.name, "step-00000004", "step-00000005"]


def test_retention_spares_the_step_just_saved_and_one_being_read(tmp_path):
    save_alone(tmp_path, 9)
    with save_alone(tmp_path, 1, keep=1).pinned():
        save_alone(tmp_path, 2, keep=1)
    assert steps(tmp_path) == [9, 2, 1]
    save_alone(tmp_path, 10, keep=1)
    assert steps(tmp_path) == [10]
