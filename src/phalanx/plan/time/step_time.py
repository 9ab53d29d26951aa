"""How long a training step takes, where the time goes, and which link is the wall."""

import math
from collections import defaultdict
from dataclasses import dataclass
from functools import lru_cache

from phalanx.plan.cluster.hardware import Hardware
from phalanx.plan.time.compute import Setting
from phalanx.plan.time.constants import Constants, fitted
from phalanx.plan.time.data_costs import data_costs
from phalanx.plan.time.kernels import ELEMENT_BYTES
from phalanx.plan.time.network import group, send
from phalanx.plan.time.schedules import finish_times, lockstep_turns
from phalanx.plan.time.stage_costs import HEAD, RankCost, StageCosts, stage_costs
from phalanx.plan.time.traffic import routing_rounds
from phalanx.plan.workload import PHALANX, Trainer, Workload
from phalanx.spec.layout.layout import Layout
from phalanx.spec.layout.rules import gradient_accumulation_steps, padded_length
from phalanx.spec.layout.stages import layer_multiplies
from phalanx.spec.model.farskip import residual_streams

WALL_SHARE = 0.05
"""A link that takes less of the step than this is no wall."""
ASLEEP_IN_EXCHANGE = 0.5
"""For this share of an exchange a CPU rank only waits, and another may have its core."""
_TIERS = {"node": "the node's links", "rail": "the rails between nodes", "pod": "the links between pods"}


@dataclass(frozen=True)
class StepTime:
    seconds: float
    parts: dict[str, float]
    """The busiest rank's step, largest part first. Of communication, only what compute does not hide is here."""
    wall: str
    """The axis and the link that cost most, or `compute` where none costs much."""


@lru_cache(maxsize=64)
def model_flops(workload: Workload) -> float:
    """A step's useful arithmetic: no recomputation, no padding, and only the keys that a query sees."""
    shape = workload.shape
    layers = sum(layer_multiplies(shape, layer, workload.seq_len) for layer in range(shape.layers))
    return 6.0 * (layers + shape.vocab * shape.hidden) * workload.step_tokens


def least_seconds(
    workload: Workload, layout: Layout, micro_batch: int, hardware: Hardware, trainer: Trainer = PHALANX
) -> float:
    """Never more than `step_time`, and usually close. ZeRO stage, replicas and offload do not change it."""
    setting = _setting(workload, layout, micro_batch, hardware, trainer, fitted())
    costs = stage_costs(setting, layout.pp, layout.schedule, layout.stages_per_rank)
    rounds = _rounds(setting, layout)
    least = max(fixed + rounds * each for fixed, each in costs.floor) + _routing_seconds(setting, layout, costs, rounds)
    return least * (1 + _straggling(layout, hardware, setting.constants))


def step_time(
    workload: Workload,
    layout: Layout,
    micro_batch: int,
    hardware: Hardware,
    trainer: Trainer = PHALANX,
    constants: Constants | None = None,
) -> StepTime:
    setting = _setting(workload, layout, micro_batch, hardware, trainer, constants or fitted())
    costs = stage_costs(setting, layout.pp, layout.schedule, layout.stages_per_rank)
    rounds = _rounds(setting, layout)
    trips = routing_rounds(setting.workload, layout, rounds, setting.trainer)
    by_rank = {rank: data_costs(setting, layout, rank, rounds, trips) for rank in set(costs.ranks)}
    data = [by_rank[rank] for rank in costs.ranks]
    busiest = max(costs.ranks, key=lambda rank: rank.forward + rank.backward)
    parts = _micro_batch_parts(setting, layout, costs, busiest, rounds)
    tiers = _tiers(setting, layout) | {"dp": data[0].tier}
    busy = rounds * (busiest.forward + busiest.backward)

    finish, before = [busy], max(each.before for each in data)
    if layout.pp > 1:
        hop, tiers["pp"] = _hop(setting, layout)
        finish = finish_times(layout, rounds, costs.stages, hop)
        idle = max(0.0, max(finish) - busy)
        # The sends that fill and drain the pipeline always count. In 1F1B so does each micro-batch's round trip.
        parts["pp"] = min(idle, 2 * hop * (layout.pp - 1) * (rounds / layout.pp if layout.schedule == "1f1b" else 1))
        parts["bubble"] = idle - parts["pp"]
        parts["pp"] += _tied_sum(setting, layout, costs)
        if trainer.torch_pipelining and layout.schedule in ("gpipe", "1f1b"):
            # There a stage starts to gather its weights only when its first input arrives.
            before = sum(each.before for each in data)
    sharding = before + max(end + each.after for end, each in zip(finish, data, strict=True)) - max(finish)
    parts["copies"] = min(sharding, max(each.copies for each in data)) if any(each.sends for each in data) else sharding
    parts["dp"] = sharding - parts["copies"]
    parts["optimizer"] = max(each.optimizer for each in data)
    parts["offload"] = max(each.offload for each in data)
    parts["routing"] = _routing_seconds(setting, layout, costs, rounds)

    alone = sum(parts.values())
    parts["stragglers"] = alone * _straggling(layout, hardware, setting.constants)
    if hardware.on_cpu and layout.ranks > hardware.devices_per_node and hardware.rail_link is None:
        own_work = sum(rounds * (rank.forward + rank.backward) + trips * rank.forward for rank in costs.ranks)
        own_work += sum(each.before + each.after + each.optimizer for each in data)
        asleep = ASLEEP_IN_EXCHANGE * sum(parts.get(axis, 0.0) for axis in tiers) / alone
        shared = _on_shared_cores(alone, own_work, layout, hardware.devices_per_node)
        parts["shared cores"] = shared * (1 - asleep) - alone

    kept = {part: parts[part] for part in sorted(parts, key=lambda part: -parts[part]) if parts[part] > 0}
    seconds = sum(kept.values())
    axis = max([*tiers, "offload"], key=lambda axis: kept.get(axis, 0.0))
    # With one data rank, ZeRO still shards over context ranks, and experts over tensor ranks.
    name = "ZeRO" if axis == "dp" and layout.dp == 1 else axis
    wall = "offload over the link to the host" if axis == "offload" else f"{name} over {_TIERS[tiers[axis]]}"
    return StepTime(seconds, kept, wall if kept.get(axis, 0.0) >= WALL_SHARE * seconds else "compute")


