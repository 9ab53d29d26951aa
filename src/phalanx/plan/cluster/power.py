"""What a job's devices draw together: the swing when they stand still, its ramp, and the spectrum of a step.

The model follows Choukse et al., "Power Stabilization for AI Training Datacenters" (arXiv 2508.14318). A device draws
its busy watts while it computes and its idle watts while it waits, so the swings are upper bounds.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from phalanx.plan.cluster.hardware import Hardware
from phalanx.plan.output.units import duration, watts
from phalanx.spec.config.run import PowerSettings

IDLE_SHARE = 0.15
"""Of the busy watts, where nobody has stated the idle ones."""
SAMPLES = 2**14
RESONANT_HZ, REGULATED_HZ = (0.2, 3.0), (0.1, 20.0)
_BUBBLE = ("bubble", "pp")
_WAITS_AT_THE_END = ("dp", "copies", "offload", "stragglers", "data", "all")
_WAITS_IN_EACH_LAYER = ("tp", "cp", "ep", "launch")


class PowerDraw(NamedTuple):
    """Watts."""

    busy: float
    idle: float

    def times(self, devices: int) -> "PowerDraw":
        return PowerDraw(self.busy * devices, self.idle * devices)

    @property
    def swing(self) -> float:
        return self.busy - self.idle


class Phase(NamedTuple):
    """Power moves in a straight line from `first` to `last` watts."""

    seconds: float
    first: float
    last: float


@dataclass(frozen=True)
class Wave:
    """Of phases that repeat for ever."""

    low_watts: float
    high_watts: float
    mean_watts: float
    ramp: float
    """Watts a second: the largest change from one second's mean to the next."""
    peak_hz: float | None
    """None for a flat line."""
    resonant_share: float
    """Of the energy in the spectrum, less the mean, that lies from 0.2 to 3 Hz."""
    regulated_share: float
    """From 0.1 to 20 Hz."""


@dataclass(frozen=True)
class Power:
    busy_watts: float
    idle_watts: float
    swing_watts: float
    """At a start, a stop, a blocking save or a failure."""
    step: Wave
    max_ramp: float | None
    ramp_seconds: float
    """What each start and stop takes under `max_ramp`."""


def device_draw(settings: PowerSettings, hardware: Hardware | None) -> PowerDraw | None:
    """The run file's figures come before the hardware's. None where neither has any."""
    busy = settings.device_watts or (hardware.watts if hardware else None)
    if busy is None:
        return None
    stated = (settings.idle_watts, hardware.idle_watts if hardware else None, IDLE_SHARE * busy)
    return PowerDraw(busy, min(busy, next(each for each in stated if each is not None)))


def site_power(site: PowerDraw, step_seconds: float, parts: Mapping[str, float], max_ramp: float | None) -> Power:
    step = wave(step_phases(site, step_seconds, parts))
    return Power(site.busy, site.idle, site.swing, step, max_ramp, site.swing / max_ramp if max_ramp else 0.0)


def step_phases(site: PowerDraw, seconds: float, parts: Mapping[str, float]) -> list[Phase]:
    """The pipeline fills, works and drains, and then all ranks wait together. `parts` may be in any unit.

    Waits inside each layer are too brief to reach the site, and only lower the level of the work.
    """
    total = sum(parts.values()) or 1.0
    bubble, together, brief = (
        seconds * sum(parts.get(name, 0.0) for name in names) / total
        for names in (_BUBBLE, _WAITS_AT_THE_END, _WAITS_IN_EACH_LAYER)
    )
    work = max(seconds - bubble - together, 0.0)
    # Where the bubble outlasts the work, the stages are never all busy at once.
    slope, busy_at_once = min(bubble, work), min(1.0, work / bubble) if bubble else 1.0
    level = site.idle + site.swing * busy_at_once * (1 - brief / work if work else 0.0)
    return [
        Phase(slope, site.idle, level),
        Phase(work + bubble - 2 * slope, level, level),
        Phase(slope, level, site.idle),
        Phase(together, site.idle, site.idle),
    ]


def wave(phases: Sequence[Phase], floor: float = 0.0) -> Wave:
    """`floor` is a least power that the devices themselves hold."""
    lengths = np.array([phase.seconds for phase in phases])
    period, ends = float(lengths.sum()), lengths.cumsum()
    edges = np.linspace(0, period, SAMPLES + 1)
    corners = np.stack([ends - lengths, ends], axis=1).ravel()
    levels = [level for phase in phases for level in (phase.first, phase.last)]
    trace = np.maximum(np.interp((edges[:-1] + edges[1:]) / 2, np.maximum.accumulate(corners), levels), floor)
    low, high, mean = float(trace.min()), float(trace.max()), float(trace.mean())
    if high - low <= 1e-9 * high:
        return Wave(low, high, mean, 0.0, None, 0.0, 0.0)

    surplus = np.concatenate([[0.0], np.cumsum(trace - mean)]) * period / SAMPLES
    before, now, after = (np.interp((edges + shift) % period, edges, surplus) for shift in (-1, 0, 1))
    energy, hertz = np.abs(np.fft.rfft(trace - mean)) ** 2, np.arange(SAMPLES // 2 + 1) / period
    resonant, regulated = (
        float(energy[(hertz >= least * (1 - 1e-9)) & (hertz <= most * (1 + 1e-9))].sum() / energy.sum())
        for least, most in (RESONANT_HZ, REGULATED_HZ)
    )
    ramp = float(np.abs(after - 2 * now + before).max())
    return Wave(low, high, mean, ramp, float(hertz[energy.argmax()]), resonant, regulated)


def duty_cycle(level: float, rank: int, ranks: int, node_ranks: int) -> float:
    """The share of its time that a rank works for the job to draw `level` of its swing, from 0 to 1.

    Ranks take their turns across the nodes, so that every rack ramps with the site.
    """
    node, local = divmod(rank, node_ranks)
    whole, rest = divmod(ranks, node_ranks)
    turn = local * whole + min(local, rest) + node
    return min(max(level * ranks - turn, 0.0), 1.0)


def describe_power(power: Power) -> dict[str, str]:
    step, swing = power.step, watts(power.swing_watts)
    words = {"power": f"{watts(step.mean_watts)} on average, and {watts(power.idle_watts)} when idle"}
    if power.max_ramp:
        words["swing"] = (
            f"{swing}. A start or a stop is spread over {duration(power.ramp_seconds)}, at {watts(power.max_ramp)}/s, "
            "and a save is filled in. A crash still drops it all at once"
        )
    else:
        words["swing"] = f"{swing} at each save, start, stop and failure: a ramp of {swing}/s or more"
    if step.peak_hz is None:
        return words
    words["spectrum"] = (
        f"a step swings by {watts(step.high_watts - step.low_watts)}, at up to {watts(step.ramp)}/s, with its peak at "
        f"{step.peak_hz:.3g} Hz; {step.resonant_share:.0%} lies in 0.2-3 Hz and {step.regulated_share:.0%} in 0.1-20 Hz"
    )
    if power.max_ramp and step.ramp > power.max_ramp:
        words["spectrum"] += ". That is above power.max_ramp, which cannot smooth a step"
    return words
