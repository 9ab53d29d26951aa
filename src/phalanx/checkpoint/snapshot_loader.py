"""Loads an in-memory snapshot: from this rank's own memory where it can, or else from the nodes that hold its parts.

A part is what one rank held when the snapshot was taken, and has that rank's number.
"""

import json
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from phalanx.checkpoint.metadata import SnapshotMetadata
from phalanx.checkpoint.reshard import Resharder, box_at
from phalanx.checkpoint.resume import DamagedSnapshot
from phalanx.checkpoint.save import DTYPES, bytes_of
from phalanx.checkpoint.snapshots import SnapshotDescription, SnapshotEntry
from phalanx.distributed.shards import TensorShard
from phalanx.runtime.process.failures import PeerUnreachable
from phalanx.runtime.process.rank import AgentResources
from phalanx.runtime.protocol import CompleteSnapshot, SnapshotShardId
from phalanx.runtime.rendezvous.wire import Channel
from phalanx.runtime.snapshots import BufferLabel, SnapshotBuffer, SnapshotOffer

CHECKING_SECONDS = 300.0
"""A node may take this long to answer, since it first verifies the checksum of the whole part."""

Read = Callable[[int, int], Tensor]
"""Returns the bytes of a part from one position up to another."""


class SnapshotLoader:
    """Reads one snapshot. Afterwards `from_peers` says whether any of it came from another node."""

    def __init__(self, snapshot: CompleteSnapshot, agent_resources: AgentResources) -> None:
        self.from_peers = False
        self._snapshot, self._agent_resources = snapshot, agent_resources

    def fill(self, tensor_shards: Sequence[TensorShard], rank: int, ranks: int) -> SnapshotMetadata:
        """Fills the shards of `rank`, one of `ranks`, and returns the snapshot's metadata. Uses no collectives."""
        resharder, stored_names, metadata = Resharder(tensor_shards), set(), None
        # The parts of the ranks that had about the same position in the job are the likeliest to hold these shards.
        nearest = rank * self._snapshot.ranks // ranks
        for part in sorted(self._snapshot.holders, key=lambda part: abs(part - nearest)):
            with self._open(part) as (label, read):
                description = _description(label, read)
                for entry in description.entries:
                    stored_names.add(entry.name)
                    resharder.copy_from(entry.name, box_at(entry.offset, entry.size), partial(_read_rows, read, entry))
            metadata = metadata or description.metadata
            if not resharder.unfilled():
                break
        resharder.zero_absent_optional(stored_names)
        if unfilled := resharder.unfilled():
            raise DamagedSnapshot(f"The snapshot of step {self._snapshot.step} lacks rows of {unfilled[0].name}.")
        assert metadata, "a snapshot has at least one part"
        return metadata

    def metadata(self, part: int) -> SnapshotMetadata:
        with self._open(part) as (label, read):
            return _description(label, read).metadata

    def primary_tensor_shards(self, part: int) -> dict[str, TensorShard]:
        """Returns what the rank that took this part would have saved. This rank's own memory is not copied."""
        tensor_shards = {}
        with self._open(part) as (label, read):
            for entry in _description(label, read).entries:
                if entry.primary and all(entry.size):
                    [data] = _read_rows(read, entry, 0, entry.size[0])
                    tensor_shards[entry.name] = TensorShard(entry.name, entry.shape, entry.offset, data)
        return tensor_shards

    @contextmanager
    def _open(self, part: int) -> Iterator[tuple[BufferLabel, Read]]:
        """Finds an intact copy of the part: in this rank's buffers, in this node's agent, or on another node."""
        snapshot, resources = self._snapshot, self._agent_resources
        wanted = SnapshotShardId(snapshot.generation, snapshot.step, snapshot.ranks, part)
        for buffer in map(SnapshotBuffer, resources.snapshot_fds):
            if label := buffer.intact(wanted):
                yield label, partial(_read_own, torch.frombuffer(buffer.body(label.size), dtype=torch.uint8))
                return
        trouble = None
        for holder in sorted(snapshot.holders[part], key=lambda holder: holder != resources.address):
            if holder == resources.address and not resources.fence:
                continue  # The agent of a job on one node serves no reads.
            try:
                channel = Channel.to(holder, resources.secret)
                channel.send("read")
                channel.send(wanted)
                channel.socket.settimeout(CHECKING_SECONDS)
                label = channel.receive(SnapshotOffer).label
            except OSError as error:
                trouble = error
                continue
            with channel:
                if label:
                    self.from_peers |= holder != resources.address
                    yield label, partial(_read_remote, channel)
                    return
        if trouble:
            raise PeerUnreachable(f"No node that holds rank {part}'s snapshot can be reached: {trouble}")
        raise DamagedSnapshot(f"Rank {part}'s snapshot of step {snapshot.step} does not match its checksum.")


def _description(label: BufferLabel, read: Read) -> SnapshotDescription:
    return SnapshotDescription.model_validate(json.loads(bytes(bytes_of(read(label.data_bytes, label.size)))))


def _read_rows(read: Read, entry: SnapshotEntry, first: int, last: int) -> list[Tensor]:
    """Returns those rows of a stored shard as one block."""
    dtype = DTYPES[entry.dtype]
    row_bytes = math.prod(entry.size[1:]) * dtype.itemsize
    data = read(entry.start + first * row_bytes, entry.start + last * row_bytes)
    return [data.view(dtype).view(last - first, *entry.size[1:])]


def _read_own(memory: Tensor, start: int, stop: int) -> Tensor:
    return memory[start:stop]


def _read_remote(channel: Channel, start: int, stop: int) -> Tensor:
    data = torch.empty(stop - start, dtype=torch.uint8)
    try:
        channel.send([start, stop])
        channel.receive_bulk(bytes_of(data))
    except OSError as error:
        raise PeerUnreachable(f"A node stopped sending its snapshot: {error}") from None
    return data
