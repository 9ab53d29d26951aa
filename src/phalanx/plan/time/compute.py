"""What one micro-batch costs in each part of the model, on the busiest rank: kernels, and the collectives between them.

Elementwise work is counted in elements read plus elements written, and the host's work in operators launched.
"""

import math
from collections import defaultdict
from functools import lru_cache
from typing import NamedTuple

from phalanx.plan.cluster.hardware import Hardware
from phalanx.plan.time.constants import Constants
from phalanx.plan.time.expert_routes import SLOT_BYTES, gathered_elements, held_experts, legs, node_ranks
from phalanx.plan.time.kernels import AttentionCall, kernels
from phalanx.plan.time.network import CollectiveGroup, group
from phalanx.plan.time.schedules import StageSeconds
from phalanx.plan.workload import Trainer, Workload
from phalanx.spec.layout.layout import Layout
from phalanx.spec.layout.rules import padded_length
from phalanx.spec.layout.sharding import FusedParameter, layer_units, tensor_ranges
from phalanx.spec.model.attention import (
    CPU_TILES_UP_TO,
    AttentionKernel,
    attention_tiles,
    candidates,
    gains_from_cpu_tiles,
)
from phalanx.spec.model.loss import loss_chunk_tokens
from phalanx.spec.model.shape import ModelShape, MoeShape

EXPERT_LOAD_SPREAD = 0.3
"""An assumed standard deviation of the experts' loads over their mean, for a router under a balance loss."""
SHARDING_OPS = (15, 25)
"""The host's work in FSDP's hooks for one unit, forward and backward."""
FUSED_ON_CPU = 1.6
"""A core's fused kernels are bound by their arithmetic, and take this much longer than their passes over memory."""


class Setting(NamedTuple):
    """All that a micro-batch's cost depends on. Many layouts share one."""

    workload: Workload
    micro_batch: int
    tp: int
    cp: int
    ep: int
    recompute: str
    one_node: bool
    threads: int
    hardware: Hardware
    trainer: Trainer
    constants: Constants


class UnitCost(NamedTuple):
    seconds: StageSeconds
    parts: dict[str, float]
    dense_parameters: int
    expert_parameters: int
    saved_bytes: float
    """Roughly what the forward pass keeps for the backward."""


