"""Filling pieces from a checkpoint, whatever layout wrote it."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import TensorProperties
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list
from torch.futures import Future

from phalanx.checkpoint.directory import Checkpoint, DamagedCheckpoint, reading
from phalanx.checkpoint.format import MANIFEST, Entry, Index
from phalanx.checkpoint.save import DTYPES, bytes_of, chunk_of, finished, plain_errors
from phalanx.distributed.shards import TensorShard
from phalanx.errors import InputError
from phalanx.storage.files import checksum

Holders = dict[tuple[str, tuple[int, ...]], int]
"""The rank that saved the box with this name and offset."""


def load(checkpoint: Checkpoint, tensor_shards: Iterable[TensorShard]) -> None:
    """Fills every piece, reading and verifying only the blocks that overlap it. Uses no collectives.

    After DamagedCheckpoint the pieces may be partly filled.
    """
    CheckpointReader(checkpoint).fill(tensor_shards)


class CheckpointReader:
    """Reads one checkpoint in several passes without parsing its indexes again for each."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._index = lru_cache(maxsize=1024)(checkpoint.index)
        self._boxes = {id(group): np.array(group.boxes) for group in checkpoint.manifest.groups}

    def fill(self, tensor_shards: Iterable[TensorShard]) -> None:
        wanted: dict[str, list[TensorShard]] = defaultdict(list)
        for tensor_shard in tensor_shards:
            if tensor_shard.optional and tensor_shard.name not in self._checkpoint.groups:
                tensor_shard.data.zero_()
            else:
                wanted[tensor_shard.name].append(tensor_shard)
        holders: Holders = {}
        metadata = dcp.Metadata({name: self._locate(alike, holders) for name, alike in wanted.items()})
        reader = _Reader(self._checkpoint, self._index, metadata, holders)
        with plain_errors(), torch.no_grad():
            dcp.load({}, storage_reader=reader, planner=_Planner(wanted), no_dist=True)

    def _locate(self, tensor_shards: list[TensorShard], holders: Holders) -> dcp.TensorStorageMetadata:
        """The saved boxes that overlap these pieces of one tensor. Notes in `holders` who saved each."""
        name, shape, path = tensor_shards[0].name, tuple(tensor_shards[0].shape), self._checkpoint.path
        groups = self._checkpoint.groups.get(name, [])
        if not groups or any(group.shape != shape for group in groups):
            found = f"has it as {list(groups[0].shape)}" if groups else "does not have it"
            raise InputError(
                f"The model needs {name} as {list(shape)}, and {path} {found}. "
                "Go back to the model that the run began with, or choose a new run_dir."
            )
        boxes = np.concatenate([self._boxes[id(group)] for group in groups])
        offsets, sizes = np.split(boxes[:, 1:], 2, axis=1)
        needed = np.zeros(len(boxes), dtype=bool)
        for tensor_shard in tensor_shards:
            start = np.array(tensor_shard.offset)
            overlap = np.minimum(offsets + sizes, start + tuple(tensor_shard.data.shape)) - np.maximum(offsets, start)
            shared = overlap.clip(min=0).prod(axis=1)
            if shared.sum() != tensor_shard.data.numel():
                raise DamagedCheckpoint(path / MANIFEST, f"its boxes do not cover {name}")
            needed |= shared > 0
        chunks = []
        for rank, *box in boxes[needed].tolist():
            offset, size = torch.Size(box[: len(shape)]), torch.Size(box[len(shape) :])
            holders[name, offset] = rank
            chunks.append(dcp.ChunkStorageMetadata(offset, size))
        return dcp.TensorStorageMetadata(TensorProperties(), torch.Size(shape), chunks)


