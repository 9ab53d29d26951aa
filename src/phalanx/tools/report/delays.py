"""Estimates how much of each step's time was spent waiting for a slow or stalled rank."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from phalanx.health.stragglers import SLOW

STALL_RATIO, STALL_SECONDS = 2.0, 1.0
"""A step that exceeds the usual by both has stalled, whether or not a rank was reported."""
SMOOTHED_STEPS, USUAL_STEPS = 5, 50


class Straggler(NamedTuple):
    """What a straggler's incident says."""

    step: float
    lost_share: float
    """Holds the share of the time that the straggler cost, or zero if the incident does not say."""


def delays(steps: np.ndarray, seconds: np.ndarray, batches: np.ndarray, stragglers: Sequence[Straggler]) -> np.ndarray:
    """Returns the delay in each record of one set of ranks but the first, which compiles.

    A record may stand for several steps. `batches` are the tokens in each step, and a step is compared only with
    neighbours that have as many.
    """
    counts, batches = np.diff(steps), batches[1:]
    steps, pace = steps[1:], seconds[1:] / counts
    found = np.zeros(len(counts))
    edges = [0, *(np.flatnonzero(batches[1:] != batches[:-1]) + 1).tolist(), len(pace)]
    reported = [(np.searchsorted(steps, each.step, side="right") - 1, each.lost_share) for each in stragglers]
    for first, end in pairwise(edges):
        if end - first > 2:
            here = [(int(at) - first, share) for at, share in reported if first <= at < end]
            found[first:end] = _beyond_the_usual(pace[first:end], here)
    return found * counts


def _beyond_the_usual(pace: np.ndarray, reported: list[tuple[int, float]]) -> np.ndarray:
    usual = float(np.median(pace))
    excess = np.where((pace > STALL_RATIO * usual) & (pace > usual + STALL_SECONDS), pace - usual, 0.0)
    if not reported:
        return excess
    smooth = np.median(sliding_window_view(np.pad(pace, SMOOTHED_STEPS // 2, "edge"), SMOOTHED_STEPS), axis=1)
    end = 0
    for at, lost_share in reported:
        slow = smooth[at]
        expected = slow * (1 - lost_share) if lost_share else smooth.min()
        if at < end or (not lost_share and slow < SLOW * expected):
            continue
        # The spell began before the incident, and lasts until the pace is nearer the expected one again.
        healthy = np.flatnonzero(smooth < (slow + expected) / 2)
        before, after = healthy[healthy < at], healthy[healthy > at]
        first = before[-1] + 1 if len(before) else 0
        end = after[0] if len(after) else len(pace)
        around = before[-USUAL_STEPS:] if len(before) else after[:USUAL_STEPS]
        excess[first:end] = np.maximum(pace[first:end] - (np.median(pace[around]) if len(around) else expected), 0)
    return excess
