"""The life of a forked rank, and the messages that it sends its launcher."""

import faulthandler
import os
import pickle
import pkgutil
import re
import sys
import textwrap
import threading
import traceback
from contextlib import suppress
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from typing import Any, Literal

from phalanx.errors import BadDevice, InputError, RunError, UnsoundState
from phalanx.events import plain
from phalanx.fleet.environment import use_threads
from phalanx.fleet.protocol import Failure
from phalanx.fleet.seat import Seat
from phalanx.fleet.signals import StopRequest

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


@dataclass(frozen=True)
class Report:
    event: str
    fields: dict[str, Any]


@dataclass(frozen=True)
class Result:
    value: Any


def failure_of(rank: int, error: BaseException) -> Failure:
    if isinstance(error, BadDevice):
        return Failure(error.rank, str(error), "bad device")
    if isinstance(error, UnsoundState):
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


def run_rank(entry: str, argument: bytes, seat: Seat, launcher_fd: int, *fds: int) -> None:
    """`fds` are those of `seat.care`, if it has any, and then rank 0's socket for the store."""
    launcher = Connection(launcher_fd)
    sending = threading.Lock()

    def send(message: Report | Result | Failure) -> None:
        with sending:
            launcher.send(message)

    def report(event: str, **fields: Any) -> None:
        send(Report(event, plain(fields)))

    try:
        faulthandler.enable()
        stop = StopRequest()
        stop.listen()
        use_threads(seat.threads)
        seat = replace(seat, store_listen_fd=fds[-1] if seat.rank == 0 else None, stop_requested=stop, report=report)
        if seat.care:
            os.environ.update(seat.care.environment)
            seat = replace(seat, care=replace(seat.care, recorder_fd=fds[0], slot_fds=fds[1:3]))
        value = pkgutil.resolve_name(entry)(pickle.loads(argument), seat)
        _flush()
        send(Result(value))
    except BaseException as error:
        _flush()
        with suppress(OSError):
            send(failure_of(seat.rank, error))
            # Waits to be killed with its connections open, so that no other rank fails for the lack of it.
            launcher.poll(None)


def _flush() -> None:
    with suppress(OSError):
        sys.stdout.flush()
        sys.stderr.flush()
