"""Corrects a log's times for clocks that jumped. The writer moves between nodes, and any node's clock may be wrong."""

import time
from collections.abc import Container
from dataclasses import dataclass, field

import numpy as np

JUMP_SECONDS = 60.0
FUTURE_SECONDS = 3600.0
"""A time this far beyond the reader's own cannot be right."""


@dataclass(frozen=True)
class _Jump:
    index: int
    """Holds the index of the record after it, among those that have a time."""
    seconds: float
    into_the_future: bool


@dataclass
class ClockCorrector:
    """Finds the jumps in a log's times as it is read, and applies the corrections that it was given.

    Only later records show that a time was wrong. So where `corrections()` differs from `applied` after reading, the
    log must be read again, by a corrector that is given them.
    """

    applied: dict[int, float] = field(default_factory=dict)
    """Holds the seconds to add to every time from each of these indices on."""
    _jumps: list[_Jump] = field(default_factory=list)
    _count: int = 0
    _last: float | None = None

    def read(self, times: np.ndarray) -> np.ndarray:
        """Returns the next records' times, corrected. NaN stands for a record without one."""
        known = ~np.isnan(times)
        stated = times[known]
        if not len(stated):
            return times
        gaps = np.diff(stated, prepend=stated[0] if self._last is None else self._last)
        present = time.time() + FUTURE_SECONDS
        for at in np.flatnonzero(np.abs(gaps) > JUMP_SECONDS).tolist():
            leaps = gaps[at] > FUTURE_SECONDS and stated[at] - gaps[at] <= present < stated[at]
            self._jumps.append(_Jump(self._count + at, float(gaps[at]), bool(leaps)))
        indices = sorted(self.applied)
        shifts = np.cumsum([0.0, *(self.applied[index] for index in indices)])
        corrected = times.copy()
        corrected[known] += shifts[np.searchsorted(indices, self._count + np.arange(len(stated)), side="right")]
        self._count, self._last = self._count + len(stated), float(stated[-1])
        return corrected

    def corrections(self) -> dict[int, float]:
        """Returns what to apply. A jump forwards is a real pause, unless one back cancels it or it is to the future."""
        found: dict[int, float] = {}
        earlier = 0.0
        for at, back in enumerate(self._jumps):
            if back.seconds > 0:
                continue
            if forth := self._opposite(at, found):
                found[back.index], found[forth.index] = -back.seconds, max(-forth.seconds, back.seconds)
                earlier -= found[back.index] + found[forth.index]
            elif back.index < self._count - 1:  # The newer clock is believed, once a second record bears it out.
                found[back.index] = -back.seconds
                earlier += back.seconds
        leaps = {jump.index: -jump.seconds for jump in self._jumps if jump.into_the_future}
        if earlier:
            found[0] = earlier
        return leaps | found

    def _opposite(self, at: int, taken: Container[int]) -> _Jump | None:
        """Finds the jump forwards for this jump back: one of about its size, with only small ones between."""
        size = -self._jumps[at].seconds
        for indices in (range(at - 1, -1, -1), range(at + 1, len(self._jumps))):
            large = (self._jumps[index] for index in indices if abs(self._jumps[index].seconds) > size / 2)
            jump = next(large, None)
            if jump and 0 < jump.seconds < 2 * size and jump.index not in taken:
                return jump
        return None
