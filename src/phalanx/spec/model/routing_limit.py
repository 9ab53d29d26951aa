"""Applies `moe.limit`, which restricts each token to a few groups of experts.

It changes the model, so it is kept in the shape, and in an exported config under a key of its own.
"""

from collections.abc import Iterator
from dataclasses import replace

from pydantic import ValidationError

from phalanx.errors import InputError
from phalanx.spec.config.moe import LimitSettings
from phalanx.spec.config.run import RunFile
from phalanx.spec.hf.source import ModelSource
from phalanx.spec.model.shape import ModelShape, MoeShape, RoutingLimit

CONFIG_KEY = "phalanx_moe_limit"


def with_routing_limit(model: ModelSource, run: RunFile) -> ModelSource:
    """Puts the limit in the shape. Without the setting, an exported model keeps the one that it was trained with."""
    asked, key = run.moe.limit, "moe.limit"
    if CONFIG_KEY in model.config and (asked is None or run.moe.distill):
        key = f"model.source: {CONFIG_KEY}"
        try:
            asked = LimitSettings.model_validate(model.config[CONFIG_KEY])
        except ValidationError:
            raise InputError(f"{run.origin}: {key} is not what `phalanx export` writes. Set moe.limit.") from None
        if run.moe.limit not in (None, asked):
            raise InputError(
                f"{run.origin}: moe.limit differs from the teacher's, which a conversion keeps. Remove it."
            )
    if asked is None:
        return model
    limit, experts = RoutingLimit(**dict(asked)), model.shape.experts
    if experts is None:
        raise InputError(f"{run.origin}: {key} limits a token's experts, but the model has none. Remove it.")
    if problem := _problem(limit, experts):
        raise InputError(f"{run.origin}: {key}{problem}")
    return replace(model, shape=replace(model.shape, experts=replace(experts, limit=limit)))


def limit_notices(shape: ModelShape) -> Iterator[str]:
    if shape.experts and shape.experts.limit:
        limit = shape.experts.limit
        yield (
            f"moe.limit ({limit.kind}) keeps each token to {limit.per_token} of {limit.groups} groups of experts. "
            "That changes what the model computes, and transformers does not reproduce it."
        )


def _problem(limit: RoutingLimit, experts: MoeShape) -> str | None:
    size, reach = experts.count // limit.groups, limit.per_token
    if experts.top_groups < experts.groups:
        return f" cannot be added to the model's own limit of {experts.top_groups} groups (topk_group). Remove it."
    if experts.count % limit.groups:
        return f".groups ({limit.groups}) must divide the model's experts ({experts.count})."
    if not experts.top_k / size <= reach <= limit.groups:
        least = -(-experts.top_k // size)
        return (
            f".per_token ({reach}) must be from {least} to {limit.groups}, for a token to have {experts.top_k} experts."
        )
    if limit.kind == "t-route" and experts.top_k % reach:
        return f".per_token ({reach}) must divide a token's experts ({experts.top_k}) under t-route."
    if limit.order and [sorted(row) for row in limit.order] != [list(range(experts.count))] * len(experts.layers):
        return f".order must be {len(experts.layers)} lists, each with the experts 0 to {experts.count - 1} once."
    return None
