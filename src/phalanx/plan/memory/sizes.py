"""The sizes of what the fullest rank of each pipeline stage holds, from the holdings that the engine builds."""

import math
from collections.abc import Iterable
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

from phalanx.plan.memory.placement import Spread
from phalanx.plan.time.kernels import ELEMENT_BYTES
from phalanx.plan.workload import Trainer, Workload
from phalanx.spec.layout.layout import Layout, even_split
from phalanx.spec.layout.rules import padded_length
from phalanx.spec.layout.sharding import FsdpUnit, embedding_unit, head_unit, layer_units, tensor_ranges
from phalanx.spec.layout.stages import stage_layers
from phalanx.spec.model.farskip import residual_streams
from phalanx.spec.model.shape import ModelShape


class Widths(NamedTuple):
    """Bytes of one number."""

    compute: int
    master: int
    reduce: int


class ParameterGroup(NamedTuple):
    """Tensors that ZeRO gathers and reduces together, in elements. FSDP2 pads each to a whole number of shards."""

    size: int
    spread: Spread
    largest: int
    last: int
    shared: int
    """What the tensor ranks sum, once a step, because several of them hold it."""


class UnitSizes(NamedTuple):
    embedding: ParameterGroup
    dense: tuple[ParameterGroup, ...]
    sparse: tuple[ParameterGroup, ...]
    """A layer with experts, which are a second group if they are spread over other ranks than the rest."""
    head: ParameterGroup


class StageSizes(NamedTuple):
    first: bool
    runs: tuple[tuple[bool, int], ...]
    """Whether they have experts, and how many, for each run of like layers."""
    last: bool
    rewired: tuple[int, int] = (0, 0)
    """How many of its dense layers, and of those with experts, have FarSkip's wiring."""
    streams: tuple[int, int] = (1, 1)
    """How many sets of hidden states come in, and go out."""

    def layers(self, sparse: bool) -> int:
        return sum(count for has_experts, count in self.runs if has_experts == sparse)


def widths(workload: Workload, trainer: Trainer) -> Widths:
    compute = ELEMENT_BYTES[workload.precision]
    master = max(compute, 4)
    return Widths(compute, master, 8 if workload.exact else compute if trainer.half_gradients else master)


def context_length(seq_len: int, tp: int, cp: int) -> int:
    """One context rank's positions, with the padding that lets every axis divide them."""
    return padded_length(seq_len, tp, cp) // cp


