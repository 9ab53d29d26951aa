"""The life of a forked rank, and the messages that it sends its launcher.

What a rank is told about its place in the job.
"""

import faulthandler
import os
import pickle
import pkgutil
import re
import sys
import textwrap
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Literal

from phalanx.errors import BadDevice, InputError, RunError, UnsoundState
from phalanx.events.log import plain
from phalanx.runtime.process.environment import use_threads
from phalanx.runtime.process.signals import StopRequest
from phalanx.runtime.protocol import Address, Failure, Start
from phalanx.storage.claim import Claim
from phalanx.storage.fence import check_fence


def never() -> bool:
    return False


def tell_nobody(event: str, **fields: object) -> None:
    """The report of a rank that nobody listens to."""


@dataclass(frozen=True, kw_only=True)
class AgentResources:
    """What an agent provides for a rank that it may have to restart."""

    start: Start
    fence: Path | None
    """With several nodes, a file that exists only while this generation may write into the run."""
    address: Address
    secret: bytes
    room: int
    """Bytes of host memory for each of this rank's snapshots."""
    environment: dict[str, str]
    recorder_fd: int = -1
    snapshot_fds: tuple[int, ...] = ()


@dataclass(frozen=True, kw_only=True)
class RankContext:
    rank: int
    world_size: int
    local_rank: int
    local_world_size: int
    node: str
    device_type: str
    threads: int
    store_address: tuple[str, int] | None = None
    """Where the ranks meet. None means `env://`, as under torchrun."""
    store_listen_fd: int | None = None
    """On rank 0, a socket that already listens at `store_address`, for `TCPStore(master_listen_fd=...)`."""
    agent_resources: AgentResources | None = None
    claim: Claim | None = None
    """The job's claim on the run's folder. Under torchrun only rank 0 has it."""
    stop_requested: Callable[[], bool] = never
    """Whether this rank was asked to save and stop. Ranks hear at different moments, so they must agree on a step."""
    report: Callable[..., None] = tell_nobody
    """`report(event, **fields)` appends to the event log and shows progress. Any thread may call it."""

    @property
    def fence(self) -> Path | None:
        return self.agent_resources.fence if self.agent_resources else None

    def check_folder(self) -> None:
        """Raises unless the run's folder is still this job's. Call it around reading from there."""
        if self.claim:
            self.claim.check()

    def check_may_write(self) -> None:
        """Raises unless the run's folder is still this job's, and this generation's."""
        self.check_folder()
        check_fence(self.fence)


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
class RankReport:
    event: str
    fields: dict[str, Any]


@dataclass(frozen=True)
class RankResult:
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


def run_rank(entry: str, argument: bytes, rank_context: RankContext, launcher_fd: int, *fds: int) -> None:
    """`fds` are those of `rank_context.agent_resources`, if it has any, and then rank 0's socket for the store."""
    launcher = Connection(launcher_fd)
    sending = threading.Lock()

    def send(message: RankReport | RankResult | Failure) -> None:
        with sending:
            launcher.send(message)

    def report(event: str, **fields: Any) -> None:
        send(RankReport(event, plain(fields)))

    try:
        faulthandler.enable()
        stop = StopRequest()
        stop.listen()
        use_threads(rank_context.threads)
        rank_context = replace(
            rank_context,
            store_listen_fd=fds[-1] if rank_context.rank == 0 else None,
            stop_requested=stop,
            report=report,
        )
        if rank_context.agent_resources:
            os.environ.update(rank_context.agent_resources.environment)
            rank_context = replace(
                rank_context,
                agent_resources=replace(rank_context.agent_resources, recorder_fd=fds[0], snapshot_fds=fds[1:3]),
            )
        value = pkgutil.resolve_name(entry)(pickle.loads(argument), rank_context)
        _flush()
        send(RankResult(value))
    except BaseException as error:
        _flush()
        with suppress(OSError):
            send(failure_of(rank_context.rank, error))
            # Waits to be killed with its connections open, so that no other rank fails for the lack of it.
            launcher.poll(None)


def _flush() -> None:
    with suppress(OSError):
        sys.stdout.flush()
        sys.stderr.flush()
