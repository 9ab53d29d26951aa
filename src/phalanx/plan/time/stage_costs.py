"""A micro-batch's cost in each pipeline stage and on each pipeline rank, from one layer of each kind."""

from collections import Counter
from functools import lru_cache
from typing import NamedTuple

from phalanx.plan.time.compute import Setting, UnitCost, embedding_cost, head_cost, layer_cost
from phalanx.plan.time.schedules import StageSeconds, least_finish
from phalanx.spec.layout.layout import Layout, Schedule, even_split
from phalanx.spec.layout.stages import stage_layers
from phalanx.spec.model.shape import ModelShape

EMBEDDING, HEAD = -1, -2
Contents = tuple[tuple[int, int], ...]
"""How many units of each kind. A layer's kind is the number of the first layer like it."""


class RankCost(NamedTuple):
    forward: float
    backward: float
    dense_parameters: int
    expert_parameters: int
    saved_bytes: float
    units: int
    edge: float
    """The share of the parameters in the first units, whose gather and gradient sum no compute can hide."""
    contents: Contents


class StageCosts(NamedTuple):
    units: dict[int, UnitCost]
    stages: list[StageSeconds]
    ranks: list[RankCost]
    floor: list[tuple[float, float]]
    """Lines (fixed, each round) that the step cannot get under."""


@lru_cache(maxsize=16384)
def stage_costs(setting: Setting, pp: int, schedule: Schedule, chunks: int) -> StageCosts:
    shape, layout = setting.workload.shape, Layout(pp=pp, schedule=schedule, chunks=chunks)
    by_stage, by_rank = _contents(shape, setting.workload.seq_len, layout, setting.trainer.even_stages)
    units = _unit_costs(setting)
    seconds = {contents: _seconds(contents, units) for contents in {*by_stage, *by_rank}}
    ranks = {contents: _rank_cost(contents, units, seconds[contents], shape.tied) for contents in set(by_rank)}
    stages = [seconds[contents] for contents in by_stage]
    floor = least_finish(layout, stages)
    # A line that starts later and is no less steep lies above the other.
    floor = list({each: (fixed, each) for fixed, each in floor}.values())
    return StageCosts(units, stages, [ranks[contents] for contents in by_rank], floor)


@lru_cache(maxsize=4096)
def _unit_costs(setting: Setting) -> dict[int, UnitCost]:
    layers = {layer: layer_cost(setting, layer) for layer in set(_layer_kinds(setting.workload.shape))}
    return {EMBEDDING: embedding_cost(setting), HEAD: head_cost(setting), **layers}


@lru_cache(maxsize=256)
def _layer_kinds(shape: ModelShape) -> list[int]:
    first: dict[tuple[bool, int | None, bool], int] = {}
    kinds = ((shape.has_experts(at), shape.window_of(at), shape.farskips(at)) for at in range(shape.layers))
    return [first.setdefault(kind, at) for at, kind in enumerate(kinds)]


@lru_cache(maxsize=2048)
def _contents(shape: ModelShape, seq_len: int, layout: Layout, even: bool) -> tuple[list[Contents], list[Contents]]:
    count, kinds = layout.stages, _layer_kinds(shape)
    runs = [even_split(shape.layers, count, at) for at in range(count)] if even else stage_layers(shape, count, seq_len)
    stages = [kinds[run.start : run.stop] for run in runs]
    stages[0] = [EMBEDDING, *stages[0]]
    stages[-1] = [*stages[-1], HEAD]
    ranks = [[kind for stage in layout.stages_of(rank) for kind in stages[stage]] for rank in range(layout.pp)]
    return [tuple(Counter(each).items()) for each in stages], [tuple(Counter(each).items()) for each in ranks]


def _seconds(contents: Contents, units: dict[int, UnitCost]) -> StageSeconds:
    forward = input_grad = weight_grad = 0.0
    for kind, count in contents:
        seconds = units[kind].seconds
        forward += count * seconds.forward
        input_grad += count * seconds.input_grad
        weight_grad += count * seconds.weight_grad
    return StageSeconds(forward, input_grad, weight_grad)


def _rank_cost(contents: Contents, units: dict[int, UnitCost], seconds: StageSeconds, tied: bool) -> RankCost:
    dense = experts = number = 0
    saved = 0.0
    for kind, count in contents:
        dense += count * units[kind].dense_parameters
        experts += count * units[kind].expert_parameters
        saved += count * units[kind].saved_bytes
        number += count
    if tied and contents[0][0] == EMBEDDING and contents[-1][0] == HEAD:
        dense -= units[HEAD].dense_parameters
    first = [units[kind] for kind, _ in contents[: 2 if contents[0][0] == EMBEDDING else 1]]
    edge = min(1.0, sum(unit.dense_parameters + unit.expert_parameters for unit in first) / (dense + experts))
    backward = seconds.input_grad + seconds.weight_grad
    return RankCost(seconds.forward, backward, dense, experts, saved, number, edge, contents)
