"""Describes where ZeRO keeps parameters, gradients, optimizer state and activations, from which memory and traffic
follow.

The method is that of Placement Semantics (Mehta, arXiv 2601.02311). Each state here has two modes, because FSDP2 keeps
a state one way between steps and another way during one.
"""

from dataclasses import dataclass
from enum import Enum
from functools import lru_cache
from typing import NamedTuple

from phalanx.plan.workload import PHALANX, Trainer
from phalanx.spec.layout.layout import Layout


class Mode(Enum):
    """A way to keep a state among the data-parallel ranks."""

    REPLICATED = "replicated"
    SHARDED = "sharded"
    GATHERED = "sharded, and gathered for each use"
    RECOMPUTED = "recomputed"
    OFFLOADED = "offloaded"

    def resident(self, whole: int, shard: int) -> int:
        """Returns what stays on a device, apart from the unit that is in use."""
        if self is Mode.REPLICATED:
            return whole
        return shard if self in (Mode.SHARDED, Mode.GATHERED) else 0


class StatePlacement(NamedTuple):
    """A state's mode between steps, and during one."""

    at_rest: Mode
    in_step: Mode


@dataclass(frozen=True)
class Placements:
    """The placement of each of the four states of training."""

    parameters: StatePlacement
    optimizer: StatePlacement
    gradients: StatePlacement
    activations: StatePlacement

    def all_gathers(self, num_micro_batches: int) -> int:
        """Returns the number of all-gathers of a layer's weights in a step."""
        return 2 * num_micro_batches if self.parameters.in_step is Mode.GATHERED else 1

    def reduce_scatters(self, num_micro_batches: int) -> int:
        """Returns the number of reduce-scatters of a layer's gradients in a step."""
        return 1 if self.gradients.in_step is Mode.REPLICATED else num_micro_batches


class Sharding(NamedTuple):
    """A tensor among the ranks that use it: `copies` full copies, each cut into `shards` of `shard` elements."""

    shard: int
    shards: int
    copies: int

    @property
    def whole(self) -> int:
        return self.shard * self.shards

    def sent_bytes(self, all_gathers: int, reduce_scatters: int, weight_bytes: int, gradient_bytes: int) -> int:
        """Returns what one device sends in a step: those collectives between the shards, and an all-reduce between
        copies.
        """
        for_each_element = all_gathers * weight_bytes + reduce_scatters * gradient_bytes
        between_shards = (self.shards - 1) * self.shard * for_each_element
        return between_shards + all_reduce_bytes(self.shard * gradient_bytes, self.copies)


class PaperFigures(NamedTuple):
    """Plain data parallelism by the ZeRO paper's accounting."""

    memory: int
    """Holds the bytes of parameters, gradients and optimizer state on each device."""
    traffic: int
    """Holds the bytes that each device sends in a step."""


def placements(layout: Layout, trainer: Trainer = PHALANX, on_cpu: bool = False) -> Placements:
    """Returns where a trainer keeps each state. On CPU ranks the host is the device, so offloading moves nothing."""
    offload = () if on_cpu else layout.offload
    return _placements(layout.zero, layout.pp > 1, layout.recompute, offload, trainer.sharding == "flat")


def paper_figures(parameters: int, devices: int, zero: int, num_micro_batches: int = 1) -> PaperFigures:
    """Returns memory and traffic as the ZeRO paper has them. It counts 2 bytes for a weight, 2 for its gradient and 12
    for its optimizer state.
    """
    placed = _paper_placements(zero)
    shards = devices if placed.optimizer.at_rest is Mode.SHARDED else 1
    sharding = Sharding(-(-parameters // shards), shards, devices // shards)
    states = ((placed.parameters, 2), (placed.gradients, 2), (placed.optimizer, 12))
    all_gathers, reduce_scatters = placed.all_gathers(num_micro_batches), placed.reduce_scatters(num_micro_batches)
    return PaperFigures(
        memory=sum(size * state.at_rest.resident(parameters, sharding.shard) for state, size in states),
        traffic=sharding.sent_bytes(all_gathers, reduce_scatters, weight_bytes=2, gradient_bytes=2),
    )


def all_reduce_bytes(size: int, ranks: int) -> int:
    """Returns what each rank sends in a ring all-reduce of `size` bytes."""
    return 2 * (ranks - 1) * size // ranks


def _paper_placements(zero: int) -> Placements:
    """Returns the placements at one of the ZeRO paper's stages, each of which shards one more state."""

    def from_stage(stage: int, mode: Mode) -> StatePlacement:
        mode = mode if zero >= stage else Mode.REPLICATED
        return StatePlacement(mode, mode)

    return Placements(
        optimizer=from_stage(1, Mode.SHARDED),
        gradients=from_stage(2, Mode.SHARDED),
        parameters=from_stage(3, Mode.GATHERED),
        activations=StatePlacement(Mode.SHARDED, Mode.SHARDED),
    )


@lru_cache(maxsize=256)
def _placements(zero: int, pipelined: bool, recompute: str, offload: tuple[str, ...], flat: bool) -> Placements:
    def at_rest(state: str) -> Mode:
        if state in offload or "parameters" in offload:
            return Mode.OFFLOADED
        return Mode.SHARDED if zero else Mode.REPLICATED

    activations = StatePlacement(
        at_rest=Mode.OFFLOADED if "activations" in offload else Mode.SHARDED,
        in_step=Mode.RECOMPUTED if recompute == "full" else Mode.SHARDED,
    )
    # A pipeline would gather and reduce for every micro-batch, so it keeps weights and gradients whole during a step.
    stage = min(zero, 1) if pipelined else zero
    paper = _paper_placements(stage)
    if flat and stage < 3:
        return Placements(paper.parameters, paper.optimizer, paper.gradients, activations)
    return Placements(
        parameters=StatePlacement(at_rest("parameters"), paper.parameters.in_step),
        optimizer=StatePlacement(at_rest("optimizer"), at_rest("optimizer")),
        gradients=StatePlacement(at_rest("gradients"), paper.gradients.in_step),
        activations=activations,
    )