class CostCounter:
    """Adds up a unit's forward and backward passes."""

    def __init__(self, setting: Setting) -> None:
        workload, tp, cp = setting.workload, setting.tp, setting.cp
        self.setting, self.shape, self.trainer = setting, workload.shape, setting.trainer
        self.kernels = kernels(setting.hardware, workload.precision, setting.threads, setting.constants)
        self.length = padded_length(workload.seq_len, tp, cp)
        self.tokens = setting.micro_batch * self.length // cp
        self.own_tokens = self.tokens // tp if self.trainer.sequence_parallel else self.tokens
        self.fused = workload.compiled or self.trainer.fused_kernels
        self.tp, self.cp, self.ep = self.group(tp, 1), self.group(cp, tp), self.group(setting.ep, 1)
        self.forward: dict[str, float] = defaultdict(float)
        self.backward: dict[str, float] = defaultdict(float)
        self.weight_grad = self.cheap_to_redo = self.never_redone = self.saved = 0.0
        self.forward_ops, self.backward_ops = SHARDING_OPS if self.trainer.sharding == "fsdp" else (0, 0)

    def group(self, size: int, stride: int) -> CollectiveGroup:
        setting = self.setting
        return group(size, stride, 1 if setting.one_node else 2**62, setting.hardware, setting.constants)

    def add(self, part: str, forward: float, backward: float, ops: int = 1) -> None:
        self.forward[part] += forward
        self.backward[part] += backward
        self.forward_ops += ops
        self.backward_ops += ops

    def linear(self, rows: float, inner: int, columns: int, count: int = 1, slowdown: float = 1.0) -> None:
        forward, input_grad, weight_grad = self.kernels.linear(rows, inner, columns, count)
        self.add("matmul", forward * slowdown, (input_grad + weight_grad) * slowdown, ops=2)
        self.backward_ops += 2
        self.weight_grad += weight_grad * slowdown
        self.saved += count * rows * (inner + columns)

    def elementwise(self, elements: float, fused: tuple[float, float], eager: tuple[float, float], ops: int) -> None:
        """`fused` and `eager` are the passes over the elements, forward and backward. `ops` is the eager count."""
        forward, backward = fused if self.fused else eager
        seconds = self.kernels.passes(elements) * (FUSED_ON_CPU if self.fused and self.kernels.on_cpu else 1)
        self.add("elementwise", forward * seconds, backward * seconds, 1 if self.setting.workload.compiled else ops)

    def redoable(self, elements: float, fused: tuple[float, float], eager: tuple[float, float], ops: int) -> None:
        self.elementwise(elements, fused, eager, ops)
        if self.trainer.selective == "elementwise":
            self.cheap_to_redo += self.kernels.passes(elements) * (fused if self.fused else eager)[0]

    def norm(self, elements: float) -> None:
        # A CPU has no fused RMS norm: it squares, sums and scales in turn.
        on_cpu = self.kernels.on_cpu
        self.redoable(elements, (2, 3), (7, 22) if on_cpu else (2, 5), 6 if on_cpu else 2)

    def tensor_collective(self, forward: int, backward: int) -> None:
        if self.tp.size > 1:
            seconds = self.tp.gather(self.tokens * self.shape.hidden * self.kernels.element)
            # Without sequence parallelism a gather and a scatter are one all-reduce, in place.
            ops = forward * (3 if self.trainer.sequence_parallel else 1)
            self.add("tp", forward * seconds, backward * seconds, ops)

    def accumulate(self, parameters: int) -> None:
        """Adds a micro-batch's weight gradients to the step's."""
        element = self.kernels.element
        summed = 8 if self.setting.workload.exact else element if self.trainer.half_gradients else max(4, element)
        moved = 2 * summed - element if self.trainer.placeholder_gradients else element + 2 * summed
        moved += 3 * element * self.setting.workload.exact
        seconds = parameters * moved / self.kernels.bandwidth
        self.backward["elementwise"] += seconds
        self.weight_grad += seconds

    def cost(self, dense: int, experts: int = 0, recompute: str = "none") -> UnitCost:
        self.accumulate(dense + experts)
        parts = {part: self.forward[part] + self.backward[part] for part in self.backward}
        forward, backward = sum(self.forward.values()), sum(self.backward.values())
        again, ops_again = 0.0, 0
        touched = (self.saved + 2 * (dense + experts)) * self.kernels.element
        if recompute == "full":
            again, ops_again = forward - self.never_redone, self.forward_ops
            self.saved = self.own_tokens * self.shape.hidden
        elif recompute == "selective":
            again, ops_again = self.cheap_to_redo, self.forward_ops // 2
            self.saved /= 2
        waits = (
            self._host_wait(forward, self.kernels.operators(self.forward_ops, touched)),
            self._host_wait(backward + again, self.kernels.operators(self.backward_ops + ops_again, touched)),
        )
        parts.update(recompute=again, launch=sum(waits))
        seconds = StageSeconds(forward + waits[0], backward + again + waits[1] - self.weight_grad, self.weight_grad)
        return UnitCost(seconds, parts, dense, experts, self.saved * self.kernels.element)

    def _host_wait(self, device: float, host: float) -> float:
        """A GPU waits only if the host falls behind, and the change from one regime to the other is gradual."""
        return host if self.kernels.on_cpu else (device**4 + host**4) ** 0.25 - device


