"""Taking snapshots: a copy of all that this rank holds, in memory that its agent owns.

Filling pieces from a snapshot: from this rank's own memory where it can, else from the nodes that hold the parts.
"""

import json
import math
import statistics
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor

from phalanx.checkpoint.metadata import SnapshotMetadata
from phalanx.checkpoint.save import DTYPE_NAMES, DTYPES, bytes_of
from phalanx.checkpoint.staging import Defer, Staging, StagingCost, at_once
from phalanx.distributed.monitoring.checksums import sum_of_bits
from phalanx.distributed.shards import TensorShard
from phalanx.runtime.process.failures import PeerUnreachable
from phalanx.runtime.process.rank import AgentResources
from phalanx.runtime.protocol import CompleteSnapshot, SnapshotShardId
from phalanx.runtime.rendezvous.wire import Channel
from phalanx.runtime.snapshots import BufferLabel, SnapshotBuffer, SnapshotOffer, buffer_to_overwrite

TIME_SHARE = 0.018
"""Snapshots come as often as they can while taking no more of the run's time than this."""
TEXT_ROOM = 1 << 20
ALIGNMENT = 64


@dataclass(frozen=True)
class _Unsealed:
    slot: SnapshotBuffer
    held: SnapshotShardId
    text_bytes: int
    keep: tuple[int, int] | None
    staging: Staging
    source_sums: list[Tensor]
    """On the host, once the staging has ended. Empty if the snapshot is not to be compared."""
    compared: threading.Event


class SnapshotManager:
    """All ranks take one at the same step, and only when `free` holds on all of them.

    So the last one is whole, here and on the partner nodes, before any rank overwrites the one before it.
    """

    def __init__(
        self,
        tensor_shards: Sequence[TensorShard],
        agent_resources: AgentResources,
        rank: int,
        ranks: int,
        report: Callable[..., None],
    ) -> None:
        self._agent_resources, self._rank, self._ranks, self._report = agent_resources, rank, ranks, report
        self._sources = [tensor_shard.data for tensor_shard in tensor_shards]
        self._on_cpu = all(source.is_cpu for source in self._sources)
        self._starts, self.bytes = [], 0
        for tensor_shard in tensor_shards:
            self._starts.append(self.bytes)
            self.bytes += math.ceil(tensor_shard.data.nbytes / ALIGNMENT) * ALIGNMENT
        self.rename(tensor_shards)
        self._slots = [SnapshotBuffer(fd) for fd in agent_resources.snapshot_fds]
        self._targets: dict[SnapshotBuffer, list[Tensor]] = {}
        self._keep: tuple[int, int] | None = None
        self._newest: SnapshotBuffer | None = None
        self._sealing: threading.Thread | None = None
        self._costs: deque[float] = deque(maxlen=9)
        self._unreported: deque[float] = deque()
        self._staging_cost = StagingCost()
        self._taken_at = 0.0

    def rename(self, tensor_shards: Sequence[TensorShard]) -> None:
        """The same memory as ever, in which other experts may now lie."""
        self._boxes = json.dumps(
            [
                [each.name, DTYPE_NAMES[each.data.dtype], each.offset, each.data.shape, start, each.shape, each.primary]
                for each, start in zip(tensor_shards, self._starts, strict=True)
            ]
        )

    def protect(self, restored: CompleteSnapshot) -> None:
        """Until the first new one is whole."""
        self._keep = restored.generation, restored.step

    def free(self) -> bool:
        if self._newest is None or self._sealing is None:
            return True
        return not self._sealing.is_alive() and (not self._agent_resources.fence or self._newest.copied)

    def ready(self) -> bool:
        """Free, and within its share of the time."""
        earned = TIME_SHARE * (time.monotonic() - self._taken_at)
        return self.free() and (not self._costs or statistics.median(self._costs) <= earned)

    def end_step(self) -> float:
        """Is called as each step's update is queued. Returns the seconds that snapshots have cost since the last."""
        if (cost := self._staging_cost.end_step(time.monotonic())) is not None:
            self._count(cost)
        return sum(self._unreported.popleft() for _ in range(len(self._unreported)))

    def take(self, step: int, metadata: SnapshotMetadata, compare: bool = False, defer: Defer = at_once) -> None:
        """Starts the copy. A thread publishes the snapshot once that has ended.

        The checksum only shows that a snapshot is what was written. `compare` shows that this was the state.
        """
        slot = buffer_to_overwrite(self._slots, self._keep)
        slot.unseal()
        first_use = slot not in self._targets  # It pays for its pages, which says nothing of the later ones.
        if first_use:
            self._targets[slot] = self._lay_out(slot)
        sums = [sum_of_bits(source) for source in self._sources] if compare else []
        sums_on_host = [torch.empty((), dtype=each.dtype, pin_memory=not each.is_cpu) for each in sums]
        # A CPU's own clock leaves out the time that the machine gave to others.
        clock = time.thread_time if self._on_cpu else time.monotonic
        self._taken_at, began = time.monotonic(), clock()
        staging = Staging(list(zip(self._targets[slot] + sums_on_host, self._sources + sums, strict=True)), defer)
        text = f"[{metadata.model_dump_json()},{self._boxes}]".encode()
        slot.body(self.bytes + len(text))[self.bytes :] = text
        seconds = clock() - began
        if staging.overlaps:
            self._staging_cost.follow(staging, seconds)
        held = SnapshotShardId(self._agent_resources.start.generation, step, self._ranks, self._rank)
        unsealed = _Unsealed(slot, held, len(text), self._keep, staging, sums_on_host, threading.Event())
        arguments = unsealed, seconds if self._on_cpu and not first_use else None
        self._newest, self._keep = slot, (held.generation, step)
        self._sealing = threading.Thread(target=self._seal, args=arguments, name="snapshot", daemon=True)
        self._sealing.start()
        if compare:  # A tensor that differs can be copied again only while the state has not changed.
            defer(unsealed.compared.wait)

    def _seal(self, unsealed: _Unsealed, cpu_seconds: float | None) -> None:
        slot, held, text_bytes = unsealed.slot, unsealed.held, unsealed.text_bytes
        try:
            unsealed.staging.finish()
            if unsealed.source_sums:
                self._mend(self._targets[slot], unsealed.source_sums, held.step)
        finally:
            unsealed.compared.set()
        began = time.thread_time()
        slot.seal(BufferLabel(held, self.bytes, text_bytes, slot.checksum(self.bytes + text_bytes)))
        if self._agent_resources.fence:
            self._report("snapshot", held=asdict(held), keep=unsealed.keep)
        if cpu_seconds is not None:  # This thread takes its time from the cores that train.
            self._count(cpu_seconds + time.thread_time() - began)

    def _mend(self, targets: list[Tensor], source_sums: list[Tensor], step: int) -> None:
        for target, source, source_sum in zip(targets, self._sources, source_sums, strict=True):
            if int(sum_of_bits(target)) != int(source_sum):
                target.copy_(source)
                evidence = f"Rank {self._rank}: a tensor in its snapshot differed from the one that it was copied from."
                blame = {"cause": "corruption", "kind": "transient", "step": step, "rank": self._rank}
                self._report("incident", **blame, evidence=evidence, action="copied it again")

    def _count(self, cost: float) -> None:
        self._costs.append(cost)
        self._unreported.append(cost)

    def _lay_out(self, slot: SnapshotBuffer) -> list[Tensor]:
        memory = torch.frombuffer(slot.body(self.bytes + 2 * len(self._boxes) + TEXT_ROOM), dtype=torch.uint8)
        if any(source.is_cuda for source in self._sources):
            _pin(memory)
        return [
            memory[start : start + source.nbytes].view(source.dtype).view(source.shape)
            for source, start in zip(self._sources, self._starts, strict=True)
        ]


