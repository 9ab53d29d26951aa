"""Estimates how long a training step takes, where the time goes, and which link is the bottleneck."""

import math
from collections import defaultdict
from dataclasses import dataclass
from functools import lru_cache

from phalanx.plan.cluster.hardware import Hardware
from phalanx.plan.memory.sizes import ELEMENT_BYTES, element_bytes
from phalanx.plan.time.constants import Constants, fitted
from phalanx.plan.time.cost_counter import MicroBatchSetup
from phalanx.plan.time.data_costs import DataCosts, data_costs
from phalanx.plan.time.moe_costs import limiting_expert_tier
from phalanx.plan.time.network import Send, Tier, collective_group, send
from phalanx.plan.time.schedules import finish_times, forward_only_length
from phalanx.plan.time.stage_costs import HEAD, RankCost, stage_costs
from phalanx.plan.time.traffic import routing_passes
from phalanx.plan.workload import PHALANX, Trainer, Workload
from phalanx.spec.layout.layout import Layout
from phalanx.spec.layout.rules import gradient_accumulation_steps, padded_length
from phalanx.spec.layout.stages import layer_multiplies
from phalanx.spec.model.farskip import residual_streams

BOTTLENECK_SHARE = 0.05
"""A link that takes less of the step than this is not called a bottleneck."""
ASLEEP_IN_EXCHANGE = 0.5
"""For this share of an exchange a CPU rank only waits, and another may have its core."""
_AXES = ("tp", "cp", "ep", "dp", "pp")
_TIER_NAMES = {"node": "the node's links", "rail": "the rails between nodes", "pod": "the links between pods"}


@dataclass(frozen=True)
class StepTime:
    """The predicted time of one training step."""

    seconds: float
    parts: dict[str, float]
    """Holds the busiest rank's step, largest part first. Of communication, only what compute does not hide is here."""
    bottleneck: str
    """Holds the axis and the link that cost most, or `compute` where none costs much."""


def step_time(
    workload: Workload,
    layout: Layout,
    micro_batch: int,
    hardware: Hardware,
    trainer: Trainer = PHALANX,
    constants: Constants | None = None,
) -> StepTime:
    return _Step(workload, layout, micro_batch, hardware, trainer, constants or fitted()).time()


def least_seconds(
    workload: Workload, layout: Layout, micro_batch: int, hardware: Hardware, trainer: Trainer = PHALANX
) -> float:
    """Returns a cheap lower bound on `step_time`, which is usually close. ZeRO stage, replicas and offload do not
    change it.
    """
    return _Step(workload, layout, micro_batch, hardware, trainer, fitted()).lower_bound()


@lru_cache(maxsize=64)
def model_flops(workload: Workload) -> float:
    """Returns a step's useful arithmetic, for MFU: no recomputation, no padding, and only the keys that
    a query sees.
    """
    shape = workload.shape
    layers = sum(layer_multiplies(shape, layer, workload.seq_len) for layer in range(shape.layers))
    return 6.0 * (layers + shape.vocab * shape.hidden) * workload.step_tokens


