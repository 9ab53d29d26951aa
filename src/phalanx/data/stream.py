"""Reads samples by number: shuffled and blended for training, and in order for validation."""

import os
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from phalanx.data.order import Blend, shuffled, whole_weights
from phalanx.data.position import LEGACY_READING, READING, Cursor, Position, resume
from phalanx.data.source import TokenSource


class Samples(NamedTuple):
    """Some sequences of tokens. Each has one token more than `seq_len`, so that it holds both inputs and labels."""

    tokens: np.ndarray
    """Holds the token ids as int64, of shape [samples, seq_len + 1]."""
    document_starts: np.ndarray | None
    """This is true at the first token of each document, or is None without `data.document_mask`."""


@dataclass(frozen=True)
class SourceRange:
    """The tokens [start, stop) of a source, and their weight in the blend."""

    source: TokenSource
    start: int
    stop: int
    weight: float | None


class _Sampler:
    """Cuts ranges of tokens into samples of one length."""

    def __init__(self, parts: Sequence[SourceRange], seq_len: int, document_mask: bool) -> None:
        self.seq_len = seq_len
        self._parts = parts
        self._document_mask = document_mask
        self.sizes = [(part.stop - part.start - 1) // seq_len for part in parts]
        self._weights = whole_weights(
            [size if part.weight is None else part.weight for part, size in zip(parts, self.sizes, strict=True)]
        )
        self._blend = Blend(self._weights)
        self._digests: list[str] = []

    def digests(self) -> list[str]:
        """Returns a digest for each source, in order. Only the first call reads."""
        self._digests = self._digests or [part.source.digest() for part in self._parts]
        return self._digests

    def placeholders(self, count: int, vocab: int) -> Samples:
        """Makes samples that need no read. They are random, so that they load all experts alike."""
        tokens = np.random.default_rng(0).integers(vocab, size=(count, self.seq_len + 1))
        return Samples(tokens, np.zeros(tokens.shape, bool) if self._document_mask else None)

    def _gather(self, picks: Sequence[tuple[int, int]]) -> Samples:
        """Reads each (part, sample of that part)."""
        tokens = np.empty((len(picks), self.seq_len + 1), np.int64)
        starts = np.empty(tokens.shape, bool) if self._document_mask else None
        for row, (number, sample) in enumerate(picks):
            part = self._parts[number]
            start = part.start + sample * self.seq_len
            tokens[row] = part.source.read(start, start + self.seq_len + 1)
            if starts is not None:
                starts[row] = part.source.document_starts(start, tokens[row])
        return Samples(tokens, starts)


class SampleStream(_Sampler):
    """The endless stream of training samples. It holds no position, so any thread may read any part of it."""

    def __init__(
        self, parts: Sequence[SourceRange], seq_len: int, document_mask: bool, seed: int, run_dir: Path, legacy: bool
    ) -> None:
        super().__init__(parts, seq_len, document_mask)
        self._seed = seed
        cursors = tuple(
            Cursor(
                path=part.source.name,
                relative_path=os.path.relpath(part.source.name, run_dir),
                fingerprint=part.source.fingerprint(),
                tokens=part.stop - part.start,
                weight=weight,
                shuffle=number,
            )
            for number, (part, weight) in enumerate(zip(parts, self._weights, strict=True))
        )
        self._beginning = Position(
            seq_len, cursors, blended=len(cursors), reading=LEGACY_READING if legacy else READING
        )

    @property
    def epoch_samples(self) -> int:
        """Returns how many different samples there are."""
        return sum(size for size, weight in zip(self.sizes, self._weights, strict=True) if weight)

    def start(self, saved: dict[str, Any] | None = None) -> Position:
        """Returns the beginning, or the position that `Position.to_json` recorded."""
        return self._beginning if saved is None else resume(Position.from_json(saved), self._beginning)

    def advance(self, position: Position, count: int) -> Position:
        return replace(position, drawn=position.drawn + int(count))

    def read(self, position: Position, samples: Sequence[int]) -> Samples:
        """Reads the samples at these offsets from `position`."""
        picks = []
        for offset in samples:
            number, drawn = self._blend.draw(position.drawn + int(offset))
            cursor, size = position.cursors[number], self.sizes[number]
            epoch, index = divmod(cursor.taken + drawn, size)
            picks.append((number, shuffled(index, size, f"{self._seed} {cursor.shuffle} {epoch}")))
        return self._gather(picks)


class ValidationSet(_Sampler):
    """Held-out samples in their natural order, source after source."""

    def __init__(self, parts: Sequence[SourceRange], seq_len: int, document_mask: bool) -> None:
        super().__init__(parts, seq_len, document_mask)
        # Without weights this is every sample; with them, it ends where the first source runs out.
        length = bisect_left(range(sum(self.sizes) + 1), True, key=self._overdraws) - 1
        self._starts = [0, *accumulate(self._blend.counts(length))]

    def _overdraws(self, draws: int) -> bool:
        return any(count > size for count, size in zip(self._blend.counts(draws), self.sizes, strict=True))

    def __len__(self) -> int:
        return self._starts[-1]

    def read(self, samples: Sequence[int]) -> Samples:
        if not all(0 <= sample < len(self) for sample in samples):
            raise IndexError(f"there are {len(self)} validation samples")
        numbers = [bisect_right(self._starts, sample) - 1 for sample in samples]
        return self._gather([(n, int(sample) - self._starts[n]) for n, sample in zip(numbers, samples, strict=True)])
