"""Works as `support.command` does, with the command and its fork server forked from this process, which has imported
PyTorch.

That saves five seconds a start. The processes, signals and sockets are as real as ever, but variables that are read
at import have no effect, so tests of those, and of the installed script, use `support.command`.
"""

import gc
import os
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import support.ranks  # noqa: F401
import torch
from support.command import TIMEOUT, Running

from phalanx.cli.main import main
from phalanx.runtime.process import fork_server

for module in ("phalanx.train.launch.launcher", "phalanx.train.worker", "phalanx.tools.doctor.scan"):
    import_module(module)


class Forked:
    """As much of `Popen` as the tests and the fork server use. The child leads a process group."""

    def __init__(self, work, environment, stdout, stderr, keep=2):
        self.returncode, self.pid = None, os.fork()
        if self.pid:
            os.setpgid(self.pid, self.pid)
            return
        status = 1
        try:
            os.setpgid(0, 0)
            gc.freeze()
            environment = dict(environment or os.environ)
            os.environ.clear()
            os.environ.update(environment)
            _reopen_streams(stdout, stderr, keep)
            work()
        except SystemExit as end:
            status = end.code or 0
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(status)

    def poll(self):
        if self.returncode is None and (ended := os.waitpid(self.pid, os.WNOHANG))[0]:
            self.returncode = os.waitstatus_to_exitcode(ended[1])
        return self.returncode

    def wait(self, timeout=TIMEOUT):
        deadline = time.monotonic() + timeout
        while self.poll() is None:
            if time.monotonic() > deadline:
                raise subprocess.TimeoutExpired("phalanx", timeout)
            time.sleep(0.01)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)


@contextmanager
def running(*words, environment=None):
    with tempfile.NamedTemporaryFile() as output:
        process = Forked(partial(_command, words), environment, output.fileno(), output.fileno())
        with Running(process, output) as job:
            yield job


def phalanx(*words, status=0, env=None):
    with tempfile.NamedTemporaryFile() as stdout, tempfile.NamedTemporaryFile() as stderr:
        with Running(Forked(partial(_command, words), env, stdout.fileno(), stderr.fileno()), stderr) as job:
            said = job.ends_with(status)
        return SimpleNamespace(stdout=Path(stdout.name).read_text(), stderr=said)


def _reopen_streams(stdout, stderr, keep):
    """Points the standard streams at `stdout` and `stderr`. All other descriptors but `keep` lead nowhere. If closed,
    they would be reused under pytest's log handlers.
    """
    nowhere = os.open(os.devnull, os.O_RDWR)
    os.dup2(stdout, 1)
    os.dup2(stderr, 2)
    for fd in {int(path.name) for path in Path("/proc/self/fd").iterdir()} - {1, 2, keep, nowhere}:
        os.dup2(nowhere, fd, inheritable=fd == 0)
    sys.stdout, sys.stderr = (open(fd, "w", buffering=1, closefd=False) for fd in (1, 2))  # noqa: SIM115


def forked_servers():
    """Returns a context within which a fork server is itself forked from this process."""
    stand_in = SimpleNamespace(Popen=_fork_server, DEVNULL=None, TimeoutExpired=subprocess.TimeoutExpired)
    return patch.object(fork_server, "subprocess", stand_in)


def _command(words):
    sys.argv = ["phalanx", *map(str, words)]
    with forked_servers(), torch.enable_grad():
        main()


def _fork_server(command, pass_fds, env, **_):
    def serve():
        sys.orig_argv = command
        import_module("support.faults.sitecustomize")
        fork_server._serve(Connection(*pass_fds), int(command[-1]))

    return Forked(serve, env, 2, 2, *pass_fds)
