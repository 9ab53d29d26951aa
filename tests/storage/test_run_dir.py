import multiprocessing
import os
import signal
import socket

import pytest
from support.metadata import metadata

from phalanx.checkpoint.directory import DamagedCheckpoint, list_checkpoints, set_aside
from phalanx.checkpoint.format import Manifest
from phalanx.errors import InputError
from phalanx.storage.lock import claim_run_dir

# As the first release wrote it. Every later one must read it.
FORMAT_1 = (
    b'{"format":1,"step":1,"meta":{"lr":3e-05},"ranks":{"0":{"data_bytes":8,"index_checksum":"0"}},'
    b'"groups":[{"names":["a"],"shape":[2],"boxes":[[0,0,2]]}],"checksum":"0624fe199b492df8"}'
)


def write_manifest(run_dir, step, text=None):
    folder = run_dir / "checkpoints" / f"step-{step:08}"
    folder.mkdir(parents=True)
    manifest = Manifest(step=step, meta=metadata(tokens=step).to_json(), ranks={}, groups=[])
    (folder / "manifest.json").write_bytes(manifest.sealed() if text is None else text)


def test_a_second_job_is_refused_until_the_first_dies(tmp_path):
    context, run_dir = multiprocessing.get_context("fork"), tmp_path / "new" / "run"
    held = context.Event()

    def hold():
        with claim_run_dir(run_dir):
            held.set()
            signal.pause()

    first = context.Process(target=hold)
    first.start()
    try:
        assert held.wait(60)
        for _ in range(2):  # A refused job leaves the holder's name in place.
            with pytest.raises(InputError) as refusal, claim_run_dir(run_dir):
                pass
            assert f"host {socket.gethostname()}, pid {first.pid}" in str(refusal.value)
    finally:
        first.kill()
        first.join()
    for _ in range(2):
        with claim_run_dir(run_dir) as claimed:
            assert claimed.claim.path == run_dir


def test_a_run_dir_that_cannot_be_made_is_bad_input(tmp_path):
    (tmp_path / "file").touch()
    for run_dir in (tmp_path / "file", tmp_path / "file" / "run"):
        with pytest.raises(InputError, match="run_dir: cannot write to"), claim_run_dir(run_dir):
            pass


@pytest.mark.skipif(os.geteuid() == 0, reason="root writes anywhere")
def test_a_folder_made_read_only_after_a_run_is_bad_input(tmp_path):
    with claim_run_dir(tmp_path):
        tmp_path.chmod(0o555)
    with pytest.raises(InputError, match="Permission denied"), claim_run_dir(tmp_path):
        pass


def test_only_folders_with_a_manifest_are_listed_newest_first(tmp_path):
    assert list_checkpoints(tmp_path) == []
    for step in (20, 100_000_000, 0, 99_999_999):
        write_manifest(tmp_path, step)
    (tmp_path / "checkpoints" / "step-00000030").mkdir()
    (tmp_path / "checkpoints" / "step-00000040").touch()
    assert [each.metadata.tokens for each in list_checkpoints(tmp_path)] == [100_000_000, 99_999_999, 20, 0]


@pytest.mark.parametrize("text", [b"", b"[]", b"{}", b"\xff\x00", b"[" * 100_000, b'{"format": "2"}'], ids=range(6))
def test_a_damaged_manifest_spoils_only_its_own_checkpoint(tmp_path, text):
    write_manifest(tmp_path, 1)
    for _ in range(2):  # The same step can go bad twice.
        write_manifest(tmp_path, 2, text)
        damaged, good = list_checkpoints(tmp_path)
        with pytest.raises(DamagedCheckpoint, match=r"step-00000002/manifest\.json"):
            _ = damaged.metadata
        assert (set_aside(damaged) / "manifest.json").read_bytes() == text
        assert list_checkpoints(tmp_path) == [good]
        assert good.metadata.tokens == 1


def test_the_first_format_is_read_and_a_newer_one_is_refused_by_name(tmp_path):
    write_manifest(tmp_path, 1, FORMAT_1)
    write_manifest(tmp_path, 2, b'{"format": 2}')
    newer, first = list_checkpoints(tmp_path)
    assert (first.manifest.meta, first.shapes) == ({"lr": 3e-5}, {"a": (2,)})
    with pytest.raises(InputError, match="format 2 comes from a newer Phalanx"):
        _ = newer.metadata
