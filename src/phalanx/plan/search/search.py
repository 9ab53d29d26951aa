"""Finds the fastest layouts that fit, by branch and bound.

A priority queue holds partly chosen layouts, each under a lower bound on the step time of anything made from it. The
lowest is refined next: first the mesh, then the micro-batch, the schedule, the recomputation and the sharding. So
complete layouts leave the queue fastest first, and most of the space is never costed.
"""

import heapq
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from itertools import count
from typing import NamedTuple

from phalanx.plan.memory.estimate import SAFE_SHARE, Memory, estimate_memory
from phalanx.plan.memory.sizes import element_bytes
from phalanx.plan.search.space import SearchSpace
from phalanx.plan.time.step_time import least_seconds, step_time
from phalanx.plan.workload import PHALANX
from phalanx.spec.layout.layout import Layout, Offload, Recompute
from phalanx.spec.layout.rules import gradient_accumulation_steps
from phalanx.spec.model.parameters import parameter_count

SURELY_HELD = 0.8
"""The busiest rank holds this share of a rough count of activations and gradients, under any schedule."""
MEASURED_SLACK = 0.5
"""This factor loosens a bound that rests on measured rates. Measured rates may fall as a micro-batch grows, so with
them the largest one bounds the others only loosely."""


class Candidate(NamedTuple):
    """A layout with a micro-batch size."""

    layout: Layout
    micro_batch: int

    def describe(self) -> str:
        return f"{self.layout.describe()} with micro-batch {self.micro_batch}"


class _Node(NamedTuple):
    """A node of the search tree."""

    seconds: float
    """Holds the step time of a complete candidate, or else a lower bound on that of any below the node."""
    content: "Candidate | Callable[[], Iterator[_Node]]"
    """Holds the candidate, or the function that lists the node's children."""


