"""Signals that ask a run to save and stop."""

import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP)
ECHO_SECONDS = 0.1
"""A second signal within this time is an echo of the first. Wrappers such as `timeout` deliver one Ctrl-C twice: to
their child, and to its group."""


class StoppedEarly(BaseException):
    """A stop was asked for before there was anything to save."""


class StopRequest:
    """Remembers the first stop signal. A second Ctrl-C raises `KeyboardInterrupt`."""

    def __init__(self) -> None:
        self._deferred = True
        self.signal_name: str | None = None
        self._since = 0.0

    def __call__(self) -> bool:
        return self.signal_name is not None

    def listen(self) -> None:
        """Takes over the signals for the rest of the process's life."""
        for number in STOP_SIGNALS:
            under_nohup = number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN
            if not under_nohup:
                signal.signal(number, self._on_signal)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)

    def defer(self) -> None:
        """Has signals only remembered from now on, and not raised."""
        self._deferred = True

    @contextmanager
    def at_once(self) -> Iterator[None]:
        """Lets a signal raise `StoppedEarly` in this block, until `defer` says that there is something to save."""
        self._deferred = False
        try:
            if self.signal_name:
                raise StoppedEarly(self.signal_name)
            yield
        finally:
            self._deferred = True

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if self.signal_name is None:
            self.signal_name, self._since = signal.Signals(number).name, time.monotonic()
            if not self._deferred:
                raise StoppedEarly(self.signal_name)
        elif number == signal.SIGINT and time.monotonic() - self._since > ECHO_SECONDS:
            raise KeyboardInterrupt


@contextmanager
def stop_signals_held() -> Iterator[None]:
    """Blocks the stop signals, so that those sent to a process started in this block wait until it listens."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def exit_on_sigterm() -> None:
    """Makes SIGTERM exit by an exception, which clears away ranks and unfinished files as it passes."""
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
