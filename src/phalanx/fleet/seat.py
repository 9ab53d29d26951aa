"""What a rank is told about its place in the job."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from phalanx.fleet.protocol import Address, Start
from phalanx.store.claim import Claim
from phalanx.store.commit import check_fence


def never() -> bool:
    return False


def tell_nobody(event: str, **fields: object) -> None:
    """The report of a rank that nobody listens to."""


@dataclass(frozen=True, kw_only=True)
class Care:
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
    slot_fds: tuple[int, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Seat:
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
    care: Care | None = None
    claim: Claim | None = None
    """The job's claim on the run's folder. Under torchrun only rank 0 has it."""
    stop_requested: Callable[[], bool] = never
    """Whether this rank was asked to save and stop. Ranks hear at different moments, so they must agree on a step."""
    report: Callable[..., None] = tell_nobody
    """`report(event, **fields)` appends to the event log and shows progress. Any thread may call it."""

    @property
    def fence(self) -> Path | None:
        return self.care.fence if self.care else None

    def check_folder(self) -> None:
        """Raises unless the run's folder is still this job's. Call it around reading from there."""
        if self.claim:
            self.claim.check()

    def check_may_write(self) -> None:
        """Raises unless the run's folder is still this job's, and this generation's."""
        self.check_folder()
        check_fence(self.fence)