class Search:
    """Searches one space. It keeps the memory and the time of every candidate that it has costed."""

    def __init__(self, space: SearchSpace) -> None:
        self.space = space
        self.meshes = list(space.meshes())
        self.pipelines = cache(space.pipelines)
        self.memory: Callable[[Candidate], Memory] = cache(self._memory)
        self.seconds: Callable[[Candidate], float] = cache(self._seconds)
        self._sequence_seconds = cache(self._least_sequence_seconds)
        self._sequence_bytes = cache(self._saved_sequence_bytes)

    def best(self, wanted: int) -> list[Candidate]:
        """Returns the fastest safe candidates; failing that, the safe ones that offload; failing that,
        the tight ones.
        """
        for share, offload in ((SAFE_SHARE, False), (SAFE_SHARE, True), (1.0, False), (1.0, True)):
            if found := self.fastest(wanted, share, offload):
                return found
        return []

    def fastest(self, wanted: int, share: float, offload: bool = False, under: float = math.inf) -> list[Candidate]:
        """Returns the best candidate on each of the `wanted` best meshes.

        Each takes at most `share` of a device's memory, and less than `under` seconds.
        """
        tree = _SearchTree(self, share, offload)
        queue: list[tuple[float, int, Layout, _Node]] = []
        tie_breaker = count()

        def push(mesh: Layout, nodes: Iterator[_Node]) -> None:
            for node in nodes:
                heapq.heappush(queue, (node.seconds, next(tie_breaker), mesh, node))

        for mesh in self.meshes:
            push(mesh, tree.root(mesh))
        found: dict[Layout, Candidate] = {}
        while queue and len(found) < wanted:
            seconds, _, mesh, node = heapq.heappop(queue)
            if seconds >= under:
                break
            if mesh in found:
                continue
            if not isinstance(node.content, Candidate):
                push(mesh, node.content())
            elif tree.fits(node.content):
                found[mesh] = tree.best_sharding(node.content)
        return sorted(found.values(), key=self.seconds)

    def anything_is_safe(self, offload: bool) -> bool:
        tree = _SearchTree(self, SAFE_SHARE, offload)
        return any(tree.might_fit(mesh, self.space.smallest_micro_batch) for mesh in self.meshes)

    def leanest(self) -> Candidate:
        """Returns the candidate that comes nearest to fitting."""
        tree, micro_batch = _SearchTree(self, 1.0, offload=False), self.space.smallest_micro_batch
        candidates = (Candidate(layout, micro_batch) for mesh in self.meshes for layout in tree.leanest(mesh))
        return min(candidates, key=lambda candidate: self.memory(candidate).total)

    def sequence_seconds(self, mesh: Layout, micro_batch: int, recompute: Recompute) -> float:
        """Returns the least that one sequence costs a pipeline rank, if the stages were equal."""
        return self._sequence_seconds(mesh.tp, mesh.cp, mesh.ep, micro_batch, recompute) / mesh.pp

    def sequence_bytes(self, mesh: Layout, recompute: Recompute) -> int:
        """Returns what one sequence saves in all layers. A pipeline's first rank holds about as much for its
        micro-batches.
        """
        return self._sequence_bytes(mesh.tp, mesh.cp, recompute)

    def _memory(self, candidate: Candidate) -> Memory:
        return estimate_memory(self.space.workload, candidate.layout, candidate.micro_batch, self.space.hardware.on_cpu)

    def _seconds(self, candidate: Candidate) -> float:
        return step_time(self.space.workload, candidate.layout, candidate.micro_batch, self.space.hardware).seconds

    def _least_sequence_seconds(self, tp: int, cp: int, ep: int, micro_batch: int, recompute: Recompute) -> float:
        workload = self.space.workload
        one_stage = Layout(self.space.ranks // (tp * cp), tp=tp, cp=cp, ep=ep, recompute=recompute)
        sequences = micro_batch * gradient_accumulation_steps(one_stage, workload.global_batch, micro_batch)
        return least_seconds(workload, one_stage, micro_batch, self.space.hardware) / sequences

    def _saved_sequence_bytes(self, tp: int, cp: int, recompute: Recompute) -> int:
        one_stage = Layout(self.space.ranks // (tp * cp), tp=tp, cp=cp, recompute=recompute)
        # These micro-batches are so large that activations set the peak, and are reported in full.
        larger, smaller = self.memory(Candidate(one_stage, 512)), self.memory(Candidate(one_stage, 256))
        return (larger.activations - smaller.activations) // 256


class _SearchTree:
    """Lists the children of each node, leaving out those that cannot fit in `share` of a device's memory."""

    def __init__(self, search: Search, share: float, offload: bool) -> None:
        self.search, self.space, self.workload = search, search.space, search.space.workload
        self.device_limit = share * self.space.device_bytes
        self.offloads = self.space.offloads(offload)
        self.device_and_host_limit = self.device_limit + (self.space.host_bytes if any(self.offloads) else 0)
        self.weight_bytes = element_bytes(self.workload, PHALANX).master * parameter_count(self.workload.shape)
        self.largest_micro_batch = self.space.micro_batch_sizes(dp=1)[-1]
        self.might_fit = cache(self._might_fit)

    def root(self, mesh: Layout) -> Iterator[_Node]:
        recomputations = self._possible_recomputations(mesh, self.space.smallest_micro_batch)
        if recomputations:
            sequences = max(-(-self.workload.global_batch // mesh.dp), mesh.pp)
            slack = MEASURED_SLACK if self.space.hardware.measured else 1.0
            each = self.search.sequence_seconds(mesh, self.largest_micro_batch, recomputations[0])
            yield _Node(slack * sequences * each, partial(self._by_micro_batch, mesh))

    def fits(self, candidate: Candidate) -> bool:
        memory = self.search.memory(candidate)
        return memory.total <= self.device_limit and memory.offloaded <= self.space.host_bytes

    def leanest(self, mesh: Layout) -> Iterator[Layout]:
        """Yields layouts of which one needs least memory: many chunks hold more activations, but fewer gathered
        weights.
        """
        recompute, pipelines = self.space.recomputations()[-1], self.search.pipelines(mesh.pp)
        most_chunks = max(pipelines, key=lambda pipeline: pipeline.chunks or 1)
        for schedule, chunks in dict.fromkeys([pipelines[0], most_chunks]):
            yield replace(mesh, schedule=schedule, chunks=chunks, recompute=recompute, offload=self.offloads[-1])

    def best_sharding(self, candidate: Candidate) -> Candidate:
        """Returns the candidate with its fastest ZeRO stage and replicas that fit.

        A pipeline is costly to simulate, so only a mesh's winner is tried with other ZeRO stages and replicas.
        """
        others = (Candidate(layout, candidate.micro_batch) for layout in self.space.shardings(candidate.layout))
        return next(filter(self.fits, sorted(others, key=self.search.seconds)))

    def _by_micro_batch(self, mesh: Layout) -> Iterator[_Node]:
        for micro_batch in self.space.micro_batch_sizes(mesh.dp):
            recomputations = self._possible_recomputations(mesh, micro_batch)
            if recomputations:
                each = micro_batch * self.search.sequence_seconds(mesh, micro_batch, recomputations[0])
                bound = gradient_accumulation_steps(mesh, self.workload.global_batch, micro_batch) * each
                yield _Node(bound, partial(self._by_schedule, mesh, micro_batch, each, recomputations))

    def _by_schedule(
        self, mesh: Layout, micro_batch: int, micro_batch_seconds: float, recomputations: list[Recompute]
    ) -> Iterator[_Node]:
        for schedule, chunks in self.search.pipelines(mesh.pp):
            layout = replace(mesh, schedule=schedule, chunks=chunks)
            num_micro_batches = gradient_accumulation_steps(layout, self.workload.global_batch, micro_batch)
            # The last rank waits for its first input, and without deferred weight gradients for the way back too.
            bubble = max(layout.pp - 2, 0) / layout.stages_per_rank / (4 if layout.splits_backward else 1.2)
            children = partial(self._by_recomputation, mesh, Candidate(layout, micro_batch), recomputations)
            yield _Node(micro_batch_seconds * (num_micro_batches + bubble), children)

    def _by_recomputation(self, mesh: Layout, candidate: Candidate, recomputations: list[Recompute]) -> Iterator[_Node]:
        """Yields a node for the fastest of `recomputations` only. `_by_sharding` comes back for the rest."""
        micro_batch = candidate.micro_batch
        # The smallest micro-batch needs least, but for one that is the whole step and so accumulates no gradients.
        is_whole_step = mesh.pp == 1 and micro_batch * mesh.dp >= self.workload.global_batch
        if self.might_fit(mesh, micro_batch if is_whole_step else self.space.smallest_micro_batch):
            fastest, *leaner = recomputations
            layout = replace(candidate.layout, recompute=fastest)
            bound = least_seconds(self.workload, layout, micro_batch, self.space.hardware)
            yield _Node(bound, partial(self._by_sharding, mesh, Candidate(layout, micro_batch), leaner, bound))

    def _by_sharding(
        self, mesh: Layout, candidate: Candidate, leaner: list[Recompute], bound: float
    ) -> Iterator[_Node]:
        layout, offloads = candidate.layout, self.offloads
        # Memory is found first where times are costly, or most offloads fall short even at the leanest sharding.
        if layout.pp > 1 or any(offloads):
            offloads = list(self._offloads_that_fit(candidate))
        shardings = self.space.shardings(layout) if layout.pp == 1 else [layout]
        for sharded in shardings:
            for offload in offloads:
                complete = Candidate(replace(sharded, offload=offload), candidate.micro_batch)
                yield _Node(self.search.seconds(complete), complete)
        # More recomputation pays only if it makes room for something cheaper.
        if leaner and (layout.pp == 1 or len(offloads) < len(self.offloads)):
            yield _Node(bound, partial(self._by_recomputation, mesh, candidate, leaner))

    def _possible_recomputations(self, mesh: Layout, micro_batch: int) -> list[Recompute]:
        """Returns the kinds of recomputation that a quick count of memory cannot rule out, fastest first."""
        state = (1 + self.workload.optimizer_states) * self.weight_bytes / self.space.ranks
        # A pipeline keeps its gradients unsharded during a step.
        gradients = self.weight_bytes / (mesh.pp * mesh.tp * mesh.ep) if mesh.pp > 1 else 0.0
        if state + gradients > self.device_and_host_limit:
            return []
        possible = []
        for recompute in self.space.recomputations():
            activations = micro_batch * self.search.sequence_bytes(mesh, recompute)
            if state + SURELY_HELD * (gradients + activations) <= self.device_and_host_limit:
                possible.append(recompute)
        return possible

    def _might_fit(self, mesh: Layout, micro_batch: int) -> bool:
        if not self._possible_recomputations(mesh, micro_batch):
            return False
        return any(
            next(self._offloads_that_fit(Candidate(layout, micro_batch)), None) is not None
            for layout in self.leanest(mesh)
        )

    def _offloads_that_fit(self, candidate: Candidate) -> Iterator[tuple[Offload, ...]]:
        def offloading(offload: tuple[Offload, ...]) -> Candidate:
            return Candidate(replace(candidate.layout, offload=offload), candidate.micro_batch)

        # The last takes most off the device, so where it falls short they all do.
        if self.search.memory(offloading(self.offloads[-1])).total <= self.device_limit:
            yield from (offload for offload in self.offloads if self.fits(offloading(offload)))
