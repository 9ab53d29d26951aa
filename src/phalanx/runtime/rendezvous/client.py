"""The link of a job that has several nodes: it finds the coordinator, reports to it, and takes its place if it goes.

The link of a job that has one node: the coordinator is in this process, and no port of ours is open.
"""

import os
import select
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from queue import SimpleQueue

from phalanx.runtime.protocol import LEASE_SECONDS, LOST_SECONDS, Address, Heartbeat, HeartbeatReply, JobOutcome
from phalanx.runtime.rendezvous.lease import FREE, LeaderLease, LeaseRecord
from phalanx.runtime.rendezvous.server import (
    STRANDED_SECONDS,
    CoordinatorRunner,
    CoordinatorServer,
    JobFingerprint,
    Opening,
    ServerResponse,
)
from phalanx.runtime.rendezvous.wire import Channel, Port

LOOK_SECONDS = 0.1
DEAD_SECONDS = 1.0
"""A baton that stands still this long may be taken if nothing listens at its holder's address."""
REFUSAL_SECONDS = LOST_SECONDS + 2
"""A namesake may be this node's own former self, and is lost by then if so."""
LEAST_WAIT_SECONDS = 6 * LOST_SECONDS
"""However short `cluster.wait_seconds` is, a node tries for this long to reach a coordinator that is alive."""

TakeOffice = Callable[[int, bool, bool], Opening]
"""Is told the baton's new number, whether the last coordinator was lost, and whether it may still be alive."""