def _pin(memory: Tensor) -> None:
    """Pinned, a copy runs at the bus's speed. Where the driver refuses, it is only slower."""

    # CUDA keeps a thread's last error for the next kernel launch to find, so another thread asks.
    def register() -> None:
        torch.cuda.set_device(device)
        torch.cuda.cudart().cudaHostRegister(memory.data_ptr(), memory.nbytes, 0)

    device = torch.cuda.current_device()
    (thread := threading.Thread(target=register)).start()
    thread.join()


CHECKING_SECONDS = 300.0
"""A holder sums the whole part before it answers."""

Read = Callable[[int, int], torch.Tensor]
"""The bytes of a part from one position up to another."""


class DamagedSnapshot(Exception):
    """No copy of some part is what was written."""


class SnapshotLoader:
    def __init__(self, snapshot: CompleteSnapshot, agent_resources: AgentResources) -> None:
        self.from_peers = False
        self._snapshot, self._agent_resources = snapshot, agent_resources

    def fill(self, tensor_shards: Sequence[TensorShard], rank: int, ranks: int) -> SnapshotMetadata:
        """Returns the run's state beside the tensors. Only the data axis changes size, and it cuts only rows."""
        missing = [
            (tensor_shard, {range(tensor_shard.offset[0], tensor_shard.offset[0] + len(tensor_shard.data))})
            for tensor_shard in tensor_shards
        ]
        missing = [(tensor_shard, rows) for tensor_shard, rows in missing if tensor_shard.data.numel()]
        alike = rank * self._snapshot.ranks // ranks
        metas, saved = [], set()
        for part in sorted(self._snapshot.holders, key=lambda part: abs(part - alike)):
            with self._open(part) as (label, read):
                meta, boxes = _description(label, read)
                metas.append(meta)
                saved |= {name for name, *_ in boxes}
                by_columns = {
                    (name, *offset[1:], *size[1:]): (offset[0], size[0], dtype, start)
                    for name, dtype, offset, size, start, *_ in boxes
                }
                for tensor_shard, rows in missing:
                    if box := by_columns.get(
                        (tensor_shard.name, *tensor_shard.offset[1:], *tensor_shard.data.shape[1:])
                    ):
                        _copy_rows(tensor_shard, rows, *box, read)
            if not (missing := [(tensor_shard, rows) for tensor_shard, rows in missing if rows]):
                return metas[0]
        for tensor_shard, _ in missing:
            if not tensor_shard.optional or tensor_shard.name in saved:
                raise DamagedSnapshot(f"The snapshot of step {self._snapshot.step} lacks rows of {tensor_shard.name}.")
            tensor_shard.data.zero_()
        return metas[0]

    def metadata(self, part: int) -> SnapshotMetadata:
        with self._open(part) as (label, read):
            return _description(label, read)[0]

    def primary_tensor_shards(self, part: int) -> dict[str, TensorShard]:
        """What the rank that took this part would have put in a checkpoint. This rank's own memory is not copied."""
        tensor_shards = {}
        with self._open(part) as (label, read):
            for name, dtype, offset, size, start, shape, primary in _description(label, read)[1]:
                if primary and math.prod(size):
                    data = read(start, start + math.prod(size) * DTYPES[dtype].itemsize)
                    tensor_shards[name] = TensorShard(
                        name, tuple(shape), tuple(offset), data.view(DTYPES[dtype]).view(size)
                    )
        return tensor_shards

    @contextmanager
    def _open(self, part: int) -> Iterator[tuple[BufferLabel, Read]]:
        snapshot = self._snapshot
        wanted = SnapshotShardId(snapshot.generation, snapshot.step, snapshot.ranks, part)
        for slot in map(SnapshotBuffer, self._agent_resources.snapshot_fds):
            if label := slot.intact(wanted):
                memory = torch.frombuffer(slot.body(label.size), dtype=torch.uint8)
                yield label, lambda start, stop: memory[start:stop]  # noqa: B023
                return
        trouble = None
        for holder in sorted(snapshot.holders[part], key=lambda holder: holder != self._agent_resources.address):
            if holder == self._agent_resources.address and not self._agent_resources.fence:
                continue
            try:
                channel = Channel.to(holder, self._agent_resources.secret)
                channel.send("read")
                channel.send(wanted)
                channel.socket.settimeout(CHECKING_SECONDS)
                label = channel.receive(SnapshotOffer).label
            except OSError as error:
                trouble = error
                continue
            with channel:
                if label:
                    self.from_peers |= holder != self._agent_resources.address
                    yield label, _reader(channel)
                    return
        if trouble:
            raise PeerUnreachable(f"No node that holds rank {part}'s snapshot can be reached: {trouble}")
        raise DamagedSnapshot(f"Rank {part}'s snapshot of step {snapshot.step} does not match its checksum.")


