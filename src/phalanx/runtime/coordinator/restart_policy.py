"""Implements the restart policy: whether another generation is worth trying after a fault, and which nodes to leave out
of it.
"""

from collections import Counter
from collections.abc import Collection, Sequence

from phalanx.runtime.faults import PERSISTENT, Fault
from phalanx.runtime.protocol import OUT_OF_MEMORY, CoordinatorHistory, FaultKind

STRIKES = 3
STRIKE_SECONDS = 3600.0
"""A node is a suspect once it has been blamed `STRIKES` times within this long."""
MAX_BLAMED = 2
"""When more nodes than this fail at once, the fault lies with something that they share."""
MAX_TRIES: dict[FaultKind, int] = {
    "input": 1,
    "run": 1,
    "unsound": 1,
    "error": 5,
    "device memory": 1,
    "host memory": 1,
    "oom kill": 3,  # The kernel may kill a rank for memory that another program took.
}
"""This many faults of a kind end the run, when no new step was reached between them."""
MAX_ALIKE = 5
"""This many faults of any one kind on one rank, such as a segmentation fault, also end the run."""
MAX_ERRORS_ALIKE = 3
"""This many exceptions on one rank, the last on another node, also end the run.

On different ranks they may be two broken nodes.
"""
MAX_WITHOUT_PROGRESS = 12
"""This many faults of any kinds also end the run, when no new step was reached between them."""
STEPS_THAT_SHOW_A_FIT = 1000
"""A run that is out of memory after this many steps without a restart may have fragmented it, so it tries again."""
LINK_BACKOFF_SECONDS = (0.0, 0.0, 5.0, 20.0, 80.0)
"""These are the waits, by the number of times in a row that a link broke. An outage must not use up every try at
once."""
LIKE_A_DEAD_LINK: tuple[FaultKind, ...] = ("link", "stuck")
PROVEN: tuple[FaultKind, ...] = ("link", "device")
"""Faults of these kinds name a node only on proof, and one is then enough to leave that node out."""


class RestartPolicy:
    """Counts each node's recent faults, and the run's faults since it last reached a new step."""

    def __init__(self, history: CoordinatorHistory, now: float) -> None:
        self.furthest_step = history.furthest_step
        self._strikes = {name: [now - age for age in ages] for name, ages in history.strikes.items()}
        self._without_progress = list(history.without_progress)
        self._steps_since_a_fault = 0

    def history(self, now: float) -> CoordinatorHistory:
        """Returns its memory for a successor. Times become ages, since that has another clock."""
        ages = {name: [now - time for time in self._recent_strikes(name, now)] for name in self._strikes}
        strikes = {name: each for name, each in ages.items() if each}
        return CoordinatorHistory(strikes, self.furthest_step, list(self._without_progress))

    def note_step(self, step: int) -> None:
        self._steps_since_a_fault += 1
        if step > self.furthest_step:
            self.furthest_step = step
            self._without_progress.clear()

    def note_rollback(self, step: int) -> None:
        """Notes a rollback to `step`. The steps after it will be new ones, and so count as progress."""
        self.furthest_step = step

    def note_faults(self, faults: Sequence[Fault], now: float) -> int | None:
        """Returns None if the run should restart, and otherwise how often it has failed in this way."""
        root = faults[0]
        self._add_strikes(faults, now)
        had_fitted = self._steps_since_a_fault >= STEPS_THAT_SHOW_A_FIT
        self._steps_since_a_fault = 0
        if root.kind in ("lost", PERSISTENT) or (root.kind in OUT_OF_MEMORY and had_fitted):
            return None
        self._without_progress.append((root.kind, root.rank))
        of_its_kind = Counter(kind for kind, _ in self._without_progress)[root.kind]
        alike = self._without_progress.count((root.kind, root.rank))
        hopeless = (
            of_its_kind >= MAX_TRIES.get(root.kind, MAX_WITHOUT_PROGRESS)
            or alike >= (MAX_ERRORS_ALIKE if root.kind == "error" else MAX_ALIKE)
            or len(self._without_progress) >= MAX_WITHOUT_PROGRESS
        )
        return of_its_kind if hopeless else None

    @property
    def doubts_links(self) -> bool:
        """Returns whether a dead link may be why the run gets no further."""
        return any(kind in LIKE_A_DEAD_LINK for kind, _ in self._without_progress)

    def backoff_seconds(self, fault: Fault) -> float:
        """Returns how long to wait after this fault before the next start."""
        if fault.kind != "link":
            return 0.0
        breaks = self._without_progress.count(("link", None))
        return LINK_BACKOFF_SECONDS[min(breaks, len(LINK_BACKOFF_SECONDS) - 1)]

    def suspects(self, names: Collection[str], now: float) -> set[str]:
        """Returns the nodes that keep failing. Where all do, only one that fails far more than another counts."""
        strikes = {name: len(self._recent_strikes(name, now)) for name in self._strikes if name in names}
        fewest = min(strikes.values(), default=0) if len(strikes) == len(names) else 0
        return {name for name, count in strikes.items() if count >= STRIKES and count > 2 * fewest}

    def _add_strikes(self, faults: Sequence[Fault], now: float) -> None:
        root, blamed = faults[0], {fault.node for fault in faults if fault.node}
        if len(blamed) > MAX_BLAMED:
            return
        if root.kind in PROVEN:
            strikes = STRIKES
        elif root.kind == "error" and (root.kind, root.rank) in self._without_progress:
            strikes = 2  # An error that comes straight back is tried on another node, before the run is blamed.
        else:
            strikes = 1
        for name in blamed:
            self._strikes[name] = self._recent_strikes(name, now) + [now] * strikes

    def _recent_strikes(self, name: str, now: float) -> list[float]:
        return [time for time in self._strikes.get(name, ()) if now - time < STRIKE_SECONDS]
