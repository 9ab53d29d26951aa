"""Draws the page's lines and axes as SVG paths. All is drawn in a square of `SIDE`, which the browser stretches."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from phalanx.plan.output.units import amount

SIDE = 1000
COLUMNS = 800
MAX_BRANCHES = 60
_MAX_RATIO_FOR_LINEAR = 12


@dataclass(frozen=True)
class ChartAxis:
    """The range of one axis of a chart."""

    low: float
    high: float
    log: bool = False

    @classmethod
    def around(cls, values: np.ndarray, from_zero: bool = False) -> "ChartAxis":
        """Returns an axis that holds the values. It is logarithmic where a spike would flatten the rest."""
        low, high = float(values.min()), float(values.max())
        if from_zero:
            return cls(0, max(1.08 * high, 1e-9))
        least = float(values[values > 0].min(initial=math.inf))
        if low >= 0 and high > _MAX_RATIO_FOR_LINEAR * least:
            margin = (high / least) ** 0.04
            return cls(least / margin, high * margin, log=True)
        margin = max(0.06 * (high - low), 1e-3 * abs(high), 1e-9)
        return cls(low - margin, high + margin)

    def at(self, values: np.ndarray | float) -> np.ndarray:
        """Returns the values' positions along the axis, from 0 to 1."""
        values = np.clip(values, self.low, self.high)
        if self.log:
            return np.log(values / self.low) / math.log(self.high / self.low)
        return (values - self.low) / ((self.high - self.low) or 1)

    def ticks(self, label: Callable[[float], str] | None = None, least_gap: float = 0) -> list[tuple[float, str]]:
        """Returns percentages along the axis, and their labels."""
        if self.log:
            powers = range(math.floor(math.log10(self.low)), math.ceil(math.log10(self.high)) + 1)
            leads = (1, 3) if len(powers) <= 5 else (1,)
            values = [lead * 10.0**power for power in powers[:: 1 + len(powers) // 7] for lead in leads]
        else:
            rough = max((self.high - self.low) / 6, least_gap, 1e-12)
            unit = 10 ** math.floor(math.log10(rough))
            gap = next(lead * unit for lead in (1, 2, 5, 10) if lead * unit >= rough)
            values = [gap * (math.ceil(self.low / gap) + index) for index in range(7)]
        inside = [value for value in values if self.low <= value <= self.high]
        return [(round(100 * float(self.at(value)), 2), (label or _short)(value)) for value in inside]


class Chart(NamedTuple):
    """A chart's SVG paths by style, and the ticks of its axes."""

    paths: dict[str, str]
    x: list[tuple[float, str]]
    y: list[tuple[float, str]]
    log: bool = False


def chart(
    x_axis: ChartAxis,
    x_ticks: list[tuple[float, str]],
    series: dict[str, tuple[np.ndarray, np.ndarray]],
    from_zero: bool = False,
) -> Chart | None:
    """Returns None if there is nothing to draw. The styles `undone` and `dots` are drawn as branches and as points."""
    drawable = {style: _drawable(x, y) for style, (x, y) in series.items()}
    series = {style: (x, y) for style, (x, y) in drawable.items() if len(y)}
    if not series:
        return None
    y_axis, paths = ChartAxis.around(np.concatenate([y for _, y in series.values()]), from_zero), {}
    for style, (x, y) in series.items():
        across, up = x_axis.at(x), y_axis.at(y)
        if style == "dots":
            paths[style] = "".join(f"M{point}h0" for point in _points(across, up))
        else:
            paths[style] = _branches(x, across, up) if style == "undone" else _line(across, up)
    return Chart(paths, x_ticks, y_axis.ticks(), y_axis.log)


def boxes(corners: Iterable[tuple[float, float, float, float]]) -> str:
    """Returns one path for all the boxes. Each is a left, a top, a width and a height, from 0 to 1."""
    scaled = ([round(SIDE * each, 1) for each in box] for box in corners)
    return "".join(f"M{x:g} {y:g}h{w:g}v{h:g}h{-w:g}z" for x, y, w, h in scaled if w > 0 and h > 0)


def _drawable(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    finite = np.isfinite(y)
    if not finite.all():
        x, y = x[finite], y[finite]
    y = y.clip(-1e38, 1e38)
    y[abs(y) < 1e-38] = 0
    return x, y


def _line(across: np.ndarray, up: np.ndarray) -> str:
    """Returns the SVG path of a line. Each column keeps its lowest and its highest point, so that no spike is lost."""
    starts = np.flatnonzero(np.diff((across * COLUMNS).astype(int), prepend=-1))
    if len(starts) < len(up):
        lows, highs = np.minimum.reduceat(up, starts), np.maximum.reduceat(up, starts)
        across, up = across[starts].repeat(2), np.stack([highs, lows], axis=1).ravel()
    return "M" + "L".join(_points(across, up)) + "h0"


def _branches(steps: np.ndarray, across: np.ndarray, up: np.ndarray) -> str:
    breaks = np.flatnonzero(np.diff(steps) != 1) + 1
    if len(breaks) >= MAX_BRANCHES:  # Too many to tell apart, so those that overlap are merged.
        order = np.argsort(across, kind="stable")
        across, up = across[order], up[order]
        breaks = np.flatnonzero((np.diff(across) > 1 / COLUMNS) & (np.diff(steps[order]) > 1)) + 1
    return "".join(map(_line, np.split(across, breaks), np.split(up, breaks)))


def _points(across: np.ndarray, up: np.ndarray) -> Iterable[str]:
    return (f"{SIDE * x:.1f} {SIDE * (1 - y):.0f}" for x, y in zip(across.tolist(), up.tolist(), strict=True))


def _short(value: float) -> str:
    return amount(value) if 1e4 <= value < 1e15 else f"{value:.4g}"