class _Step:
    """Puts one layout's micro-batches, pipeline schedule and data-parallel work together into a step."""

    def __init__(
        self,
        workload: Workload,
        layout: Layout,
        micro_batch: int,
        hardware: Hardware,
        trainer: Trainer,
        constants: Constants,
    ) -> None:
        self.workload, self.layout, self.hardware = workload, layout, hardware
        self.trainer, self.constants = trainer, constants
        self.setup = MicroBatchSetup(
            workload=workload,
            micro_batch=micro_batch,
            tp=layout.tp,
            cp=layout.cp,
            ep=layout.ep,
            recompute=layout.recompute,
            one_node=layout.ranks <= hardware.devices_per_node,
            # A lone CPU rank takes all the cores.
            threads=hardware.devices_per_node if hardware.on_cpu and layout.ranks == 1 else 1,
            hardware=hardware,
            trainer=trainer,
            constants=constants,
        )
        self.costs = stage_costs(self.setup, layout.pp, layout.schedule, layout.stages_per_rank)
        if trainer.torch_pipelining or layout.stages_per_rank > 1:
            self.num_micro_batches = gradient_accumulation_steps(layout, workload.global_batch, micro_batch)
        else:  # Megatron's 1F1B runs any number of micro-batches, and needs no empty ones.
            self.num_micro_batches = -(-workload.global_batch // (micro_batch * layout.dp))
        self.routing_passes = routing_passes(workload, layout, self.num_micro_batches, trainer)

    def lower_bound(self) -> float:
        pipeline = max(each.fixed + self.num_micro_batches * each.per_micro_batch for each in self.costs.lower_bounds)
        return (pipeline + self._routing_seconds()) * (1 + self._straggler_share())

    def time(self) -> StepTime:
        layout, hardware, ranks = self.layout, self.hardware, self.costs.ranks
        distinct = {
            rank: data_costs(self.setup, layout, rank, self.num_micro_batches, self.routing_passes)
            for rank in set(ranks)
        }
        data = [distinct[rank] for rank in ranks]
        busiest = max(ranks, key=lambda rank: rank.forward + rank.backward)
        busy_seconds = self.num_micro_batches * (busiest.forward + busiest.backward)

        parts = self._micro_batch_parts(busiest)
        finish = [busy_seconds]
        if layout.pp > 1:
            send_seconds = self._activation_send().seconds
            finish = finish_times(layout, self.num_micro_batches, self.costs.stages, send_seconds)
            parts |= self._pipeline_parts(max(0.0, max(finish) - busy_seconds), send_seconds)
        parts |= self._data_parallel_parts(data, finish)
        parts["routing"] = self._routing_seconds()
        undisturbed = sum(parts.values())
        parts["stragglers"] = undisturbed * self._straggler_share()
        if hardware.on_cpu and layout.ranks > hardware.devices_per_node and hardware.rail_link is None:
            parts["shared cores"] = self._wait_for_cores(undisturbed, parts, data)

        parts = {part: parts[part] for part in sorted(parts, key=lambda part: -parts[part]) if parts[part] > 0}
        seconds = sum(parts.values())
        return StepTime(seconds, parts, self._bottleneck(parts, seconds, data))

    def _micro_batch_parts(self, rank: RankCost) -> dict[str, float]:
        layout, count = self.layout, self.num_micro_batches
        seq_len = padded_length(self.workload.seq_len, layout.tp, layout.cp)
        useful_share = self.workload.step_tokens / (count * self.setup.micro_batch * layout.dp * seq_len)
        parts: dict[str, float] = defaultdict(float)
        for kind, units in rank.unit_counts:
            for part, seconds in self.costs.units[kind].parts.items():
                parts[part] += count * units * seconds * useful_share
        parts["padding"] = count * (rank.forward + rank.backward) * (1 - useful_share)
        return parts

    def _pipeline_parts(self, idle_seconds: float, send_seconds: float) -> dict[str, float]:
        """Divides the busiest rank's idle time into waiting for messages, and the bubble."""
        layout = self.layout
        # The sends that fill and drain the pipeline are always exposed. 1F1B exposes them again for every `pp`
        # micro-batches.
        round_trips = self.num_micro_batches / layout.pp if layout.schedule == "1f1b" else 1
        sending = min(idle_seconds, 2 * send_seconds * (layout.pp - 1) * round_trips)
        return {"pp": sending + self._tied_embedding_seconds(), "bubble": idle_seconds - sending}

    def _data_parallel_parts(self, data: list[DataCosts], finish: list[float]) -> dict[str, float]:
        """Returns the seconds of copies, data-parallel communication, the optimizer and offloading. `data` has each
        pipeline rank's costs, and `finish` the time at which its last backward pass ends.
        """
        if self.layout.pp > 1 and self.trainer.torch_pipelining and self.layout.schedule in ("gpipe", "1f1b"):
            # In these a stage starts to gather its weights only when its first input arrives.
            gathers = sum(each.gathers for each in data)
        else:
            gathers = max(each.gathers for each in data)
        last_reduction_ends = max(end + each.reductions for end, each in zip(finish, data, strict=True))
        exposed = gathers + last_reduction_ends - max(finish)
        copies = exposed
        if any(each.communicates for each in data):
            copies = min(exposed, max(each.copies for each in data))
        return {
            "copies": copies,
            "dp": exposed - copies,
            "optimizer": max(each.optimizer for each in data),
            "offload": max(each.offload for each in data),
        }

    def _activation_send(self) -> Send:
        """Returns the message from one pipeline stage to the next."""
        workload, layout = self.workload, self.layout
        seq_len = padded_length(workload.seq_len, layout.tp, layout.cp)
        tokens = self.setup.micro_batch * seq_len // (layout.tp * layout.cp)
        size = tokens * workload.shape.hidden * ELEMENT_BYTES[workload.precision]
        if workload.shape.farskip_layers:
            size *= max(residual_streams(workload.shape, layout.stages, workload.seq_len))
        return send(size, layout.stage_ranks, layout.ranks, self.hardware, self.constants)

    def _tied_embedding_seconds(self) -> float:
        """Returns the seconds in which the two ends of a pipeline swap their gradients of a tied embedding. In
        DualPipeV they are one rank.
        """
        layout = self.layout
        if not self.workload.shape.tied or layout.schedule == "dualpipe":
            return 0.0
        element = element_bytes(self.workload, self.trainer)
        size = self.costs.units[HEAD].dense_parameters
        size *= element.compute if self.trainer.half_gradients else element.master
        if self.trainer.sharding == "fsdp":
            size //= layout.dense_shards
        return send(size, layout.stage_ranks, layout.ranks, self.hardware, self.constants).seconds

    def _routing_seconds(self) -> float:
        """Returns the seconds of the forward passes for a global auxiliary loss, which stop before the head."""
        if not self.routing_passes:
            return 0.0
        head = self.costs.units[HEAD].seconds.forward
        slowest = max(rank.forward - head if rank.has_head else rank.forward for rank in self.costs.ranks)
        return slowest * forward_only_length(self.layout, self.routing_passes)

    def _straggler_share(self) -> float:
        """Returns the share by which stragglers lengthen a step. A pipeline's queues absorb a slow moment, so only the
        nodes within a stage count.
        """
        nodes = self.layout.ranks / self.layout.pp / self.hardware.devices_per_node
        return self.constants.stragglers * math.log2(nodes) if nodes > 1 and self.hardware.rail_link else 0.0

    def _wait_for_cores(self, undisturbed: float, parts: dict[str, float], data: list[DataCosts]) -> float:
        """Returns what a step gains in length where there are more CPU ranks than cores.

        The ranks of a stage always compete for the cores, while a stage that waits leaves its share to the others.
        """
        all_stages = sum(
            self.num_micro_batches * (rank.forward + rank.backward) + self.routing_passes * rank.forward
            for rank in self.costs.ranks
        )
        all_stages += sum(each.gathers + each.reductions + each.optimizer for each in data)
        stage_ranks, cores = self.layout.stage_ranks, self.hardware.devices_per_node
        shared = max(undisturbed * max(1.0, stage_ranks / cores), all_stages * stage_ranks / cores)
        asleep_share = ASLEEP_IN_EXCHANGE * sum(parts.get(axis, 0.0) for axis in _AXES) / undisturbed
        return shared * (1 - asleep_share) - undisturbed

    def _bottleneck(self, parts: dict[str, float], seconds: float, data: list[DataCosts]) -> str:
        axis = max((*_AXES, "offload"), key=lambda axis: parts.get(axis, 0.0))
        if parts.get(axis, 0.0) < BOTTLENECK_SHARE * seconds:
            return "compute"
        if axis == "offload":
            return "offload over the link to the host"
        # With one data-parallel rank, ZeRO still shards over context ranks, and experts over tensor ranks.
        name = "ZeRO" if axis == "dp" and self.layout.dp == 1 else axis
        return f"{name} over {_TIER_NAMES[self._limiting_tier(axis, data)]}"

    def _limiting_tier(self, axis: str, data: list[DataCosts]) -> Tier:
        """Returns the network tier that limits an axis. A ring pools its node's rails and an all-to-all cannot, so the
        tier depends on the axis's collective.
        """
        layout, experts = self.layout, self.workload.shape.experts
        if axis == "dp":
            return max(data, key=lambda each: each.gathers + each.reductions).tier
        if axis == "pp":
            return self._activation_send().tier
        if axis == "ep" and experts:
            return limiting_expert_tier(self.setup, experts)
        if axis == "tp":
            return collective_group(layout.tp, 1, layout.ranks, self.hardware, self.constants).ring_tier
        context = collective_group(layout.cp, layout.tp, layout.ranks, self.hardware, self.constants)
        return context.ring_tier if self.trainer.context == "gather" else context.all_to_all_tier
