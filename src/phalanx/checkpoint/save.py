"""One rank's part of a checkpoint: a safetensors file and a JSON index, in place of PyTorch's pickled metadata.

What writing and reading share: tensors as bytes, and Distributed Checkpoint's calling conventions.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import CheckpointException, ChunkStorageMetadata
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from phalanx.checkpoint import format
from phalanx.checkpoint.commit import RankSaveReport
from phalanx.checkpoint.format import Entry, Index, RankFiles
from phalanx.distributed.shards import TensorShard
from phalanx.storage.files import checksum, write_durably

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


def chunk_of(tensor_shard: TensorShard) -> ChunkStorageMetadata:
    return ChunkStorageMetadata(torch.Size(tensor_shard.offset), tensor_shard.data.shape)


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


BLOCK_BYTES = 1 << 20


def write_tensor_shards(folder: Path, rank: int, tensor_shards: dict[str, TensorShard]) -> RankSaveReport:
    """Writes contiguous host pieces. Each leaves `tensor_shards` once written, so that its memory can go back early."""
    writer = _Writer(folder, rank)
    if tensor_shards:
        with plain_errors():
            dcp.save({}, storage_writer=writer, planner=_Planner(tensor_shards), no_dist=True)
    return writer.report


class _Planner(dcp.SavePlanner):
    def __init__(self, tensor_shards: dict[str, TensorShard]) -> None:
        self._tensor_shards = tensor_shards

    def set_up_planner(self, state_dict: Any, storage_meta: Any = None, is_coordinator: bool = False) -> None:
        pass

    def create_local_plan(self) -> dcp.SavePlan:
        # The widest types go first, which keeps every tensor in the file aligned.
        tensor_shards = sorted(self._tensor_shards.values(), key=lambda tensor_shard: -tensor_shard.data.element_size())
        return dcp.SavePlan([_write_item(tensor_shard) for tensor_shard in tensor_shards])

    def create_global_plan(self, all_plans: list[dcp.SavePlan]) -> tuple[list[dcp.SavePlan], dcp.Metadata]:
        return all_plans, dcp.Metadata({})  # The manifest takes its place.

    def finish_plan(self, new_plan: dcp.SavePlan) -> dcp.SavePlan:
        return new_plan

    def resolve_data(self, write_item: dcp.WriteItem) -> torch.Tensor:
        return self._tensor_shards.pop(write_item.index.fqn).data


def _write_item(tensor_shard: TensorShard) -> dcp.WriteItem:
    data = TensorWriteData(
        chunk_of(tensor_shard), TensorProperties(tensor_shard.data.dtype), torch.Size(tensor_shard.shape)
    )
    return dcp.WriteItem(MetadataIndex(tensor_shard.name, tensor_shard.offset), WriteItemType.SHARD, tensor_data=data)


class _Writer(dcp.StorageWriter):
    def __init__(self, folder: Path, rank: int) -> None:
        self._data, self._index = folder / format.data_name(rank), folder / format.index_name(rank)
        self.report = RankSaveReport()

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Future[list[WriteResult]]:
        boxes = [(item, item.tensor_data) for item in plan.items if item.tensor_data]
        header = format.safetensors_header(
            (item.index.fqn, DTYPE_NAMES[box.properties.dtype], tuple(box.chunk.sizes)) for item, box in boxes
        )
        index = Index(header_bytes=len(header), header_checksum=checksum(header), entries={})
        results = []

        def contents() -> Iterator[bytes | memoryview]:
            yield header
            start = len(header)
            for item, box in boxes:
                tensor = planner.resolve_data(item)
                assert isinstance(tensor, torch.Tensor)
                rows = max(1, BLOCK_BYTES * len(tensor) // tensor.nbytes)
                checksums = []
                for block in map(bytes_of, tensor.split(rows)):
                    checksums.append(checksum(block))
                    yield block
                index.entries[item.index.fqn] = Entry(
                    dtype=DTYPE_NAMES[tensor.dtype],
                    shape=tuple(box.size),
                    offset=tuple(box.chunk.offsets),
                    size=tuple(tensor.shape),
                    start=start,
                    block_rows=rows,
                    checksums=checksums,
                )
                results.append(WriteResult(item.index, tensor.nbytes, None))
                start += tensor.nbytes

        write_durably(self._data, contents())
        text = index.model_dump_json().encode()
        write_durably(self._index, [text])
        self.report = RankSaveReport.of(
            index, RankFiles(data_bytes=self._data.stat().st_size, index_checksum=checksum(text))
        )
        return finished(results)

    # Each rank saves alone and the Saver commits, so the hooks for coordination have nothing to do.

    def reset(self, checkpoint_id: Any = None) -> None:
        pass

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        pass

    def prepare_local_plan(self, plan: dcp.SavePlan) -> dcp.SavePlan:
        return plan

    def prepare_global_plan(self, plans: list[dcp.SavePlan]) -> list[dcp.SavePlan]:
        return plans

    def finish(self, metadata: dcp.Metadata, results: list[list[WriteResult]]) -> None:
        pass

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return False
