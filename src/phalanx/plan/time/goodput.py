"""Estimates how often to checkpoint, what failures and checkpoints take from a run, and so its length in days and its
cost.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from phalanx.plan.cluster.hardware import Hardware
from phalanx.plan.memory.sizes import element_bytes
from phalanx.plan.workload import PHALANX, Workload
from phalanx.spec.layout.layout import Layout
from phalanx.spec.model.parameters import parameter_count

DAY = 86400
LONGEST_INTERVAL = DAY
"""This is the longest interval between checkpoints. Even where failures are very rare, nobody wants to lose more than
this."""
MAX_STORAGE_BANDWIDTH = 2e12
"""This is what Llama 3's storage sustained (arXiv 2407.21783)."""
MIN_STALL = 1.0
"""Any save is assumed to cost this many seconds: the queue of kernels drains, and the writer's thread slows the
loop."""
MIN_GOODPUT = 1e-6
DISK_SHARE = 0.05
"""This is the assumed share of failures that snapshots cannot mend. Of Llama 3's, 1.4% were corruption, which voids
them."""
LONGEST_COVERED_SECONDS = 1800.0
"""Snapshots stretch the interval between checkpoints to this at most. A power cut takes every snapshot at once, however
rarely single nodes fail."""

Range = tuple[float, float]
"""A range is a low and a high estimate."""


@dataclass(frozen=True)
class Forecast:
    """What a run is expected to lose to checkpoints and failures, and what it will cost."""

    checkpoint_bytes: int
    stall_seconds: float
    failures_per_day: Range
    interval_seconds: Range
    goodput: Range
    days: Range | None
    """This is None without a token budget."""
    dollars: Range | None
    """This is None without a token budget or a price."""


class _Scenario(NamedTuple):
    """The assumptions at one end of the ranges."""

    restart_seconds: float
    """Holds the time to notice a failure and start again, apart from reading the checkpoint."""
    node_storage_bandwidth: float


_BEST_CASE = _Scenario(restart_seconds=120, node_storage_bandwidth=2e9)
_WORST_CASE = _Scenario(restart_seconds=900, node_storage_bandwidth=0.5e9)


def forecast(
    workload: Workload, layout: Layout, hardware: Hardware, step_seconds: float, margin: float, tokens: int | None
) -> Forecast:
    """Forecasts a whole run's goodput, days and cost.

    `margin` is the relative error of `step_seconds`, which widens the days and the cost.
    """
    nodes = -(-layout.ranks // hardware.ranks_per_node(layout.ranks))
    parameter_bytes = (1 + workload.optimizer_states) * element_bytes(workload, PHALANX).master
    size = round(parameter_bytes * parameter_count(workload.shape))
    # Only one copy of the state is saved, by the ranks that hold it. Training waits while they copy it to the host.
    writers = layout.dense_shards * layout.tp * layout.pp
    writing_nodes = math.ceil(nodes * writers / layout.ranks)
    copy_bandwidth = hardware.memory_bandwidth / 2 if hardware.on_cpu else hardware.host_bandwidth
    stall = MIN_STALL + size / writers / copy_bandwidth
    failures = [nodes * rate / 1000 for rate in hardware.failures_per_1000_node_days]

    intervals, goodputs = [], []
    for per_day, scenario in zip(failures, (_BEST_CASE, _WORST_CASE), strict=True):
        between_failures = DAY / per_day if per_day else math.inf
        write = size / min(scenario.node_storage_bandwidth * writing_nodes, MAX_STORAGE_BANDWIDTH)
        read = size / min(scenario.node_storage_bandwidth * nodes, MAX_STORAGE_BANDWIDTH)
        interval = max(min(young_daly_seconds(stall, between_failures), LONGEST_INTERVAL), write, step_seconds)
        # A failure while a save is still being written falls back to the one before.
        restart = scenario.restart_seconds + read + write
        intervals.append(interval)
        goodputs.append(max(goodput(interval, stall, restart, between_failures), MIN_GOODPUT))

    days = dollars = None
    if tokens:
        ideal_days = -(-tokens // workload.step_tokens) * step_seconds / DAY
        fewest_days = ideal_days / (1 + margin) / max(goodputs)
        most_days = ideal_days * (1 + margin) / min(goodputs)
        days = (fewest_days, most_days)
        low_price, high_price = hardware.price_per_hour
        if high_price:
            dollars = (fewest_days * (24 * layout.ranks * low_price), most_days * (24 * layout.ranks * high_price))
    return Forecast(size, stall, _range(failures), _range(intervals), _range(goodputs), days, dollars)


def goodput(interval: float, stall: float, restart: float, between_failures: float) -> float:
    """Returns the share of time that goes to work which is kept. The formula is exact for failures that
    come at random.
    """
    if math.isinf(between_failures):
        return interval / (interval + stall)
    exposure = (interval + stall) / between_failures
    intervals_per_failure = math.exp(-exposure - restart / between_failures) / -math.expm1(-exposure)
    return interval / between_failures * intervals_per_failure


def save_interval(stall_seconds: float, seconds_between_failures: float, covered: bool) -> float:
    """Returns the seconds between checkpoints. A run is `covered` if its snapshots outlive a node and it can go on
    without.
    """
    uncovered = young_daly_seconds(stall_seconds, seconds_between_failures)
    if not covered:
        return uncovered
    stretched = young_daly_seconds(stall_seconds, seconds_between_failures / DISK_SHARE)
    return max(uncovered, min(stretched, LONGEST_COVERED_SECONDS))


def young_daly_seconds(stall_seconds: float, seconds_between_failures: float) -> float:
    """Returns the work between checkpoints that loses least to stalls and failures together: Daly's form of Young's
    rule.
    """
    if stall_seconds >= 2 * seconds_between_failures or math.isinf(seconds_between_failures):
        return seconds_between_failures
    ratio = stall_seconds / (2 * seconds_between_failures)
    young = math.sqrt(2 * stall_seconds * seconds_between_failures)
    return young * (1 + math.sqrt(ratio) / 3 + ratio / 9) - stall_seconds


def _range(values: list[float]) -> Range:
    return min(values), max(values)
