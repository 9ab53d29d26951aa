"""Checks a job's sharding at its full scale, without running it.

Gradient integrity means that each token is counted once, and each gradient summed over exactly the ranks that produce
it. State consistency means that each value has one primary copy, and that all copies are sharded alike.

Ranks are visited once, to show that they form a grid of groups. After that a tensor is followed only through the
distinct stage, tp and ep coordinates, and ZeRO's cuts are worked out once for each distinct stack of rows.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import combinations, product
from typing import NamedTuple

from phalanx.spec.job import Job
from phalanx.spec.layout.layout import Layout, RankCoordinates, ShardCoordinates
from phalanx.spec.layout.rules import gradient_accumulation_steps
from phalanx.spec.layout.sharding import FusedParameter, ParameterSlice, stage_units
from phalanx.spec.model.parameters import Parameter, parameter_table
from phalanx.tools.verify.remainders import sequence_multiple
from phalanx.tools.verify.trial import Finding

GRADIENTS, STATE = "gradient integrity", "state consistency"


class _Box(NamedTuple):
    """A rectangular part of a tensor."""

    offset: tuple[int, ...]
    shape: tuple[int, ...]

    @property
    def ranges(self) -> list[range]:
        return [range(start, start + size) for start, size in zip(self.offset, self.shape, strict=True)]

    def lies_within(self, shape: tuple[int, ...]) -> bool:
        return all(own.start >= 0 and own.stop <= size for own, size in zip(self.ranges, shape, strict=True))

    def overlaps(self, other: "_Box") -> bool:
        pairs = zip(self.ranges, other.ranges, strict=True)
        return all(max(own.start, theirs.start) < min(own.stop, theirs.stop) for own, theirs in pairs)


class _Holder(NamedTuple):
    """A ZeRO group: the ranks of one stage that have one index on `axis`."""

    stage: int
    axis: str
    position: int
    fused_parameter: FusedParameter
    sharding: ShardCoordinates


def check_placements(job: Job) -> list[Finding]:
    all_ranks = [job.layout.coordinates(rank) for rank in range(job.layout.ranks)]
    if findings := list(_check_groups(job, all_ranks)):  # The other checks take the groups for granted.
        return findings
    return [*_check_samples(job), *_check_positions(job), *_check_tensors(job, all_ranks)]


def micro_batch_samples(job: Job, batch: int, dp_index: int) -> list[range]:
    """Returns the samples in each of a data rank's micro-batches, as `train.batch.read_batch` takes them."""
    size, dp = job.micro_batch, job.layout.dp
    firsts = ((index * dp + dp_index) * size for index in range(gradient_accumulation_steps(job.layout, batch, size)))
    return [range(first, min(first + size, batch)) for first in firsts]


def context_positions(layout: Layout, seq_len: int, cp_index: int) -> list[range]:
    """Returns a context rank's positions without the padding, as `train.batch.cut_micro_batch` takes them."""
    if layout.cp == 1:
        return [range(seq_len)]
    padded = seq_len + -seq_len % sequence_multiple(layout)
    chunk = padded // (2 * layout.cp)
    starts = (cp_index * chunk, padded - (cp_index + 1) * chunk)
    return [range(start, min(start + chunk, seq_len)) for start in starts]


def _check_samples(job: Job) -> Iterator[Finding]:
    for batch in job.timeline.batches:
        micro_batches = (
            samples for index in range(job.layout.dp) for samples in micro_batch_samples(job, batch, index)
        )
        if problem := _gap_or_overlap(micro_batches, batch):
            yield Finding(GRADIENTS, "batch", f"in a batch of {batch}, sample {problem}", "dp")


def _check_positions(job: Job) -> Iterator[Finding]:
    layout, seq_len = job.layout, job.run.data.seq_len
    spans = (span for cp in range(layout.cp) for span in context_positions(layout, seq_len, cp))
    if problem := _gap_or_overlap(spans, seq_len):
        yield Finding(GRADIENTS, "sequence", f"position {problem}", "cp")


def _gap_or_overlap(runs: Iterable[range], total: int) -> str | None:
    """Names the first number below `total` that the ranges do not cover exactly once."""
    reached = 0
    for start, stop in [*sorted((run.start, run.stop) for run in runs if run), (total, total)]:
        if start != reached:
            return f"{reached} is on no rank" if start > reached else f"{start} is taken twice"
        reached = stop
    return None


