"""What each part of the decoder saves for its backward pass, operation by operation, for one micro-batch."""

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from phalanx.plan.memory.activation_trace import ActivationTrace, Op, play
from phalanx.plan.memory.sizes import context_length, fullest_tensor_rank, widths
from phalanx.plan.time.expert_routes import gathered_elements, held_experts, legs
from phalanx.plan.workload import Trainer, Workload
from phalanx.spec.layout.layout import Layout
from phalanx.spec.layout.sharding import tensor_ranges
from phalanx.spec.model.attention import attention_tiles, gains_from_cpu_tiles
from phalanx.spec.model.loss import loss_chunk_tokens
from phalanx.spec.model.shape import MoeShape

_INDEX = 8


class Loss(NamedTuple):
    """The head. Peaks count from the level before it runs."""

    saved: int
    forward: int
    backward: int


class Activations(NamedTuple):
    hidden: int
    """The hidden states between two layers."""
    dense: tuple[ActivationTrace, ...]
    sparse: tuple[ActivationTrace, ...]
    """A tape for each of the layer's groups of parameters."""
    lookup: int
    """What the embedding makes beside its result, in either pass."""
    masks: int
    """What a stage makes once for all its layers: attention masks and rotary angles."""
    loss: Loss
    inputs: tuple[int, int]
    """What full recomputation keeps of a dense layer, and of one with experts."""


def activations(workload: Workload, layout: Layout, micro_batch: int, on_cpu: bool, trainer: Trainer) -> Activations:
    selective, late_loss = layout.recompute == "selective", layout.pp > 1 and layout.schedule == "gpipe"
    return _activations(workload, layout.tp, layout.cp, layout.ep, micro_batch, selective, late_loss, on_cpu, trainer)


@lru_cache(maxsize=4096)
def _activations(
    workload: Workload,
    tp: int,
    cp: int,
    ep: int,
    rows: int,
    selective: bool,
    late_loss: bool,
    on_cpu: bool,
    trainer: Trainer,
) -> Activations:
    block, shape = _Block(workload, tp, cp, rows, selective, on_cpu, trainer), workload.shape
    attention = block.attention()
    dense = (play(attention + block.mlp(shape.mlp_width), block.hidden),)
    sparse: tuple[ActivationTrace, ...] = ()
    if shape.experts:
        around, bank = attention + block.router(shape.experts), block.experts(shape.experts, ep)
        sparse = tuple(play(ops, block.hidden) for ops in ([around + bank] if tp == ep == 1 else [around, bank]))
    lookup = 2 * block.gathered if tp > 1 else 0
    return Activations(block.hidden, dense, sparse, lookup, block.masks(), block.loss(late_loss), block.inputs(ep))


