"""One training step under any layout: `gradients` changes no lasting state, and `apply` makes the update."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Literal, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from phalanx.comm import torch_private
from phalanx.comm.mesh import Mesh
from phalanx.dispatch.hub import Hub
from phalanx.model.piece import Piece
from phalanx.model.sweep import MicroBatch, Sweep
from phalanx.parallel import copies, exact
from phalanx.parallel.build import build_stages
from phalanx.parallel.offload import offloads_of
from phalanx.parallel.pipeline import Pipeline
from phalanx.parallel.zero import Precision, expect_backward, release_gathered
from phalanx.spec.job import Job
from phalanx.train.batch import Batch
from phalanx.train.placement import placement_of
from phalanx.train.state import TrainState

T = TypeVar("T")


@dataclass(frozen=True)
class Measures:
    """A step's figures for the whole global batch, the same on every rank, and still on the device."""

    loss: Tensor
    balance_loss: Tensor
    grad_norm: Tensor
    """Not finite if the gradient must not be applied."""
    layer_load: Tensor
    """Tokens that each expert took, [layers, experts]. A dense layer's row is zero."""
    z_loss: Tensor
    """The penalty, weight included. It is in the gradient, and not in `loss`."""
    sequences: int
    kl: Tensor | None = None
    """From the teacher, under `moe.distill`. It is then in the gradient, and `loss` is not."""

    @property
    def expert_load(self) -> Tensor:
        return self.layer_load.sum(0)