def _description(label: BufferLabel, read: Read) -> tuple[SnapshotMetadata, list[Any]]:
    """The run's state beside the tensors, and where each of those lies."""
    meta, boxes = json.loads(bytes(bytes_of(read(label.data_bytes, label.size))))
    return SnapshotMetadata.model_validate(meta), boxes


def _reader(channel: Channel) -> Read:
    def read(start: int, stop: int) -> torch.Tensor:
        data = torch.empty(stop - start, dtype=torch.uint8)
        try:
            channel.send([start, stop])
            channel.receive_bulk(bytes_of(data))
        except OSError as error:
            raise PeerUnreachable(f"A node stopped sending its snapshot: {error}") from None
        return data

    return read


def _copy_rows(
    tensor_shard: TensorShard, missing: set[range], top: int, count: int, dtype: str, start: int, read: Read
) -> None:
    """Copies those of the `missing` rows that a saved box of `count` rows from `top` has, and strikes them off."""
    row_bytes = math.prod(tensor_shard.data.shape[1:]) * DTYPES[dtype].itemsize
    for rows in list(missing):
        first, last = max(rows.start, top), min(rows.stop, top + count)
        if first < last:
            target = tensor_shard.data[first - tensor_shard.offset[0] : last - tensor_shard.offset[0]]
            data = read(start + (first - top) * row_bytes, start + (last - top) * row_bytes)
            target.copy_(data.view(DTYPES[dtype]).view(target.shape))
            missing.remove(rows)
            missing.update(filter(None, (range(rows.start, first), range(last, rows.stop))))
