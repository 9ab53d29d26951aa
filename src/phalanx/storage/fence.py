"""Fencing: a rank of an earlier generation, or of a job that has lost its folder, may write nothing."""

import os
from contextlib import suppress
from pathlib import Path

from phalanx.storage.claim import GONE, Claim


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
