"""The part of the decoder that one pipeline stage runs. Without a pipeline, that is all of it."""

from typing import Any

import torch
from torch import Tensor, nn

from phalanx.distributed.mesh import Mesh
from phalanx.model.attention import visibility
from phalanx.model.block import Block
from phalanx.model.embedding_and_loss import Embedding, Head
from phalanx.model.forward_context import ForwardContext, MicroBatch
from phalanx.model.module import UnitModule
from phalanx.model.moe.dispatch.dispatcher import TokenDispatcher
from phalanx.model.moe.experts import ExpertParallelExperts, GroupedExperts, PendingOutput
from phalanx.model.moe.farskip import FarSkipBlock
from phalanx.model.moe.sharded_experts import ShardedExperts
from phalanx.model.rotary import frequencies, rotation
from phalanx.spec.layout.sharding import stage_units
from phalanx.spec.model.attention import AttentionKernel
from phalanx.spec.model.farskip import residual_streams
from phalanx.spec.model.shape import ModelShape


class Stage(nn.Module):
    def __init__(
        self,
        shape: ModelShape,
        mesh: Mesh,
        token_dispatcher: TokenDispatcher,
        index: int,
        seq_len: int,
        dtype: torch.dtype,
        slots: int = 0,
    ) -> None:
        super().__init__()
        self.shape, self.index, self.tp = shape, index, mesh.tp
        # Not a buffer, which would be left empty when the module comes off the meta device.
        self.turns = frequencies(shape.rope, shape.rotary_dim, dtype).to(mesh.device)
        self.streams = residual_streams(shape, mesh.layout.stages, seq_len)
        self.attention: AttentionKernel = "sdpa"
        self.embedding: Embedding | None = None
        self.blocks = nn.ModuleList()
        self.head: Head | None = None
        for unit in stage_units(shape, mesh.layout, mesh.coordinates, index, seq_len, sliced=slots > 0):
            if unit.kind == "embedding":
                self.embedding = Embedding(unit, dtype, shape, mesh.tp)
            elif unit.kind == "layer":
                self.blocks.append((FarSkipBlock if shape.farskips(unit.layer) else Block)(unit, dtype, shape, mesh))
            elif unit.kind == "head":
                self.head = Head(unit, dtype, shape, mesh.tp)
            elif shape.experts and slots:
                self.blocks[-1].experts = ShardedExperts(unit, dtype, shape.experts.count, token_dispatcher, slots)
            elif shape.experts and mesh.ep.size > 1:
                self.blocks[-1].experts = ExpertParallelExperts(unit, dtype, shape.experts.count, token_dispatcher)
            elif shape.experts:
                self.blocks[-1].experts = GroupedExperts(unit, dtype, shape.experts.count)

    def units(self) -> list[UnitModule]:
        return [module for module in self.modules() if isinstance(module, UnitModule)]

    def layers(self) -> dict[int, Block]:
        return {block.unit.layer: block for block in self.blocks if isinstance(block, Block)}

    @property
    def lends_embedding(self) -> bool:
        return self.shape.tied and self.embedding is not None and self.head is not None

    def forward(self, hidden: Tensor, forward_context: ForwardContext) -> Tensor:
        """Returns the hidden states for the next stage or, from the last, the loss. The first ignores `hidden`."""
        batch = forward_context.next_batch(self.index)
        if self.embedding is not None:
            hidden = self.embedding(batch.tokens.flatten())
        hidden = self._run_blocks(hidden, batch, forward_context)
        if self.head is None or forward_context.goal == "routing":
            return hidden
        tied = self.embedding.embedding if self.embedding is not None and self.lends_embedding else None
        targets = batch.targets.flatten() if forward_context.goal == "loss" else None
        weights = batch.loss_weights.flatten().to(self.turns.dtype) * forward_context.token_weight
        result = self.head(hidden, tied, targets, weights, forward_context)
        forward_context.results.append(result.detach())
        return result

    def _run_blocks(self, hidden: Tensor, batch: MicroBatch, forward_context: ForwardContext) -> Tensor:
        positions = torch.cat([torch.arange(span.start, span.stop, device=hidden.device) for span in batch.spans])
        cos, sin = rotation(positions, self.turns, self.shape.rope)
        counted = batch.padding_mask.flatten().chunk(self.tp.size)[self.tp.index].clone()
        windows = {layer: self.shape.window_of(layer) for layer in self.layers()}
        head = hidden.new_empty(0, min(self.shape.head_dim, self.shape.value_dim))
        # A sample's length changes with every token, and the kernel was tried at the run's length only.
        kernel = "sdpa" if forward_context.goal == "logits" else self.attention
        visible = {
            size: visibility(batch.spans, positions, batch.document_start, size, head, kernel)
            for size in set(windows.values())
        }
        probabilities, pending = [], None
        if self.streams[self.index] == 2:
            hidden, late = hidden.chunk(2)
            pending = PendingOutput(late)
        for block, (layer, window) in zip(self.blocks, windows.items(), strict=True):
            if isinstance(block, FarSkipBlock):
                hidden, routing, pending = block(hidden, cos, sin, visible[window], counted, pending)
            else:
                hidden, routing = block(hidden, cos, sin, visible[window], counted)
            # Added up out here, where recomputation cannot count a token twice.
            if routing is not None:
                forward_context.load[layer] += routing.load
                forward_context.probability += routing.probability.detach()
                probabilities.append(routing.probability)
        if pending:
            hidden = (
                torch.cat([hidden, pending.settle()])
                if self.streams[self.index + 1] == 2
                else hidden + pending.settle()
            )
        if probabilities and torch.is_grad_enabled():
            return _Balance.apply(hidden, torch.stack(probabilities).sum(0), forward_context)
        return hidden


class _Balance(torch.autograd.Function):
    """Passes the hidden states on, and in the backward pass gives the routers the balance loss's gradient."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, probability: Tensor, forward_context: ForwardContext) -> Tensor:
        ctx.forward_context = forward_context
        return hidden.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        return grad, ctx.forward_context.pressure, None
