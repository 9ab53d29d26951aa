"""Defines `phalanx.train.train`, which starts or resumes a run from Python.

The launcher runs in a child process. It takes over signals and variables and, under torchrun, PyTorch's global state.
It must also answer heartbeats on time, whatever the caller's other threads are doing.
"""

import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any

from phalanx.errors import InputError, RunError
from phalanx.runtime.process.fork_server import describe_exit
from phalanx.runtime.process.signals import STOP_SIGNALS, stop_signals_held
from phalanx.spec.config.from_dict import tree_from_dict


def train(run: str | os.PathLike[str] | Mapping[str, Any], overrides: str | Iterable[str] = ()) -> dict[str, Any]:
    """Starts the run, or resumes it, and returns what `phalanx train --json` prints. Progress goes to standard error.

    `run` is a run file, or a dict with the same keys, whose relative paths begin at the working directory. Each
    override is `key=value`. The result's `status` is `finished`, or `stopped` if a signal made the run save and stop.

    After such a stop the caller's own handler for the signal runs, so Ctrl-C raises `KeyboardInterrupt` once the
    checkpoint is whole. Bad input raises `phalanx.errors.InputError`, and a failed run `phalanx.errors.RunError`.
    """
    reply = _ask_launcher({"run": _run_as_json(run), "overrides": _overrides_as_json(overrides)})
    if "refused" in reply:
        raise InputError(reply["refused"])
    if "failed" in reply:
        raise RunError(reply["failed"])
    return reply["result"]


def _run_as_json(run: object) -> str | dict[str, Any]:
    if isinstance(run, Mapping):
        return tree_from_dict(run)
    if isinstance(run, str | os.PathLike):
        return os.path.expanduser(os.fsdecode(run))  # noqa: PTH111 - Path's raises for an unknown user
    raise InputError(f"run is of type {type(run).__name__}. Give the path of a run file, or a dict of its settings.")


def _overrides_as_json(overrides: object) -> list[str]:
    if isinstance(overrides, str):
        return [overrides]
    if isinstance(overrides, Iterable) and not isinstance(overrides, Mapping):
        listed = list(overrides)
        if all(isinstance(override, str) for override in listed):
            return listed
    raise InputError('overrides must be a list of key=value strings, such as ["train.steps=100"].')


def _ask_launcher(request: dict[str, Any]) -> dict[str, Any]:
    # Only the main thread can pass signals on. The launcher then leaves this process group, or it would take one
    # Ctrl-C for two.
    forwards_signals = threading.current_thread() is threading.main_thread()
    ours, theirs = Pipe()
    with ours:
        with theirs, stop_signals_held():
            launcher = subprocess.Popen(
                [sys.executable, "-P", "-m", "phalanx.train.launch", str(theirs.fileno()), str(os.getpid())],
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                stdin=subprocess.DEVNULL,
                process_group=0 if forwards_signals else None,
            )
        try:
            with _forwarding(STOP_SIGNALS if forwards_signals else (), launcher):
                try:
                    ours.send_bytes(json.dumps(request).encode())
                    reply = _wait_for_reply(ours, launcher)
                except (EOFError, ConnectionError):
                    reply = {"failed": f"The run's launcher {describe_exit(launcher.wait())}."}
                launcher.wait()
        finally:  # The launcher still runs only if a second exception has cut the wait for its save short.
            launcher.kill()
            launcher.wait()
    return reply


def _wait_for_reply(connection: Connection, launcher: subprocess.Popen[bytes]) -> dict[str, Any]:
    """Returns the launcher's reply. If another signal's handler raises, as a timeout's does, the run saves first."""
    try:
        return json.loads(connection.recv_bytes())
    except BaseException as error:
        if not isinstance(error, EOFError | ConnectionError):
            launcher.terminate()
            launcher.wait()
        raise


@contextmanager
def _forwarding(numbers: Iterable[signal.Signals], launcher: subprocess.Popen[bytes]) -> Iterator[None]:
    """Passes the signals on to the launcher. Then it restores the caller's handlers, and runs those that are due."""
    received: dict[int, None] = {}

    def forward(number: int, frame: object) -> None:
        received[number] = None
        launcher.send_signal(number)

    # A handler that was installed from C reads as None, and could not be put back.
    handlers = {number: signal.signal(number, forward) for number in numbers if signal.getsignal(number) is not None}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    for each in received:
        if callable(signal.getsignal(each)):
            signal.raise_signal(each)