def _check_groups(job: Job, all_ranks: list[RankCoordinates]) -> Iterator[Finding]:
    layout = job.layout
    grid = product(range(layout.pp), range(layout.dp), range(layout.cp), range(layout.tp))
    if [(coordinates.pp, coordinates.dp, coordinates.cp, coordinates.tp) for coordinates in all_ranks] != list(grid):
        yield Finding(GRADIENTS, "ranks", "they do not take each place of the pp x dp x cp x tp grid in turn")
    stages = (range(stage, stage + 1) for pp in range(layout.pp) for stage in layout.stages_of(pp))
    if problem := _gap_or_overlap(stages, layout.stages):
        yield Finding(GRADIENTS, "stages", f"stage {problem}", "pp")
    axes = {"dense": "tp", "experts": "ep"} if job.shape.experts else {"dense": "tp"}
    for kind, axis in axes.items():
        producers = defaultdict(list)
        for rank, coordinates in enumerate(all_ranks):
            producers[coordinates.pp, getattr(coordinates, axis)].append(rank)
        for ranks in producers.values():
            members = [getattr(all_ranks[rank], kind) for rank in ranks]
            if problem := _group_problem(ranks, members, stride=getattr(layout, axis)):
                yield Finding(GRADIENTS, f"{kind} tensors", problem, "dp" if kind == "dense" else "ep")
                break


def _group_problem(producers: list[int], members: list[ShardCoordinates], stride: int) -> str | None:
    """Says why the ranks do not sum over exactly the `producers`, or returns None. A rank's sum runs over `copies x
    shards` ranks, `stride` apart, and its coordinates say which it is.
    """
    for rank, sharding in zip(producers, members, strict=True):
        size = sharding.copies * sharding.shards
        first = rank - (sharding.copy * sharding.shards + sharding.shard) * stride
        if size != len(producers):
            return f"{len(producers)} ranks produce each gradient, but rank {rank} sums over {size}"
        if first != producers[0] or not 0 <= sharding.shard < sharding.shards or sharding.shards != members[0].shards:
            return f"rank {rank} sums over other ranks than those that produce its gradients"
    return None


def _check_tensors(job: Job, all_ranks: list[RankCoordinates]) -> Iterator[Finding]:
    held: dict[str, dict[_Box, list[_Holder]]] = defaultdict(lambda: defaultdict(list))
    stacks = {}
    for holder in _holders(job, all_ranks):
        for part in holder.fused_parameter.parts:
            held[part.parameter.name][_Box(part.offset, part.shape)].append(holder)
        stacks[tuple(part.shape[0] for part in holder.fused_parameter.parts), holder.sharding.shards] = holder
    for holder in stacks.values():
        yield from _check_zero_shards(holder.fused_parameter, holder.sharding)
    for parameter in parameter_table(job.shape):
        boxes = held[parameter.name]
        yield from _check_tiling(parameter, list(boxes))
        for holders in boxes.values():
            yield from _check_copies(parameter.name, holders, job)


def _holders(job: Job, all_ranks: list[RankCoordinates]) -> Iterator[_Holder]:
    layout = job.layout
    one_expert_each = replace(layout, ep=job.shape.experts.count) if job.shape.experts else layout
    sliced = job.run.moe.slots_among(layout.ep, job.shape.experts) > 0
    for pp in range(layout.pp):
        seen = set()
        first = pp * layout.stage_ranks
        # Both axes count from the inside, so a stage's first ranks meet every index of each.
        for coordinates, stage in product(all_ranks[first : first + max(layout.tp, layout.ep)], layout.stages_of(pp)):
            # Once every ep index is met, further ranks matter for their dense tensors alone.
            listed = one_expert_each if coordinates.tp >= layout.ep and not sliced else layout
            for unit in stage_units(job.shape, listed, coordinates, stage, job.run.data.seq_len, sliced):
                axis, index = ("ep", coordinates.ep) if unit.kind == "experts" else ("tp", coordinates.tp)
                key = (stage, unit.kind, unit.layer, index)
                if key not in seen:
                    seen.add(key)
                    sharding = unit.shard_coordinates(coordinates)
                    yield from (_Holder(stage, axis, index, each, sharding) for each in unit.fused_parameters)


