"""Provides a process that has the device and has imported Phalanx, from which a test's commands and ranks are forked.

The process that runs the tests imported PyTorch without the device, and a new one for each test would take seconds.
"""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from importlib import import_module

import psutil

from . import environment, findings, install


class Worker:
    def __init__(self):
        self._pool = self._pid = None

    def call(self, variables, function, *args, **options):
        """Calls a module's function there, with `variables` added to the environment.

        It may use the device only in processes that it forks, since PyTorch cannot fork after a backward pass on one.
        """
        if self._pool is None:
            self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _start, [environment()])
            self._pid = self._pool.submit(os.getpid).result()
        future = self._pool.submit(_call, variables, function, args, options)
        try:
            return future.result()
        finally:
            if not future.done():  # The test has timed out, and the next one must not wait for it.
                self.close()

    def close(self):
        if self._pool:
            with suppress(psutil.NoSuchProcess):
                worker = psutil.Process(self._pid)
                for process in [*worker.children(recursive=True), worker]:
                    with suppress(psutil.NoSuchProcess):
                        process.kill()
            self._pool.shutdown()
            self._pool = None


def _start(variables):
    os.environ.clear()
    os.environ.update(variables | {"GPUS_FOR_TESTS": "all"})
    install()
    import_module("support.warm")
    # This process never uses the device, so it is itself the fork server that ranks on GPUs need.
    forking = multiprocessing.get_context("fork")
    multiprocessing.get_context = lambda method=None: forking
    _mark_steps(import_module("phalanx.train.guards.guard").Guard)


def _mark_steps(guard):
    recording = guard.recording

    def marked(self, step):
        findings.report(findings.STEP, str(step.after.step))
        return recording(self, step)

    guard.recording = marked


def _call(variables, function, args, options):
    before = dict(os.environ)
    os.environ.update(variables)
    try:
        return function(*args, **options)
    finally:
        os.environ.clear()
        os.environ.update(before)
