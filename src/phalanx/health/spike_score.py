"""Implements OLMo 2's measure of how spiky a loss or a gradient norm is (arXiv 2501.00656, section 3.2)."""

from collections.abc import Iterable

import numpy as np

from phalanx.errors import InputError


def spike_score(series: Iterable[float], window: int = 1000, sigmas: float = 7) -> float:
    """Returns the percentage of points at least `sigmas` standard deviations from the mean of the `window` points
    before.

    The first `window` points are never spikes, but count in the total. A point that is not finite, or is None as in
    the event log, is a spike wherever it lies, and stays out of every window.
    """
    if not isinstance(window, int | np.integer) or window < 2 or not sigmas > 0:
        raise InputError(f"spike_score needs a whole window of at least 2 and sigmas above 0, not {window}, {sigmas}.")
    values = np.array(series if isinstance(series, np.ndarray) else list(series), dtype=np.float64)
    if values.ndim != 1:
        raise InputError(f"spike_score takes one series of numbers, not an array of shape {list(values.shape)}.")
    finite = values[np.isfinite(values)]
    return 100 * (len(values) - len(finite) + _outliers(finite, window, sigmas)) / max(len(values), 1)


@np.errstate(over="ignore", invalid="ignore")
def _outliers(values: np.ndarray, window: int, sigmas: float) -> int:
    """Counts the points that lie `sigmas` deviations from their window's mean. A window is the end of one block and the
    start of the next. Running sums would never recover from a 1e30.
    """
    if len(values) <= window:
        return 0
    blocks = np.pad(values, (0, -len(values) % window), constant_values=np.nan).reshape(-1, window)
    # Measured from a point that all of a block's windows hold, so that the variance does not cancel.
    earlier, later = blocks[:-1] - blocks[:-1, -1:], blocks[1:] - blocks[:-1, -1:]

    def window_means(ends: np.ndarray, starts: np.ndarray) -> np.ndarray:
        sums = ends[:, ::-1].cumsum(axis=1)[:, ::-1]
        sums[:, 1:] += starts[:, :-1].cumsum(axis=1)
        return sums / window

    mean = window_means(earlier, later)
    deviation = np.sqrt((window_means(earlier**2, later**2) - mean**2).clip(min=0))
    distance = np.abs(later - mean)
    return int(((distance >= sigmas * deviation) & (distance > 0)).sum())
