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
    place: int
    """Of the record after it, among those that have a time."""
    seconds: float
    into_the_future: bool


@dataclass
class Clock:
    """Only later records show that a time was wrong. So where `corrections()` differs from `applied` after reading, the
    log must be read again, by a clock that is given them."""

    applied: dict[int, float] = field(default_factory=dict)
    """Seconds to add to every time from each of these places on."""
    _jumps: list[_Jump] = field(default_factory=list)
    _count: int = 0
    _last: float | None = None

    def read(self, times: np.ndarray) -> np.ndarray:
        """The next records' times, corrected. NaN stands for a record without one."""
        known = ~np.isnan(times)
        if not len(stated := times[known]):
            return times
        gaps = np.diff(stated, prepend=stated[0] if self._last is None else self._last)
        present = time.time() + FUTURE_SECONDS
        for at in np.flatnonzero(np.abs(gaps) > JUMP_SECONDS).tolist():
            leaps = gaps[at] > FUTURE_SECONDS and stated[at] - gaps[at] <= present < stated[at]
            self._jumps.append(_Jump(self._count + at, float(gaps[at]), bool(leaps)))
        places = sorted(self.applied)
        shifts = np.cumsum([0.0, *(self.applied[place] for place in places)])
        corrected = times.copy()
        corrected[known] += shifts[np.searchsorted(places, self._count + np.arange(len(stated)), side="right")]
        self._count, self._last = self._count + len(stated), float(stated[-1])
        return corrected

    def corrections(self) -> dict[int, float]:
        """A jump forwards may be a real pause, unless a jump back cancels it or it ends in the future."""
        found: dict[int, float] = {}
        earlier = 0.0
        for at, back in enumerate(self._jumps):
            if back.seconds > 0:
                continue
            if forth := self._opposite(at, found):
                found[back.place], found[forth.place] = -back.seconds, max(-forth.seconds, back.seconds)
                earlier -= found[back.place] + found[forth.place]
            elif back.place < self._count - 1:  # The newer clock is believed, once a second record bears it out.
                found[back.place] = -back.seconds
                earlier += back.seconds
        leaps = {jump.place: -jump.seconds for jump in self._jumps if jump.into_the_future}
        return leaps | found | ({0: earlier} if earlier else {})

    def _opposite(self, at: int, taken: Container[int]) -> _Jump | None:
        """The jump forwards that goes with this jump back: one of about its size, with only small ones between."""
        size = -self._jumps[at].seconds
        for places in (range(at - 1, -1, -1), range(at + 1, len(self._jumps))):
            large = (self._jumps[place] for place in places if abs(self._jumps[place].seconds) > size / 2)
            if (jump := next(large, None)) and 0 < jump.seconds < 2 * size and jump.place not in taken:
                return jump
        return None
