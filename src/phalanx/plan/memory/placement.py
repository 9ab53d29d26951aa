"""Placement Semantics (Mehta, arXiv 2601.02311): give each state a placement, and memory and traffic follow.

Each state here has two modes, because FSDP2 keeps a state one way between steps and another way during one.
"""

from dataclasses import dataclass
from enum import Enum
from functools import lru_cache
from typing import NamedTuple

from phalanx.plan.workload import PHALANX, Trainer
from phalanx.spec.layout.layout import Layout


class Mode(Enum):
    REPLICATED = "replicated"
    SHARDED = "sharded"
    GATHERED = "sharded, and gathered for each use"
    RECOMPUTED = "recomputed"
    OFFLOADED = "offloaded"

    def held(self, whole: int, shard: int) -> int:
        """What stays on a device, apart from the piece that is in use."""
        if self is Mode.REPLICATED:
            return whole
        return shard if self in (Mode.SHARDED, Mode.GATHERED) else 0


class StatePlacement(NamedTuple):
    at_rest: Mode
    in_step: Mode


class Spread(NamedTuple):
    """A tensor among the ranks that compute with it: `copies` full copies, each cut into `shards` shards."""

    shard: int
    shards: int
    copies: int

    @property
    def whole(self) -> int:
        return self.shard * self.shards


@dataclass(frozen=True)
class Placements:
    parameters: StatePlacement
    optimizer: StatePlacement
    gradients: StatePlacement
    activations: StatePlacement

    def gathers(self, rounds: int) -> int:
        """All-gathers of a layer's weights in a step of `rounds` micro-batches."""
        return 2 * rounds if self.parameters.in_step is Mode.GATHERED else 1

    def scatters(self, rounds: int) -> int:
        """Reduce-scatters of its gradients."""
        return 1 if self.gradients.in_step is Mode.REPLICATED else rounds


def sent(spread: Spread, gathers: int, scatters: int, weight_bytes: int, gradient_bytes: int) -> int:
    """Bytes that one device sends to keep a tensor's shards and copies in step."""
    between_shards = (spread.shards - 1) * spread.shard * (gathers * weight_bytes + scatters * gradient_bytes)
    return between_shards + all_reduced(spread.shard * gradient_bytes, spread.copies)


def all_reduced(size: int, ranks: int) -> int:
    """Bytes that each rank sends in a ring all-reduce."""
    return 2 * (ranks - 1) * size // ranks


def paper_placements(zero: int) -> Placements:
    """The ZeRO paper's stages, each of which shards one more state."""

    def placed(from_stage: int, mode: Mode = Mode.SHARDED) -> StatePlacement:
        return StatePlacement(mode, mode) if zero >= from_stage else StatePlacement(Mode.REPLICATED, Mode.REPLICATED)

    return Placements(placed(3, Mode.GATHERED), placed(1), placed(2), StatePlacement(Mode.SHARDED, Mode.SHARDED))


def placements(layout: Layout, trainer: Trainer = PHALANX, on_cpu: bool = False) -> Placements:
    """Where a trainer keeps each state. On CPU ranks the host is the device, so offloading moves nothing."""
    flat = trainer.sharding == "flat"
    return _placements(layout.zero, layout.pp > 1, layout.recompute, () if on_cpu else layout.offload, flat)


@lru_cache(maxsize=256)
def _placements(zero: int, pipelined: bool, recompute: str, offload: tuple[str, ...], flat: bool) -> Placements:
    def at_rest(state: str) -> Mode:
        if state in offload or "parameters" in offload:
            return Mode.OFFLOADED
        return Mode.SHARDED if zero else Mode.REPLICATED

    made = Mode.RECOMPUTED if recompute == "full" else Mode.SHARDED
    activations = StatePlacement(Mode.OFFLOADED if "activations" in offload else Mode.SHARDED, made)
    # A pipeline would gather and reduce for every micro-batch, so it keeps both whole during a step.
    stage = min(zero, 1) if pipelined else zero
    paper = paper_placements(stage)
    if flat and stage < 3:
        return Placements(paper.parameters, paper.optimizer, paper.gradients, activations)
    return Placements(
        parameters=StatePlacement(at_rest("parameters"), paper.parameters.in_step),
        optimizer=StatePlacement(at_rest("optimizer"), at_rest("optimizer")),
        gradients=StatePlacement(at_rest("gradients"), paper.gradients.in_step),
        activations=activations,
    )


class PaperFigures(NamedTuple):
    memory: int
    """Bytes of parameters, gradients and optimizer state on each device."""
    traffic: int
    """Bytes that each device sends in a step."""


def paper_figures(parameters: int, devices: int, zero: int, rounds: int = 1) -> PaperFigures:
    """The ZeRO paper's accounting: 2 bytes for a weight, 2 for its gradient and 12 for its optimizer state."""
    placed = paper_placements(zero)
    shards = devices if placed.optimizer.at_rest is Mode.SHARDED else 1
    spread = Spread(-(-parameters // shards), shards, devices // shards)
    states = ((placed.parameters, 2), (placed.gradients, 2), (placed.optimizer, 12))
    return PaperFigures(
        memory=sum(size * state.at_rest.held(parameters, spread.shard) for state, size in states),
        traffic=sent(spread, placed.gathers(rounds), placed.scatters(rounds), 2, 2),
    )
