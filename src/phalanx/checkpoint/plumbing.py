"""What writing and reading share: tensors as bytes, and Distributed Checkpoint's calling conventions."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch
from torch.distributed.checkpoint import CheckpointException, ChunkStorageMetadata
from torch.futures import Future

from phalanx.model.piece import Piece

T = TypeVar("T")

DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I64": torch.int64,
    "I32": torch.int32,
    "U8": torch.uint8,
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def bytes_of(tensor: torch.Tensor) -> memoryview:
    """The memory of a contiguous host tensor, not a copy."""
    return tensor.view(-1).view(torch.uint8).numpy().data


def chunk_of(piece: Piece) -> ChunkStorageMetadata:
    return ChunkStorageMetadata(torch.Size(piece.offset), piece.data.shape)


def finished(value: T) -> Future[T]:
    future: Future[T] = Future()
    future.set_result(value)
    return future


@contextmanager
def plain_errors() -> Iterator[None]:
    """Raises the error itself where Distributed Checkpoint would raise its wrapper, which is no Exception."""
    try:
        yield
    except CheckpointException as wrapper:
        error, _ = wrapper.failures[0]
        raise error from None