def units(shape: ModelShape, layout: Layout) -> UnitSizes:
    ranks = layout.dp * layout.cp
    dense, experts = layout.dense_shards, layout.expert_shards
    expert_copies = ranks * layout.tp // (layout.ep * experts)
    return _units(shape, layout.tp, layout.ep, layout.pp == 1, (dense, ranks // dense), (experts, expert_copies))


def rank_stages(workload: Workload, layout: Layout, trainer: Trainer) -> tuple[tuple[StageSizes, ...], ...]:
    """The stages of each pipeline rank."""
    folded = layout.schedule == "dualpipe"
    return _rank_stages(
        workload.shape, layout.pp, layout.stages_per_rank, folded, workload.seq_len, trainer.even_stages
    )


def stage_groups(stage: StageSizes, held: UnitSizes) -> list[tuple[ParameterGroup, int]]:
    """Each kind of group in a stage, and how many of it there are."""
    groups = [(held.embedding, 1)] if stage.first else []
    groups += [(group, count) for sparse, count in stage.runs for group in (held.sparse if sparse else held.dense)]
    return [*groups, (held.head, 1)] if stage.last else groups


@lru_cache(maxsize=256)
def fullest_tensor_rank(shape: ModelShape, tp: int) -> int:
    """The first, unless a copied KV head is left with fewer ranks to divide its query heads."""
    last_run = even_split(tp, shape.kv_heads, shape.kv_heads - 1).start if shape.kv_heads < tp else 0
    return max((0, last_run), key=lambda index: len(tensor_ranges(shape, tp, index)["heads"]))


class _Tensor(NamedTuple):
    rows: int
    columns: int
    versions: int


@lru_cache(maxsize=4096)
def _units(
    shape: ModelShape, tp: int, ep: int, alone: bool, dense: tuple[int, int], experts: tuple[int, int]
) -> UnitSizes:
    embedding, plain, routed, expert, head = _tensors(shape, tp, alone)
    own = -(-shape.experts.count // ep) if shape.experts else 0
    bank = [tensor._replace(rows=own * tensor.rows) for tensor in expert]
    sparse = [_group(routed + bank, *dense)] if tp == ep == 1 else [_group(routed, *dense), _group(bank, *experts)]
    return UnitSizes(_group(embedding, *dense), (_group(plain, *dense),), tuple(sparse), _group(head, *dense))


@lru_cache(maxsize=256)
def _tensors(shape: ModelShape, tp: int, alone: bool) -> tuple[list[_Tensor], ...]:
    """Those of the embedding, a dense layer, a layer with experts, one expert, and the head."""
    index = fullest_tensor_rank(shape, tp)
    layout = Layout(tp=tp, ep=shape.experts.count if shape.experts else 1, zero=0, dp=_experts(shape))
    place = layout.coordinates(index)
    sparse = set(shape.experts.layers if shape.experts else ())
    dense = min(set(range(shape.layers + 1)) - sparse)
    routed, expert = layer_units(shape, layout, place, min(sparse)) if sparse else (None, None)

    def listed(unit: FsdpUnit | None) -> list[_Tensor]:
        return [
            _Tensor(
                each.shape[0], math.prod(each.shape[1:]), each.tp_replication.versions if each.tp_replication else 0
            )
            for each in (unit.fused_parameters if unit else ())
        ]

    ends = embedding_unit(shape, tp, 0), head_unit(shape, tp, 0, beside_embedding=alone)
    return tuple(map(listed, (ends[0], layer_units(shape, layout, place, dense)[0], routed, expert, ends[1])))


def _experts(shape: ModelShape) -> int:
    return shape.experts.count if shape.experts else 1


def _group(tensors: list[_Tensor], shards: int, copies: int) -> ParameterGroup:
    sizes = [tensor.rows * tensor.columns for tensor in tensors] or [0]
    pieces = [-(-tensor.rows // shards) * tensor.columns for tensor in tensors]
    shared = sum(piece * tensor.versions for piece, tensor in zip(pieces, tensors, strict=True))
    return ParameterGroup(sum(sizes), Spread(sum(pieces), shards, copies), max(sizes), sizes[-1], shared)


@lru_cache(maxsize=1024)
def _rank_stages(
    shape: ModelShape, pp: int, chunks: int, folded: bool, seq_len: int, even: bool
) -> tuple[tuple[StageSizes, ...], ...]:
    layout = Layout(pp=pp, chunks=chunks, schedule="dualpipe" if folded else "interleaved")
    count, sparse = layout.stages, set(shape.experts.layers if shape.experts else ())
    split: Iterable[range] = stage_layers(shape, count, seq_len)
    if even:
        split = (even_split(shape.layers, count, stage) for stage in range(count))
    streams = residual_streams(shape, count, seq_len) if shape.farskip_layers else [1] * (count + 1)

    def rewired(layers: range, has_experts: bool) -> int:
        return sum(shape.farskips(layer) and (layer in sparse) == has_experts for layer in layers)

    stages = [
        StageSizes(
            index == 0,
            tuple((kind, len([*run])) for kind, run in groupby(layers, sparse.__contains__)),
            index == count - 1,
            (rewired(layers, False), rewired(layers, True)) if shape.farskip_layers else (0, 0),
            (streams[index], streams[index + 1]),
        )
        for index, layers in enumerate(split)
    ]
    return tuple(tuple(stages[index] for index in layout.stages_of(rank)) for rank in range(pp))
