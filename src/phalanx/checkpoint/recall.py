"""Filling pieces from a snapshot: from this rank's own memory where it can, else from the nodes that hold the parts."""

import json
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from phalanx.checkpoint.plumbing import DTYPES, bytes_of
from phalanx.fleet.protocol import Held, Snapshot
from phalanx.fleet.seat import Care
from phalanx.fleet.slot import Label, Slot
from phalanx.fleet.vault import Offer
from phalanx.fleet.wire import Channel
from phalanx.model.piece import Piece

CHECKING_SECONDS = 300.0
"""A holder sums the whole part before it answers."""

Read = Callable[[int, int], torch.Tensor]
"""The bytes of a part from one position up to another."""


class DamagedSnapshot(Exception):
    """No copy of some part is what was written."""


class PeerUnreachable(Exception):
    """The part may well be whole, so this is no reason to go back to an older state."""


class Recall:
    def __init__(self, snapshot: Snapshot, care: Care) -> None:
        self.from_peers = False
        self._snapshot, self._care = snapshot, care

    def fill(self, pieces: Sequence[Piece], rank: int, ranks: int) -> dict[str, Any]:
        """Returns the run's state beside the tensors. Only the data axis changes size, and it cuts only rows."""
        missing = [(piece, {range(piece.offset[0], piece.offset[0] + len(piece.data))}) for piece in pieces]
        missing = [(piece, rows) for piece, rows in missing if piece.data.numel()]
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
                for piece, rows in missing:
                    if box := by_columns.get((piece.name, *piece.offset[1:], *piece.data.shape[1:])):
                        _copy_rows(piece, rows, *box, read)
            if not (missing := [(piece, rows) for piece, rows in missing if rows]):
                return metas[0]
        for piece, _ in missing:
            if not piece.optional or piece.name in saved:
                raise DamagedSnapshot(f"The snapshot of step {self._snapshot.step} lacks rows of {piece.name}.")
            piece.data.zero_()
        return metas[0]

    def meta(self, part: int) -> dict[str, Any]:
        with self._open(part) as (label, read):
            return _description(label, read)[0]

    def primary_pieces(self, part: int) -> dict[str, Piece]:
        """What the rank that took this part would have put in a checkpoint. This rank's own memory is not copied."""
        pieces = {}
        with self._open(part) as (label, read):
            for name, dtype, offset, size, start, shape, primary in _description(label, read)[1]:
                if primary and math.prod(size):
                    data = read(start, start + math.prod(size) * DTYPES[dtype].itemsize)
                    pieces[name] = Piece(name, tuple(shape), tuple(offset), data.view(DTYPES[dtype]).view(size))
        return pieces

    @contextmanager
    def _open(self, part: int) -> Iterator[tuple[Label, Read]]:
        snapshot = self._snapshot
        wanted = Held(snapshot.generation, snapshot.step, snapshot.ranks, part)
        for slot in map(Slot, self._care.slot_fds):
            if label := slot.intact(wanted):
                memory = torch.frombuffer(slot.body(label.size), dtype=torch.uint8)
                yield label, lambda start, stop: memory[start:stop]  # noqa: B023
                return
        trouble = None
        for holder in sorted(snapshot.holders[part], key=lambda holder: holder != self._care.address):
            if holder == self._care.address and not self._care.fence:
                continue
            try:
                channel = Channel.to(holder, self._care.secret)
                channel.send("read")
                channel.send(wanted)
                channel.socket.settimeout(CHECKING_SECONDS)
                label = channel.receive(Offer).label
            except OSError as error:
                trouble = error
                continue
            with channel:
                if label:
                    self.from_peers |= holder != self._care.address
                    yield label, _reader(channel)
                    return
        if trouble:
            raise PeerUnreachable(f"No node that holds rank {part}'s snapshot can be reached: {trouble}")
        raise DamagedSnapshot(f"Rank {part}'s snapshot of step {snapshot.step} does not match its checksum.")


def _description(label: Label, read: Read) -> tuple[dict[str, Any], list[Any]]:
    """The run's state beside the tensors, and where each of those lies."""
    meta, boxes = json.loads(bytes(bytes_of(read(label.data_bytes, label.size))))
    return meta, boxes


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


def _copy_rows(piece: Piece, missing: set[range], top: int, count: int, dtype: str, start: int, read: Read) -> None:
    """Copies those of the `missing` rows that a saved box of `count` rows from `top` has, and strikes them off."""
    row_bytes = math.prod(piece.data.shape[1:]) * DTYPES[dtype].itemsize
    for rows in list(missing):
        first, last = max(rows.start, top), min(rows.stop, top + count)
        if first < last:
            target = piece.data[first - piece.offset[0] : last - piece.offset[0]]
            data = read(start + (first - top) * row_bytes, start + (last - top) * row_bytes)
            target.copy_(data.view(DTYPES[dtype]).view(target.shape))
            missing.remove(rows)
            missing.update(filter(None, (range(rows.start, first), range(last, rows.stop))))
