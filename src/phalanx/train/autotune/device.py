"""Chooses the precision and whether to compile, where the run file leaves them on `auto`."""

import os
import shutil
import sysconfig
from importlib.util import find_spec
from pathlib import Path

import torch

from phalanx.distributed import torch_private
from phalanx.distributed.fsdp import DTYPES, Precision
from phalanx.errors import InputError
from phalanx.spec.config.run import TrainSettings


def choose_precision(settings: TrainSettings, device: torch.device) -> Precision:
    name = settings.precision
    if name == "auto":
        name = "bf16" if has_fast_bf16(device) else "fp32"
    compute = DTYPES[name]
    master = torch.promote_types(compute, torch.float32)
    return Precision(compute, master, torch.float64 if settings.numerics == "exact" else master)


def choose_compilation(settings: TrainSettings, device: torch.device) -> tuple[bool, str | None]:
    """Returns whether to compile and, where `auto` has to go without, a notice that says why."""
    missing = _missing_compiler(device) if settings.compile else None
    if missing and settings.compile is True:
        raise InputError(f"train.compile: true needs {missing}. Install it, or set train.compile to auto or false.")
    if missing:
        return False, f"Running eagerly, which is slower: train.compile: auto needs {missing} to compile."
    return bool(settings.compile), None


def has_fast_bf16(device: torch.device) -> bool:
    """Returns whether bf16 is the default on this device.

    CPUs stay in fp32: most emulate bf16, several times slower, and a resumed run must choose as it did before.
    """
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type != "cpu"


def _missing_compiler(device: torch.device) -> str | None:
    """Names what `torch.compile` lacks here. Without this check it would fail only in the first step, obscurely."""
    schemes = (sysconfig.get_default_scheme(), "posix_prefix")
    if not any(Path(sysconfig.get_path("include", scheme), "Python.h").exists() for scheme in schemes):
        return "Python's C headers (python3-dev)"
    if device.type != "cpu":
        if find_spec("triton") is None:
            return "the triton package"
        return None if any(map(shutil.which, (os.environ.get("CC", "gcc"), "clang"))) else "a C compiler"
    return None if torch_private.has_cpp_compiler() else "a C++ compiler"
