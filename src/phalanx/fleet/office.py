"""A node's term as the coordinator of several: it keeps the baton fresh and answers the others."""

import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import dataclass
from typing import Any

from phalanx.fleet.baton import ABANDONED, FREE, Baton
from phalanx.fleet.coordinator import Coordinator
from phalanx.fleet.host import Host, Journal
from phalanx.fleet.protocol import Order, Status
from phalanx.fleet.wire import Channel, Port

RENEW_SECONDS = 0.2
STRANDED_SECONDS = 4.0
"""A node that has had no answer for this long says so through the run's folder."""
FAREWELL_SECONDS = 3.0

Opening = AbstractContextManager[tuple[Coordinator, Journal] | None]


@dataclass(frozen=True)
class Terms:
    """What every node of a job must agree on, and what the first coordinator decides for all."""

    settings: dict[str, Any]
    decided: dict[str, Any]
    job_id: str


@dataclass(frozen=True)
class Answer:
    order: Order | None
    """None if a live node has the caller's name."""


class Office:
    def __init__(self, baton: Baton, port: Port, terms: Terms, clock: Callable[[], float]) -> None:
        """Call with the baton just taken."""
        self.host: Host | None = None
        self.over = False
        self._baton, self._port, self._terms, self._clock = baton, port, terms, clock
        self._held = ExitStack()
        self._parting_word = FREE
        self._callers: set[Channel] = set()
        self._stranded: dict[str, float] = {}
        baton.collect_stranded()
        threading.Thread(target=self._keep, name="office", daemon=True).start()

    def open(self, opening: Opening) -> bool:
        """Returns False if the run has nothing left to do. Opening may take hours, as it tokenises the text."""
        if (opened := self._held.enter_context(opening)) is None:
            self._parting_word = "finished"
            return False
        self.host = Host(*opened, self._clock, self._baton)
        self._held.callback(self.host.close)
        self._port.services["coordinator"] = self._answer
        return True

    def close(self) -> None:
        """Leaves word on the baton, for the nodes that are out of touch."""
        if outcome := self.host and self.host.coordinator.outcome:
            self._parting_word, deadline = outcome.status, time.monotonic() + FAREWELL_SECONDS
            while len(self._callers) > 1 and time.monotonic() < deadline:
                time.sleep(0.01)
        self._port.services.pop("coordinator", None)
        self._held.close()
        self.over = True
        self._baton.release(self._parting_word)
        for caller in list(self._callers):
            caller.hang_up()

    def _keep(self) -> None:
        while not self.over:
            host = self.host
            if host and self._outnumbered(host):
                self._parting_word, host.over = ABANDONED, True
            if not self._baton.renew() or (host and host.over):
                self.over = True
            if host:
                host.over |= self.over
                host.tick()
            time.sleep(RENEW_SECONDS)

    def _outnumbered(self, host: Host) -> bool:
        """Whether more nodes cannot reach this one than can, in which case this is the side that is cut off."""
        now = self._clock()
        self._stranded |= dict.fromkeys(self._baton.collect_stranded(), now)
        stranded = sum(now - when < STRANDED_SECONDS for when in self._stranded.values())
        return stranded > max(1, host.heard_within(STRANDED_SECONDS))

    def _answer(self, channel: Channel) -> None:
        assert self.host is not None
        self._callers.add(channel)
        last = None
        try:
            with suppress(OSError):
                channel.send(self._terms)
                while True:
                    status = channel.receive(Status)
                    order = self.host.exchange(status)
                    last = status if order else None
                    channel.send(Answer(order))
        finally:
            self._callers.discard(channel)
            if last:
                self.host.lose(last, "closed its connection")
