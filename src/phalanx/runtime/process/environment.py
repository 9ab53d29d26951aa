"""What a rank's process must be told before it imports PyTorch."""

import ctypes
import os
import platform
import socket
import sys
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

# A step frees and takes the same large blocks again and again. By default glibc hands each back to the system and
# faults it in anew, a small page at a time; this keeps them, on huge pages.
KEEP_THE_HEAP = f"glibc.malloc.hugetlb=1:glibc.malloc.mmap_threshold={2**25}:glibc.malloc.trim_threshold={2**32}"
ALLOCATOR_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF")
# NCCL's watchdog would answer an error with a minute's sleep and SIGABRT, on healthy ranks too. It would also abort
# on a CUDA error before Python can report that. The agent hears of both through the rank, and kills the ranks itself.
NO_WATCHDOG_ABORTS = {
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0",
}


def trim_heap() -> None:
    """Hands back what compiling and loading left in the heap, which would otherwise be kept for good."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def choose_threads(wanted: int | str, device_type: str, local_ranks: int) -> int:
    """Threads a rank. On several CPU ranks `auto` is one, since sums, and so the bits, depend on the number."""
    if isinstance(wanted, int):
        return wanted
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if asked.isdecimal() and int(asked):
        return int(asked)
    if device_type == "cpu" and local_ranks > 1:
        return 1
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return max(1, cores // local_ranks)


def rank_environment(one_node: bool) -> dict[str, str]:
    """Defaults, which the user's own variables override."""
    defaults = {"GLIBC_TUNABLES": KEEP_THE_HEAP} | _compile_cache(socket.gethostname())
    # Inductor's own launcher holds the GIL while a GPU's queue is full, and Triton's does not. In a hang every queue
    # fills up, and the thread that tells a stuck GPU from its victims must still run.
    defaults["TORCHINDUCTOR_USE_STATIC_CUDA_LAUNCHER"] = "0"
    # Tensors whose sizes change at each call, as experts' do, would otherwise fragment the device's memory.
    if not any(name in os.environ for name in ALLOCATOR_VARIABLES):
        defaults["PYTORCH_ALLOC_CONF"] = "expandable_segments:True"
    if one_node:
        defaults["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    return _unless_set(defaults)


def agent_environment(node: str) -> dict[str, str]:
    """Further defaults for the ranks of an agent, which knows its node's name and judges their failures itself."""
    host = socket.gethostname()
    defaults = _compile_cache(host if node == host else f"{node}@{host}") | NO_WATCHDOG_ABORTS
    if "NCCL_ASYNC_ERROR_HANDLING" in os.environ:  # This older name has the lower priority in PyTorch.
        del defaults["TORCH_NCCL_ASYNC_ERROR_HANDLING"]
    return _unless_set(defaults)


def _compile_cache(node: str) -> dict[str, str]:
    """Each node has a folder of its own. Clusters share the home folder, and Triton's cache is not safe on NFS."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    # Containers often have a home that cannot be written. PyTorch then keeps its cache in the temporary folder.
    with suppress(OSError):
        (folder := cache / "phalanx" / "compile" / f"node-{quote(node, safe='@')}").mkdir(parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            return {"TORCHINDUCTOR_CACHE_DIR": str(folder)}
    return {}


def _unless_set(defaults: dict[str, str]) -> dict[str, str]:
    return {name: os.environ.get(name) or value for name, value in defaults.items()}


def thread_environment(threads: int) -> dict[str, str]:
    return dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(threads))


def use_threads(threads: int) -> None:
    """Sets the thread count of this process, whether or not it has imported PyTorch yet."""
    os.environ.update(thread_environment(threads))
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(threads)
