from itertools import count

import pytest
from support.emulated_cuda import faults, read_findings
from support.emulated_cuda.budgets import assert_within_budget
from support.emulated_cuda.worker import Worker


@pytest.fixture(scope="session")
def emulated_worker():
    yield (worker := Worker())
    worker.close()


@pytest.fixture
def emulated(emulated_worker, tmp_path_factory):
    """Calls a module's function in a process that has the device, and fails on any fault that the device reports.

    `waits` is the budget of host waits for each step of a `phalanx train`. `variables` are added to the environment.
    """
    folder, calls = tmp_path_factory.mktemp("findings"), count()

    def call(function, *args, devices=8, waits=None, variables=None, **options):
        report = folder / f"{next(calls)}.jsonl"
        device = {"EMULATED_CUDA_REPORT": str(report), "EMULATED_CUDA_DEVICES": str(devices)}
        try:
            result = emulated_worker.call(device | (variables or {}), function, *args, **options)
        finally:  # A fault says more than the error that it led to.
            findings = read_findings(report)
            assert not faults(findings), "The emulated device reports:\n" + "\n".join(faults(findings))
        if waits is not None:
            assert_within_budget(findings, waits)
        return result

    return call
