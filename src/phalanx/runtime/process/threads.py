"""Decides how many CPU threads each rank computes with."""

import os
import sys


def choose_threads(wanted: int | str, device_type: str, local_ranks: int) -> int:
    """Resolves `train.threads`. On several CPU ranks `auto` is one, since sums, and so the bits, depend on it."""
    if isinstance(wanted, int):
        return wanted
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if asked.isdecimal() and int(asked):
        return int(asked)
    if device_type == "cpu" and local_ranks > 1:
        return 1
    return max(1, len(os.sched_getaffinity(0)) // local_ranks)


def thread_environment(threads: int) -> dict[str, str]:
    return dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(threads))


def use_threads(threads: int) -> None:
    """Sets the thread count of this process, whether or not it has imported PyTorch yet."""
    os.environ.update(thread_environment(threads))
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(threads)
