"""Defines the base class of the engine's optimizers, which update plain local shards of the weights.

An optimizer declares its state in `spec.optimizer_state`, and implements `step`. Checkpoints, snapshots, offloading
and the migration of experts follow from the declaration.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from phalanx.distributed.mesh import Mesh
from phalanx.distributed.shards import ParameterShard
from phalanx.distributed.side_stream import SideStreamCopy
from phalanx.distributed.whole_matrices import gather_matrices
from phalanx.spec.job import Job
from phalanx.spec.optimizer_state import ParameterState, state_of


class ShardTensors(NamedTuple):
    """One shard's weight, with its gradient and its optimizer state, which have the weight's shape."""

    shard: ParameterShard
    weight: Tensor
    grad: Tensor
    state: Mapping[str, Tensor]


class Optimizer(ABC):
    """Holds one rank's shards of the declared state, on the device or offloaded to the host."""

    def __init__(self, job: Job, shards: Sequence[ParameterShard], mesh: Mesh) -> None:
        self.settings = job.run.optimizer
        self._shards, self._mesh = shards, mesh
        self._experts_are_sharded = job.run.moe.slots_among(job.layout.ep, job.shape.experts) > 0
        on_host = "optimizer" in job.layout.offload
        self.state = [
            {name: _zeros_like(shard.weight, on_host) for name in self.declared(shard).names} for shard in shards
        ]
        """Holds each shard's state, by name."""
        self.updates = torch.zeros(1, dtype=torch.float64, device=shards[0].weight.device)
        """Says how many gradients the state has taken in since it was zero."""

    @abstractmethod
    def step(self, grads: Sequence[Tensor], norm: Tensor, lr: float) -> None:
        """Updates the weights, and may overwrite the gradients. Every rank calls this together.

        It must change nothing if `norm`, the norm of the whole model's gradient, is not finite.
        """

    def counters(self) -> dict[str, Tensor]:
        """Returns any further state, which is the same on every rank. A checkpoint may lack it, and gives zeros."""
        return {}

    def reset(self) -> None:
        for state in (*self.state, self.counters()):
            for values in state.values():
                values.zero_()
        self.updates.zero_()

    def declared(self, shard: ParameterShard) -> ParameterState:
        fused = shard.fused_parameter
        declared = {state_of(self.settings, part.parameter) for part in fused.parts}
        if len(declared) > 1:
            raise ValueError(f"{self.settings.name} declares different state for parameters fused into {fused.name}")
        return declared.pop()

    def shard_tensors(self, grads: Sequence[Tensor]) -> list[ShardTensors]:
        return [
            ShardTensors(shard, shard.weight, grad, state)
            for shard, grad, state in zip(self._shards, grads, self.state, strict=True)
        ]

    def whole_matrices(self, shard: ParameterShard, values: Tensor) -> dict[str, Tensor]:
        """Returns, by name, the whole logical matrices of which `values` holds a part.

        `values` has the shape of the shard's weight. Every rank of a stage must ask for the same shards in the same
        order, also for one that is empty here. `ParameterShard.copy_own_part` writes a result back.
        """
        if self.declared(shard).elementwise:
            raise ValueError(f"{self.settings.name} declares its update of {shard.fused_parameter.name} elementwise")
        return gather_matrices(shard, values, self._mesh, self._experts_are_sharded)

    def clip_divisor(self, norm: Tensor) -> Tensor:
        """Returns what clipping by the global norm divides the gradient by."""
        if self.settings.clip != "global":
            return torch.ones_like(norm)
        return ((norm + 1e-6) / self.settings.max_grad_norm).clamp(min=1)

    def weight_decay(self, weight: Tensor) -> float:
        """Returns the weight's decay. Matrices decay; norms and biases do not."""
        return self.settings.weight_decay if weight.ndim > 1 else 0.0


def on_weights_device(shards: Iterable[ShardTensors]) -> Iterator[ShardTensors]:
    """Yields each shard's tensors on its weight's device, so that offloaded state visits it one shard at a time.

    A shard's state returns on a side stream while the next one's arrives. The host waits once, for the last.
    """
    returning = None
    for kept in shards:
        device = kept.weight.device
        grad = kept.grad.to(device, non_blocking=True)
        state = {name: values.to(device, non_blocking=True) for name, values in kept.state.items()}
        yield ShardTensors(kept.shard, kept.weight, grad, state)
        offloaded = [(values, state[name]) for name, values in kept.state.items() if values.device != device]
        if offloaded:
            if returning:
                returning.wait()
            returning = SideStreamCopy(offloaded, device, "offload")
    if returning:
        returning.synchronize()


def chunks_of(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Yields matching chunks of the tensors' elements, which stay in the cache from one operation to the next."""
    return zip(*(each.view(-1).split(2**16 if each.is_cpu else 2**26) for each in tensors), strict=True)


def _zeros_like(weight: Tensor, on_host: bool) -> Tensor:
    device = "cpu" if on_host else weight.device
    return torch.zeros(weight.shape, dtype=weight.dtype, device=device, pin_memory=on_host and not weight.is_cpu)
