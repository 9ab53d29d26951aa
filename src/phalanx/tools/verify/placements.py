"""Gradient integrity and state consistency, shown from the placements alone at the job's full scale.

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
Box = tuple[tuple[int, ...], tuple[int, ...]]


class _Holder(NamedTuple):
    """A ZeRO group: the ranks of one stage that have one index on `axis`."""

    stage: int
    axis: str
    position: int
    fused_parameter: FusedParameter
    share: ShardCoordinates


def check_placements(job: Job) -> list[Finding]:
    places = [job.layout.coordinates(rank) for rank in range(job.layout.ranks)]
    # What follows the groups takes them for granted.
    return list(_groups(job, places)) or [*_samples(job), *_positions(job), *_tensors(job, places)]


def slot_samples(job: Job, batch: int, dp_index: int) -> list[range]:
    """The samples in each of a data rank's micro-batches, as `train.batch.read_batch` takes them."""
    size, dp = job.micro_batch, job.layout.dp
    firsts = ((turn * dp + dp_index) * size for turn in range(gradient_accumulation_steps(job.layout, batch, size)))
    return [range(first, min(first + size, batch)) for first in firsts]


def context_positions(layout: Layout, seq_len: int, cp_index: int) -> list[range]:
    """A context rank's positions without the padding, as `train.batch.cut_micro_batch` takes them."""
    padded = seq_len + -seq_len % sequence_multiple(layout)
    chunk = padded // (2 * layout.cp)
    starts = (cp_index * chunk, padded - (cp_index + 1) * chunk)
    return [range(seq_len)] if layout.cp == 1 else [range(start, min(start + chunk, seq_len)) for start in starts]


def _samples(job: Job) -> Iterator[Finding]:
    for batch in job.timeline.batches:
        slots = (slot for index in range(job.layout.dp) for slot in slot_samples(job, batch, index))
        if flaw := _flaw(slots, batch):
            yield Finding(GRADIENTS, "batch", f"in a batch of {batch}, sample {flaw}", "dp")


def _positions(job: Job) -> Iterator[Finding]:
    layout, seq_len = job.layout, job.run.data.seq_len
    if flaw := _flaw((span for cp in range(layout.cp) for span in context_positions(layout, seq_len, cp)), seq_len):
        yield Finding(GRADIENTS, "sequence", f"position {flaw}", "cp")


def _flaw(runs: Iterable[range], total: int) -> str | None:
    """The first number below `total` that the runs do not cover exactly once."""
    reached = 0
    for start, stop in [*sorted((run.start, run.stop) for run in runs if run), (total, total)]:
        if start != reached:
            return f"{reached} is on no rank" if start > reached else f"{start} is taken twice"
        reached = stop
    return None


def _groups(job: Job, places: list[RankCoordinates]) -> Iterator[Finding]:
    layout = job.layout
    fixed_point = product(range(layout.pp), range(layout.dp), range(layout.cp), range(layout.tp))
    if [(place.pp, place.dp, place.cp, place.tp) for place in places] != list(fixed_point):
        yield Finding(GRADIENTS, "ranks", "they do not take each place of the pp x dp x cp x tp grid in turn")
    stages = (range(stage, stage + 1) for pp in range(layout.pp) for stage in layout.stages_of(pp))
    if flaw := _flaw(stages, layout.stages):
        yield Finding(GRADIENTS, "stages", f"stage {flaw}", "pp")
    for kind, axis in [("dense", "tp"), ("experts", "ep")][: 2 if job.shape.experts else 1]:
        producers = defaultdict(list)
        for rank, place in enumerate(places):
            producers[place.pp, getattr(place, axis)].append(rank)
        for ranks in producers.values():
            if problem := _group_problem(ranks, [getattr(places[rank], kind) for rank in ranks], getattr(layout, axis)):
                yield Finding(GRADIENTS, f"{kind} tensors", problem, "dp" if kind == "dense" else "ep")
                break


def _group_problem(producers: list[int], shares: list[ShardCoordinates], stride: int) -> str | None:
    """A rank's sum runs over `copies x shards` ranks, `stride` apart, among which its share gives its own place."""
    for rank, share in zip(producers, shares, strict=True):
        size, first = share.copies * share.shards, rank - (share.copy * share.shards + share.shard) * stride
        if size != len(producers):
            return f"{len(producers)} ranks produce each gradient, but rank {rank} sums over {size}"
        if first != producers[0] or not 0 <= share.shard < share.shards or share.shards != shares[0].shards:
            return f"rank {rank} sums over other ranks than those that produce its gradients"
    return None


def _tensors(job: Job, places: list[RankCoordinates]) -> Iterator[Finding]:
    held: dict[str, dict[Box, list[_Holder]]] = defaultdict(lambda: defaultdict(list))
    stacks = {}
    for holder in _holders(job, places):
        for part in holder.fused_parameter.parts:
            held[part.parameter.name][part.offset, part.shape].append(holder)
        stacks[tuple(part.shape[0] for part in holder.fused_parameter.parts), holder.share.shards] = holder
    for holder in stacks.values():
        yield from _cuts(holder.fused_parameter, holder.share)
    for parameter in parameter_table(job.shape):
        boxes = held[parameter.name]
        yield from _tiling(parameter, boxes)
        for holders in boxes.values():
            yield from _copies(parameter.name, holders, job)


