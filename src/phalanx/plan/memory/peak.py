"""Follows one micro-batch through a stage, allocating and freeing as autograd and FSDP2 do, to find the peak."""

from dataclasses import dataclass
from typing import NamedTuple

from phalanx.plan.memory.activation_trace import ActivationTrace
from phalanx.plan.memory.activations import Activations
from phalanx.plan.memory.placement import Mode, Placements
from phalanx.plan.memory.sizes import ParameterGroup, StageSizes, UnitSizes, Widths
from phalanx.spec.layout.layout import PREFETCH_BYTES


@dataclass(frozen=True, slots=True)
class Rank:
    """All that decides what a rank allocates, apart from which layers it has."""

    placed: Placements
    widths: Widths
    units: UnitSizes
    activations: Activations
    tied: bool
    compiled: bool
    exact: bool
    late_weights: bool
    flat: bool
    on_cpu: bool

    def kept(self, sparse: bool) -> int:
        """What a layer leaves for its backward pass, wherever that waits."""
        if self.placed.activations.in_step is Mode.RECOMPUTED:
            return self.activations.inputs[sparse]
        return sum(trace.saved for trace in self.traces(sparse))

    def traces(self, sparse: bool) -> tuple[ActivationTrace, ...]:
        return self.activations.sparse if sparse else self.activations.dense


class Turn(NamedTuple):
    """What ZeRO does around one micro-batch."""

    first: bool
    """No gradient exists yet."""
    last: bool
    gathers: bool = False
    """The forward pass finds the weights sharded."""
    reduces: bool = False
    releases: bool = False


class _Layer(NamedTuple):
    groups: tuple[ParameterGroup, ...]
    traces: tuple[ActivationTrace, ...]
    kept: int
    repeats: int


