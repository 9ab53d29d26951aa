"""What ended a generation, whether another is worth trying, and which nodes to leave out of it."""

from collections import Counter
from collections.abc import Collection, Sequence

from phalanx.runtime.faults import PERSISTENT, Fault
from phalanx.runtime.protocol import OUT_OF_MEMORY, CoordinatorHistory

STRIKES = 3
STRIKE_SECONDS = 3600.0
MOST_BLAMED = 2
"""When more nodes than this fail at once, the fault lies with something that they share."""
MOST_TRIES = {"input": 1, "run": 1, "unsound": 1, "error": 5, "device memory": 1, "host memory": 1, "oom kill": 3}
"""Failures of each kind that end the run when no new step was reached between them. The kernel may kill a rank for
memory that another program took, and so that is tried again."""
STEPS_THAT_SHOW_A_FIT = 1000
"""A run that is out of memory after this many steps without a restart may have fragmented it, so it tries again."""
MOST_ALIKE = 5
"""The same for failures of any one kind on one rank, such as a segmentation fault."""
MOST_ERRORS_ALIKE = 3
"""On one rank, the last of them on another node. Errors on different ranks may be two broken nodes, and no bug."""
MOST_WITHOUT_PROGRESS = 12
LINK_PAUSES = (0.0, 0.0, 5.0, 20.0, 80.0)
"""Seconds to wait, by the number of times in a row that a link broke. An outage must not use up every try at once."""
LIKE_A_DEAD_LINK = ("link", "stuck")
PROVEN = ("link", "device")
"""Faults of these kinds name a node only on proof, and one is then enough to leave that node out."""


class RestartPolicy:
    def __init__(self, history: CoordinatorHistory, now: float) -> None:
        self.furthest_step = history.furthest_step
        self._strikes = {name: [now - age for age in ages] for name, ages in history.strikes.items()}
        self._without_progress = list(history.without_progress)
        self._steps_since_a_fault = 0

    def history(self, now: float) -> CoordinatorHistory:
        ages = {name: [now - time for time in self._recent(name, now)] for name in self._strikes}
        return CoordinatorHistory(
            {name: each for name, each in ages.items() if each}, self.furthest_step, list(self._without_progress)
        )

    def note_step(self, step: int) -> None:
        self._steps_since_a_fault += 1
        if step > self.furthest_step:
            self.furthest_step = step
            self._without_progress.clear()

    def note_rollback(self, step: int) -> None:
        """The steps after it will be new ones, and so count as progress."""
        self.furthest_step = step

    def note_faults(self, faults: Sequence[Fault], now: float) -> int | None:
        """Returns how often the run has now failed in one spot, if that is reason to end it."""
        first = faults[0]
        # An error that comes straight back is tried on another node, before it is put down to the run.
        again = first.kind == "error" and (first.kind, first.rank) in self._without_progress
        strikes = STRIKES if first.kind in PROVEN else 1 + again
        blamed = {fault.node for fault in faults if fault.node}
        for name in blamed if len(blamed) <= MOST_BLAMED else ():
            self._strikes[name] = self._recent(name, now) + [now] * strikes
        had_fitted, self._steps_since_a_fault = self._steps_since_a_fault >= STEPS_THAT_SHOW_A_FIT, 0
        if first.kind in ("lost", PERSISTENT) or (first.kind in OUT_OF_MEMORY and had_fitted):
            return None
        self._without_progress.append((first.kind, first.rank))
        of_its_kind = Counter(kind for kind, _ in self._without_progress)[first.kind]
        alike = self._without_progress.count((first.kind, first.rank))
        hopeless = (
            of_its_kind >= MOST_TRIES.get(first.kind, MOST_WITHOUT_PROGRESS)
            or alike >= (MOST_ERRORS_ALIKE if first.kind == "error" else MOST_ALIKE)
            or len(self._without_progress) >= MOST_WITHOUT_PROGRESS
        )
        return of_its_kind if hopeless else None

    @property
    def doubts_links(self) -> bool:
        return any(kind in LIKE_A_DEAD_LINK for kind, _ in self._without_progress)

    def pause(self) -> float:
        return LINK_PAUSES[min(self._without_progress.count(("link", None)), len(LINK_PAUSES) - 1)]

    def suspects(self, names: Collection[str], now: float) -> set[str]:
        """Those that keep failing. Where all do, leaving one out helps only if it fails far more than another."""
        strikes = {name: len(self._recent(name, now)) for name in self._strikes if name in names}
        fewest = min(strikes.values(), default=0) if len(strikes) == len(names) else 0
        return {name for name, count in strikes.items() if count >= STRIKES and count > 2 * fewest}

    def _recent(self, name: str, now: float) -> list[float]:
        return [time for time in self._strikes.get(name, ()) if now - time < STRIKE_SECONDS]