class Engine:
    def __init__(self, job: Job, mesh: Mesh, precision: Precision, compiled: bool = False) -> None:
        self.job, self.mesh, self.precision = job, mesh, precision
        self.grid = exact.Grid(mesh.device) if job.run.train.numerics == "exact" else None
        self.loss_scale = exact.LOSS_SCALE if self.grid else 1.0
        self.hub = Hub(job, mesh)
        self.stages, self.shards = build_stages(job, mesh, self.hub, precision, compiled, self.grid)
        self._offloads = offloads_of(mesh.layout.offload, self.stages, self.shards, mesh.device)
        self.pipeline = Pipeline(self.stages, mesh, precision.compute)
        self.state = TrainState(job, self.shards, mesh.device)
        for stage in self.stages:
            for layer, block in stage.layers().items():
                block.router_bias = self.state.router_biases.get(layer)
        self.placement = placement_of(job)(job, mesh, self.hub, self.stages, self.state)

    def load(self, fill: Callable[[list[Piece]], T]) -> T:
        """Takes the whole state from `fill`, with the experts where they were. Uses no collectives of its own."""
        self.state.wait_for_copies()
        if self.placement.names_pieces:
            fill(self.state.placement_pieces())
            self.placement.adopt()
        result = fill(self.state.pieces())
        self.placement.adopt()
        return result

    def gradients(self, batch: Batch) -> Measures:
        """Leaves in each shard the gradient of the mean loss over the global batch, before any clipping."""
        for shard in self.shards:
            shard.drop_grad()
        self.placement.begin_pass(batch.tokens)
        # The only division: every sum over micro-batches and ranks after this is a plain sum.
        sweep = self._sweep(batch.micro_batches, "loss", self.loss_scale / batch.tokens)
        sweep.z_weight = self.job.run.optimizer.z_loss
        with ExitStack() as stack:
            for offload in self._offloads:
                stack.enter_context(offload.active())
            self._forward_backward(sweep, batch)
        copies.sum_over_tensor_ranks(self.shards, self.mesh)
        if self.job.shape.tied and self.mesh.layout.pp > 1:
            copies.sum_tied_embeddings(self.shards, self.mesh)
        if self.grid:
            torch_private.foreach_mul_([shard.grad for shard in self.shards], 1 / self.loss_scale)
        return self._measure(sweep, batch)

    def apply(self, measures: Measures, lr: float) -> None:
        grads = [shard.grad for shard in self.shards]
        self.state.update(grads, measures.grad_norm, measures.layer_load, measures.sequences, lr)
        for shard in self.shards:
            shard.drop_grad()
        del grads
        self.placement.update(measures.layer_load, measures.grad_norm)

    def gradient_pieces(self) -> list[Piece]:
        return [piece for shard in self.shards for piece in shard.pieces(shard.grad)]

    def infer(self, batches: Sequence[MicroBatch], goal: Literal["loss", "logits"], weight: float = 1.0) -> Tensor:
        """The weighted sum, over every rank's counted tokens, of their losses or their logits."""
        sweep = self._sweep(batches, goal, weight * self.loss_scale)
        self.pipeline.forward(sweep)
        total = self._total(sweep.results, () if goal == "loss" else (self.job.shape.vocab,))
        dist.all_reduce(total)
        return total / self.loss_scale

    def release(self) -> None:
        """Frees the parameters that `infer` left gathered."""
        for stage in self.stages:
            release_gathered(stage)

    def _forward_backward(self, sweep: Sweep, batch: Batch) -> None:
        """The balance loss's gradient depends on the whole batch's routing, which must be known before any backward.

        So the batch is first routed without gradients. Outside a pipeline the first micro-batch is spared that trip,
        unless the bits must not depend on which micro-batch comes first.
        """
        experts, layout = self.job.shape.experts, self.mesh.layout
        load = None
        if experts and experts.balance_weight and self.job.run.moe.balance == "previous-step":
            sweep.pressure = self._pressure(self.state.expert_load, batch)
        elif experts and experts.balance_weight:
            spared = layout.pp == 1 and not self.grid
            load = self._route(batch.micro_batches[spared:])
            if not spared:
                dist.all_reduce(load)
                sweep.pressure, load = self._pressure(load, batch), None
        if layout.pp > 1:
            self.pipeline.forward_backward(sweep)
            return
        for turn in range(len(sweep.batches)):
            loss = self.stages[0](torch.empty(0, device=self.mesh.device), sweep)
            if load is not None and turn == 0:
                dist.all_reduce(load.add_(sweep.load.sum(0)))
                sweep.pressure = self._pressure(load, batch)
            expect_backward(self.stages[0], layout.zero, last=turn == len(sweep.batches) - 1)
            loss.backward()

    def _route(self, batches: Sequence[MicroBatch]) -> Tensor:
        sweep = self._sweep(batches, "routing")
        self.pipeline.forward(sweep)
        return sweep.load.sum(0)

    def _pressure(self, load: Tensor, batch: Batch) -> Tensor:
        assert self.job.shape.experts is not None
        weight = self.job.shape.experts.balance_weight * self.loss_scale
        return (weight * self._balance_slope(load, batch)).to(self.precision.master)

    def _balance_slope(self, load: Tensor, batch: Batch) -> Tensor:
        """The balance loss is this, dotted with each expert's summed probability. Layers pool, as in `transformers`."""
        experts = self.job.shape.experts
        if experts is None:
            return load
        share_of_tokens = experts.top_k * load / load.sum().clamp(min=1)
        return experts.count * share_of_tokens / (batch.tokens * len(experts.layers))

    def _measure(self, sweep: Sweep, batch: Batch) -> Measures:
        device, layout = self.mesh.device, self.mesh.layout
        grads = [shard.grad for shard in self.shards if shard.primary and shard.grad.numel()]
        squares = torch.zeros((), dtype=torch.float64, device=device)
        if self.grid:
            # Twice the uses of one tensor, because a tied embedding's two copies are summed as well.
            terms = 2 * -(-batch.sequences // self.job.micro_batch) * layout.cp * layout.tp
            squares.masked_fill_(self.grid.overflowed(terms), torch.inf)
        elif grads:
            squares += torch.stack(torch_private.foreach_norm(grads)).double().square().sum().to(device)
        z_losses = [self._total(sweep.z_losses, (1,))] if sweep.z_weight else []
        routed = torch.cat([sweep.load, sweep.probability[None]])
        sums = torch.cat([self._total(sweep.results, (1,)), squares[None], *z_losses, routed.flatten()])
        dist.all_reduce(sums)
        load, probability = sums[2 + len(z_losses) :].view(routed.shape).split(len(sweep.load))
        norm = sums[1] + exact.exact_norm(grads, device) if self.grid else sums[1].sqrt()
        z_loss = sums[2] / self.loss_scale if z_losses else torch.zeros_like(norm)
        balance_loss = self._balance_slope(load.sum(0), batch) @ probability[0]
        return Measures(sums[0] / self.loss_scale, balance_loss, norm, load, z_loss, batch.sequences)

    def _total(self, results: Sequence[Tensor], shape: tuple[int, ...]) -> Tensor:
        total = torch.zeros(shape, dtype=torch.float64, device=self.mesh.device)
        for result in results:
            total += result.round() if self.grid else result
        return total

    def _sweep(
        self, batches: Sequence[MicroBatch], goal: Literal["loss", "routing", "logits"], token_weight: float = 1.0
    ) -> Sweep:
        load = self.state.expert_load.new_zeros(self.job.shape.layers, len(self.state.expert_load))
        return Sweep(batches, goal, load, token_weight)
