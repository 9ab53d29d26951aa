"""A checkpoint's life on disk: begun under another name, renamed into place whole, and renamed away to be deleted."""

import os
import shutil
import uuid
from contextlib import suppress
from pathlib import Path

from phalanx.store.checkpoints import REPLACED, checkpoints_folder, folder_name
from phalanx.store.claim import GONE, Claim, FolderLost
from phalanx.store.format import MANIFEST, Manifest, sync_folder, write_durably

_PARTIAL = ".partial-"


class FencedOut(Exception):
    """A later generation of ranks has the run."""


def refresh_names(folder: Path) -> None:
    """NFS trusts a cached name, for up to a minute, until it sees the folder change. That holds even for `open`.

    Setting the folder's time must reach the server under any mount options, and the reply shows a change.
    """
    with suppress(OSError):
        os.utime(folder)


def check_fence(fence: Path | None) -> None:
    if fence:
        refresh_names(fence.parent)
        try:
            fence.open("rb").close()
        except OSError as error:
            if error.errno in GONE:
                raise FencedOut from None
            raise


def check_writable(folder: Path, claim: Claim | None, fence: Path | None) -> None:
    """Raises unless this rank may change `folder`. No other job or generation knows of a rescue folder."""
    if claim:
        if folder != claim.path:
            return
        claim.check()
    check_fence(fence)


def shut_out_earlier_saves(run_dir: Path, fence: Path) -> None:
    """A rank that was cut off may have passed its fence and be about to commit. Its folder is no longer there."""
    unfinished = list(checkpoints_folder(run_dir).glob(f"{_PARTIAL}*"))
    check_fence(fence)
    for folder in unfinished:
        with suppress(OSError):
            folder.rename(_unused_name(folder.parent))


def begin(run_dir: Path, fence: Path | None = None, claim: Claim | None = None) -> Path:
    """Clears away what killed saves left, and makes an empty folder for the ranks to write into."""
    folder = checkpoints_folder(run_dir)
    folder.mkdir(parents=claim is None, exist_ok=True)
    sync_folder(run_dir)
    # Listed before the fence is checked, so that nothing here can be a later generation's.
    all_replaced, all_debris = list(folder.glob(f"step-*{REPLACED}")), list(folder.glob(f"{_PARTIAL}*"))
    check_writable(run_dir, claim, fence)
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


def commit(partial: Path, manifest: Manifest, fence: Path | None = None, claim: Claim | None = None) -> Path:
    check_writable(partial.parents[1], claim, fence=None)
    write_durably(partial / MANIFEST, [manifest.sealed()])
    sync_folder(partial)
    final = partial.with_name(folder_name(manifest.step))
    replaced = final.with_suffix(REPLACED)
    check_writable(partial.parents[1], claim, fence)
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


def abandon(partial: Path, claim: Claim | None) -> None:
    """Removes a save that failed, unless it lies in a folder that the job has lost."""
    with suppress(FolderLost):
        check_writable(partial.parents[1], claim, fence=None)
        shutil.rmtree(partial, ignore_errors=True)


def discard(folder: Path) -> None:
    shutil.rmtree(folder.rename(_unused_name(folder.parent)), ignore_errors=True)


def _unused_name(folder: Path) -> Path:
    return folder / f"{_PARTIAL}{uuid.uuid4().hex}"
