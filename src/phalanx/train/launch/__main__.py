"""Runs as the child process of `phalanx.train.train`. It reads one request, runs the launcher, and sends one reply."""

import json
import os
import signal
import sys
from multiprocessing.connection import Connection
from typing import Any

from phalanx.errors import InputError, RunError
from phalanx.events.display import Display
from phalanx.runtime.process.fork_server import when_parent_dies
from phalanx.runtime.process.signals import StopRequest
from phalanx.train.launch.launcher import Launcher


def _answer(request: dict[str, Any]) -> dict[str, Any]:
    stop = StopRequest()
    stop.listen()  # The caller has blocked the signals until now, so none is lost.
    try:
        return {"result": Launcher(Display(sys.stderr), stop).train(request["run"], request["overrides"])}
    except InputError as error:
        return {"refused": str(error)}
    except RunError as error:
        return {"failed": str(error)}


def _main(descriptor: int, caller: int) -> None:
    when_parent_dies(signal.SIGKILL)
    if os.getppid() != caller:
        return
    os.set_inheritable(descriptor, False)
    with Connection(descriptor) as connection:
        reply = _answer(json.loads(connection.recv_bytes()))
        connection.send_bytes(json.dumps(reply).encode())


if __name__ == "__main__":
    _main(*map(int, sys.argv[1:]))
