"""Latent attention (DeepSeek-V2, arXiv 2405.04434): heads are made from narrow projections of each token.

A tensor rank narrows its own tokens, so ranks gather the narrow rows, and then widens them to its own heads.
"""

import torch
from torch import Tensor

from phalanx.distributed.collectives import all_gather
from phalanx.distributed.mesh import Axis
from phalanx.model.linear import linear
from phalanx.model.module import UnitModule, rms_norm
from phalanx.model.rotary import rotate
from phalanx.spec.model.shape import ModelShape

LATENT_NORM_EPS = 1e-6
"""`transformers` gives these two norms its default, whatever the config's rms_norm_eps."""


def project_latent(block: UnitModule, hidden: Tensor, shape: ModelShape, tp: Axis) -> tuple[Tensor, ...]:
    """For all tokens: this rank's queries, its keys and values, and the rotary part that all keys share."""
    latent = shape.latent
    assert latent is not None

    def norm(rows: Tensor, name: str, eps: float = LATENT_NORM_EPS) -> Tensor:
        return rms_norm(rows, getattr(block, name), eps)

    def product(rows: Tensor, name: str) -> Tensor:
        return linear(rows, getattr(block, name), block.optional(f"{name}_bias"), block.later)

    def narrow(rows: Tensor) -> tuple[Tensor, Tensor]:
        rows = norm(rows, "attention_norm", shape.norm_eps)
        return product(rows, "q_down") if latent.query_rank else rows, product(rows, "kv_down")

    def widen(query: Tensor, both: Tensor) -> tuple[Tensor, ...]:
        both, rotary = both.split([latent.kv_rank, latent.rope_dim], dim=-1)
        parts = [norm(query, "q_norm") if latent.query_rank else query, norm(both, "kv_norm"), rotary]
        if tp.size > 1:
            parts = list(all_gather(torch.cat(parts, dim=-1), tp).split([part.shape[-1] for part in parts], dim=-1))
        return product(parts[0], "q"), product(parts[1], "kv"), parts[2]

    return block.cheap_to_redo(widen, *block.cheap_to_redo(narrow, hidden))


def latent_heads(
    projected: tuple[Tensor, ...], cos: Tensor, sin: Tensor, shape: ModelShape, heads: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Queries, keys and values, each [rows, positions, heads, size]."""
    query, both, rotary = (each.unflatten(0, (-1, len(cos))) for each in projected)
    plain = shape.head_dim - shape.rotary_dim
    query, turning = query.unflatten(-1, (heads, -1)).split([plain, shape.rotary_dim], dim=-1)
    key, value = both.unflatten(-1, (heads, -1)).split([plain, shape.value_dim], dim=-1)
    turning, rotary = (rotate(each, cos, sin, shape.rope.interleaved) for each in (turning, rotary[:, :, None]))
    return torch.cat([query, turning], dim=-1), torch.cat([key, rotary.expand_as(turning)], dim=-1), value
