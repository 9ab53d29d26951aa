"""One rank's part of a checkpoint: a safetensors file and a JSON index, in place of PyTorch's pickled metadata."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from phalanx.checkpoint.plumbing import DTYPE_NAMES, bytes_of, chunk_of, finished, plain_errors
from phalanx.model.piece import Piece
from phalanx.store import format
from phalanx.store.format import Entry, Index, RankFiles, checksum
from phalanx.store.reports import Report

BLOCK_BYTES = 1 << 20


def write_pieces(folder: Path, rank: int, pieces: dict[str, Piece]) -> Report:
    """Writes contiguous host pieces. Each leaves `pieces` once written, so that its memory can go back early."""
    writer = _Writer(folder, rank)
    if pieces:
        with plain_errors():
            dcp.save({}, storage_writer=writer, planner=_Planner(pieces), no_dist=True)
    return writer.report


class _Planner(dcp.SavePlanner):
    def __init__(self, pieces: dict[str, Piece]) -> None:
        self._pieces = pieces

    def set_up_planner(self, state_dict: Any, storage_meta: Any = None, is_coordinator: bool = False) -> None:
        pass

    def create_local_plan(self) -> dcp.SavePlan:
        # The widest types go first, which keeps every tensor in the file aligned.
        pieces = sorted(self._pieces.values(), key=lambda piece: -piece.data.element_size())
        return dcp.SavePlan([_write_item(piece) for piece in pieces])

    def create_global_plan(self, all_plans: list[dcp.SavePlan]) -> tuple[list[dcp.SavePlan], dcp.Metadata]:
        return all_plans, dcp.Metadata({})  # The manifest takes its place.

    def finish_plan(self, new_plan: dcp.SavePlan) -> dcp.SavePlan:
        return new_plan

    def resolve_data(self, write_item: dcp.WriteItem) -> torch.Tensor:
        return self._pieces.pop(write_item.index.fqn).data


def _write_item(piece: Piece) -> dcp.WriteItem:
    data = TensorWriteData(chunk_of(piece), TensorProperties(piece.data.dtype), torch.Size(piece.shape))
    return dcp.WriteItem(MetadataIndex(piece.name, piece.offset), WriteItemType.SHARD, tensor_data=data)


class _Writer(dcp.StorageWriter):
    def __init__(self, folder: Path, rank: int) -> None:
        self._data, self._index = folder / format.data_name(rank), folder / format.index_name(rank)
        self.report = Report()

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

        format.write_durably(self._data, contents())
        text = index.model_dump_json().encode()
        format.write_durably(self._index, [text])
        self.report = Report.of(index, RankFiles(data_bytes=self._data.stat().st_size, index_checksum=checksum(text)))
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
