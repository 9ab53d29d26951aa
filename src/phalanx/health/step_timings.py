"""Finds stragglers in a window of step timings: devices, links or data loaders slower than their work explains."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from phalanx.spec.layout.layout import Layout, even_split
from phalanx.spec.layout.sharding import tensor_ranges
from phalanx.spec.model.shape import ModelShape

AXES = ("dp", "tp", "cp", "ep", "pp", "all")
COLUMNS = (
    "steps",  # How many were timed. All other columns but the span are sums over them.
    "micro_batches",
    "span",  # Wall seconds, with the other steps and whatever lay between.
    "data",  # Seconds of waiting for the data loader.
    *AXES,  # Seconds of waiting for other ranks.
    "compute",  # The rest of a step, of which:
    "queued",  # ready to run, but without a core
    "stopped",  # and not even ready.
    "total_queued",  # Seconds without a core, those within waits included.
    "rows",  # Tokens that the rank's experts computed.
    "probe",  # Seconds for the same small matmul on every rank.
    "pool",  # Equal on ranks that one scheduler treats alike.
    "queueing_avoided",  # Seconds by which the rank queued less than the rest of its pool.
)
CPU_SWING = 1.6
"""This factor allows for a core's changing speed. Cores change speed by a third and more, for minutes, with their
clocks and the load on their siblings."""
CPU_PROBE_SWING = 1.4
"""A bare matmul swings by this much more: twofold in all, where a sibling thread takes the vector units."""
UNEVEN = 1.12
LIKE_WORK = 1.05
MIN_DATA_SECONDS = 0.02
LINK_GROWTH = 2.0
MIN_LINK_SHARE = 0.2
CROWDING = 3
"""A second in which a rank queues for a core excuses this many of waiting: the transport's threads queue too."""
MAX_SUSPECTS = 3
MAX_LANES = 8
TINY = 1e-9

SuspectKind = Literal["device", "link", "data"]