@dataclass
class _Block:
    workload: Workload
    tp: int
    cp: int
    rows: int
    selective: bool
    on_cpu: bool
    trainer: Trainer

    def __post_init__(self) -> None:
        self.shape = shape = self.workload.shape
        self.number, self.wide, _ = widths(self.workload, self.trainer)
        self.positions = context_length(self.workload.seq_len, self.tp, self.cp)
        self.tokens = self.rows * self.positions
        self.own_tokens = self.tokens // self.tp if self.trainer.sequence_parallel else self.tokens
        self.hidden = self.own_tokens * shape.hidden * self.number
        self.gathered = self.tokens * shape.hidden * self.number
        ranges = tensor_ranges(shape, self.tp, fullest_tensor_rank(shape, self.tp))
        self.heads, self.kv_heads = len(ranges["heads"]), len(ranges["kv_heads"])
        self.fused = self.workload.compiled or self.trainer.fused_kernels
        # Megatron's selective recomputation redoes the attention scores, and Phalanx's the elementwise work.
        self.redoes = self.selective and self.trainer.flash_attention

    def attention(self) -> list[Op]:
        shape, each = self.shape, self.tokens * self.number
        query, key = each * self.heads * shape.head_dim, each * self.kv_heads * shape.head_dim
        value, output = each * self.kv_heads * shape.value_dim, each * self.heads * shape.value_dim
        ops = self._widen((query + key + value) // each)
        if latent := shape.latent:
            ranks = latent.query_rank + latent.kv_rank
            weights = ranks * shape.hidden + (latent.query_rank or shape.hidden) * query // each
            weights += latent.kv_rank * (key + value) // each
            ops[-1] = ops[-1]._replace(saved=ops[-1].saved + 2 * ranks * each, weight=weights * self.number)
        if shape.qk_norm:
            norm = self._norm(query + key)
            # The queries and keys are saved as views, which keep the values alive too.
            views = value if self.fused or not self.on_cpu or self.number == self.wide else 0
            ops.append(norm._replace(output=query + key + value, saved=norm.saved + views))
        context = (key + value) * (self.cp if self.trainer.context == "gather" else 1)
        if not self.fused:
            ops.append(Op(query + key + value, scratch=query * self.wide // self.number))
        if self.cp > 1:
            ops.append(Op(query + context, scratch=context))
        saved, scratch = query + context + output + self.tokens * self.heads * self.wide, 0
        tiled = self.on_cpu and any(self._tiles().values())
        if tiled:
            scratch = context
        if not self.trainer.flash_attention:
            scores = self.tokens * self.heads * self.workload.seq_len * (2 * self.number + self.trainer.dropout)
            saved, scratch = (saved, scores) if self.selective else (saved + scores, 0)
        ops.append(Op(output, saved, scratch))
        copied = tiled or (self.cp > 1 and self.trainer.context == "all-to-all")
        return ops + self._narrow(output // each, saved=output if copied else 0)

    def mlp(self, width: int) -> list[Op]:
        columns = -(-width // self.tp)
        ops = self._widen((self.shape.mlp_matrices - 1) * columns)
        inner = self.tokens * columns * self.number
        activation = self._activation(inner, self.shape.gated_mlp)
        return [*ops, activation, *self._narrow(columns, inner, self._redone(activation, inner, ops[-1].output))]

    def router(self, experts: MoeShape) -> list[Op]:
        scores = self.own_tokens * experts.count * self.wide
        choices = self.own_tokens * experts.top_k * (_INDEX + 2 * self.wide)
        route = Op(self.hidden, scores + choices, scratch=2 * scores)
        if experts.shared_width:
            return [*self.mlp(experts.shared_width), route]
        return [self._norm(self.hidden), route._replace(saved=route.saved + self.hidden)]

    def experts(self, experts: MoeShape, ep: int) -> list[Op]:
        """With every expert taking an equal share of the tokens."""
        own, row = -(-experts.count // ep), self.shape.hidden * self.number
        sent = self.own_tokens * experts.top_k
        taken = sent * ep * own // experts.count
        inner, matrix = (
            taken * experts.width * self.number,
            held_experts(self.workload, experts, ep) * experts.width * row,
        )
        fused = self.trainer.fused_kernels if ep > 1 else self.fused
        activation = self._activation(inner, gated=True, fused=fused)
        if self.trainer.gates_inside:
            activation = activation._replace(saved=activation.saved + inner * (not fused) + taken * self.number)
            # What `balanced` has gathered is saved like an activation.
            kept = self._route_indices(experts, ep) + gathered_elements(self.workload, experts, ep) * self.number
            out = [Op(sent * row, kept), *[Op(taken * row)] * (2 * (ep > 1))]
            # The experts' results last until they are back.
            back = [Op(taken * row), Op(sent * row, lingering=taken * row)] if ep > 1 else [Op(sent * row)]
            back.append(Op(self.hidden))
        else:
            out = [Op(sent * row, 2 * sent * _INDEX), *[Op(taken * row, taken * _INDEX)] * (2 * (ep > 1))]
            back = [Op(sent * row), Op(0, sent * row)]
        return [
            *out,
            Op(2 * inner, taken * row, weight=2 * matrix),
            activation,
            Op(taken * row, inner, weight=matrix, redone=self._redone(activation, inner, 2 * inner)),
            *back,
        ]

    def inputs(self, ep: int) -> tuple[int, int]:
        """FarSkip recomputes its parts one by one, and keeps the inputs of each. If any layer has it, all count so."""
        shape, experts = self.shape, self.shape.experts
        if not shape.farskip_layers:
            return self.hidden, self.hidden
        columns = (self.heads + self.kv_heads) * shape.head_dim + self.kv_heads * shape.value_dim
        dense = self.hidden + self.tokens * columns * self.number
        if experts is None:
            return dense, dense
        routed = self.hidden * experts.top_k + self._route_indices(experts, ep) if ep > 1 else self.hidden
        return dense, dense + self.hidden + routed

    def _route_indices(self, experts: MoeShape, ep: int) -> int:
        if ep == 1:
            return self.own_tokens * experts.top_k * _INDEX
        relayed = sum(leg.rows for leg in legs(self.workload, experts, ep)) * (self.workload.dispatch != "plain")
        return round(self.own_tokens * (1 + 8 * experts.top_k + 3 * relayed)) * _INDEX

    def masks(self) -> int:
        angles = self.positions * self.shape.head_dim * self.wide
        if not self.on_cpu:
            return angles
        rows = self.rows if self.workload.document_mask else 1
        return angles + sum(self._tiles().values()) * rows * self.number

    def loss(self, late: bool) -> Loss:
        vocab = -(-self.shape.vocab // self.tp)
        norm, matrix = self._norm(self.hidden, compiled=False), vocab * self.shape.hidden
        gradient, logits = matrix * self.number, self.tokens * vocab
        last = norm.saved + norm.scratch + 2 * self.hidden + gradient
        if self.trainer.loss != "chunked":
            inputs = norm.saved + (self.gathered if self.trainer.keeps_gathered_tokens else self.hidden)
            saved = logits * (self.number if self.trainer.loss == "fused" else self.wide)
            making = saved if self.trainer.loss == "fused" else saved + logits * self.number
            gathered = 0 if self.trainer.keeps_gathered_tokens or self.tp == 1 else self.gathered
            using = logits * self.number + gradient + self.gathered + gathered
            return Loss(inputs + saved, inputs + making, max(inputs + max(making, using), last))
        chunk = loss_chunk_tokens(self.shape, self.tp, self.tokens, self.on_cpu)
        logits = chunk * vocab
        # Compiled, the logits turn into their gradient in place, but one chunk's last until the next one's are made.
        scratch = logits * (self.number * (chunk < self.tokens) if self.fused else 2 * self.wide + 1)
        product = gradient if self.number < self.wide else 0
        if product and self.on_cpu:
            # A CPU's bf16 matmul adds up its whole result in fp32 first.
            scratch, product = max(scratch, logits * self.wide), product + matrix * self.wide
        working = 2 * self.gathered + matrix * self.wide + logits * self.number + max(scratch, product)
        if late:
            saved = norm.saved + self.gathered
            return Loss(saved, saved + logits * self.number + scratch, max(norm.saved + working, last))
        saved = norm.saved + self.gathered + gradient
        return Loss(saved, norm.saved + working, max(saved + self.hidden, last))

    def _tiles(self) -> dict[int | None, int]:
        """The size of the mask for each kind of window. On a CPU the last context rank's is as large as any."""
        shape = self.shape
        windows = {shape.window_of(layer) for layer in range(shape.layers)} if shape.window else {None}
        keys = self.positions * self.cp
        spans = (
            (range(keys),) if self.cp == 1 else (range(self.positions // 2), range(keys - self.positions // 2, keys))
        )
        return {
            window: sum(len(queries) * len(seen) for queries, seen in attention_tiles(spans, window))
            for window in windows
            if self.cp > 1 or self.workload.document_mask or (window or keys) < keys or gains_from_cpu_tiles(keys)
        }

    def _norm(self, size: int, compiled: bool = True) -> Op:
        """PyTorch has no RMSNorm kernel for CPUs. Its eager steps keep the input and the normalised input, widened."""
        if (self.fused and compiled) or not self.on_cpu:
            return Op(size, size)
        wide = size * self.wide // self.number
        return Op(size, 2 * wide, scratch=2 * (wide - size) + size)

    def _widen(self, columns: int) -> list[Op]:
        """A norm, the gathering of the tensor ranks' tokens, and a matmul."""
        norm = self._norm(self.hidden)
        keeps = self.trainer.keeps_gathered_tokens or self.gathered == self.hidden
        saved = self.gathered if keeps else self.hidden
        matmul = Op(
            self.tokens * columns * self.number,
            saved,
            scratch=0 if keeps else self.gathered,
            weight=columns * self.shape.hidden * self.number,
            input=self.gathered,
            redone=norm.saved + saved - self.hidden if self.redoes else 0,
        )
        return [norm, matmul]

    def _narrow(self, columns: int, saved: int, redone: int = 0) -> list[Op]:
        """A matmul, and the sum over tensor ranks. Without them, its output's gradient is the residual's own."""
        weight = columns * self.shape.hidden * self.number
        matmul = Op(self.gathered, saved, -self.hidden if self.tp == 1 else 0, weight, redone=redone)
        after = self.hidden // self.number * self.trainer.dropout + self.hidden * self.shape.output_norms
        return [matmul, Op(0, after, input=0)]

    def _activation(self, inner: int, gated: bool, fused: bool | None = None) -> Op:
        if not gated:
            return Op(inner, inner)
        return Op(inner, (2 if (self.fused if fused is None else fused) else 3) * inner)

    def _redone(self, activation: Op, inner: int, kept: int) -> int:
        return activation.saved + inner - kept if self.redoes else 0
