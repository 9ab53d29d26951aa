"""Implements the top-k router: softmax or sigmoid scores, a bias for load balancing, and limits on a token's groups."""

from typing import NamedTuple

import torch
from torch import Tensor

from phalanx.model.linear import linear
from phalanx.model.moe.dispatch.route import count
from phalanx.spec.model.shape import MoeShape, RoutingLimit


class Routing(NamedTuple):
    """One layer's routing of one micro-batch. The two sums have a figure for each expert, and leave out padding."""

    load: Tensor
    probability: Tensor
    chosen: Tensor
    """Holds every token's experts, as [tokens, top_k]."""


def router_logits(normed: Tensor, router: Tensor, experts: MoeShape) -> Tensor:
    """Multiplies in the precision that `transformers` uses, which for a sigmoid router is fp32 or better."""
    dtype = torch.promote_types(normed.dtype, torch.float32) if experts.sigmoid else normed.dtype
    return linear(normed.to(dtype), router.to(dtype))


def route(
    logits: Tensor, padding_mask: Tensor, experts: MoeShape, bias: Tensor | None = None, order: Tensor | None = None
) -> tuple[Tensor, Tensor, Routing]:
    """Returns each token's experts, their weights, and the statistics. Padding is routed too, but is in no sum.

    `bias` sways the choice, and never the weights. `order` lists the experts group by group.
    """
    wide = torch.promote_types(logits.dtype, torch.float32)
    scores = logits.to(wide).sigmoid() if experts.sigmoid else logits.softmax(-1, dtype=wide)
    choice_scores = scores.detach() if bias is None else scores.detach() + bias
    chosen = _choose(choice_scores, experts) if order is None else order[_choose(choice_scores[:, order], experts)]
    weights = scores.gather(-1, chosen)
    if experts.normalize and experts.top_k > 1:
        weights = _normalise(weights)
    elif experts.normalize:
        # A lone weight is 1, with a zero gradient. A division would give it one of pure rounding, which Adam magnifies.
        weights = 0 * weights + 1
    if experts.scale != 1:
        weights = weights * experts.scale
    probabilities = _normalise(scores) if experts.sigmoid else scores
    load = count(chosen, experts.count, padding_mask[:, None].expand_as(chosen).long())
    return chosen, weights.to(logits.dtype), Routing(load, (probabilities * padding_mask[:, None]).sum(0), chosen)


def _choose(choice_scores: Tensor, experts: MoeShape) -> Tensor:
    limit = experts.limit
    if limit and limit.kind == "t-route":
        return _equally_from_groups(choice_scores, limit, experts.top_k // limit.per_token)
    if limit:
        choice_scores = _best_groups_only(choice_scores, limit.groups, limit.per_token, judged_by=1)
    elif experts.top_groups < experts.groups:
        choice_scores = _best_groups_only(choice_scores, experts.groups, experts.top_groups, judged_by=2)
    return choice_scores.topk(experts.top_k).indices


def _best_groups_only(choice_scores: Tensor, groups: int, kept: int, judged_by: int) -> Tensor:
    """Masks the scores of all experts outside a token's `kept` best groups. A group is as good as its `judged_by` best
    experts together: one in Occult's pruning, two in DeepSeek's limit.
    """
    grouped = choice_scores.unflatten(-1, (groups, -1))
    best = grouped.topk(judged_by).values.sum(-1).topk(kept).indices
    excluded = torch.ones_like(grouped[..., 0], dtype=torch.bool).scatter(-1, best, False)
    return grouped.masked_fill(excluded[..., None], -torch.inf).flatten(-2)


def _equally_from_groups(choice_scores: Tensor, limit: RoutingLimit, each: int) -> Tensor:
    """Chooses `each` experts from each of a token's best groups, as T-Route does. A group is as good as the experts
    that the token would take from it.
    """
    grouped = choice_scores.unflatten(-1, (limit.groups, -1))
    values, within = grouped.topk(each)
    best = values.sum(-1).topk(limit.per_token).indices[..., None]
    return (best * grouped.shape[-1] + within.take_along_dim(best, -2)).flatten(-2)


def _normalise(scores: Tensor) -> Tensor:
    # Sigmoids can all round to zero. The addend is that of `transformers`, and far below a softmax's last bit.
    return scores / (scores.sum(-1, keepdim=True) + 1e-20)
