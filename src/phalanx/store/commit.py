"""A checkpoint's life on disk: begun under another name, renamed into place whole, and renamed away to be deleted."""

import shutil
import uuid
from contextlib import suppress
from pathlib import Path

from phalanx.store.checkpoints import REPLACED, checkpoints_folder, folder_name
from phalanx.store.format import MANIFEST, Manifest, sync_folder, write_durably

_PARTIAL = ".partial-"


class FencedOut(Exception):
    """A later generation of ranks has the run."""


def check_fence(fence: Path | None) -> None:
    if fence:
        try:
            fence.open("rb").close()  # Opening makes NFS ask its server.
        except FileNotFoundError:
            raise FencedOut from None


def shut_out_earlier_saves(run_dir: Path, fence: Path) -> None:
    """A rank that was cut off may have passed its fence and be about to commit. Its folder is no longer there."""
    unfinished = list(checkpoints_folder(run_dir).glob(f"{_PARTIAL}*"))
    check_fence(fence)
    for folder in unfinished:
        with suppress(OSError):
            folder.rename(_unused_name(folder.parent))


def begin(run_dir: Path, fence: Path | None = None) -> Path:
    """Clears away what killed saves left, and makes an empty folder for the ranks to write into."""
    folder = checkpoints_folder(run_dir)
    folder.mkdir(parents=True, exist_ok=True)
    sync_folder(run_dir)
    # Listed before the fence is checked, so that nothing here can be a later generation's.
    all_replaced, all_debris = list(folder.glob(f"step-*{REPLACED}")), list(folder.glob(f"{_PARTIAL}*"))
    check_fence(fence)
    for replaced in all_replaced:
        if replaced.with_suffix("").exists():
            discard(replaced)
        else:
            replaced.rename(replaced.with_suffix(""))
    for debris in all_debris:
        shutil.rmtree(debris, ignore_errors=True)
    partial = _unused_name(folder)
    partial.mkdir()
    return partial


def commit(partial: Path, manifest: Manifest, fence: Path | None = None) -> Path:
    write_durably(partial / MANIFEST, [manifest.sealed()])
    sync_folder(partial)
    final = partial.with_name(folder_name(manifest.step))
    replaced = final.with_suffix(REPLACED)
    check_fence(fence)
    if final.exists():
        final.rename(replaced)
    partial.rename(final)
    sync_folder(final.parent)
    with suppress(OSError):  # Usually there is none. If it will not go, the next save tries again.
        discard(replaced)
    return final


def bytes_of_killed_saves(run_dir: Path) -> int:
    """What the next save frees before it writes."""
    with suppress(OSError):
        return sum(file.stat().st_size for file in checkpoints_folder(run_dir).glob(f"{_PARTIAL}*/*"))
    return 0


def discard(folder: Path) -> None:
    shutil.rmtree(folder.rename(_unused_name(folder.parent)), ignore_errors=True)


def _unused_name(folder: Path) -> Path:
    return folder / f"{_PARTIAL}{uuid.uuid4().hex}"
