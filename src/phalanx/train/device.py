"""Joining the other ranks, and fitting the run's `auto` settings to the device."""

import os
import shutil
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from importlib.util import find_spec
from pathlib import Path

import torch
import torch.distributed as dist

from phalanx.distributed import torch_private
from phalanx.distributed.device import bind_to_gpu, claim_device
from phalanx.distributed.fsdp import DTYPES, Precision
from phalanx.errors import InputError
from phalanx.runtime.process.host_memory import anonymous_memory
from phalanx.runtime.process.rank import RankContext
from phalanx.spec.config.run import TrainSettings

NO_REVERSE_DNS = b"hostname of the client socket cannot be retrieved"
"""A harmless warning, from every rank at every start. PyTorch's log level would hide useful ones with it."""


def join_ranks(
    rank_context: RankContext, timeout: timedelta, settings: TrainSettings
) -> tuple[torch.device, dist.Store]:
    """Takes this rank's device, sets its numerics, and only then starts the default process group."""
    torch_private.check_pytorch(compiling=bool(settings.compile))
    torch.set_num_threads(rank_context.threads)
    device = claim_device(rank_context.device_type, rank_context.rank, rank_context.local_rank)
    # Each NCCL group reads deterministic mode as it is made, and only then bans the sums in NVSwitch, whose bits vary.
    apply_numerics(settings, device)
    if device.type == "cuda":
        bind_to_gpu(device.index)
    elif device.type == "cpu" and sys.platform == "linux":
        # Gloo's threads inherit this, and then do not preempt the sender as they wake, which delays small messages.
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    if rank_context.store_address is None:
        store, _, _ = next(dist.rendezvous("env://", rank_context.rank, rank_context.world_size, timeout=timeout))
        # torchrun keeps its store across restarts, and the last attempt's addresses would still be in it.
        store = dist.PrefixStore(f"attempt-{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
    else:
        host, port = rank_context.store_address
        with _hushed(NO_REVERSE_DNS):
            store = dist.TCPStore(
                host,
                port,
                rank_context.world_size,
                rank_context.rank == 0,
                timeout,
                master_listen_fd=rank_context.store_listen_fd,
            )
    backend = dist.get_default_backend_for_device(device)
    dist.init_process_group(
        backend, store=store, rank=rank_context.rank, world_size=rank_context.world_size, timeout=timeout
    )
    return device, store


@contextmanager
def _hushed(words: bytes) -> Iterator[None]:
    """Holds back standard error, C++'s too, and then passes on the lines that lack `words`."""
    with open(os.dup(2), "wb", buffering=0) as real, open(anonymous_memory("stderr"), "r+b") as held:  # noqa: PTH123
        os.dup2(held.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(real.fileno(), 2)
            held.seek(0)
            with suppress(OSError):
                real.writelines(line for line in held if words not in line)


def apply_numerics(settings: TrainSettings, device: torch.device) -> None:
    """On a CPU the kernels in use repeat their bits as they are, on the same number of threads."""
    if device.type == "cpu" and settings.numerics == "exact" and settings.threads == "auto":
        # A lone rank would otherwise take every core, and split its sums differently from one of several.
        torch.set_num_threads(1)
    if device.type != "cpu" and settings.numerics != "fast":
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        # PyTorch's own ban misses NVLSTree, and lapses where a site has set NCCL_ALGO for another reason.
        if "NVLS" not in os.environ.get("NCCL_ALGO", "").upper():
            os.environ.setdefault("NCCL_NVLS_ENABLE", "0")
        torch.use_deterministic_algorithms(True)
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]


def choose_precision(settings: TrainSettings, device: torch.device) -> Precision:
    name = settings.precision
    if name == "auto":
        name = "bf16" if has_fast_bf16(device) else "fp32"
    compute = DTYPES[name]
    master = torch.promote_types(compute, torch.float32)
    return Precision(compute, master, torch.float64 if settings.numerics == "exact" else master)


def choose_compilation(settings: TrainSettings, device: torch.device) -> tuple[bool, str | None]:
    """Whether to compile and, where `auto` has to go without, a notice that says why."""
    missing = _missing_compiler(device) if settings.compile else None
    if missing and settings.compile is True:
        raise InputError(f"train.compile: true needs {missing}. Install it, or set train.compile to auto or false.")
    if missing:
        return False, f"Running eagerly, which is slower: train.compile: auto needs {missing} to compile."
    return bool(settings.compile), None


def has_fast_bf16(device: torch.device) -> bool:
    """CPUs stay in fp32: most emulate bf16, several times slower, and a resumed run must choose as it did before."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type != "cpu"


def _missing_compiler(device: torch.device) -> str | None:
    schemes = (sysconfig.get_default_scheme(), "posix_prefix")
    if not any(Path(sysconfig.get_path("include", scheme), "Python.h").exists() for scheme in schemes):
        return "Python's C headers (python3-dev)"
    if device.type != "cpu":
        if find_spec("triton") is None:
            return "the triton package"
        return None if any(map(shutil.which, (os.environ.get("CC", "gcc"), "clang"))) else "a C compiler"
    return None if torch_private.has_cpp_compiler() else "a C++ compiler"