class RemoteCoordinatorClient:
    """A thread talks to the coordinator. Office is taken and left in the agent's thread, which hears signals."""

    def __init__(
        self,
        lease: LeaderLease,
        port: Port,
        fingerprint: JobFingerprint,
        opening: TakeOffice,
        environment: dict[str, str],
        clock: Callable[[], float],
        wait_seconds: float,
    ) -> None:
        self._wait_seconds = max(wait_seconds, LEAST_WAIT_SECONDS)
        self.address, self.secret, self.environment, self.fingerprint = (
            port.address,
            lease.secret,
            environment,
            fingerprint,
        )
        self._lease, self._port, self._opening, self._clock = lease, port, opening, clock
        doorbell, self._button = Pipe(duplex=False)
        os.set_blocking(self._button.fileno(), False)
        self.doorbells = [doorbell]
        self._news: SimpleQueue[HeartbeatReply | JobOutcome | tuple[LeaseRecord, bool] | None] = SimpleQueue()
        self._posted = threading.Condition()
        self._status: Heartbeat | None = None
        self._urgent = self._closed = self._belongs = False
        self.answered = False
        """A coordinator has answered, so it has checked the run's input and written its tokenizer."""
        self._coordinator_server: CoordinatorServer | None = None
        self._coordinator: Address = self.address
        self._seen: LeaseRecord | None = None
        self._still_since = self._unanswered_since = self._seen_at = clock()
        self._answered_at = clock()
        self._abstain_until = 0.0
        self._renewals = 0
        self._token = uuid.uuid4().hex
        threading.Thread(target=self._keep_in_touch, name="link", daemon=True).start()

    def post(self, status: Heartbeat) -> None:
        with self._posted:
            if (unsent := self._status) and unsent.generation == status.generation:
                status = replace(status, events=unsent.events + status.events)
            self._status = status
            self._urgent |= bool(status.events or status.failures)
            self._posted.notify()

    def collect(self) -> list[HeartbeatReply | JobOutcome | None]:
        while self.doorbells[0].poll():
            os.read(self.doorbells[0].fileno(), 4096)
        if self._coordinator_server and self._coordinator_server.over:
            self._coordinator_server.close()
            self._coordinator_server, self._abstain_until = None, self._clock() + LOST_SECONDS
        found: list[HeartbeatReply | JobOutcome | None] = []
        while not self._news.empty():
            news = self._news.get()
            if not isinstance(news, tuple):
                found.append(news)
            elif not self._become_leader(*news):
                found.append(JobOutcome("finished"))
        return found

    @property
    def coordinator_elsewhere(self) -> bool:
        return self._coordinator_server is None

    def fence(self, generation: int) -> Path:
        return self._lease.path_for(generation, self._coordinator)

    def close(self) -> None:
        if self._coordinator_server:
            self._coordinator_server.close()
        self._closed = True

    def _become_leader(self, seen: LeaseRecord, maybe_alive: bool) -> bool:
        if self._coordinator_server or not self._lease.take(seen, self.address):
            return True
        self._coordinator_server = CoordinatorServer(self._lease, self._port, self.fingerprint, self._clock)
        return self._coordinator_server.open(
            self._opening(seen.number + 1, seen.holder != FREE and not seen.ended, maybe_alive)
        )

    def _keep_in_touch(self) -> None:
        while not self._closed:
            seen, refused = self._look() or self._seen, False  # The coordinator outlives the folder.
            if seen and seen.address:
                try:
                    with Channel.to(seen.address, self.secret, seconds=1.0) as channel:
                        self._unanswered_since = self._clock()
                        # A copy of a live run's folder has its secret and its address, but a baton that stands still.
                        if self._renewals > 1:
                            self._report(channel, seen.address)
                except OSError as error:
                    refused = isinstance(error, ConnectionRefusedError)
                self._tell(None)
            if seen := self._look():
                self._consider_taking(seen, refused)
            else:
                self._consider_leaving()
            time.sleep(LOOK_SECONDS)

    def _consider_leaving(self) -> None:
        """Without a baton no node can take over. One that a failing disk hides may come back, and a lost one cannot."""
        waited, claim = self._clock() - max(self._seen_at, self._answered_at), self._lease.claim
        if waited > self._wait_seconds or (waited > LOST_SECONDS and claim and claim.lost()):
            words = f"No coordinator has answered for {waited:.0f} s, and {self._lease.folder} names none."
            self._tell(JobOutcome("failed", words))

    def _consider_taking(self, seen: LeaseRecord, refused: bool) -> None:
        now = self._clock()
        if seen.ended and self._belongs:
            words = "The job ended while this node was out of touch. The event log says why."
            self._tell(JobOutcome(seen.holder, words))  # type: ignore[arg-type]
            return
        if now - self._unanswered_since > self._wait_seconds:
            words = (
                f"For {self._wait_seconds:g} s (cluster.wait_seconds) this node could neither reach a coordinator nor "
                "become one. Check its network and that it can write to run_dir, and start it again."
            )
            self._tell(JobOutcome("failed", words, too_few_nodes=True))
            return
        # A baton with this node's own address on it may be left from an earlier agent here.
        gone = refused or (seen.address == self.address and not self._coordinator_server)
        still = now - self._still_since
        if seen.address is None or still > (DEAD_SECONDS if gone else LOST_SECONDS):
            if now >= self._abstain_until:
                self._tell((seen, seen.address is not None and not gone))
        elif now - self._unanswered_since > STRANDED_SECONDS:
            # It has seen this job live, and so must not start it afresh once it has ended.
            self._belongs |= still < DEAD_SECONDS and not refused
            self._lease.mark_stranded(self._token)

    def _report(self, channel: Channel, coordinator: Address) -> None:
        channel.send("coordinator")
        theirs = channel.receive(JobFingerprint)
        if differing := sorted(
            key for key, value in self.fingerprint.settings.items() if theirs.settings.get(key) != value
        ):
            self._refuse(f"run_dir is in use by another job, which differs from this one in {', '.join(differing)}.")
        self.fingerprint, self._coordinator = theirs, coordinator
        if self._lease.claim:
            self._lease.claim.job_id = theirs.job_id
        pause, first_refused = 0.0, None
        while not self._closed:
            channel.send(status := self._next_status(pause))
            self._await_answer(channel, coordinator)
            if order := channel.receive(ServerResponse).order:
                self._belongs, self.answered, pause = True, True, order.pause
                self._tell(order)
                continue
            pause, first_refused = LOOK_SECONDS, first_refused or self._clock()
            if self._clock() - first_refused > REFUSAL_SECONDS:
                self._refuse(
                    f"run_dir is in use by another job, or two nodes are both named {status.name}. "
                    "Give each its own cluster.node."
                )

    def _refuse(self, message: str) -> None:
        """A baton that stands still belongs to no job here."""
        self._look()
        if self._clock() - self._still_since < DEAD_SECONDS:
            self._tell(JobOutcome("refused", message))
        raise ConnectionError(message)

    def _next_status(self, pause: float) -> Heartbeat:
        with self._posted:
            self._posted.wait_for(lambda: self._urgent, pause)
            self._posted.wait_for(lambda: self._status is not None)
            status, self._status, self._urgent = self._status, None, False
        assert status is not None
        return status

    def _await_answer(self, channel: Channel, coordinator: Address) -> None:
        self._unanswered_since = self._clock()
        poller = select.poll()
        poller.register(channel.socket, select.POLLIN)
        while not poller.poll(500):
            seen, silent = self._look(), self._clock() - self._unanswered_since
            if silent > LEASE_SECONDS or (seen and seen.address != coordinator):
                raise TimeoutError("the coordinator does not answer")
            if silent > STRANDED_SECONDS:
                self._lease.mark_stranded(self._token)
        self._still_since = self._unanswered_since = self._answered_at = self._clock()

    def _look(self) -> LeaseRecord | None:
        if seen := self._lease.look():
            self._seen_at = self._clock()
        if seen and seen != self._seen:
            self._seen, self._still_since = seen, self._clock()
            self._renewals += 1
        return seen

    def _tell(self, news: HeartbeatReply | JobOutcome | tuple[LeaseRecord, bool] | None) -> None:
        self._news.put(news)
        with suppress(BlockingIOError):
            os.write(self._button.fileno(), b".")


class LocalCoordinatorClient:
    address = ("127.0.0.1", 0)
    secret = b""

    def __init__(self, host: CoordinatorRunner) -> None:
        self.environment: dict[str, str] = {}
        self.doorbells: list[Connection] = []
        self._host = host
        self._order: HeartbeatReply | None = None

    def post(self, status: Heartbeat) -> None:
        self._order = self._host.exchange(status)

    def collect(self) -> list[HeartbeatReply | JobOutcome | None]:
        return [self._order]

    def fence(self, generation: int) -> None:
        """The folder's lock is enough, since the ranks die with its holder."""