def _setting(
    workload: Workload, layout: Layout, micro_batch: int, hardware: Hardware, trainer: Trainer, constants: Constants
) -> Setting:
    ranks, per_node = layout.ranks, hardware.devices_per_node
    threads = per_node if hardware.on_cpu and ranks == 1 else 1
    axes = layout.tp, layout.cp, layout.ep
    return Setting(
        workload, micro_batch, *axes, layout.recompute, ranks <= per_node, threads, hardware, trainer, constants
    )


def _rounds(setting: Setting, layout: Layout) -> int:
    if setting.trainer.torch_pipelining or layout.stages_per_rank > 1:
        return gradient_accumulation_steps(layout, setting.workload.global_batch, setting.micro_batch)
    return -(-setting.workload.global_batch // (setting.micro_batch * layout.dp))


def _micro_batch_parts(
    setting: Setting, layout: Layout, costs: StageCosts, rank: RankCost, rounds: int
) -> dict[str, float]:
    workload = setting.workload
    slots = rounds * setting.micro_batch * layout.dp * padded_length(workload.seq_len, layout.tp, layout.cp)
    useful = workload.step_tokens / slots
    parts: dict[str, float] = defaultdict(float)
    for kind, count in rank.contents:
        for part, seconds in costs.units[kind].parts.items():
            parts[part] += rounds * count * seconds * useful
    parts["padding"] = rounds * (rank.forward + rank.backward) * (1 - useful)
    return parts


def _tiers(setting: Setting, layout: Layout) -> dict[str, str]:
    axes = {"tp": (layout.tp, 1), "cp": (layout.cp, layout.tp), "ep": (layout.ep, 1)}
    return {axis: group(*at, layout.ranks, setting.hardware, setting.constants).tier for axis, at in axes.items()}


def _hop(setting: Setting, layout: Layout) -> tuple[float, str]:
    workload = setting.workload
    tokens = setting.micro_batch * padded_length(workload.seq_len, layout.tp, layout.cp) // (layout.tp * layout.cp)
    size = tokens * workload.shape.hidden * ELEMENT_BYTES[workload.precision]
    if workload.shape.farskip_layers:
        size *= max(residual_streams(workload.shape, layout.stages, workload.seq_len))
    return send(size, layout.stage_ranks, layout.ranks, setting.hardware, setting.constants)


def _tied_sum(setting: Setting, layout: Layout, costs: StageCosts) -> float:
    """The two ends of a pipeline swap their gradients of a tied embedding."""
    if not setting.workload.shape.tied or layout.schedule == "dualpipe":
        return 0.0
    trainer, element = setting.trainer, ELEMENT_BYTES[setting.workload.precision]
    size = costs.units[HEAD].dense_parameters * (element if trainer.half_gradients else max(4, element))
    size //= layout.dense_shards if trainer.sharding == "fsdp" else 1
    return send(size, layout.stage_ranks, layout.ranks, setting.hardware, setting.constants)[0]


def _routing_seconds(setting: Setting, layout: Layout, costs: StageCosts, rounds: int) -> float:
    trips = routing_rounds(setting.workload, layout, rounds, setting.trainer)
    if not trips:
        return 0.0
    head = costs.units[HEAD].seconds.forward
    slowest = max(rank.forward - head * (rank.contents[-1][0] == HEAD) for rank in costs.ranks)
    return slowest * lockstep_turns(layout, trips)


def _straggling(layout: Layout, hardware: Hardware, constants: Constants) -> float:
    """A pipeline's queues absorb a slow moment, so only the nodes within a stage count."""
    nodes = layout.ranks / layout.pp / hardware.devices_per_node
    return constants.stragglers * math.log2(nodes) if nodes > 1 and hardware.rail_link else 0.0


def _on_shared_cores(alone: float, own_work: float, layout: Layout, cores: int) -> float:
    """The ranks of a stage always compete for the cores, while a stage that waits leaves its share to the others."""
    in_stage = layout.stage_ranks
    return max(alone * max(1.0, in_stage / cores), own_work * in_stage / cores)
