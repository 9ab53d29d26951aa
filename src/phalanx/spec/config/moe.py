"""The run file's `moe` section."""

from typing import Annotated, Literal

from pydantic import AfterValidator

from phalanx.spec.config.values import (
    ANY_CASE,
    Count,
    CountOrZero,
    Positive,
    PositiveOrZero,
    Settings,
    Switch,
    real,
    whole,
)
from phalanx.spec.model.shape import MoeShape


def _a_share(value: float) -> float:
    if value > 1:
        raise ValueError("must be a share of the layers, from 0 to 1")
    return value


DispatcherName = Literal["plain", "dedup", "two-hop", "rail"]
"""Simplest first."""
Dispatch = Annotated[Literal["auto", DispatcherName], ANY_CASE]
PlacementName = Annotated[Literal["fixed", "affinity", "balanced"], ANY_CASE]
LayerShare = Annotated[PositiveOrZero, AfterValidator(_a_share)]
RailPath = Literal["native", "rail", "waves", "joint"]


class RailAnchor(Settings):
    """A pattern of traffic, and the path that was measured to suit it."""

    payload_bytes: Positive
    rail_skew: PositiveOrZero
    incast: PositiveOrZero
    path: Annotated[RailPath, ANY_CASE]


class RailSettings(Settings):
    path: Annotated[Literal["auto", RailPath], ANY_CASE] = "auto"
    anchors: tuple[RailAnchor, ...] = ()
    payload_ratio: Positive = 2.0
    tolerance: PositiveOrZero = 0.1


class LimitSettings(Settings):
    """A token takes its experts from `per_token` of `groups` equal groups. This changes what the model computes."""

    kind: Annotated[Literal["prune", "t-route"], ANY_CASE]
    groups: Count
    per_token: Count
    order: tuple[tuple[CountOrZero, ...], ...] = ()


class MoeSettings(Settings):
    dispatch: Dispatch = "auto"
    placement: PlacementName = "fixed"
    slots: Annotated[Literal["auto"] | int, whole(1, auto=True)] = "auto"
    """Whole experts on each rank under `balanced`."""
    place_every: Count = 100
    """Updates between placements under `affinity`."""
    limit: LimitSettings | None = None
    farskip: LayerShare = 0.0
    distill: Switch = False
    """Learn from the same pretrained weights in their ordinary wiring, and not from the next token."""
    balance: Annotated[Literal["global", "previous-step"], ANY_CASE] = "global"
    bias_rate: Annotated[float, real(below=1)] = 1e-3
    node_ranks: Annotated[Literal["auto"] | int, whole(1, auto=True)] = "auto"
    """How many consecutive ranks share fast links."""
    rail: RailSettings = RailSettings()
    log_every: Count = 10

    def slots_among(self, ep: int, experts: MoeShape | None) -> int:
        """Whole experts that a rank gathers for each call. 0 where it keeps whole ones instead."""
        if self.placement != "balanced" or ep == 1 or experts is None:
            return 0
        return -(-2 * experts.count // ep) if self.slots == "auto" else max(self.slots, -(-experts.count // ep))
