"""Choosing each token's experts."""

from typing import NamedTuple

import torch
from torch import Tensor

from phalanx.model.moe.dispatch.route import count
from phalanx.spec.model.shape import MoeShape, RoutingLimit


class Routing(NamedTuple):
    """Sums over counted tokens, one for each expert, from which the balance loss is made."""

    load: Tensor
    probability: Tensor
    chosen: Tensor
    """Beside them, every token's experts."""


def router_logits(normed: Tensor, router: Tensor, experts: MoeShape) -> Tensor:
    """In the precision that `transformers` uses: a sigmoid router's product is in fp32 or better."""
    dtype = torch.promote_types(normed.dtype, torch.float32) if experts.sigmoid else normed.dtype
    return normed.to(dtype) @ router.to(dtype).T


def route(
    logits: Tensor, counted: Tensor, experts: MoeShape, bias: Tensor | None = None, order: Tensor | None = None
) -> tuple[Tensor, Tensor, Routing]:
    """Each token's experts and their weights. Padding is routed like any token, but is left out of the sums.

    `bias` sways the choice, and never the weights. `order` lists the experts group by group.
    """
    wide = torch.promote_types(logits.dtype, torch.float32)
    scores = logits.to(wide).sigmoid() if experts.sigmoid else logits.softmax(-1, dtype=wide)
    merits = scores.detach() if bias is None else scores.detach() + bias
    chosen = _choose(merits, experts) if order is None else order[_choose(merits[:, order], experts)]
    weights = scores.gather(-1, chosen)
    if experts.normalize:
        # A lone weight is 1. Through a division its gradient would be pure rounding, which Adam magnifies.
        weights = _shares(weights) if experts.top_k > 1 else 0 * weights + 1
    if experts.scale != 1:
        weights = weights * experts.scale
    probabilities = _shares(scores) if experts.sigmoid else scores
    load = count(chosen, experts.count, counted[:, None].expand_as(chosen).long())
    return chosen, weights.to(logits.dtype), Routing(load, (probabilities * counted[:, None]).sum(0), chosen)


def _choose(merits: Tensor, experts: MoeShape) -> Tensor:
    limit = experts.limit
    if limit and limit.kind == "t-route":
        return _equally_from_groups(merits, limit, experts.top_k // limit.per_token)
    if limit:
        merits = _best_groups_only(merits, limit.groups, limit.per_token, judged_by=1)
    elif experts.top_groups < experts.groups:
        merits = _best_groups_only(merits, experts.groups, experts.top_groups, judged_by=2)
    return merits.topk(experts.top_k).indices


def _best_groups_only(merits: Tensor, groups: int, kept: int, judged_by: int) -> Tensor:
    """A group is as good as its `judged_by` best experts together: one in Occult's pruning, two in DeepSeek's limit."""
    grouped = merits.unflatten(-1, (groups, -1))
    best = grouped.topk(judged_by).values.sum(-1).topk(kept).indices
    shut = torch.ones_like(grouped[..., 0], dtype=torch.bool).scatter(-1, best, False)
    return grouped.masked_fill(shut[..., None], -torch.inf).flatten(-2)


def _equally_from_groups(merits: Tensor, limit: RoutingLimit, each: int) -> Tensor:
    """T-Route. A group is as good as the experts that the token would take from it."""
    grouped = merits.unflatten(-1, (limit.groups, -1))
    values, within = grouped.topk(each)
    best = values.sum(-1).topk(limit.per_token).indices[..., None]
    return (best * grouped.shape[-1] + within.take_along_dim(best, -2)).flatten(-2)


def _shares(scores: Tensor) -> Tensor:
    # Sigmoids can all round to zero. The addend is that of `transformers`, and far below a softmax's last bit.
    return scores / (scores.sum(-1, keepdim=True) + 1e-20)
