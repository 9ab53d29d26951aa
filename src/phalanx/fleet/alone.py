"""The link of a job that has one node: the coordinator is in this process, and no port of ours is open."""

from multiprocessing.connection import Connection

from phalanx.fleet.host import Host
from phalanx.fleet.protocol import Order, Outcome, Status


class Alone:
    address = ("127.0.0.1", 0)
    secret = b""

    def __init__(self, host: Host) -> None:
        self.environment: dict[str, str] = {}
        self.doorbells: list[Connection] = []
        self._host = host
        self._order: Order | None = None

    def post(self, status: Status) -> None:
        self._order = self._host.exchange(status)

    def collect(self) -> list[Order | Outcome | None]:
        return [self._order]

    def fence(self, generation: int) -> None:
        """The folder's lock is enough, since the ranks die with its holder."""
