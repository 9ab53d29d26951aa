"""What one micro-batch costs in each part of the model, on the busiest rank: kernels, and the collectives between them.

Elementwise work is counted in elements read plus elements written, and the host's work in operators launched.
"""

import math
from collections import defaultdict
from functools import lru_cache
from typing import NamedTuple

from phalanx.plan.constants import Constants
from phalanx.plan.expert_routes import SLOT_BYTES, gathered_elements, held_experts, legs, node_ranks
from phalanx.plan.hardware import Hardware
from phalanx.plan.kernels import AttentionCall, kernels
from phalanx.plan.network import Group, group
from phalanx.plan.schedules import StageSeconds
from phalanx.plan.trainer import Trainer
from phalanx.plan.work import Work
from phalanx.spec.attention import AttentionKernel, candidates
from phalanx.spec.holdings import Holding, layer_units, tensor_ranges
from phalanx.spec.layout import Layout
from phalanx.spec.shape import Experts, ModelShape
from phalanx.spec.stages import CPU_TILES_UP_TO, attention_tiles, gains_from_cpu_tiles, loss_chunk_tokens, padded_length

EXPERT_LOAD_SPREAD = 0.3
"""An assumed standard deviation of the experts' loads over their mean, for a router under a balance loss."""
SHARDING_OPS = (15, 25)
"""The host's work in FSDP's hooks for one unit, forward and backward."""
FUSED_ON_CPU = 1.6
"""A core's fused kernels are bound by their arithmetic, and take this much longer than their passes over memory."""


class Setting(NamedTuple):
    """All that a micro-batch's cost depends on. Many layouts share one."""

    work: Work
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


class Tally:
    """Adds up a unit's forward and backward passes."""

    def __init__(self, setting: Setting) -> None:
        work, tp, cp = setting.work, setting.tp, setting.cp
        self.setting, self.shape, self.trainer = setting, work.shape, setting.trainer
        self.kernels = kernels(setting.hardware, work.precision, setting.threads, setting.constants)
        self.length = padded_length(work.seq_len, tp, cp)
        self.tokens = setting.micro_batch * self.length // cp
        self.own_tokens = self.tokens // tp if self.trainer.sequence_parallel else self.tokens
        self.fused = work.compiled or self.trainer.fused_kernels
        self.tp, self.cp, self.ep = self.group(tp, 1), self.group(cp, tp), self.group(setting.ep, 1)
        self.forward: dict[str, float] = defaultdict(float)
        self.backward: dict[str, float] = defaultdict(float)
        self.weight_grad = self.cheap_to_redo = self.never_redone = self.saved = 0.0
        self.forward_ops, self.backward_ops = SHARDING_OPS if self.trainer.sharding == "fsdp" else (0, 0)

    def group(self, size: int, stride: int) -> Group:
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
        self.add("elementwise", forward * seconds, backward * seconds, 1 if self.setting.work.compiled else ops)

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
        summed = 8 if self.setting.work.exact else element if self.trainer.half_gradients else max(4, element)
        moved = 2 * summed - element if self.trainer.placeholder_gradients else element + 2 * summed
        moved += 3 * element * self.setting.work.exact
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