class PeakMemoryTracker:
    """Counts from the level at which the micro-batch starts."""

    def __init__(self, rank: Rank, stage: StageSizes, turn: Turn) -> None:
        self.rank, self.stage, self.turn = rank, stage, turn
        self.level = self.peak = self.kept = 0
        self.number, self.master, self.sum = rank.widths
        self.regathers = rank.placed.parameters.in_step is Mode.GATHERED
        self.lends = rank.tied and stage.first and stage.last
        # FSDP2 keeps each of its two flat buffers until the next one takes its place.
        self.gather_buffer = self.reduce_buffer = self.prefetched = 0

    def run(self) -> "PeakMemoryTracker":
        layers = self._layers()
        self._forward(layers)
        self.kept = self.level
        self._backward(layers[::-1])
        return self

    def reduce_all(self) -> "PeakMemoryTracker":
        """The end of a pipeline's step, when every group's whole gradient is reduced and its weights are let go."""
        units = self.rank.units
        layers = [(layer.groups, layer.repeats) for layer in self._layers()]
        ends = [((units.embedding,), 1)] * self.stage.first, [((units.head,), 1)] * self.stage.last
        for groups, repeats in (*ends[0], *layers, *ends[1]):
            before = self.level
            for group in groups:
                self.level -= group.spread.whole * self.number
                self._reduce(group, group.size * self.sum, self.sum)
            self.level += (repeats - 1) * (self.level - before)
        self.level -= self.reduce_buffer
        return self

    def _layers(self) -> list[_Layer]:
        """Within a run of like layers the level moves in a straight line, so the middle ones count as one."""
        rank, layers = self.rank, []
        on_device = rank.placed.activations.at_rest is not Mode.OFFLOADED
        for sparse, count in self.stage.runs:
            groups = rank.units.sparse if sparse else rank.units.dense
            layer = _Layer(groups, rank.traces(sparse), rank.kept(sparse) * on_device, 1)
            layers += [layer] * count if count <= 3 else [layer, _Layer(*layer[:3], count - 2), layer]
        return layers

    def _forward(self, layers: list[_Layer]) -> None:
        units, made = self.rank.units, self.rank.activations
        if self.stage.first:
            if self.turn.reduces and not self.turn.first and self.rank.placed.gradients.in_step is Mode.SHARDED:
                self.level += (reduce_buffer := units.embedding.spread.whole * self.sum)
                self.reduce_buffer = reduce_buffer
            if self.regathers and not self.turn.first:
                self._prefetch_head()
            self._gather(units.embedding)
            self._reach(made.hidden + made.lookup)
            if not self.lends:
                self._release(units.embedding, self.regathers)
        self.level += made.masks
        for groups, traces, kept, repeats in layers:
            before, saved = self.level, 0
            for group, trace in zip(groups, traces, strict=True):
                self._gather(group)
                self._reach(saved + trace.forward)
                saved += trace.saved if kept >= sum(each.saved for each in traces) else 0
            for group in groups:
                self._release(group, self.regathers)
            self.level += kept
            self.level += (repeats - 1) * (self.level - before)
        if self.stage.last:
            self.level -= self.prefetched
            self.prefetched = 0
            self._gather(units.head)
            self._reach(made.loss.forward)
            self.level += made.loss.saved
        self.level -= self.gather_buffer

    def _backward(self, layers: list[_Layer]) -> None:
        rank, units, made = self.rank, self.rank.units, self.rank.activations
        matrix = units.embedding.largest * self.number
        if self.stage.last:
            if layers:
                self._prefetch(layers[0].groups[0], self.regathers)
            self.level -= made.loss.saved
            self._reach(max(made.loss.backward, made.hidden + self._arriving(units.head)))
            self.level += matrix if self.lends else 0
            self._finish(units.head, made.hidden)
        returning = self._returning()
        self.level += returning
        for index, (groups, traces, kept, repeats) in enumerate(layers):
            if index == len(layers) - 1:
                self.level -= returning
            before = self.level
            for group, following in zip(
                groups, [*groups[1:], *(each.groups[0] for each in layers[index + 1 : index + 2]), None], strict=False
            ):
                if self.regathers:
                    self.level += group.spread.whole * self.number
                    self._reach(made.hidden)
                    self._prefetch(following, True)
            self.level += sum(trace.saved for trace in traces) - kept
            if rank.placed.activations.in_step is Mode.RECOMPUTED:
                self._reach(traces[-1].forward - traces[-1].saved)
            for group, trace in zip(reversed(groups), reversed(traces), strict=True):
                self.level -= trace.saved
                if rank.late_weights:
                    self._reach(trace.backward_late)
                    self.level += trace.waiting
                else:
                    self._reach(trace.backward_adding if self._adds_in_place() else trace.backward)
                    self._finish(group, made.hidden)
            self.level += (repeats - 1) * (self.level - before)
        self.level -= made.masks
        if self.stage.first:
            if self.turn.releases and not self.turn.first:
                self._prefetch_head()
            self._reach(made.hidden + made.lookup + self._arriving(units.embedding) + matrix * self.lends)
            self.level -= matrix if self.lends else 0
            self._finish(units.embedding, 0, gathered=self.lends or not self.regathers)
        if rank.late_weights and layers:
            self._reach(max(self._arriving(group) for layer in layers for group in layer.groups))

    def _returning(self) -> int:
        """The offloaded activations of earlier layers, which are fetched while a layer's backward pass runs."""
        rank, runs = self.rank, self.stage.runs
        if rank.placed.activations.at_rest is not Mode.OFFLOADED or not runs:
            return 0
        return min(PREFETCH_BYTES, sum(count * rank.kept(sparse) for sparse, count in runs) - rank.kept(runs[-1][0]))

    def _arriving(self, group: ParameterGroup) -> int:
        """A group's largest gradient on its way to be added up. Widening it makes a copy, and so does rounding it."""
        width = self.sum if self.rank.late_weights else self.number
        copy = width if self.rank.exact else self.number * (width > self.number)
        return group.largest * (width + copy)

    def _reach(self, passing: int) -> None:
        if self.level + passing > self.peak:
            self.peak = self.level + passing

    def _gather(self, group: ParameterGroup) -> None:
        if self.turn.gathers:
            whole = group.spread.whole * self.number
            buffer = whole if group.spread.shards > 1 else 0
            self._reach(buffer + (group.spread.shard * self.number if self.number < self.master else 0))
            self.level += whole + buffer - self.gather_buffer
            self.gather_buffer = buffer

    def _release(self, group: ParameterGroup, now: bool) -> None:
        if now:
            self.level -= group.spread.whole * self.number

    def _prefetch(self, group: ParameterGroup | None, wanted: bool) -> None:
        size = group.spread.whole * self.number if wanted and group and group.spread.shards > 1 else 0
        self.level += size - self.prefetched
        self.prefetched = size

    def _prefetch_head(self) -> None:
        """FSDP2 fetches whatever ran before a group, and before the embedding ran the last micro-batch's head."""
        self._prefetch(self.rank.units.head, not self.lends)

    def _has_whole_gradient(self) -> bool:
        return not self.turn.first and self.rank.placed.gradients.in_step is Mode.REPLICATED

    def _adds_in_place(self) -> bool:
        return self.rank.flat or (self._has_whole_gradient() and self.number == self.sum and not self.rank.compiled)

    def _finish(self, group: ParameterGroup, passing: int, gathered: bool = True) -> None:
        """A group's backward pass has ended, leaving a gradient in the compute precision."""
        if self.rank.flat:
            return
        width = self.sum if self._has_whole_gradient() else self.number
        self.level += passing + (0 if self._has_whole_gradient() else group.size * self.number)
        self._release(group, self.turn.releases and gathered)
        if self.turn.reduces:
            self._reduce(group, group.size * width, width)
        elif width != self.sum:
            self.level += group.size * (self.sum - width)
            self._reach(group.last * width)
        self.level -= passing

    def _reduce(self, group: ParameterGroup, gradient: int, width: int) -> None:
        shard, shards, _ = group.spread
        buffer = shard * shards * self.sum
        self.level += buffer - self.reduce_buffer
        self.reduce_buffer = buffer
        self._reach(0)
        self.level -= gradient
        arrivals = (shards - 1 if self.rank.on_cpu else 1) * shard * self.sum
        self._reach(2 * buffer if shards == 1 else arrivals + group.last * width)
        if self.turn.first or self.rank.placed.gradients.in_step is Mode.REPLICATED:
            self.level += shard * self.sum * (self.rank.placed.gradients.at_rest is not Mode.OFFLOADED)
        if self.turn.last and self.sum > self.master:
            self.level += shard * self.master
            self._reach(0)
