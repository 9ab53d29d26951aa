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

from phalanx.plan.memory.estimate import SAFE_SHARE, Memory, memory
from phalanx.plan.memory.sizes import widths
from phalanx.plan.search.space import SearchSpace
from phalanx.plan.time.step_time import least_seconds, step_time
from phalanx.plan.workload import PHALANX
from phalanx.spec.layout.layout import Layout, Offload, Recompute
from phalanx.spec.layout.rules import gradient_accumulation_steps
from phalanx.spec.model.parameters import parameter_count

SURELY_HELD = 0.8
"""Of a rough count of activations and gradients, the share that the busiest rank holds under any schedule."""
MEASURED_SLACK = 0.5
"""Measured rates may fall as a micro-batch grows, so there the largest one bounds the others only loosely."""


class Choice(NamedTuple):
    layout: Layout
    micro_batch: int


_Refinements = Iterator[tuple[float, "Callable[[], _Refinements] | Choice"]]
"""Each is a bound in seconds, with either the next refinement or a whole choice that takes just that long."""


class Search:
    def __init__(self, space: SearchSpace) -> None:
        self.space, workload, hardware = space, space.workload, space.hardware
        self.grids = list(space.grids())
        self.pipelines = cache(space.pipelines)
        self.memory: Callable[[Layout, int], Memory] = cache(partial(memory, workload, on_cpu=hardware.on_cpu))
        self.seconds = cache(lambda layout, micro_batch: step_time(workload, layout, micro_batch, hardware).seconds)
        self._sequence_seconds = cache(self._least_sequence_seconds)
        self._sequence_bytes = cache(self._saved_sequence_bytes)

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

    def anything_is_safe(self, offload: bool) -> bool:
        refiner = _Refiner(self, SAFE_SHARE, offload)
        return any(refiner.might_fit(grid, self.space.micro_batch or 1) for grid in self.grids)

    def leanest(self) -> Choice:
        """The layout that comes nearest to fitting."""
        refiner = _Refiner(self, 1.0, offload=False)
        choices = (Choice(lean, self.space.micro_batch or 1) for grid in self.grids for lean in refiner.leanest(grid))
        return min(choices, key=lambda choice: self.memory(*choice).total)

    def sequence_seconds(self, grid: Layout, micro_batch: int, recompute: Recompute) -> float:
        """The least that one sequence costs a pipeline rank, if the stages were equal."""
        return self._sequence_seconds(grid.tp, grid.cp, grid.ep, micro_batch, recompute) / grid.pp

    def sequence_bytes(self, grid: Layout, recompute: Recompute) -> int:
        """What one sequence leaves in all the layers. A pipeline's early ranks hold about as much, in more pieces."""
        return self._sequence_bytes(grid.tp, grid.cp, recompute)

    def _least_sequence_seconds(self, tp: int, cp: int, ep: int, micro_batch: int, recompute: Recompute) -> float:
        workload, flat = (
            self.space.workload,
            Layout(self.space.ranks // (tp * cp), tp=tp, cp=cp, ep=ep, recompute=recompute),
        )
        sequences = micro_batch * gradient_accumulation_steps(flat, workload.global_batch, micro_batch)
        return least_seconds(workload, flat, micro_batch, self.space.hardware) / sequences

    def _saved_sequence_bytes(self, tp: int, cp: int, recompute: Recompute) -> int:
        flat = Layout(self.space.ranks // (tp * cp), tp=tp, cp=cp, recompute=recompute)
        # Micro-batches so large that activations set the peak, and are reported in full.
        return (self.memory(flat, 512).activations - self.memory(flat, 256).activations) // 256


class _Refiner:
    def __init__(self, search: Search, share: float, offload: bool) -> None:
        self.search, self.space, workload = search, search.space, search.space.workload
        self.limit, self.offloads = share * self.space.device_bytes, self.space.offloads(offload)
        self.weights = widths(workload, PHALANX).master * parameter_count(workload.shape)
        self.room = self.limit + self.space.host_bytes * any(self.offloads)
        self.largest = self.space.micro_batches(1)[-1]
        self.might_fit = cache(self._might_fit)

    def fits(self, layout: Layout, micro_batch: int) -> bool:
        needs = self.search.memory(layout, micro_batch)
        return needs.total <= self.limit and needs.offloaded <= self.space.host_bytes

    def _might_fit(self, grid: Layout, micro_batch: int) -> bool:
        if not self._hopeful(grid, micro_batch):
            return False
        return any(True for layout in self.leanest(grid) for _ in self._offloads_that_fit(layout, micro_batch))

    def _offloads_that_fit(self, layout: Layout, micro_batch: int) -> Iterator[tuple[Offload, ...]]:
        """The last takes most off the device, so where it falls short they all do."""
        if self.search.memory(replace(layout, offload=self.offloads[-1]), micro_batch).total <= self.limit:
            yield from (each for each in self.offloads if self.fits(replace(layout, offload=each), micro_batch))

    def leanest(self, grid: Layout) -> Iterator[Layout]:
        """One of these needs least memory: many chunks hold more activations, but fewer gathered weights."""
        recompute, pipelines = self.space.recomputations()[-1], self.search.pipelines(grid.pp)
        for schedule, chunks in dict.fromkeys([pipelines[0], max(pipelines, key=lambda each: each[1] or 1)]):
            yield replace(grid, schedule=schedule, chunks=chunks, recompute=recompute, offload=self.offloads[-1])

    def best_sharding(self, choice: Choice) -> Choice:
        """A pipeline is costly to simulate, so only a grid's winner is tried with replicas."""
        others = (Choice(layout, choice.micro_batch) for layout in self.space.shardings(choice.layout))
        return next(each for each in sorted(others, key=lambda each: self.search.seconds(*each)) if self.fits(*each))

    def start(self, grid: Layout) -> _Refinements:
        if hopeful := self._hopeful(grid, self.space.micro_batch or 1):
            sequences = max(-(-self.space.workload.global_batch // grid.dp), grid.pp)
            slack = MEASURED_SLACK if self.space.hardware.measured else 1.0
            each = self.search.sequence_seconds(grid, self.largest, hopeful[0])
            yield slack * sequences * each, partial(self._batches, grid)

    def _hopeful(self, grid: Layout, micro_batch: int) -> list[Recompute]:
        """The recomputations that a quick count of memory cannot rule out."""
        state = (1 + self.space.workload.optimizer_states) * self.weights / self.space.ranks
        gradients = self.weights / (grid.pp * grid.tp * grid.ep) * (grid.pp > 1)
        if state + gradients > self.room:
            return []
        return [
            recompute
            for recompute in self.space.recomputations()
            if state + SURELY_HELD * (gradients + micro_batch * self.search.sequence_bytes(grid, recompute))
            <= self.room
        ]

    def _batches(self, grid: Layout) -> _Refinements:
        for size in self.space.micro_batches(grid.dp):
            if hopeful := self._hopeful(grid, size):
                each = size * self.search.sequence_seconds(grid, size, hopeful[0])
                rounds = gradient_accumulation_steps(grid, self.space.workload.global_batch, size)
                yield rounds * each, partial(self._pipelines, grid, size, each, hopeful)

    def _pipelines(self, grid: Layout, micro_batch: int, each: float, hopeful: list[Recompute]) -> _Refinements:
        for schedule, chunks in self.search.pipelines(grid.pp):
            layout = replace(grid, schedule=schedule, chunks=chunks)
            rounds = gradient_accumulation_steps(layout, self.space.workload.global_batch, micro_batch)
            # The last rank waits for its first input, and without late weight gradients for the way back too.
            filling = max(layout.pp - 2, 0) / layout.stages_per_rank / (4 if layout.splits_backward else 1.2)
            yield each * (rounds + filling), partial(self._recomputations, grid, layout, micro_batch, hopeful)

    def _recomputations(self, grid: Layout, layout: Layout, micro_batch: int, left: list[Recompute]) -> _Refinements:
        # The smallest micro-batch needs least, but for one that is the whole step and so accumulates no gradients.
        alone = grid.pp == 1 and micro_batch * grid.dp >= self.space.workload.global_batch
        if self.might_fit(grid, micro_batch if alone else self.space.micro_batch or 1):
            layout = replace(layout, recompute=left[0])
            bound = least_seconds(self.space.workload, layout, micro_batch, self.space.hardware)
            yield bound, partial(self._shardings, grid, layout, micro_batch, left[1:], bound)

    def _shardings(
        self, grid: Layout, layout: Layout, micro_batch: int, leaner: list[Recompute], bound: float
    ) -> _Refinements:
        offloads = self.offloads
        # Memory is found first where times are costly, or most offloads fall short even at the leanest sharding.
        if layout.pp > 1 or any(offloads):
            offloads = list(self._offloads_that_fit(layout, micro_batch))
        for sharded in self.space.shardings(layout) if layout.pp == 1 else [layout]:
            for offload in offloads:
                choice = Choice(replace(sharded, offload=offload), micro_batch)
                yield self.search.seconds(*choice), choice
        # More recomputation pays only if it makes room for something cheaper.
        if leaner and (layout.pp == 1 or len(offloads) < len(self.offloads)):
            yield bound, partial(self._recomputations, grid, layout, micro_batch, leaner)
