"""How long a rank may go without beginning or ending a collective before it counts as hung."""

from collections import deque

LEAST_SECONDS = 15.0
SAFETY = 5
UNLEARNT_SECONDS = 600.0
WARMING_SECONDS = 30.0
"""The first step of a process also pays for lazy set-up."""
COMPILING_SECONDS = 3600.0
STORAGE_SECONDS = 7200.0


def joining_seconds(ranks: int) -> float:
    return 120 + ranks / 10


class Patience:
    """Learns the time of one round of micro-batches, so that a ramp or a smaller job needs no new lesson."""

    def __init__(self, fixed: float | None, longest_round: float | None = None) -> None:
        self._fixed = fixed
        self._rounds = deque([longest_round] if longest_round else [], maxlen=200)
        self._warm = False

    @property
    def longest_round(self) -> float | None:
        return max(self._rounds, default=None)

    def learn(self, seconds: float, rounds: int) -> None:
        if self._warm:
            self._rounds.append(seconds / rounds)
        self._warm = True

    def limit(self, rounds: int) -> float:
        longest = self.longest_round
        if self._fixed is not None:
            limit = self._fixed
        else:
            limit = UNLEARNT_SECONDS if longest is None else max(LEAST_SECONDS, SAFETY * longest * rounds)
        return limit if self._warm else limit + WARMING_SECONDS
