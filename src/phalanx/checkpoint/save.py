"""Writes one rank's part of a checkpoint: a safetensors file, and a JSON index with a checksum for each block."""

from collections.abc import Iterator

import torch

from phalanx.checkpoint.commit import PendingCheckpoint, RankSaveReport
from phalanx.checkpoint.format import Entry, Index, RankFiles, data_name, index_name, safetensors_header
from phalanx.distributed.shards import TensorShard
from phalanx.storage.files import checksum

BLOCK_BYTES = 1 << 20

DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I64": torch.int64,
    "I32": torch.int32,
    "U8": torch.uint8,
}
"""Maps the names that safetensors gives to the dtypes."""
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def write_tensor_shards(pending: PendingCheckpoint, rank: int, shards: dict[str, TensorShard]) -> RankSaveReport:
    """Writes contiguous host shards. Each is removed from `shards` once written, so that its memory is freed early."""
    if not shards:
        return RankSaveReport()
    # The widest types go first, which keeps every tensor in the file aligned.
    names = sorted(shards, key=lambda name: -shards[name].data.element_size())
    header = safetensors_header(
        (name, DTYPE_NAMES[shards[name].data.dtype], tuple(shards[name].data.shape)) for name in names
    )
    data_bytes = len(header) + sum(shard.data.nbytes for shard in shards.values())
    index = Index(header_bytes=len(header), header_checksum=checksum(header), entries={})

    # A block is summed just before it is written, while it is in the cache. So this also fills in the index.
    def contents() -> Iterator[bytes | memoryview]:
        yield header
        start = len(header)
        for name in names:
            shard = shards.pop(name)
            block_rows = max(1, BLOCK_BYTES * len(shard.data) // shard.data.nbytes)
            checksums = []
            for block in map(bytes_of, shard.data.split(block_rows)):
                checksums.append(checksum(block))
                yield block
            index.entries[name] = Entry(
                dtype=DTYPE_NAMES[shard.data.dtype],
                shape=tuple(shard.shape),
                offset=tuple(shard.offset),
                size=tuple(shard.data.shape),
                start=start,
                block_rows=block_rows,
                checksums=checksums,
            )
            start += shard.data.nbytes

    pending.write(data_name(rank), contents())
    text = index.model_dump_json().encode()
    pending.write(index_name(rank), [text])
    return RankSaveReport.of(index, RankFiles(data_bytes=data_bytes, index_checksum=checksum(text)))


def bytes_of(tensor: torch.Tensor) -> memoryview:
    """Returns the memory of a contiguous host tensor, without copying it."""
    return tensor.view(-1).view(torch.uint8).numpy().data
