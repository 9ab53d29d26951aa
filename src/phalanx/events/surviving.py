"""Finds the steps that led to a run's present state, leaving out those that a restart or a rollback undid."""

import math
from collections.abc import Iterable
from itertools import compress

import numpy as np

from phalanx.events.log import Record


def surviving_steps(
    records: Iterable[Record], first: int = 0, last: float = math.inf, event: str = "step"
) -> dict[int, tuple[Record, Record]]:
    """Maps each surviving step from `first` to `last` to its record of `event`, and the `start` record before that."""
    taken: list[tuple[Record, Record]] = []
    resumptions = []
    start = Record()
    for record in records:
        if record["event"] == "start":
            start = record
        if record["event"] in ("start", "rollback"):
            resumptions.append((len(taken), record["step"]))
        elif record["event"] == event and first <= record["step"] <= last:
            taken.append((record, start))
    survives = survival_mask(np.array([record["step"] for record, _ in taken]), resumptions)
    return {record["step"]: (record, start) for record, start in compress(taken, survives)}


def survival_mask(taken: np.ndarray, resumptions: Iterable[tuple[int, int]]) -> np.ndarray:
    """Says for each step taken whether it survives, which it does unless the run later went back before it.

    A resumption is how many steps had been taken, and the step that the run went on from. Taking step n again goes
    back to n - 1.
    """
    went_back_to = np.append(taken - 1, math.inf)
    for count, step in resumptions:
        went_back_to[count] = min(went_back_to[count], step)
    earliest_later_on = np.minimum.accumulate(went_back_to[::-1])[::-1]
    return taken <= earliest_later_on[1:]