def busiest_expert_rank(experts: Experts, ep: int, rows: float, balanced: bool = False) -> float:
    """The load of the busiest rank over the mean load of `rows`: the expected largest of `ep` sums of experts."""
    held, uneven = (experts.count / ep, 0.0) if balanced else (-(-experts.count // ep), EXPERT_LOAD_SPREAD)
    spread = math.sqrt((uneven**2 / held + 1 / rows) * (1 - 1 / ep))
    return min(ep, held * ep / experts.count * (1 + spread * math.sqrt(1.4 * math.log(ep))))


def embedding_cost(setting: Setting) -> UnitCost:
    tally, shape = Tally(setting), setting.work.shape
    parameters = -(-shape.vocab // setting.tp) * shape.hidden
    tally.elementwise(tally.tokens * shape.hidden, (2, 3), (2, 3), 4)
    tally.add("elementwise", 0, tally.kernels.passes(parameters))
    tally.tensor_collective(1, 1)
    return tally.cost(parameters)


def head_cost(setting: Setting) -> UnitCost:
    """The chunked loss makes its gradients in the forward pass. Here they count as the backward, which follows it."""
    tally, shape, trainer = Tally(setting), setting.work.shape, setting.trainer
    vocab, chunks = -(-shape.vocab // setting.tp), 1
    if trainer.loss == "chunked":
        chunks = -(-tally.tokens // loss_chunk_tokens(shape, setting.tp, tally.tokens, setting.hardware.on_cpu))
    tally.norm(tally.own_tokens * shape.hidden)
    tally.tensor_collective(1, 1)
    tally.linear(tally.tokens / chunks, shape.hidden, vocab, slowdown=chunks)
    # Unfused, the logits are copied to fp32 and pass through several kernels there.
    wide = max(1, 4 // tally.kernels.element)
    eager = (2 + 6 * wide, 2 + 8 * wide)
    passes = {"chunked": (1, 2) if setting.work.compiled else eager, "fused": (3, 3), "plain": eager}[trainer.loss]
    tally.elementwise(tally.tokens * vocab, passes, passes, 1)
    tally.forward_ops += chunks * (15 if setting.work.compiled else 30)
    if trainer.loss == "chunked":
        tally.add("elementwise", 0, tally.kernels.passes(vocab * shape.hidden * (2 * wide * chunks + 3)))
        tally.add("tp", chunks * tally.tp.latency, 0, ops=0)
    tally.weight_grad = 0.0
    return tally.cost(vocab * shape.hidden)


def layer_cost(setting: Setting, layer: int) -> UnitCost:
    tally, shape, trainer = Tally(setting), setting.work.shape, setting.trainer
    holdings = _holdings(shape, setting.tp, layer)
    for holding in holdings:
        if len(holding.shape) == 2:
            columns, inner = holding.shape
            tally.linear(tally.tokens if holding.parts[0].parameter.split else tally.own_tokens, inner, columns)
    hidden = tally.own_tokens * shape.hidden
    for _ in range(2):
        for _ in range(1 + shape.output_norms):
            tally.norm(hidden)
        tally.elementwise(hidden, (2, 2), (3, 3), 1)
        if trainer.dropout:
            tally.elementwise(hidden, (1.5, 3.5), (2.5, 3.5), 2)
    _attention(tally, layer)

    experts = shape.experts if shape.has_experts(layer) else None
    width = -(-(experts.shared_width if experts else shape.mlp_width) // setting.tp)
    if width:
        _activation(tally, tally.tokens * width)
    # Attention and a dense MLP each gather their tokens and scatter their sums.
    regions = 1 + bool(width)
    gathers_again = trainer.sequence_parallel and trainer.keeps_gathered_tokens and setting.recompute == "selective"
    tally.tensor_collective(2 * regions, (2 + gathers_again) * regions)
    if trainer.sharding == "fsdp" and not (setting.work.compiled or experts or shape.output_norms):
        # PyTorch's recomputation stops at the last saved tensor, before the MLP's last matmul. A compiled block cannot.
        tally.never_redone = tally.kernels.linear(tally.tokens, width, shape.hidden)[0] + tally.forward.get("tp", 0) / 4
    expert_parameters = _experts(tally, experts, shape.farskips(layer)) if experts else 0
    return tally.cost(sum(holding.size for holding in holdings), expert_parameters, setting.recompute)


@lru_cache(maxsize=1024)
def _holdings(shape: ModelShape, tp: int, layer: int) -> tuple[Holding, ...]:
    """The first tensor rank's, which is never smaller than another's."""
    layout = Layout(tp=tp, ep=shape.experts.count if shape.experts else 1)
    return layer_units(shape, layout, Layout().place(0), layer)[0].holdings


def _activation(tally: Tally, elements: float) -> None:
    if tally.shape.gated_mlp:
        tally.redoable(elements, (3, 5), (5, 13), 3)
    else:
        tally.redoable(elements, (2, 3), (2, 3), 1)


def _attention(tally: Tally, layer: int) -> None:
    shape, setting, trainer, element = tally.shape, tally.setting, tally.trainer, tally.kernels.element
    heads = -(-shape.heads // setting.tp) if shape.kv_heads < setting.tp else 0
    ranges = tensor_ranges(shape, setting.tp, 0)
    heads, kv_heads = max(heads, len(ranges["heads"])), len(ranges["kv_heads"])
    queries, keys = (tally.tokens * count * shape.head_dim for count in (heads, kv_heads))
    values = tally.tokens * kv_heads * shape.value_dim
    if not shape.learned_positions:
        tally.elementwise(queries + keys, (2, 2), (9, 13), 16)
    if shape.qk_norm:
        tally.elementwise(queries + keys, (0, 1), (7, 22) if tally.kernels.on_cpu else (2, 5), 8)
    # Heads are split from one matrix and their gradients joined again.
    tally.elementwise(queries + keys + values, (0.5, 2), (0.5, 2), 8)

    if trainer.flash_attention:
        window = min(shape.window_of(layer) or tally.length, tally.length)
        seen = window * (1 - window / (2 * tally.length))
        if tally.kernels.on_cpu and (tiles := _cpu_tiles(tally, window)):
            # Each tile's gradient for the keys and values is padded to their whole size, and added.
            tally.elementwise(tiles * (keys + values) * setting.cp, (0, 2), (0, 4), 4 * tiles)
            if tally.length <= CPU_TILES_UP_TO:
                # The kernel that `doctor` times visits every key of so short a sequence, and tiles do not.
                seen *= (1 + 1 / (tiles * setting.cp)) / 2
        work, kernels = setting.work, _attention_kernels(tally, window)
        call = AttentionCall(
            tally.tokens * heads, seen, shape.head_dim, shape.value_dim, tally.length, kernels, work.deterministic
        )
        forward, backward = tally.kernels.attention(call, trainer.attention_kernel)
    else:
        count, rows = setting.micro_batch * heads, tally.length // setting.cp
        products = [tally.kernels.linear(rows, *sizes, count) for sizes in _score_shapes(shape, tally.length)]
        scores = tally.kernels.passes(count * rows * tally.length)
        forward = sum(each[0] for each in products) + scores * (1.5 + 2.5 * trainer.dropout)
        backward = sum(each[1] + each[2] for each in products) + scores * (3 + 2.5 * trainer.dropout)
    tally.add("attention", forward, backward, ops=3 if trainer.flash_attention else 8)
    if trainer.selective == "attention":
        tally.cheap_to_redo += forward

    if setting.cp > 1:
        if trainer.context == "gather":
            whole = (keys + values) * setting.cp
            seconds = tally.cp.gather(whole * element) + tally.kernels.passes(2 * whole)
        else:
            own = 2 * queries + keys + values
            seconds = tally.cp.all_to_all(own * element) + tally.kernels.passes(4 * own)
        tally.add("cp", seconds, seconds, ops=20 if tally.kernels.on_cpu else 10)


def _attention_kernels(tally: Tally, window: int) -> list[AttentionKernel]:
    work = tally.setting.work
    if work.attention is None:
        return []
    if work.document_mask or tally.setting.cp > 1 or window < tally.length:
        return ["flex"]
    return candidates(tally.length, work.exact) if work.attention == "auto" else [work.attention]


def _cpu_tiles(tally: Tally, window: int) -> int:
    """Into how many pieces a CPU rank cuts its queries. 0 where the plain causal kernel serves."""
    length, cp = tally.length, tally.setting.cp
    if cp > 1:
        return 2 * len(attention_tiles((range(length // (2 * cp)),), None))
    masked = window < length or tally.setting.work.document_mask or gains_from_cpu_tiles(length)
    return len(attention_tiles((range(length),), None)) if masked else 0


def _score_shapes(shape: ModelShape, length: int) -> list[tuple[int, int]]:
    return [(shape.head_dim, length), (length, shape.value_dim)]


def _experts(tally: Tally, experts: Experts, rewired: bool) -> int:
    """Returns the parameters of this rank's experts."""
    setting, hidden = tally.setting, tally.shape.hidden
    held, rows = held_experts(setting.work, experts, setting.ep), tally.own_tokens * experts.top_k
    windows = _farskip_windows(tally) if rewired else (0.0, 0.0)
    tally.elementwise(tally.own_tokens * experts.count, (8, 8), (14, 14), 20)
    # Rows are copied out to their experts, and back to be weighted and summed.
    tally.elementwise(rows * hidden, (3, 6), (7, 12), 20)
    if setting.ep > 1:
        _trips(tally, experts, *windows)
        tally.never_redone += tally.forward["ep"] * rewired

    before = sum(tally.forward.values()), sum(tally.backward.values())
    slowdown = 1.0 if tally.kernels.matmuls else 1 / setting.constants.grouped
    for inner, columns in ((hidden, 2 * experts.width), (experts.width, hidden)):
        tally.linear(rows / held, inner, columns, held, slowdown)
    if tally.kernels.on_cpu:
        tally.forward_ops += 4 * held
        tally.backward_ops += 8 * held
    if setting.ep > 1:
        # What lies between the two all-to-alls is never compiled.
        tally.fused = tally.trainer.fused_kernels
        tally.elementwise(rows * hidden, (4, 4), (4, 4), 4)
    _activation(tally, rows * experts.width)

    gathered = gathered_elements(setting.work, experts, setting.ep)
    excess = 0.0 if tally.trainer.even_routing else busiest_expert_rank(experts, setting.ep, rows, gathered > 0) - 1
    forward = sum(tally.forward.values()) - before[0] + tally.forward["ep"]
    backward = sum(tally.backward.values()) - before[1] + tally.backward["ep"]
    tally.add("imbalance", excess * forward, excess * backward, ops=0)
    if gathered:
        seconds = tally.ep.all_to_all(gathered * tally.kernels.element) + tally.kernels.passes(4 * gathered)
        tally.add("ep", seconds, seconds, ops=10)
    return 3 * -(-experts.count // setting.ep) * hidden * experts.width


def _trips(tally: Tally, experts: Experts, beside_dispatch: float, beside_combine: float) -> None:
    """Dispatch and combine, less what the forward compute beside them hides. The backward pass has twice as much."""
    work, ep, element = tally.setting.work, tally.setting.ep, tally.kernels.element
    route, relayed = legs(work, experts, ep), work.dispatch != "plain"
    trip = planning = 0.0
    for leg in route:
        peers, rows = tally.group(leg.ranks, leg.stride), tally.own_tokens * leg.rows
        trip += peers.all_to_all(rows * work.shape.hidden * element)
        planning += tally.ep.latency + relayed * peers.all_to_all(rows * experts.top_k * SLOT_BYTES)
        if relayed:
            trip += rows * experts.top_k * element / 2 / peers.exchange_bandwidth
            tally.elementwise(rows * work.shape.hidden, (4, 4), (4, 4), 30)
    if relayed:  # Plain dispatch copies every row twice, and a relay only once, at its end.
        tally.elementwise(-tally.own_tokens * experts.top_k * work.shape.hidden, (4, 4), (4, 4), 0)
    if work.dispatch == "rail":
        # No congestion is modelled, so its waves cost their latency and save nothing.
        planning += tally.ep.latency
        trip += ep // node_ranks(work, ep) * tally.ep.hop_latency

    def exposed(seconds: float, beside: float) -> float:
        return seconds - min(seconds, beside) * (1 - tally.setting.constants.overlap)

    forward = exposed(trip + planning, beside_dispatch) + exposed(trip, beside_combine)
    tally.add("ep", forward, exposed(trip, 2 * beside_dispatch) + exposed(trip, 2 * beside_combine), ops=40)


def _farskip_windows(tally: Tally) -> tuple[float, float]:
    """Attention's core and output run beside the dispatch; the other matmuls beside every combine but the last."""
    shape = tally.shape
    output = tally.kernels.linear(tally.tokens, -(-shape.heads // tally.setting.tp) * shape.value_dim, shape.hidden)[0]
    return tally.forward["attention"] + output, (tally.forward["matmul"] - output) * (1 - 1 / shape.farskip_layers)
