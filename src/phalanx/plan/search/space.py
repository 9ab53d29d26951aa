"""The layouts that a search looks among. The engine runs every one of them."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import product
from typing import Any, get_args

from phalanx.plan.cluster.hardware import Hardware
from phalanx.plan.cluster.this_machine import snapshot_room
from phalanx.plan.workload import Workload
from phalanx.spec.layout.layout import Layout, Offload, Recompute, Schedule
from phalanx.spec.layout.rules import layout_problem

MOST_PIPELINE_RANKS = 128
MOST_CHUNKS = 8
FEWEST_CONTEXT_TOKENS = 256
"""A sequence is cut in two at will, and further only while each context rank keeps this much of it."""
MOST_MICRO_BATCH_TOKENS = 2**18
_STATE: tuple[Offload, ...] = ("parameters", "gradients", "optimizer")
OFFLOADS: tuple[tuple[Offload, ...], ...] = (
    ("optimizer",),
    ("activations",),
    ("optimizer", "activations"),
    ("gradients", "optimizer"),
    _STATE,
    (*_STATE, "activations"),
)


@dataclass(frozen=True)
class SearchSpace:
    workload: Workload
    hardware: Hardware
    ranks: int
    micro_batch: int | None = None
    fixed: Mapping[str, Any] = field(default_factory=dict)
    """Layout settings that are not searched."""
    snapshot_copies: int = 0

    @property
    def device_bytes(self) -> int:
        return self.hardware.rank_memory_bytes(self.ranks)

    @property
    def host_bytes(self) -> int:
        """A rank's share of its node's."""
        return self.hardware.host_memory_bytes // self.hardware.ranks_per_node(self.ranks)

    @property
    def snapshot_room(self) -> int:
        """A run whose snapshots would take more for a rank goes without them."""
        return snapshot_room(self.host_bytes, self.hardware.on_cpu, self.snapshot_copies)

    def grids(self) -> Iterator[Layout]:
        """Each way to lay the axes over the ranks."""
        shape, factors = self.workload.shape, divisors(self.ranks)

        def up_to(axis: str, most: int) -> Sequence[int]:
            return self._options(axis, [factor for factor in factors if factor <= most])

        # Until `shardings` says otherwise, a grid is sharded as far as it may be.
        zero, replicas = self.fixed.get("zero", 3), self.fixed.get("replicas", 1)
        for pp, cp, tp in product(
            [pp for pp in up_to("pp", min(shape.layers, MOST_PIPELINE_RANKS)) if self.pipelines(pp)],
            up_to("cp", max(2, self.workload.seq_len // FEWEST_CONTEXT_TOKENS)),
            up_to("tp", shape.heads),
        ):
            dp, left = divmod(self.ranks, pp * cp * tp)
            if not left and self.fixed.get("dp", dp) == dp:
                for ep in up_to("ep", shape.experts.count if shape.experts else 1):
                    grid = Layout(dp, zero if pp == 1 or "zero" in self.fixed else 1, replicas, tp, pp, cp, ep)
                    if layout_problem(shape, grid) is None:
                        yield grid

    def micro_batches(self, dp: int) -> list[int]:
        """Those that divide a data rank's share of the batch, and those near a power of two that pad it least."""
        if self.micro_batch:
            return [self.micro_batch]
        share = -(-self.workload.global_batch // dp)
        near_powers = {-(-share // -(-share // 2**power)) for power in range(share.bit_length() + 1)}
        most = max(1, MOST_MICRO_BATCH_TOKENS // self.workload.seq_len)
        return sorted(size for size in near_powers.union(divisors(share)) if size <= most)

    def pipelines(self, pp: int) -> list[tuple[Schedule, int | None]]:
        """Schedules and chunks, plainest first. GPipe is never faster than 1F1B and holds more, so it must be named."""
        if pp == 1:
            return [("1f1b", None)]
        most = min(MOST_CHUNKS, (self.workload.shape.layers + 2) // pp)
        chunks = self._options("chunks", [count for count in range(1, most + 1) if count in (1, 2, 3, 4, 6, most)])
        schedules = self._options("schedule", ["1f1b", "interleaved", "zero-bubble", "dualpipe"])
        layouts = (Layout(pp=pp, schedule=schedule, chunks=count) for schedule, count in product(schedules, chunks))
        working = (with_usual_chunks(each) for each in layouts if layout_problem(self.workload.shape, each) is None)
        return [(layout.schedule, layout.chunks) for layout in working]

    def recomputations(self) -> Sequence[Recompute]:
        """From the fastest to the leanest."""
        return self._options("recompute", get_args(Recompute))

    def shardings(self, layout: Layout) -> list[Layout]:
        """ZeRO stages and replicas, leanest first. In a pipeline stages 2 and 3 do just what stage 1 does."""
        stages = (3, 2, 1, 0) if layout.pp == 1 else (1, 0)
        pairs = product(self._options("replicas", self._replicas(layout)), self._options("zero", stages))
        layouts = (replace(layout, zero=zero, replicas=replicas) for replicas, zero in pairs)
        return [each for each in layouts if layout_problem(self.workload.shape, each) is None]

    def offloads(self, needed: bool) -> Sequence[tuple[Offload, ...]]:
        return self._options("offload", OFFLOADS if needed and not self.hardware.on_cpu else [()])

    def _replicas(self, layout: Layout) -> list[int]:
        """One copy, and copies that each span up to 1, 4, 16 and more nodes."""
        counts, nodes = {1}, 1
        while (most := nodes * self.hardware.ranks_per_node(self.ranks) // (layout.cp * layout.tp)) < layout.dp:
            if most:
                counts.add(layout.dp // max(factor for factor in divisors(layout.dp) if factor <= most))
            nodes *= 4
        return sorted(counts)

    def _options(self, key: str, options: Sequence[Any]) -> Sequence[Any]:
        return [self.fixed[key]] if key in self.fixed else options


@lru_cache(maxsize=1024)
def divisors(number: int) -> list[int]:
    small = [factor for factor in range(1, math.isqrt(number) + 1) if number % factor == 0]
    return sorted({*small, *(number // factor for factor in small)})


def with_usual_chunks(layout: Layout) -> Layout:
    """Leaves `chunks` unset where it is the schedule's usual number."""
    usual = replace(layout, chunks=None)
    return usual if usual.stages == layout.stages else layout
