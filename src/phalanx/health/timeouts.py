"""Says how long a rank may go without beginning or ending a collective before it counts as hung."""

from collections import deque

MIN_HANG_SECONDS = 15.0
SAFETY_FACTOR = 5
DEFAULT_SECONDS = 600.0
"""This is the hang timeout until a step has been timed, and for work that is never timed."""
FIRST_STEP_SECONDS = 30.0
"""The first step of a process gets this much longer, since it also pays for lazy set-up."""
COMPILING_SECONDS = 3600.0
STORAGE_SECONDS = 7200.0


def joining_seconds(ranks: int) -> float:
    """Gives the time that the ranks have to form their process groups."""
    return 120 + ranks / 10


class HangTimeout:
    """The hang timeout of a training step: `guard.hang_seconds`, or a multiple of the slowest recent step.

    It learns the time of one micro-batch, so it still holds when a ramp-up or a smaller job changes their number.
    """

    def __init__(self, fixed: float | None, micro_batch_seconds: float | None = None) -> None:
        self._fixed = fixed
        self._recent_seconds = deque([micro_batch_seconds] if micro_batch_seconds else [], maxlen=200)
        self._past_first_step = False

    @property
    def micro_batch_seconds(self) -> float | None:
        """Returns the longest that a micro-batch has recently taken. A restarted rank begins with it."""
        return max(self._recent_seconds, default=None)

    def learn(self, seconds: float, micro_batches: int) -> None:
        if self._past_first_step:
            self._recent_seconds.append(seconds / micro_batches)
        self._past_first_step = True

    def limit(self, micro_batches: int) -> float:
        longest = self.micro_batch_seconds
        if self._fixed is not None:
            limit = self._fixed
        elif longest is None:
            limit = DEFAULT_SECONDS
        else:
            limit = max(MIN_HANG_SECONDS, SAFETY_FACTOR * longest * micro_batches)
        return limit if self._past_first_step else limit + FIRST_STEP_SECONDS
