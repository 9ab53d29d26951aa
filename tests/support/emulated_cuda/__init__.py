"""Provides an emulated CUDA device for the CPU build of PyTorch. docs/gpu.md says what it checks and what it cannot
see.

Importing this package changes nothing. A process has the device if it starts with `environment()`, or if it calls
`install()` before it imports PyTorch.
"""

import os
import signal
from pathlib import Path

from .build import library_path
from .findings import Finding, faults, read_findings
from .loader import install

__all__ = ["Finding", "environment", "faults", "install", "read_findings", "stick_device"]

STARTUP = Path(__file__).with_name("startup")


def environment(devices=None, memory=None, report=None, stuck=None):
    """Returns this process's variables, changed so that every Python that starts with them has the device.

    `devices` is their number and `memory` the bytes of each. Findings are appended to the file `report`. With
    `stuck=(rank, n)`, that rank's device sticks in the first kernel after its nth collective, at each of its starts.
    """
    library_path()  # A command that had to wait for the compiler might exceed its own time limits.
    settings = {"DEVICES": devices, "MEMORY": memory, "REPORT": report, "STUCK": stuck and "{}:{}".format(*stuck)}
    variables = os.environ | {f"EMULATED_CUDA_{name}": str(value) for name, value in settings.items() if value}
    variables["PYTHONPATH"] = os.pathsep.join(filter(None, [str(STARTUP), variables.get("PYTHONPATH")]))
    if variables.get("CUDA_VISIBLE_DEVICES") == "":  # The test suite hides real GPUs in this way.
        del variables["CUDA_VISIBLE_DEVICES"]
    return variables


def stick_device(pid):
    """Makes the next kernel that this process launches never end. Its host runs on until it waits for the device."""
    os.kill(pid, signal.SIGRTMIN)
