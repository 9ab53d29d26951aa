"""Defines the checkpoint format: a manifest, and for each rank a safetensors file and an index. Nothing is pickled.

A box is a rectangular part of a logical tensor. No file names another: every name comes from a rank's number.
"""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Annotated, Any, Self

import xxhash
from pydantic import BaseModel, Field, model_validator

from phalanx.storage.files import StoredCount, StoredSize, checksum, compact

FORMAT = 1
MANIFEST = "manifest.json"
DTYPE_BYTES = {"F64": 8, "F32": 4, "F16": 2, "BF16": 2, "I64": 8, "I32": 4, "U8": 1}

TensorSize = Annotated[tuple[StoredSize, ...], Field(min_length=1, max_length=32)]


class Entry(BaseModel):
    """One box of a logical tensor, as it lies in a rank's data file."""

    dtype: Annotated[str, Field(pattern=f"^({'|'.join(DTYPE_BYTES)})$")]
    shape: TensorSize
    offset: tuple[StoredCount, ...]
    size: TensorSize
    start: StoredCount
    block_rows: StoredSize
    checksums: list[str]
    """Holds one checksum for each block of rows, so that a reader can verify just the rows that it needs."""

    @property
    def row_bytes(self) -> int:
        return math.prod(self.size[1:]) * DTYPE_BYTES[self.dtype]

    @model_validator(mode="after")
    def _every_block_has_a_checksum(self) -> Self:
        if len(self.checksums) != -(-self.size[0] // self.block_rows):
            raise ValueError("the checksums do not match the blocks")
        return self

    @model_validator(mode="after")
    def _lies_in_its_tensor(self) -> Self:
        if any(start + size > end for start, size, end in zip(self.offset, self.size, self.shape, strict=True)):
            raise ValueError("the box reaches outside its tensor")
        return self


class Index(BaseModel):
    """Says where each of a rank's boxes lies in its data file, by the tensor's name."""

    header_bytes: StoredCount
    header_checksum: str
    entries: dict[str, Entry]


class RankFiles(BaseModel):
    """What the manifest needs in order to verify one rank's two files."""

    data_bytes: StoredCount
    index_checksum: str


class TensorGroup(BaseModel):
    """Tensors of which each listed rank holds the same box, such as one matrix of every layer and its moments.

    So a manifest grows with ranks plus tensors, and not with their product. A tensor may be in several groups.
    """

    names: list[str]
    shape: TensorSize
    boxes: Annotated[list[list[StoredCount]], Field(min_length=1)]
    """Each box is listed as its rank, then its offset, then its size."""

    @model_validator(mode="after")
    def _boxes_fit_the_shape(self) -> Self:
        if any(len(box) != 1 + 2 * len(self.shape) for box in self.boxes):
            raise ValueError("a box does not match its tensor's dimensions")
        return self


class Manifest(BaseModel):
    """Describes a whole checkpoint: the training state besides the tensors, and which rank saved which box."""

    format: StoredSize = FORMAT
    step: StoredCount
    meta: dict[str, Any]
    """Holds a `CheckpointMetadata`, as JSON."""
    ranks: dict[StoredCount, RankFiles]
    groups: list[TensorGroup]

    @model_validator(mode="after")
    def _holders_have_files(self) -> Self:
        if any(box[0] not in self.ranks for group in self.groups for box in group.boxes):
            raise ValueError("a box belongs to a rank with no files")
        return self

    def sealed(self) -> bytes:
        """Returns the file's contents, which end in a checksum of the rest."""
        fields = self.model_dump()
        return compact({**fields, "checksum": checksum(compact(fields))})


def badly_covered(groups: Iterable[TensorGroup]) -> str | None:
    """Returns a tensor whose boxes leave a gap, overlap or stick out, if there is one.

    With every coordinate replaced by its hash, the boxes' volumes add up to the tensor's only if they tile it. That
    spares comparing every pair of boxes.
    """
    hashed = cache(lambda axis, at: xxhash.xxh3_64_intdigest(at.to_bytes(8, "little"), axis))

    def volume(offset: Sequence[int], size: Sequence[int]) -> int:
        return math.prod(hashed(axis, at + size[axis]) - hashed(axis, at) for axis, at in enumerate(offset))

    held: Counter[str] = Counter()
    shapes: dict[str, tuple[int, ...]] = {}
    for group in groups:
        middle = 1 + len(group.shape)
        total = sum(volume(box[1:middle], box[middle:]) for box in group.boxes)
        for name in group.names:
            held[name] += total
            if shapes.setdefault(name, group.shape) != group.shape:
                return name
    return next((name for name, shape in shapes.items() if held[name] != volume([0] * len(shape), shape)), None)


def data_name(rank: int) -> str:
    return f"rank-{rank:05}.safetensors"


def index_name(rank: int) -> str:
    return f"rank-{rank:05}.json"


def safetensors_header(tensors: Iterable[tuple[str, str, tuple[int, ...]]]) -> bytes:
    """Returns the header for these (name, dtype, shape) tensors. The library can only write a file held in memory."""
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, dtype, shape in tensors:
        start, end = end, end + math.prod(shape) * DTYPE_BYTES[dtype]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = compact(header)
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text
