"""Shared memory that outlives the ranks: the agent owns it, and it goes when the agent does."""

import ctypes
import mmap
import os
import struct
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import astuple, dataclass

import xxhash

from phalanx.fleet.protocol import Held

_LABEL = struct.Struct("<7Q")
_COPIED_AT = _LABEL.size
_BODY_AT = mmap.ALLOCATIONGRANULARITY
_HASHED_AT_ONCE = 1 << 24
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


@dataclass(frozen=True)
class Label:
    held: Held
    data_bytes: int
    text_bytes: int
    """The description follows the data."""
    checksum: int

    @property
    def size(self) -> int:
        return self.data_bytes + self.text_bytes


class Slot:
    """Room for one rank's part of one snapshot. It has a label only while its contents are complete."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self._body = memoryview(b"")

    def label(self) -> Label | None:
        *held, data_bytes, text_bytes, checksum = _LABEL.unpack(
            os.pread(self.fd, _LABEL.size, 0).ljust(_LABEL.size, b"\0")
        )
        return Label(Held(*held), data_bytes, text_bytes, checksum) if text_bytes else None

    def unseal(self) -> None:
        os.pwrite(self.fd, bytes(_COPIED_AT + 1), 0)

    def seal(self, label: Label) -> None:
        os.pwrite(self.fd, _LABEL.pack(*astuple(label.held), label.data_bytes, label.text_bytes, label.checksum), 0)

    def body(self, size: int) -> memoryview:
        """The first `size` bytes. The slot grows to hold them, and never shrinks under another reader."""
        if len(self._body) < size:
            length = max(os.fstat(self.fd).st_size, _BODY_AT + size)
            os.ftruncate(self.fd, length)
            self._body = memoryview(mmap.mmap(self.fd, length))[_BODY_AT:]
        return self._body[:size]

    def checksum(self, size: int) -> int:
        digest, body = xxhash.xxh3_64(), self.body(size)
        for start in range(0, size, _HASHED_AT_ONCE):
            digest.update(body[start : start + _HASHED_AT_ONCE])
        return digest.intdigest()

    def intact(self, wanted: Held) -> Label | None:
        label = self.label()
        return label if label and label.held == wanted and self.checksum(label.size) == label.checksum else None

    @property
    def copied(self) -> bool:
        return os.pread(self.fd, 1, _COPIED_AT) == b"\1"

    def mark_copied(self) -> None:
        os.pwrite(self.fd, b"\1", _COPIED_AT)


def expendable(pair: Sequence[Slot], keep: tuple[int, int] | None) -> Slot:
    """The slot of a pair to write next: never the one that has the (generation, step) known to be whole."""
    first = pair[0].label()
    return pair[1] if first and (first.held.generation, first.held.step) == keep else pair[0]
