"""Classifies the exception that ended a rank."""

import re
import textwrap
import traceback
from typing import Literal

from phalanx.errors import BadDevice, CorruptState, InputError, RunError
from phalanx.runtime.protocol import Failure

LOST_PEER = re.compile(
    r"^\S*(DistNetworkError|DistStoreError|PeerUnreachable)"
    r"|^\S*Error: .*(closed by peer|reset by peer|connection was likely closed|gloo/transport|connectFullMesh)"
    r"|ncclRemoteError|NCCL communicator was aborted",
    re.MULTILINE,
)
NO_HOST_MEMORY = re.compile(r"DefaultCPUAllocator: can't allocate|std::bad_alloc|\[Errno 12\]")
NO_DEVICE_MEMORY = re.compile(r"out of memory|_STATUS_ALLOC_FAILED", re.IGNORECASE)
"""PyTorch's allocator, the CUDA runtime, NCCL and Triton all use the first wording, and cuBLAS and cuDNN the second."""
LONGEST_ALLOCATOR_MESSAGE = 600
LONGEST_MESSAGE = 20_000


class PeerUnreachable(Exception):
    """A rank cannot reach another node. That is no fault of its own."""


def failure_of(rank: int, error: BaseException) -> Failure:
    if isinstance(error, BadDevice):
        return Failure(error.rank, str(error), "bad device")
    if isinstance(error, CorruptState):
        return Failure(rank, str(error), "unsound")
    if isinstance(error, InputError | RunError):
        return Failure(rank, str(error), "input" if isinstance(error, InputError) else "run")
    if out_of_memory := _failed_allocation(rank, error):
        return out_of_memory
    # The whole trace is searched, because a pipeline wraps what its stages raise.
    trace = "".join(traceback.format_exception(error)).rstrip().encode(errors="backslashreplace").decode()
    lost_peer = LOST_PEER.search(trace) is not None
    return Failure(rank, f"Rank {rank} failed:\n{trace}"[-LONGEST_MESSAGE:], "lost peer" if lost_peer else "error")


def _failed_allocation(rank: int, error: BaseException) -> Failure | None:
    """Looks through the causes too, since a pipeline and the compiler wrap what is raised inside them."""
    seen: list[BaseException] = []
    cause: BaseException | None = error
    while cause is not None and cause not in seen:
        seen.append(cause)
        words = str(cause) or type(cause).__name__
        if isinstance(cause, MemoryError) or NO_HOST_MEMORY.search(words):
            return _out_of("host memory", rank, words)
        if isinstance(cause, RuntimeError) and NO_DEVICE_MEMORY.search(words):
            # CUDA has the same words for pinned host memory, so only the line that asked for it can tell.
            pinned = any("pin_memory" in (frame.line or "") for frame in traceback.extract_tb(cause.__traceback__, -1))
            return _out_of("host memory" if pinned else "device memory", rank, words)
        cause = cause.__cause__ or cause.__context__
    return None


def _out_of(kind: Literal["device memory", "host memory"], rank: int, words: str) -> Failure:
    return Failure(rank, f"Rank {rank} ran out of {kind}: {textwrap.shorten(words, LONGEST_ALLOCATOR_MESSAGE)}", kind)
