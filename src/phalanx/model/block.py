"""One decoder layer. Every family is this block with some of its optional tensors present.

Hidden states are [tokens, hidden]. Between matmuls each tensor rank keeps only its share of the tokens; it gathers
them for its share of the heads or MLP columns, and the partial results are summed and scattered again.
"""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from phalanx.distributed.collectives import all_gather, reduce_scatter
from phalanx.distributed.mesh import Mesh
from phalanx.model.attention import Visibility, attend, gather_context
from phalanx.model.linear import linear
from phalanx.model.mla import latent_heads, project_latent
from phalanx.model.module import UnitModule, rms_norm, swiglu
from phalanx.model.moe.experts import GroupedExperts
from phalanx.model.moe.router import Routing, route, router_logits
from phalanx.model.rotary import rotate
from phalanx.spec.layout.sharding import FsdpUnit, tensor_ranges
from phalanx.spec.model.shape import ModelShape


class Block(UnitModule):
    attention_norm: Tensor
    q_norm: Tensor
    k_norm: Tensor
    mlp_norm: Tensor
    router: Tensor

    def __init__(self, unit: FsdpUnit, dtype: torch.dtype, shape: ModelShape, mesh: Mesh) -> None:
        super().__init__(unit, dtype)
        self.shape, self.tp, self.cp = shape, mesh.tp, mesh.cp
        ranges = tensor_ranges(shape, mesh.tp.size, mesh.tp.index)
        self.heads, self.kv_heads = len(ranges["heads"]), len(ranges["kv_heads"])
        self.projections = ("qkv",) if self.optional("qkv") is not None else ("q", "kv")
        self.experts: GroupedExperts | None = None
        self.has_mlp = self.optional("gate_up") is not None
        """Beside routed experts, it is the shared one."""
        self.router_bias: Tensor | None = None
        """Lent by the training state, which alone changes it."""
        order = shape.experts.order_in(unit.layer) if shape.experts else ()
        self.group_order = torch.tensor(order, device=mesh.device) if order else None

    def forward(
        self, hidden: Tensor, cos: Tensor, sin: Tensor, visible: Visibility, counted: Tensor
    ) -> tuple[Tensor, Routing | None]:
        hidden = hidden + self._attend(self._project(hidden), cos, sin, visible)
        if self.experts is None:
            return hidden + self._mlp(hidden), None
        normed, chosen, weights, routing = self._route(hidden, counted)
        mixed = hidden + self.experts.mix(normed, chosen, weights)
        return mixed + self._mlp(hidden) if self.has_mlp else mixed, routing

    def regions(self) -> Iterator[tuple[nn.Module, str]]:
        """The methods that are each compiled, or recomputed, as one."""
        yield self, "forward"

    def _route(self, hidden: Tensor, counted: Tensor) -> tuple[Tensor, Tensor, Tensor, Routing]:
        assert self.shape.experts is not None
        normed = rms_norm(hidden, self.mlp_norm, self.shape.norm_eps)
        logits = router_logits(normed, self.router, self.shape.experts)
        chosen, weights, routing = route(logits, counted, self.shape.experts, self.router_bias, self.group_order)
        return normed, chosen, weights.to(normed.dtype), routing

    def _project(self, hidden: Tensor) -> tuple[Tensor, ...]:
        if self.shape.latent:
            return project_latent(self, hidden, self.shape, self.tp)
        return (self.cheap_to_redo(lambda rows: self._widen(rows, self.attention_norm, self.projections), hidden),)

    def _attend(self, projected: tuple[Tensor, ...], cos: Tensor, sin: Tensor, visible: Visibility) -> Tensor:
        shape, scale = self.shape, None
        if shape.latent:
            query, key, value = latent_heads(projected, cos, sin, shape, self.heads)
            scale = shape.latent.score_factor * shape.head_dim**-0.5
        else:
            query, key, value = self._heads(projected[0], cos, sin)
        if self.cp.size > 1:
            both = gather_context(torch.cat([key, value], dim=-1), self.cp)
            key, value = both.split([shape.head_dim, shape.value_dim], dim=-1)
        else:
            # A view would keep the unrotated queries and keys alive until the backward pass.
            value = value.contiguous()
        return self._narrow(attend(query, key, value, visible, scale).reshape(-1, self.heads * shape.value_dim), "out")

    def _heads(self, qkv: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        qkv = qkv.view(-1, len(cos), self.heads + 2 * self.kv_heads, self.shape.head_dim)
        query, key, value = qkv.split([self.heads, self.kv_heads, self.kv_heads], dim=2)
        if self.shape.qk_norm:
            query = rms_norm(query, self.q_norm, self.shape.norm_eps)
            key = rms_norm(key, self.k_norm, self.shape.norm_eps)
        return rotate(query, cos, sin), rotate(key, cos, sin), value

    def _mlp(self, hidden: Tensor) -> Tensor:
        gate_up = self.cheap_to_redo(lambda rows: self._widen(rows, self.mlp_norm, ("gate_up",)), hidden)
        return self.cheap_to_redo(lambda both: self._narrow(swiglu(both), "down"), gate_up)

    def _widen(self, hidden: Tensor, norm: Tensor, names: tuple[str, ...]) -> Tensor:
        tokens = all_gather(rms_norm(hidden, norm, self.shape.norm_eps), self.tp)
        outputs = [linear(tokens, getattr(self, name), self.optional(f"{name}_bias"), self.later) for name in names]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=-1)

    def _narrow(self, columns: Tensor, name: str) -> Tensor:
        hidden = reduce_scatter(linear(columns, getattr(self, name), None, self.later), self.tp)
        bias = self.optional(f"{name}_bias")
        return hidden if bias is None else hidden + bias
