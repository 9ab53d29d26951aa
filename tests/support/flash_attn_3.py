"""Provides a stand-in for FlashAttention-3, built as the real module is: an autograd function over two custom
operators.

As there, the backward operator fills its outputs in place, and repeats its bits only if it is told to be deterministic.
`FA3_FAULT` plants a fault, on the rank that `FA3_FAULT_RANK` names or else on all.
"""

import itertools
import os
import time

import torch
from torch import Tensor

calls = {"forward": 0, "backward": 0}
_turns = itertools.count()


def _has(fault):
    rank = os.environ.get("FA3_FAULT_RANK")
    return os.environ.get("FA3_FAULT") == fault and (rank is None or int(rank) == torch.distributed.get_rank())


def _chances(q, k, scale):
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) * scale
    hidden = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).triu(2 if _has("mask") else 1)
    return scores.masked_fill(hidden, -torch.inf).softmax(-1)


def _widened(q, *shared):
    return q.float(), *(each.float().repeat_interleave(q.shape[2] // each.shape[2], dim=2) for each in shared)


@torch.library.custom_op("stand_in_fa3::forward", mutates_args=())
def _forward(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    calls["forward"] += 1
    if _has("raises"):
        raise RuntimeError("This flash attention build does not support hdim 16.")
    if _has("slow"):
        time.sleep(0.2)
    wide_q, wide_k, wide_v = _widened(q, k, v)
    return torch.einsum("bhqk,bkhd->bqhd", _chances(wide_q, wide_k, scale), wide_v).to(q.dtype).contiguous()


@_forward.register_fake
def _(q, k, v, scale):
    return q.new_empty(*q.shape[:-1], v.shape[-1])


@torch.library.custom_op("stand_in_fa3::backward", mutates_args=("dq", "dk", "dv"))
def _backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, dq: Tensor, dk: Tensor, dv: Tensor, scale: float, deterministic: bool
) -> None:
    calls["backward"] += 1
    wide_q, wide_k, wide_v = _widened(q, k, v)
    chances = _chances(wide_q, wide_k, scale)
    by_chance = torch.einsum("bqhd,bkhd->bhqk", grad.float(), wide_v)
    by_score = scale * chances * (by_chance - (chances * by_chance).sum(-1, keepdim=True))
    dq.copy_(torch.einsum("bhqk,bkhd->bqhd", by_score, wide_k))
    for target, weights, rows in ((dk, by_score, wide_q), (dv, chances, grad.float())):
        target.copy_(torch.einsum("bhqk,bqhd->bkhd", weights, rows).unflatten(2, (k.shape[2], -1)).sum(3))
    if _has("gradient"):
        dk.mul_(1.1)
    if _has("unrepeatable") or not deterministic:
        dq[0, 0, 0, 0].fill_(1e-6 * next(_turns))


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, v, scale, deterministic):
        ctx.save_for_backward(q, k, v)
        ctx.scale, ctx.deterministic = scale, deterministic
        return _forward(q, k, v, scale)

    @staticmethod
    def backward(ctx, grad):
        q, k, v = ctx.saved_tensors
        dq, dk, dv = torch.empty_like(q), torch.empty_like(k), torch.empty_like(v)
        _backward(grad, q, k, v, dq, dk, dv, ctx.scale, ctx.deterministic)
        return dq, dk, dv, None, None


def flash_attn_func(q, k, v, softmax_scale=None, causal=False, deterministic=False):
    assert causal
    return _Attention.apply(q, k, v, softmax_scale or q.shape[-1] ** -0.5, deterministic)
