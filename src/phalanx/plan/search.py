"""The fastest layouts that fit, by branch and bound.

A queue holds partly chosen layouts, each under a time that nothing made from it can beat. The lowest is refined next:
axes, then micro-batch, schedule, recomputation and sharding. So whole layouts leave the queue fastest first, and most
of the space is never costed.
"""

import heapq
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from itertools import count
from typing import NamedTuple

from phalanx.plan.memory import SAFE_SHARE, Memory, memory
from phalanx.plan.sizes import widths
from phalanx.plan.space import Space
from phalanx.plan.step_time import least_seconds, step_time
from phalanx.plan.trainer import PHALANX
from phalanx.spec.layout import Layout
from phalanx.spec.layout_rules import micro_batch_rounds
from phalanx.spec.parameters import parameter_count

MEASURED_SLACK = 0.5
"""Measured rates may fall as a micro-batch grows, so there the largest one bounds the others only loosely."""


class Choice(NamedTuple):
    layout: Layout
    micro_batch: int


_Refinements = Iterator[tuple[float, "Callable[[], _Refinements] | Choice"]]
"""Each is a bound in seconds, with either the next refinement or a whole choice that takes just that long."""


class Search:
    def __init__(self, space: Space) -> None:
        self.space, work, hardware = space, space.work, space.hardware
        self.grids = [grid for grid in space.grids() if space.pipelines(grid) and space.shardings(grid)]
        self.memory: Callable[[Layout, int], Memory] = cache(partial(memory, work, on_cpu=hardware.on_cpu))
        self.seconds = cache(lambda layout, micro_batch: step_time(work, layout, micro_batch, hardware).seconds)
        self._sequence_seconds = cache(self._least_sequence_seconds)

    def best(self, wanted: int) -> list[Choice]:
        """The safe ones; failing that, the safe ones that offload; failing that, the tight ones."""
        for share, offload in ((SAFE_SHARE, False), (SAFE_SHARE, True), (1.0, False), (1.0, True)):
            if found := self.fastest(wanted, share, offload):
                return found
        return []

    def fastest(self, wanted: int, share: float, offload: bool = False, under: float = math.inf) -> list[Choice]:
        """The best choice on each of the best grids, among those that take at most `share` of a device's memory."""
        refiner, order = _Refiner(self, share, offload), count()
        queue = [(bound, next(order), grid, step) for grid in self.grids for bound, step in refiner.start(grid)]
        heapq.heapify(queue)
        found: dict[Layout, Choice] = {}
        while queue and len(found) < wanted and queue[0][0] < under:
            _, _, grid, step = heapq.heappop(queue)
            if grid in found:
                continue
            if not isinstance(step, Choice):
                for bound, finer in step():
                    heapq.heappush(queue, (bound, next(order), grid, finer))
            elif refiner.fits(*step):
                found[grid] = refiner.best_sharding(step)
        return sorted(found.values(), key=lambda choice: self.seconds(*choice))

    def anything_fits(self, share: float) -> bool:
        refiner = _Refiner(self, share, offload=False)
        return refiner.state_fits and any(refiner.might_fit(grid, self.space.micro_batch or 1) for grid in self.grids)

    def leanest(self) -> Choice:
        """The layout that comes nearest to fitting."""
        refiner = _Refiner(self, 1.0, offload=False)
        choices = (Choice(lean, self.space.micro_batch or 1) for grid in self.grids for lean in refiner.leanest(grid))
        return min(choices, key=lambda choice: self.memory(*choice).total)

    def sequence_seconds(self, grid: Layout, micro_batch: int) -> float:
        """The least that one sequence costs a pipeline rank, if the stages were equal."""
        return self._sequence_seconds(grid.tp, grid.cp, grid.ep, micro_batch) / grid.pp

    def _least_sequence_seconds(self, tp: int, cp: int, ep: int, micro_batch: int) -> float:
        work, flat = self.space.work, Layout(dp=self.space.ranks // (tp * cp), tp=tp, cp=cp, ep=ep)
        sequences = micro_batch * micro_batch_rounds(flat, work.global_batch, micro_batch)
        return least_seconds(work, flat, micro_batch, self.space.hardware) / sequences


class _Refiner:
    def __init__(self, search: Search, share: float, offload: bool) -> None:
        self.search, self.space = search, search.space
        self.limit, self.offloads = share * self.space.device_bytes, self.space.offloads(offload)
        work = self.space.work
        state = 3 * widths(work, PHALANX).master * parameter_count(work.shape) / self.space.ranks
        self.state_fits = state <= self.limit + self.space.host_bytes * any(self.offloads)
        self.largest = max(self.space.micro_batches(dp)[-1] for dp in {1, *(grid.dp for grid in search.grids)})

    def fits(self, layout: Layout, micro_batch: int) -> bool:
        needs = self.search.memory(layout, micro_batch)
        return needs.total <= self.limit and needs.host - needs.snapshots <= self.space.host_bytes

    def might_fit(self, grid: Layout, micro_batch: int) -> bool:
        return any(self.fits(layout, micro_batch) for layout in self.leanest(grid))

    def leanest(self, grid: Layout) -> Iterator[Layout]:
        """One of these needs least memory: many chunks hold more activations, but fewer gathered weights."""
        lean = replace(self.space.shardings(grid)[0], recompute=self.space.recomputations()[-1])
        pipelines = self.space.pipelines(lean)
        for pipeline in dict.fromkeys([pipelines[0], max(pipelines, key=lambda each: each.stages)]):
            yield from (replace(pipeline, offload=offload) for offload in self.offloads)

    def best_sharding(self, choice: Choice) -> Choice:
        """A pipeline is costly to simulate, so only a grid's winner is tried with replicas."""
        others = (Choice(layout, choice.micro_batch) for layout in self.space.shardings(choice.layout))
        return next(each for each in sorted(others, key=lambda each: self.search.seconds(*each)) if self.fits(*each))

    def start(self, grid: Layout) -> _Refinements:
        if self.state_fits:
            sequences = max(-(-self.space.work.global_batch // grid.dp), grid.pp)
            slack = MEASURED_SLACK if self.space.hardware.measured else 1.0
            yield slack * sequences * self.search.sequence_seconds(grid, self.largest), partial(self._batches, grid)

    def _batches(self, grid: Layout) -> _Refinements:
        if self.might_fit(grid, self.space.micro_batch or 1):
            for size in self.space.micro_batches(grid.dp):
                sequences = size * micro_batch_rounds(grid, self.space.work.global_batch, size)
                yield sequences * self.search.sequence_seconds(grid, size), partial(self._pipelines, grid, size)

    def _pipelines(self, grid: Layout, micro_batch: int) -> _Refinements:
        if self.might_fit(grid, micro_batch):
            each = micro_batch * self.search.sequence_seconds(grid, micro_batch)
            for layout in self.space.pipelines(grid):
                rounds = micro_batch_rounds(layout, self.space.work.global_batch, micro_batch)
                # The last rank waits for its first input, and without late weight gradients for the way back too.
                filling = max(layout.pp - 2, 0) / layout.stages_per_rank / (4 if layout.splits_backward else 1.2)
                yield each * (rounds + filling), partial(self._recomputations, layout, micro_batch, 0)

    def _recomputations(self, layout: Layout, micro_batch: int, level: int) -> _Refinements:
        layout = replace(layout, recompute=self.space.recomputations()[level])
        bound = least_seconds(self.space.work, layout, micro_batch, self.space.hardware)
        yield bound, partial(self._shardings, layout, micro_batch, level, bound)

    def _shardings(self, layout: Layout, micro_batch: int, level: int, bound: float) -> _Refinements:
        shardings = self.space.shardings(layout)
        offloads = [
            offload for offload in self.offloads if self.fits(replace(shardings[0], offload=offload), micro_batch)
        ]
        for sharded in shardings if layout.pp == 1 else shardings[:1]:
            for offload in offloads:
                choice = Choice(replace(sharded, offload=offload), micro_batch)
                yield self.search.seconds(*choice), choice
        # More recomputation pays only if it makes room for something cheaper.
        settled = layout.pp > 1 and len(offloads) == len(self.offloads)
        if not settled and level + 1 < len(self.space.recomputations()):
            yield bound, partial(self._recomputations, layout, micro_batch, level + 1)