@dataclass(frozen=True)
class TimingWindow:
    """Where each rank's time went in some steps, as one row of `COLUMNS` for each rank. Windows add up."""

    table: np.ndarray

    @classmethod
    def of(cls, table: np.ndarray) -> "TimingWindow":
        """Makes a window in which each rank has its fair part of the queueing for cores, since who queues is luck."""
        raw, fair = cls(table), table.copy()
        _, pool = np.unique(raw["pool"], return_inverse=True)
        queued = raw.running * (np.bincount(pool, raw["queued"]) / np.bincount(pool, raw.running))[pool]
        fair[:, COLUMNS.index("queueing_avoided")] = queued - raw["queued"]
        return cls(fair)

    def __getitem__(self, column: str) -> np.ndarray:
        return self.table[:, COLUMNS.index(column)]

    def __add__(self, other: "TimingWindow | None") -> "TimingWindow":
        return self if other is None else TimingWindow(self.table + other.table)

    @property
    def steps(self) -> float:
        return float(self["steps"][0])

    @property
    def span(self) -> float:
        return float(self["span"][0])

    @property
    def seconds(self) -> float:
        """Returns the time that the timed steps took, as a mean over the ranks."""
        return max(float((self["compute"] + self["data"] + sum(self[axis] for axis in AXES)).mean()), TINY)

    @property
    def running(self) -> np.ndarray:
        """Returns the seconds for which each rank really had a core or a device, and computed."""
        return np.maximum(self["compute"] - self["queued"] - self["stopped"], TINY)

    @property
    def fair_compute(self) -> np.ndarray:
        return np.maximum(self["compute"] + self["queueing_avoided"], TINY)

    def stall(self) -> np.ndarray:
        """Gives each rank's ratio of computing to running, against the others'. It needs no peer with like work."""
        return against_others(self.fair_compute / self.running)

    def needs_a_closer_look(self) -> bool:
        """Returns whether a rank starves for data, all wait more than they compute, or one stalls."""
        starved = self["data"] > MIN_DATA_SECONDS * self.steps + (UNEVEN - 1) * self["compute"]
        waiting = sum(self[axis] for axis in AXES if axis != "pp") - CROWDING * self["total_queued"] > self["compute"]
        return bool(starved.any() or waiting.all() or self.stall().max() > UNEVEN)

    def stoppage(self) -> np.ndarray:
        """Returns what `stall` does, but counts only the time for which a rank was stopped or asleep."""
        return against_others(self.fair_compute / np.maximum(self.fair_compute - self["stopped"], TINY))

    def lanes(self) -> dict[str, Any]:
        """Splits the steps' time into percentages, for each of a few runs of neighbouring ranks."""
        size = -(-len(self.table) // MAX_LANES)
        lane = np.arange(len(self.table)) // size
        parts = {name: np.bincount(lane, self[name]) / np.bincount(lane) for name in ("compute", "data", *AXES)}
        total = np.maximum(sum(parts.values()), TINY)
        split = {name: np.rint(100 * part / total).astype(int).tolist() for name, part in parts.items()}
        return {"ranks_per_lane": size, "split": {name: shares for name, shares in split.items() if any(shares)}}


@dataclass(frozen=True)
class Suspect:
    """A device, a link or a data loader that was slow in one window."""

    kind: SuspectKind
    rank: int | None
    slowdown: float
    """Says how many times as long it takes as it should."""
    proven: float
    """Holds the part of the slowdown that noise cannot explain."""
    lateness: float
    """Holds the share of the time for which its groups wait for it."""
    lost_share: float
    """Holds the share of the job's time that it costs."""
    evidence: str


class _GroupDelay(NamedTuple):
    """Of one axis's groups, the one whose transfers exceed the normal by most."""

    axis: str
    members: np.ndarray
    transfer: float
    excess: float


class TimingComparison:
    """Compares the ranks of a layout, knowing which of them do like work and which wait for each other."""

    def __init__(self, layout: Layout, shape: ModelShape, on_cpu: bool) -> None:
        self.layout, self.on_cpu = layout, on_cpu
        ranks = np.arange(layout.ranks)

        def groups(size: int, stride: int) -> np.ndarray:
            return ranks.reshape(-1, size, stride).transpose(0, 2, 1).reshape(-1, size)

        sizes_and_strides = {
            "dp": (layout.dp * layout.cp, layout.tp),
            "tp": (layout.tp, 1),
            "cp": (layout.cp, layout.tp),
            "ep": (layout.ep, 1),
            "pp": (layout.pp, layout.stage_ranks),
            "all": (layout.ranks, 1),
        }
        self.groups = {axis: groups(size, stride) for axis, (size, stride) in sizes_and_strides.items() if size > 1}
        # Masks and windows give context ranks different numbers of keys.
        by_coordinates = ranks.reshape(layout.pp, layout.dp, layout.cp, layout.tp)
        self.peers = by_coordinates.transpose(0, 2, 1, 3).reshape(-1, layout.dp * layout.tp)
        shards = [[len(own) for own in tensor_ranges(shape, layout.tp, index).values()] for index in range(layout.tp)]
        held = [len(even_split(shape.experts.count if shape.experts else 0, layout.ep, i)) for i in range(layout.ep)]
        parts = [*np.array(shards)[ranks % layout.tp].T, np.array(held)[ranks % layout.ep]]
        self.shard_ratios = np.array([self._against_peers(part + 1e-3) for part in parts])

    def suspects(self, window: TimingWindow, usual: TimingWindow | None = None) -> list[Suspect]:
        """Lists suspects, the likeliest first. `usual` is an earlier window with as many micro-batches in a step."""
        found = [*self._devices(window, usual), *self._data(window)]
        explained = max((each.lost_share for each in found if each.proven > UNEVEN), default=0)
        found += self._link(window, usual, explained)
        return sorted(found, key=lambda each: -_weight(each.proven, each.slowdown))

    def _devices(self, window: TimingWindow, usual: TimingWindow | None) -> list[Suspect]:
        stall, speed = window.stall(), self._speed(window, usual)
        swing = CPU_SWING if self.on_cpu else 1.0
        proven = stall * np.maximum(speed / swing, 1)
        if len(proven) >= 8 and not self.on_cpu:
            # Among thousands some rank is always unlucky, for instance in the lengths of its documents.
            proven /= 1 + 3 * np.median(np.abs(self._against_peers(window.running) - 1))
        slowdown = stall * np.maximum(speed, 1)
        found = []
        for rank in np.argsort(-_weight(proven, slowdown))[:MAX_SUSPECTS].tolist():
            ratio = slowdown[rank] if speed[rank] > swing or stall[rank] < 1.1 else stall[rank]
            if speed[rank] > stall[rank]:
                how = "its arithmetic is slow"
            elif window.stoppage()[rank] ** 2 > stall[rank]:
                how = "it keeps being stopped, or sleeps"
            else:
                how = "it waits for a core, behind a busy neighbour or a CPU quota"
            evidence = f"rank {rank} takes {ratio:.2f} times as long to compute as its work explains: {how}"
            excess = window.fair_compute[rank] * (1 - 1 / ratio)
            found.append(self._blame("device", rank, ratio, proven[rank], excess, evidence, window))
        return [each for each in found if each.slowdown > 1.01]

    def _speed(self, window: TimingWindow, usual: TimingWindow | None) -> np.ndarray:
        """Returns how many times slower each rank computes than it should. A rank with more of anything than its peers
        is allowed to be slower by that whole ratio.
        """
        work = np.vstack([self.shard_ratios, self._against_peers(window["rows"] + 1)])
        speed = self._against_peers(window.running) / np.maximum(work.max(0), 1)
        # The probe decides where no peer does like work. On an accelerator it always counts, since the peers of a
        # rank cannot show that their whole stage is slow.
        unlike = np.maximum(work, 1 / work).max(0) > LIKE_WORK
        unlike |= self.peers.shape[1] == 1 or not self.on_cpu
        probe = against_others(window["probe"] + TINY) / (CPU_PROBE_SWING if self.on_cpu else 1)
        speed = np.where(unlike, np.maximum(speed, probe), speed)
        if usual and not self.on_cpu:
            steps = window.steps / usual.steps
            load = (window["rows"] + steps) / (usual["rows"] + 1) / steps
            growth = window.running / usual.running / steps / np.maximum(load, 1)
            speed = np.maximum(speed, np.minimum(growth, against_others(growth)))
        return speed

    def _data(self, window: TimingWindow) -> list[Suspect]:
        data, least = window["data"], MIN_DATA_SECONDS * window.steps
        rank, usual = int(data.argmax()), float(np.sort(data)[(len(data) - 1) // 2])
        if data[rank] <= least:
            return []
        ratio = window.seconds / max(window.seconds - data[rank], TINY)
        proven = window.seconds / max(window.seconds - data[rank] + least, TINY)
        waits = f"{data[rank] / window.steps:.3g} s for each batch"
        if usual > data[rank] / 2:
            share = data[rank] / window.seconds
            return [Suspect("data", None, ratio, proven, 0.0, share, f"most ranks wait, up to {waits}")]
        evidence = f"rank {rank} waits {waits}, and most others {usual / window.steps:.3g} s"
        return [self._blame("data", rank, ratio, proven, data[rank] - usual, evidence, window)]

    def _link(self, window: TimingWindow, usual: TimingWindow | None, explained: float) -> list[Suspect]:
        """Finds a slow link. The last rank to arrive waits only for the transfer, so a group in which all wait long has
        a slow link.
        """
        # More queueing for a core looks the same, and so does a slow rank that is also stopped within its waits.
        always = usual["total_queued"] * window.steps / usual.steps if usual else 0
        hindered = (window["total_queued"] + window["stopped"] - always).max(initial=0)
        noise = CROWDING * hindered + (MIN_LINK_SHARE + 4 * explained) * window.seconds
        delays = []
        crossings = np.zeros(self.layout.ranks)  # How many slow groups each rank is in.
        for axis, groups in self.groups.items():
            transfer = window[axis][groups].min(1)
            stages = 1 if axis in ("pp", "all") else self.layout.pp
            normal = median_of_others(transfer.reshape(stages, -1)).ravel()
            # Under ep, every rank also waits more as the router comes to favour other experts in each layer.
            if usual and axis != "ep":
                # Some waiting, such as a pipeline's bubble, grows when all ranks compute more slowly.
                longer = max(window.steps / usual.steps, window["compute"].sum() / usual["compute"].sum())
                normal = np.minimum(normal, usual[axis][groups].min(1) * longer)
            excess = np.where(transfer > LINK_GROWTH * normal, transfer - normal, 0.0)
            crossings[groups[excess > noise / 2]] += 1
            worst = int(excess.argmax())
            delays.append(_GroupDelay(axis, groups[worst], transfer[worst], excess[worst]))
        total_excess = sum(each.excess for each in delays)
        if not delays or total_excess <= noise:
            return []
        slowest = max(delays, key=lambda each: each.excess)
        crossed = np.flatnonzero(crossings > 1)
        lost = min(total_excess / window.seconds, 0.99)
        named = ", ".join(map(str, slowest.members[:8]))
        if len(slowest.members) > 8:
            named += ", ..."
        evidence = (
            f"all ranks of one {slowest.axis.replace('all', 'job-wide')} group ({named}) wait at least "
            f"{slowest.transfer / window.steps:.3g} s a step for each other, where "
            f"{(slowest.transfer - slowest.excess) / window.steps:.3g} s is usual, and none of them computes slowly"
        )
        rank = int(crossed[0]) if len(crossed) == 1 else None
        slowdown = 1 / (1 - lost)
        return [Suspect("link", rank, slowdown, proven=slowdown, lateness=0.0, lost_share=lost, evidence=evidence)]

    def _blame(
        self,
        kind: SuspectKind,
        rank: int,
        slowdown: float,
        proven: float,
        excess: float,
        evidence: str,
        window: TimingWindow,
    ) -> Suspect:
        """Builds the `Suspect` for a rank, with its lateness and the share of time that it costs. Lateness is signed,
        so that what a rank lost in one group is not held against it in the next.
        """
        lateness = 0.0
        for axis, groups in self.groups.items():
            members = groups[(groups == rank).any(1)][0]
            lateness += float(np.median(window[axis][members[members != rank]]) - window[axis][rank])
        # A stage that is not the busiest delays only the filling and the draining of the pipeline.
        busy = window.fair_compute + window["data"]
        by_stage = np.median(busy.reshape(self.layout.pp, -1), axis=1)
        others = np.delete(by_stage, rank * self.layout.pp // len(busy))
        lost = np.clip(busy[rank] - others.max(initial=0), excess * window.steps / window["micro_batches"][0], excess)
        lateness, lost = max(lateness, 0) / window.seconds, min(max(lost, 0) / window.seconds, 0.99)
        if lateness >= 0.01:
            evidence += f". Its groups wait for it {lateness:.0%} of the time"
        return Suspect(kind, rank, float(slowdown), float(proven), lateness, float(lost), evidence)

    def _against_peers(self, values: np.ndarray) -> np.ndarray:
        ratios = np.empty(len(values))
        ratios[self.peers] = against_others(values[self.peers])
        return ratios


def median_of_others(values: np.ndarray) -> np.ndarray:
    """Gives, for each value, the lower median of the others along the last axis. A lone value is its own."""
    count = values.shape[-1]
    if count == 1:
        return values
    ordered, middle = np.sort(values), (count - 2) // 2
    low, high = ordered[..., middle, None], ordered[..., middle + 1, None]
    return np.where(values <= low, high, low)


def against_others(values: np.ndarray) -> np.ndarray:
    return values / median_of_others(values)


def _weight(proven: Any, slowdown: Any) -> Any:
    """Returns a suspect's weight in the ranking. What may be noise still counts for a little, so that a small lasting
    slowdown comes to the top.
    """
    return proven + (slowdown - proven) / 5
