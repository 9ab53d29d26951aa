"""The life of a forked rank, and the messages that it sends its launcher."""

import faulthandler
import pickle
import pkgutil
import sys
import threading
import traceback
from contextlib import suppress
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from typing import Any, Self

from phalanx.errors import InputError, RunError
from phalanx.events import plain
from phalanx.fleet.environment import use_threads
from phalanx.fleet.seat import Seat
from phalanx.fleet.signals import StopRequest

LOST_PEER_WORDS = ("closed by peer", "reset by peer", "broken pipe", "connection was likely closed", "ncclremoteerror")


@dataclass(frozen=True)
class Report:
    event: str
    fields: dict[str, Any]


@dataclass(frozen=True)
class Result:
    value: Any


@dataclass(frozen=True)
class Failure:
    rank: int
    message: str
    bad_input: bool = False
    lost_peer: bool = False
    """The error says only that another rank went away, so the cause lies there."""

    @classmethod
    def of(cls, rank: int, error: BaseException) -> Self:
        if isinstance(error, InputError | RunError):
            return cls(rank, str(error), bad_input=isinstance(error, InputError))
        lost_peer = isinstance(error, RuntimeError) and any(words in str(error).lower() for words in LOST_PEER_WORDS)
        trace = "".join(traceback.format_exception(error)).rstrip()
        return cls(rank, f"Rank {rank} failed:\n{trace}", lost_peer=lost_peer)


def run_rank(entry: str, argument: bytes, seat: Seat, launcher_fd: int, store_listen_fd: int | None = None) -> None:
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
        seat = replace(seat, store_listen_fd=store_listen_fd, stop_requested=stop, report=report)
        value = pkgutil.resolve_name(entry)(pickle.loads(argument), seat)
        _flush()
        send(Result(value))
    except BaseException as error:
        _flush()
        with suppress(OSError):
            send(Failure.of(seat.rank, error))
            # Waits to be killed with its connections open, so that no other rank fails for the lack of it.
            launcher.poll(None)


def _flush() -> None:
    with suppress(OSError):
        sys.stdout.flush()
        sys.stderr.flush()