def busiest_expert_rank(experts: MoeShape, ep: int, rows: float, balanced: bool = False) -> float:
    """The load of the busiest rank over the mean load of `rows`: the expected largest of `ep` sums of experts."""
    held, uneven = (experts.count / ep, 0.0) if balanced else (-(-experts.count // ep), EXPERT_LOAD_SPREAD)
    spread = math.sqrt((uneven**2 / held + 1 / rows) * (1 - 1 / ep))
    return min(ep, held * ep / experts.count * (1 + spread * math.sqrt(1.4 * math.log(ep))))


def embedding_cost(setting: Setting) -> UnitCost:
    counter, shape = CostCounter(setting), setting.workload.shape
    parameters = -(-shape.vocab // setting.tp) * shape.hidden
    counter.elementwise(counter.tokens * shape.hidden, (2, 3), (2, 3), 4)
    counter.add("elementwise", 0, counter.kernels.passes(parameters))
    counter.tensor_collective(1, 1)
    return counter.cost(parameters)


def head_cost(setting: Setting) -> UnitCost:
    """The chunked loss makes its gradients in the forward pass. Here they count as the backward, which follows it."""
    counter, shape, trainer = CostCounter(setting), setting.workload.shape, setting.trainer
    vocab, chunks = -(-shape.vocab // setting.tp), 1
    if trainer.loss == "chunked":
        chunks = -(-counter.tokens // loss_chunk_tokens(shape, setting.tp, counter.tokens, setting.hardware.on_cpu))
    counter.norm(counter.own_tokens * shape.hidden)
    counter.tensor_collective(1, 1)
    counter.linear(counter.tokens / chunks, shape.hidden, vocab, slowdown=chunks)
    # Unfused, the logits are copied to fp32 and pass through several kernels there.
    wide = max(1, 4 // counter.kernels.element)
    eager = (2 + 6 * wide, 2 + 8 * wide)
    passes = {"chunked": (1, 2) if setting.workload.compiled else eager, "fused": (3, 3), "plain": eager}[trainer.loss]
    counter.elementwise(counter.tokens * vocab, passes, passes, 1)
    counter.forward_ops += chunks * (15 if setting.workload.compiled else 30)
    if trainer.loss == "chunked":
        counter.add("elementwise", 0, counter.kernels.passes(vocab * shape.hidden * (2 * wide * chunks + 3)))
        counter.add("tp", chunks * counter.tp.latency, 0, ops=0)
    counter.weight_grad = 0.0
    return counter.cost(vocab * shape.hidden)


def layer_cost(setting: Setting, layer: int) -> UnitCost:
    counter, shape, trainer = CostCounter(setting), setting.workload.shape, setting.trainer
    fused_parameters = _fused_parameters(shape, setting.tp, layer)
    for fused_parameter in fused_parameters:
        if len(fused_parameter.shape) == 2:
            columns, inner = fused_parameter.shape
            counter.linear(
                counter.tokens if fused_parameter.parts[0].parameter.split else counter.own_tokens, inner, columns
            )
    hidden = counter.own_tokens * shape.hidden
    for _ in range(2):
        for _ in range(1 + shape.output_norms):
            counter.norm(hidden)
        counter.elementwise(hidden, (2, 2), (3, 3), 1)
        if trainer.dropout:
            counter.elementwise(hidden, (1.5, 3.5), (2.5, 3.5), 2)
    _attention(counter, layer)

    experts = shape.experts if shape.has_experts(layer) else None
    width = -(-(experts.shared_width if experts else shape.mlp_width) // setting.tp)
    if width:
        _activation(counter, counter.tokens * width)
    # Attention and a dense MLP each gather their tokens and scatter their sums.
    regions = 1 + bool(width)
    gathers_again = trainer.sequence_parallel and trainer.keeps_gathered_tokens and setting.recompute == "selective"
    counter.tensor_collective(2 * regions, (2 + gathers_again) * regions)
    if trainer.sharding == "fsdp" and not (setting.workload.compiled or experts or shape.output_norms):
        # PyTorch's recomputation stops at the last saved tensor, before the MLP's last matmul. A compiled block cannot.
        counter.never_redone = (
            counter.kernels.linear(counter.tokens, width, shape.hidden)[0] + counter.forward.get("tp", 0) / 4
        )
    expert_parameters = _experts(counter, experts, shape.farskips(layer)) if experts else 0
    return counter.cost(
        sum(fused_parameter.size for fused_parameter in fused_parameters), expert_parameters, setting.recompute
    )


@lru_cache(maxsize=1024)
def _fused_parameters(shape: ModelShape, tp: int, layer: int) -> tuple[FusedParameter, ...]:
    """The first tensor rank's, which is never smaller than another's."""
    layout = Layout(tp=tp, ep=shape.experts.count if shape.experts else 1)
    return layer_units(shape, layout, Layout().coordinates(0), layer)[0].fused_parameters


def _activation(counter: CostCounter, elements: float) -> None:
    if counter.shape.gated_mlp:
        counter.redoable(elements, (3, 5), (5, 13), 3)
    else:
        counter.redoable(elements, (2, 3), (2, 3), 1)


def _attention(counter: CostCounter, layer: int) -> None:
    shape, setting, trainer, element = counter.shape, counter.setting, counter.trainer, counter.kernels.element
    heads = -(-shape.heads // setting.tp) if shape.kv_heads < setting.tp else 0
    ranges = tensor_ranges(shape, setting.tp, 0)
    heads, kv_heads = max(heads, len(ranges["heads"])), len(ranges["kv_heads"])
    queries, keys = (counter.tokens * count * shape.head_dim for count in (heads, kv_heads))
    values = counter.tokens * kv_heads * shape.value_dim
    if not shape.learned_positions:
        counter.elementwise(queries + keys, (2, 2), (9, 13), 16)
    if shape.qk_norm:
        counter.elementwise(queries + keys, (0, 1), (7, 22) if counter.kernels.on_cpu else (2, 5), 8)
    # Heads are split from one matrix and their gradients joined again.
    counter.elementwise(queries + keys + values, (0.5, 2), (0.5, 2), 8)

    if trainer.flash_attention:
        window = min(shape.window_of(layer) or counter.length, counter.length)
        seen = window * (1 - window / (2 * counter.length))
        if counter.kernels.on_cpu and (tiles := _cpu_tiles(counter, window)):
            # Each tile's gradient for the keys and values is padded to their whole size, and added.
            counter.elementwise(tiles * (keys + values) * setting.cp, (0, 2), (0, 4), 4 * tiles)
            if counter.length <= CPU_TILES_UP_TO:
                # The kernel that `doctor` times visits every key of so short a sequence, and tiles do not.
                seen *= (1 + 1 / (tiles * setting.cp)) / 2
        workload, kernels = setting.workload, _attention_kernels(counter, window)
        call = AttentionCall(
            counter.tokens * heads,
            seen,
            shape.head_dim,
            shape.value_dim,
            counter.length,
            kernels,
            workload.deterministic,
        )
        forward, backward = counter.kernels.attention(call, trainer.attention_kernel)
    else:
        count, rows = setting.micro_batch * heads, counter.length // setting.cp
        products = [counter.kernels.linear(rows, *sizes, count) for sizes in _score_shapes(shape, counter.length)]
        scores = counter.kernels.passes(count * rows * counter.length)
        forward = sum(each[0] for each in products) + scores * (1.5 + 2.5 * trainer.dropout)
        backward = sum(each[1] + each[2] for each in products) + scores * (3 + 2.5 * trainer.dropout)
    counter.add("attention", forward, backward, ops=3 if trainer.flash_attention else 8)
    if trainer.selective == "attention":
        counter.cheap_to_redo += forward

    if setting.cp > 1:
        if trainer.context == "gather":
            whole = (keys + values) * setting.cp
            seconds = counter.cp.gather(whole * element) + counter.kernels.passes(2 * whole)
        else:
            own = 2 * queries + keys + values
            seconds = counter.cp.all_to_all(own * element) + counter.kernels.passes(4 * own)
        counter.add("cp", seconds, seconds, ops=20 if counter.kernels.on_cpu else 10)


def _attention_kernels(counter: CostCounter, window: int) -> list[AttentionKernel]:
    workload = counter.setting.workload
    if workload.attention is None:
        return []
    if workload.document_mask or counter.setting.cp > 1 or window < counter.length:
        return ["flex"]
    return candidates(counter.length, workload.exact) if workload.attention == "auto" else [workload.attention]


def _cpu_tiles(counter: CostCounter, window: int) -> int:
    """Into how many pieces a CPU rank cuts its queries. 0 where the plain causal kernel serves."""
    length, cp = counter.length, counter.setting.cp
    if cp > 1:
        return 2 * len(attention_tiles((range(length // (2 * cp)),), None))
    masked = window < length or counter.setting.workload.document_mask or gains_from_cpu_tiles(length)
    return len(attention_tiles((range(length),), None)) if masked else 0


def _score_shapes(shape: ModelShape, length: int) -> list[tuple[int, int]]:
    return [(shape.head_dim, length), (length, shape.value_dim)]


def _experts(counter: CostCounter, experts: MoeShape, rewired: bool) -> int:
    """Returns the parameters of this rank's experts."""
    setting, hidden = counter.setting, counter.shape.hidden
    held, rows = held_experts(setting.workload, experts, setting.ep), counter.own_tokens * experts.top_k
    windows = _farskip_windows(counter) if rewired else (0.0, 0.0)
    counter.elementwise(counter.own_tokens * experts.count, (8, 8), (14, 14), 20)
    # Rows are copied out to their experts, and back to be weighted and summed.
    counter.elementwise(rows * hidden, (3, 6), (7, 12), 20)
    if setting.ep > 1:
        _trips(counter, experts, *windows)
        counter.never_redone += counter.forward["ep"] * rewired

    before = sum(counter.forward.values()), sum(counter.backward.values())
    slowdown = 1.0 if counter.kernels.matmuls else 1 / setting.constants.grouped
    for inner, columns in ((hidden, 2 * experts.width), (experts.width, hidden)):
        counter.linear(rows / held, inner, columns, held, slowdown)
    if counter.kernels.on_cpu:
        counter.forward_ops += 4 * held
        counter.backward_ops += 8 * held
    if setting.ep > 1:
        # What lies between the two all-to-alls is never compiled.
        counter.fused = counter.trainer.fused_kernels
        counter.elementwise(rows * hidden, (4, 4), (4, 4), 4)
    _activation(counter, rows * experts.width)

    gathered = gathered_elements(setting.workload, experts, setting.ep)
    excess = 0.0 if counter.trainer.even_routing else busiest_expert_rank(experts, setting.ep, rows, gathered > 0) - 1
    forward = sum(counter.forward.values()) - before[0] + counter.forward["ep"]
    backward = sum(counter.backward.values()) - before[1] + counter.backward["ep"]
    counter.add("imbalance", excess * forward, excess * backward, ops=0)
    if gathered:
        seconds = counter.ep.all_to_all(gathered * counter.kernels.element) + counter.kernels.passes(4 * gathered)
        counter.add("ep", seconds, seconds, ops=10)
    return 3 * -(-experts.count // setting.ep) * hidden * experts.width


def _trips(counter: CostCounter, experts: MoeShape, beside_dispatch: float, beside_combine: float) -> None:
    """Dispatch and combine, less what the forward compute beside them hides. The backward pass has twice as much."""
    workload, ep, element = counter.setting.workload, counter.setting.ep, counter.kernels.element
    route, relayed = legs(workload, experts, ep), workload.dispatch != "plain"
    trip = planning = 0.0
    for leg in route:
        peers, rows = counter.group(leg.ranks, leg.stride), counter.own_tokens * leg.rows
        trip += peers.all_to_all(rows * workload.shape.hidden * element)
        planning += counter.ep.latency + relayed * peers.all_to_all(rows * experts.top_k * SLOT_BYTES)
        if relayed:
            trip += rows * experts.top_k * element / 2 / peers.exchange_bandwidth
            counter.elementwise(rows * workload.shape.hidden, (4, 4), (4, 4), 30)
    if relayed:  # Plain dispatch copies every row twice, and a relay only once, at its end.
        counter.elementwise(-counter.own_tokens * experts.top_k * workload.shape.hidden, (4, 4), (4, 4), 0)
    if workload.dispatch == "rail":
        # No congestion is modelled, so its waves cost their latency and save nothing.
        planning += counter.ep.latency
        trip += ep // node_ranks(workload, ep) * counter.ep.hop_latency

    def exposed(seconds: float, beside: float) -> float:
        return seconds - min(seconds, beside) * (1 - counter.setting.constants.overlap)

    forward = exposed(trip + planning, beside_dispatch) + exposed(trip, beside_combine)
    counter.add("ep", forward, exposed(trip, 2 * beside_dispatch) + exposed(trip, 2 * beside_combine), ops=40)


def _farskip_windows(counter: CostCounter) -> tuple[float, float]:
    """Attention's core and output run beside the dispatch; the other matmuls beside every combine but the last."""
    shape = counter.shape
    output = counter.kernels.linear(
        counter.tokens, -(-shape.heads // counter.setting.tp) * shape.value_dim, shape.hidden
    )[0]
    return counter.forward["attention"] + output, (counter.forward["matmul"] - output) * (1 - 1 / shape.farskip_layers)
