"""How long a rank may go without beginning or ending a collective before it counts as hung."""

from collections import deque

LEAST_HANG_SECONDS = 15.0
SAFETY_FACTOR = 5
DEFAULT_SECONDS = 600.0
WARMING_SECONDS = 30.0
"""The first step of a process also pays for lazy set-up."""
COMPILING_SECONDS = 3600.0
STORAGE_SECONDS = 7200.0


def joining_seconds(ranks: int) -> float:
    return 120 + ranks / 10


class HangTimeout:
    """Learns the time of one round of micro-batches, so that a ramp or a smaller job needs no new lesson."""

    def __init__(self, fixed: float | None, micro_batch_seconds: float | None = None) -> None:
        self._fixed = fixed
        self._rounds = deque([micro_batch_seconds] if micro_batch_seconds else [], maxlen=200)
        self._warm = False

    @property
    def micro_batch_seconds(self) -> float | None:
        return max(self._rounds, default=None)

    def learn(self, seconds: float, micro_batches: int) -> None:
        if self._warm:
            self._rounds.append(seconds / micro_batches)
        self._warm = True

    def limit(self, micro_batches: int) -> float:
        longest = self.micro_batch_seconds
        if self._fixed is not None:
            limit = self._fixed
        else:
            limit = (
                DEFAULT_SECONDS if longest is None else max(LEAST_HANG_SECONDS, SAFETY_FACTOR * longest * micro_batches)
            )
        return limit if self._warm else limit + WARMING_SECONDS
