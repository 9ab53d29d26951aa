"""Works with Linux's handling of a rank's host memory: shared memory, glibc's heap, and the kernel's OOM killer."""

import ctypes
import os
import platform
import re
from contextlib import suppress
from pathlib import Path

KEEP_THE_HEAP = f"glibc.malloc.hugetlb=1:glibc.malloc.mmap_threshold={2**25}:glibc.malloc.trim_threshold={2**32}"
"""This is a value for GLIBC_TUNABLES. A step frees and takes the same large blocks again and again. By default glibc
hands each back to the system and faults it in anew, a small page at a time; this keeps them, on huge pages."""
VMSTAT = Path("/proc/vmstat")
_MFD_CLOEXEC = 1


def anonymous_memory(name: str) -> int:
    """Returns a descriptor for shared memory that has no file to leave behind."""
    # A Python that was built against an old glibc, as conda's is, has no `os.memfd_create`.
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(f"phalanx-{name}".encode(), _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def trim_heap() -> None:
    """Hands back what compiling and loading left in the heap, which would otherwise be kept for good."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def count_oom_kills() -> int:
    """Returns how many processes the kernel has killed for memory on this host, at a control group's limit too."""
    with suppress(OSError):  # A sandbox may hide the file.
        if found := re.search(r"^oom_kill (\d+)", VMSTAT.read_text(), re.MULTILINE):
            return int(found[1])
    return 0
