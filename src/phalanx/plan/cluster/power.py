"""Estimates what a job's devices draw together: the swing when they stand still, its ramp, and the spectrum of a step.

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
"""The idle watts are this share of the busy ones, where nobody has stated them."""
SAMPLES = 2**14
RESONANT_HZ, REGULATED_HZ = (0.2, 3.0), (0.1, 20.0)
"""These are the bands in which a grid resonates, and in which utilities limit the swings."""
_BUBBLE = ("bubble", "pp")
_WAITS_AT_THE_END = ("dp", "copies", "offload", "stragglers", "data", "all")
_WAITS_IN_EACH_LAYER = ("tp", "cp", "ep", "launch")


class PowerDraw(NamedTuple):
    """The watts that one device, or many together, draw while busy and while idle."""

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
class Waveform:
    """The levels and the spectrum of phases that repeat for ever."""

    low_watts: float
    high_watts: float
    mean_watts: float
    ramp: float
    """Holds the largest change from one second's mean to the next, in watts a second."""
    peak_hz: float | None
    """Holds the strongest frequency, or None for a flat line."""
    resonant_share: float
    """Holds the share of the spectrum's energy, without the mean, that lies from 0.2 to 3 Hz."""
    regulated_share: float
    """Holds the share that lies from 0.1 to 20 Hz."""


@dataclass(frozen=True)
class Power:
    """The predicted power of a whole job."""

    busy_watts: float
    idle_watts: float
    swing_watts: float
    """Holds the change at a start, a stop, a blocking save or a failure."""
    step: Waveform
    max_ramp: float | None
    ramp_seconds: float
    """Holds the time that each start and stop takes under `max_ramp`."""


def device_draw(settings: PowerSettings, hardware: Hardware | None) -> PowerDraw | None:
    """Returns a device's power by the run file's figures, or else the hardware's, or None if neither has any."""
    busy = settings.device_watts or (hardware.watts if hardware else None)
    if busy is None:
        return None
    idle = settings.idle_watts
    if idle is None and hardware:
        idle = hardware.idle_watts
    if idle is None:
        idle = IDLE_SHARE * busy
    return PowerDraw(busy, min(busy, idle))


def site_power(site: PowerDraw, step_seconds: float, parts: Mapping[str, float], max_ramp: float | None) -> Power:
    step = waveform(step_phases(site, step_seconds, parts))
    return Power(site.busy, site.idle, site.swing, step, max_ramp, site.swing / max_ramp if max_ramp else 0.0)


def step_phases(site: PowerDraw, seconds: float, parts: Mapping[str, float]) -> list[Phase]:
    """Splits a step into phases of power draw.

    The pipeline fills, works and drains, and then all ranks wait together. `parts` may be in any unit. Waits inside
    each layer are too brief to reach the site, and only lower the level of the work.
    """
    total = sum(parts.values()) or 1.0

    def seconds_in(names: Sequence[str]) -> float:
        return seconds * sum(parts.get(name, 0.0) for name in names) / total

    bubble, waiting_together = seconds_in(_BUBBLE), seconds_in(_WAITS_AT_THE_END)
    work = max(seconds - bubble - waiting_together, 0.0)
    brief_wait_share = seconds_in(_WAITS_IN_EACH_LAYER) / work if work else 1.0
    # Where the bubble outlasts the work, the stages are never all busy at once.
    busy_at_once = min(1.0, work / bubble) if bubble else 1.0
    level = site.idle + site.swing * busy_at_once * (1 - brief_wait_share)
    filling = min(bubble, work)
    return [
        Phase(filling, site.idle, level),
        Phase(work + bubble - 2 * filling, level, level),
        Phase(filling, level, site.idle),
        Phase(waiting_together, site.idle, site.idle),
    ]


def waveform(phases: Sequence[Phase], least_watts: float = 0.0) -> Waveform:
    """Samples one period of the phases. The devices themselves hold the power at `least_watts` or more."""
    lengths = np.array([phase.seconds for phase in phases])
    period, ends = float(lengths.sum()), lengths.cumsum()
    edges = np.linspace(0, period, SAMPLES + 1)
    # Rounding could leave a phase's start before the last one's end, and interpolation needs them in order.
    corners = np.maximum.accumulate(np.stack([ends - lengths, ends], axis=1).ravel())
    levels = [level for phase in phases for level in (phase.first, phase.last)]
    trace = np.maximum(np.interp((edges[:-1] + edges[1:]) / 2, corners, levels), least_watts)
    low, high, mean = float(trace.min()), float(trace.max()), float(trace.mean())
    if high - low <= 1e-9 * high:
        return Waveform(low, high, mean, ramp=0.0, peak_hz=None, resonant_share=0.0, regulated_share=0.0)

    # A second's mean is a difference of the energy used so far, so the ramp is its second difference.
    joules = np.concatenate([[0.0], np.cumsum(trace - mean)]) * period / SAMPLES
    before, now, after = (np.interp((edges + shift) % period, edges, joules) for shift in (-1, 0, 1))
    spectrum = np.abs(np.fft.rfft(trace - mean)) ** 2
    hertz = np.arange(SAMPLES // 2 + 1) / period

    def share_within(band: tuple[float, float]) -> float:
        lowest, highest = band
        inside = (hertz >= lowest * (1 - 1e-9)) & (hertz <= highest * (1 + 1e-9))
        return float(spectrum[inside].sum() / spectrum.sum())

    return Waveform(
        low_watts=low,
        high_watts=high,
        mean_watts=mean,
        ramp=float(np.abs(after - 2 * now + before).max()),
        peak_hz=float(hertz[spectrum.argmax()]),
        resonant_share=share_within(RESONANT_HZ),
        regulated_share=share_within(REGULATED_HZ),
    )


def duty_cycle(level: float, rank: int, ranks: int, node_ranks: int) -> float:
    """Returns the share of its time that a rank works for the job to draw `level` of its swing, from 0 to 1.

    Ranks come in one node after another, so that every rack ramps with the site.
    """
    node, local = divmod(rank, node_ranks)
    full_nodes, rest = divmod(ranks, node_ranks)
    ranks_before = local * full_nodes + min(local, rest) + node
    return min(max(level * ranks - ranks_before, 0.0), 1.0)


def describe_power(power: Power) -> dict[str, str]:
    """Returns sentences by their labels."""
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
