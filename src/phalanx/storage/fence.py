"""Implements fencing: a rank of an earlier generation may write nothing.

A fence is a file that exists for exactly as long as its generation may write. The leader lease renames it.
"""

import os
from contextlib import suppress
from pathlib import Path

from phalanx.storage.claim import GONE


class FencedOut(Exception):
    """A later generation of ranks has the run."""


def refresh_names(folder: Path) -> None:
    """Makes NFS forget the names that it has cached for `folder`.

    NFS trusts a cached name for up to a minute, even in `open`, until it sees the folder change. Setting the folder's
    time reaches the server under any mount options, and the reply shows a change.
    """
    with suppress(OSError):
        os.utime(folder)


def check_fence(fence: Path | None) -> None:
    """Raises FencedOut if the fence is gone. A job on one node has none."""
    if fence:
        refresh_names(fence.parent)
        try:
            fence.open("rb").close()
        except OSError as error:
            if error.errno in GONE:
                raise FencedOut from None
            raise