def _holders(job: Job, places: list[RankCoordinates]) -> Iterator[_Holder]:
    layout = job.layout
    one_expert_each = replace(layout, ep=job.shape.experts.count) if job.shape.experts else layout
    sliced = job.run.moe.slots_among(layout.ep, job.shape.experts) > 0
    for pp in range(layout.pp):
        seen = set()
        first = pp * layout.stage_ranks
        # Both axes count from the inside, so a stage's first ranks meet every index of each.
        for place, stage in product(places[first : first + max(layout.tp, layout.ep)], layout.stages_of(pp)):
            # Once every ep index is met, further ranks matter for their dense tensors alone.
            listed = one_expert_each if place.tp >= layout.ep and not sliced else layout
            for unit in stage_units(job.shape, listed, place, stage, job.run.data.seq_len, sliced):
                axis, index = ("ep", place.ep) if unit.kind == "experts" else ("tp", place.tp)
                if (key := (stage, unit.kind, unit.layer, index)) not in seen:
                    seen.add(key)
                    yield from (
                        _Holder(stage, axis, index, fused_parameter, unit.shard_coordinates(place))
                        for fused_parameter in unit.fused_parameters
                    )


def _cuts(fused_parameter: FusedParameter, share: ShardCoordinates) -> Iterator[Finding]:
    rows = defaultdict(list)
    for shard in range(share.shards):
        for _, part in fused_parameter.shard_parts(ShardCoordinates(shard, share.shards, 0, share.copies)):
            rows[part.parameter.name].append(_rows(part))
    for part in fused_parameter.parts:
        name, own = part.parameter.name, _rows(part)
        if flaw := _flaw([range(own.start), *rows[name]], own.stop):
            yield Finding(STATE, name, f"among {share.shards} ZeRO shards, row {flaw}", "dp")
            return


def _rows(part: ParameterSlice) -> range:
    return range(part.offset[0], part.offset[0] + part.shape[0])


def _tiling(parameter: Parameter, boxes: dict[Box, list[_Holder]]) -> Iterator[Finding]:
    axis = "ep" if parameter.expert is not None else "tp" if boxes else "pp"
    spans = [[(start, start + size) for start, size in zip(*box, strict=True)] for box in boxes]
    covered = sum(math.prod(shape) for _, shape in boxes)
    if any(start < 0 or stop > end for box in spans for (start, stop), end in zip(box, parameter.shape, strict=True)):
        yield Finding(STATE, parameter.name, "a piece reaches past its end", axis)
    elif any(
        all(max(one[0], other[0]) < min(one[1], other[1]) for one, other in zip(*pair, strict=True))
        for pair in combinations(spans, 2)
    ):
        yield Finding(STATE, parameter.name, "its pieces overlap", axis)
    elif covered != parameter.size:
        yield Finding(STATE, parameter.name, f"its pieces cover {covered} of its {parameter.size} values", axis)


def _copies(name: str, holders: list[_Holder], job: Job) -> Iterator[Finding]:
    """Every holder of a box produces a part of its gradient."""
    axis = holders[0].axis if len({holder.position for holder in holders}) > 1 else "pp"
    if len(holders) > 1:
        if len({holder.fused_parameter.parts for holder in holders if holder.fused_parameter.name != "output"}) > 1 or (
            len({(holder.fused_parameter.shape, holder.share.shards) for holder in holders}) > 1
        ):
            yield Finding(STATE, name, "its copies are stacked differently, so ZeRO cuts them at other rows", axis)
        sums = Counter(_sum_of(holder, job) for holder in holders)
        if len(sums) > 1:
            text = f"{len(holders)} groups produce a part of its gradient, but a sum joins only {max(sums.values())}"
            yield Finding(GRADIENTS, name, text, axis)
    if sharing := holders[0].fused_parameter.tp_replication:
        # The box is one of the tensor's equal slices, and only that slice's holders may add to its slot.
        part = next(part for part in holders[0].fused_parameter.parts if part.parameter.name == name)
        if (sharing.version, sharing.versions) != (
            part.offset[0] // part.shape[0],
            part.parameter.size // math.prod(part.shape),
        ):
            yield Finding(GRADIENTS, name, "its gradient is summed with that of other rows", "tp")
    # The last copy stands for all but the first.
    primaries = sum(
        holder.fused_parameter.is_primary(ShardCoordinates(0, holder.share.shards, copy, holder.share.copies))
        for holder in holders
        for copy in {0, holder.share.copies - 1}
    )
    if primaries != 1:
        text = f"{primaries} copies count towards the gradient norm and go into checkpoints, where one must"
        yield Finding(STATE, name, text, axis if len(holders) > 1 else "dp")


def _sum_of(holder: _Holder, job: Job) -> tuple[object, ...]:
    """Names the sum that a holder's gradient ends in, after both sums of `parallel.copies`."""
    fused_parameter = holder.fused_parameter
    tied = job.shape.tied and job.layout.pp > 1 and (fused_parameter.name == "embedding" or fused_parameter.tied_copy)
    across_stages = "tied" if tied else (holder.stage, fused_parameter.name)
    return across_stages, (
        "shared",
        fused_parameter.tp_replication.version,
    ) if fused_parameter.tp_replication else holder.position
