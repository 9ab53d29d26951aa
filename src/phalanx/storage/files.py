"""Durable writes and checksums, which every stored format shares."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import xxhash
from pydantic import Field

Count = Annotated[int, Field(ge=0, lt=2**62)]

Positive = Annotated[int, Field(gt=0, lt=2**62)]


def checksum(data: bytes | memoryview) -> str:
    return xxhash.xxh3_64_hexdigest(data)


def compact(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def write_durably(path: Path, parts: Iterable[bytes | memoryview]) -> None:
    with path.open("wb") as file:
        file.writelines(parts)
        file.flush()
        os.fsync(file.fileno())


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