class _Planner(dcp.LoadPlanner):
    def __init__(self, tensor_shards: dict[str, list[TensorShard]]) -> None:
        self._tensor_shards = tensor_shards

    def set_up_planner(self, state_dict: Any, metadata: Any = None, is_coordinator: bool = False) -> None:
        self._saved = metadata.state_dict_metadata

    def create_local_plan(self) -> dcp.LoadPlan:
        items = []
        for name, tensor_shards in self._tensor_shards.items():
            items += create_read_items_for_chunk_list(
                name, self._saved[name], [chunk_of(tensor_shard) for tensor_shard in tensor_shards]
            )
        return dcp.LoadPlan(items)

    def create_global_plan(self, global_plan: list[dcp.LoadPlan]) -> list[dcp.LoadPlan]:
        return global_plan

    def finish_plan(self, central_plan: dcp.LoadPlan) -> dcp.LoadPlan:
        return central_plan

    def resolve_tensor(self, read_item: dcp.ReadItem) -> torch.Tensor:
        tensor_shard = self._tensor_shards[read_item.dest_index.fqn][read_item.dest_index.index or 0]
        return tensor_shard.data[_box(read_item.dest_offsets, read_item.lengths)]

    def commit_tensor(self, read_item: dcp.ReadItem, tensor: torch.Tensor) -> None:
        pass

    def load_bytes(self, read_item: dcp.ReadItem, value: Any) -> None:
        raise TypeError("a checkpoint holds tensors only")


class _Reader(dcp.StorageReader):
    def __init__(
        self, checkpoint: Checkpoint, index: Callable[[int], Index], metadata: dcp.Metadata, holders: Holders
    ) -> None:
        self._checkpoint, self._index, self._metadata, self._holders = checkpoint, index, metadata, holders

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        return self._metadata

    def read_data(self, plan: dcp.LoadPlan, planner: dcp.LoadPlanner) -> Future[None]:
        by_rank = defaultdict(list)
        for item in plan.items:
            by_rank[self._holders[item.storage_index.fqn, tuple(item.storage_index.offset or ())]].append(item)
        for rank, items in by_rank.items():
            path, index = self._checkpoint.data_file(rank), self._index(rank)
            length = self._checkpoint.manifest.ranks[rank].data_bytes
            with reading(path), path.open("rb") as file:
                if checksum(file.read(min(index.header_bytes, length))) != index.header_checksum:
                    raise DamagedCheckpoint(path, "its header's checksum does not match")
                for item in items:
                    entry = index.entries.get(item.storage_index.fqn)
                    if entry is None or not _holds(entry, item) or entry.size[0] * entry.row_bytes > length:
                        raise DamagedCheckpoint(path, f"it lacks the manifest's box of {item.storage_index.fqn}")
                    target = planner.resolve_tensor(item)
                    _copy_rows(path, file, entry, item, target)
                    planner.commit_tensor(item, target)
        return finished(None)

    # Each rank loads alone, so the hooks for coordination have nothing to do.

    def reset(self, checkpoint_id: Any = None) -> None:
        pass

    def set_up_storage_reader(self, metadata: dcp.Metadata, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        pass

    def prepare_local_plan(self, plan: dcp.LoadPlan) -> dcp.LoadPlan:
        return plan

    def prepare_global_plan(self, plans: list[dcp.LoadPlan]) -> list[dcp.LoadPlan]:
        return plans

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return False


def _holds(entry: Entry, item: dcp.ReadItem) -> bool:
    if entry.offset != item.storage_index.offset or len(entry.size) != len(item.lengths):
        return False
    return all(
        part.stop <= size for part, size in zip(_box(item.storage_offsets, item.lengths), entry.size, strict=True)
    )


def _copy_rows(path: Path, file: BinaryIO, entry: Entry, item: dcp.ReadItem, target: torch.Tensor) -> None:
    """Copies the item's part of a saved box, one verified block at a time."""
    rows, *columns = _box(item.storage_offsets, item.lengths)
    for number in range(rows.start // entry.block_rows, math.ceil(rows.stop / entry.block_rows)):
        top = number * entry.block_rows
        block = torch.empty((min(entry.block_rows, entry.size[0] - top), *entry.size[1:]), dtype=DTYPES[entry.dtype])
        file.seek(entry.start + top * entry.row_bytes)
        memory = bytes_of(block)
        if file.readinto(memory) != len(memory) or checksum(memory) != entry.checksums[number]:  # type: ignore[attr-defined]
            raise DamagedCheckpoint(path, f"the checksum of {item.storage_index.fqn} does not match")
        first, last = max(rows.start, top), min(rows.stop, top + len(block))
        target[first - rows.start : last - rows.start].copy_(block[(slice(first - top, last - top), *columns)])


def _box(offsets: Iterable[int], lengths: Iterable[int]) -> tuple[slice, ...]:
    return tuple(slice(start, start + length) for start, length in zip(offsets, lengths, strict=True))