def _check_zero_shards(fused_parameter: FusedParameter, sharding: ShardCoordinates) -> Iterator[Finding]:
    rows = defaultdict(list)
    for shard in range(sharding.shards):
        for _, part in fused_parameter.shard_parts(ShardCoordinates(shard, sharding.shards, 0, sharding.copies)):
            rows[part.parameter.name].append(_rows(part))
    for part in fused_parameter.parts:
        name, own = part.parameter.name, _rows(part)
        if problem := _gap_or_overlap([range(own.start), *rows[name]], own.stop):
            yield Finding(STATE, name, f"among {sharding.shards} ZeRO shards, row {problem}", "dp")
            return


def _rows(part: ParameterSlice) -> range:
    return range(part.offset[0], part.offset[0] + part.shape[0])


def _check_tiling(parameter: Parameter, boxes: list[_Box]) -> Iterator[Finding]:
    """Checks that the distinct boxes that ranks hold cover the tensor exactly once."""
    if parameter.expert is not None:
        axis = "ep"
    elif boxes:
        axis = "tp"
    else:  # No stage holds it.
        axis = "pp"
    covered = sum(math.prod(box.shape) for box in boxes)
    if not all(box.lies_within(parameter.shape) for box in boxes):
        yield Finding(STATE, parameter.name, "a slice reaches past its end", axis)
    elif any(one.overlaps(other) for one, other in combinations(boxes, 2)):
        yield Finding(STATE, parameter.name, "its slices overlap", axis)
    elif covered != parameter.size:
        yield Finding(STATE, parameter.name, f"its slices cover {covered} of its {parameter.size} values", axis)


def _check_copies(name: str, holders: list[_Holder], job: Job) -> Iterator[Finding]:
    """Checks that one sum joins the holders of a box, since each produces a part of its gradient, and that one copy
    counts.
    """
    axis = holders[0].axis if len({holder.position for holder in holders}) > 1 else "pp"
    if len(holders) > 1:
        # The head may be a tied copy of the embedding, so only its shape is compared.
        stacks = {holder.fused_parameter.parts for holder in holders if holder.fused_parameter.name != "output"}
        cuts = {(holder.fused_parameter.shape, holder.sharding.shards) for holder in holders}
        if len(stacks) > 1 or len(cuts) > 1:
            yield Finding(STATE, name, "its copies are stacked differently, so ZeRO cuts them at other rows", axis)
        sums = Counter(_gradient_sum(holder, job) for holder in holders)
        if len(sums) > 1:
            text = f"{len(holders)} groups produce a part of its gradient, but a sum joins only {max(sums.values())}"
            yield Finding(GRADIENTS, name, text, axis)

    fused_parameter = holders[0].fused_parameter
    if replication := fused_parameter.tp_replication:
        # The box is one of the tensor's equal slices, and only that slice's holders may add to its sum.
        part = next(part for part in fused_parameter.parts if part.parameter.name == name)
        index, slices = part.offset[0] // part.shape[0], part.parameter.size // math.prod(part.shape)
        if replication.version != index or replication.versions != slices:
            yield Finding(GRADIENTS, name, "its gradient is summed with that of other rows", "tp")

    primaries = 0
    for holder in holders:
        shards, copies = holder.sharding.shards, holder.sharding.copies
        for copy in {0, copies - 1}:  # The last copy stands for all but the first.
            if holder.fused_parameter.is_primary(ShardCoordinates(0, shards, copy, copies)):
                primaries += 1
    if primaries != 1:
        text = f"{primaries} copies count towards the gradient norm and go into checkpoints, where one must"
        yield Finding(STATE, name, text, axis if len(holders) > 1 else "dp")


def _gradient_sum(holder: _Holder, job: Job) -> tuple[object, object]:
    """Identifies the sum that a holder's gradient ends in, after both sums of `distributed.gradient_sync`."""
    fused_parameter, replication = holder.fused_parameter, holder.fused_parameter.tp_replication
    tied = job.shape.tied and job.layout.pp > 1 and (fused_parameter.name == "embedding" or fused_parameter.tied_copy)
    across_stages = "tied" if tied else (holder.stage, fused_parameter.name)
    across_tensor_ranks = ("replicated", replication.version) if replication else holder.position
    return across_stages, across_tensor_ranks
