"""A rank's host memory."""

import ctypes
import os
import platform
import sys
import tempfile

# A step frees and takes the same large blocks again and again. By default glibc hands each back to the system and
# faults it in anew, a small page at a time; this keeps them, on huge pages.
KEEP_THE_HEAP = f"glibc.malloc.hugetlb=1:glibc.malloc.mmap_threshold={2**25}:glibc.malloc.trim_threshold={2**32}"


def trim_heap() -> None:
    """Hands back what compiling and loading left in the heap, which would otherwise be kept for good."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


_MFD_CLOEXEC = 1


def anonymous_memory(name: str) -> int:
    """A descriptor for memory that has no name to leave behind."""
    if sys.platform == "linux":
        # A Python that was built against an old glibc, as conda's is, has no `os.memfd_create`.
        descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(f"phalanx-{name}".encode(), _MFD_CLOEXEC)
        if descriptor < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        return descriptor
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())
