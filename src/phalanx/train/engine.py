"""One training step under any layout: `gradients` changes no lasting state, and `apply` makes the update."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Literal, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from phalanx.distributed import fixed_point, gradient_sync, torch_private
from phalanx.distributed.fsdp import Precision, expect_backward, release_gathered
from phalanx.distributed.mesh import Mesh
from phalanx.distributed.offload import offloads_of
from phalanx.distributed.pipeline import Pipeline
from phalanx.distributed.shards import TensorShard
from phalanx.model.forward_context import ForwardContext, MicroBatch
from phalanx.model.moe.dispatch.dispatcher import TokenDispatcher
from phalanx.model.moe.placement.placement import placement_of
from phalanx.model.parallelize import build_stages
from phalanx.spec.job import Job
from phalanx.train.batch import Batch
from phalanx.train.optim.state import TrainState

T = TypeVar("T")


@dataclass(frozen=True)
class DeviceMetrics:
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
    extra: dict[str, Tensor] = field(default_factory=dict)
    """The objective's own scalar metrics, by the names under which they are logged."""

    @property
    def expert_load(self) -> Tensor:
        return self.layer_load.sum(0)


class Engine:
    def __init__(self, job: Job, mesh: Mesh, precision: Precision, compiled: bool = False) -> None:
        self.job, self.mesh, self.precision = job, mesh, precision
        self.fixed_point = fixed_point.FixedPointGradients(mesh.device) if job.run.train.numerics == "exact" else None
        self.loss_scale = fixed_point.LOSS_SCALE if self.fixed_point else 1.0
        self.token_dispatcher = TokenDispatcher(job, mesh)
        self.stages, self.shards = build_stages(job, mesh, self.token_dispatcher, precision, compiled, self.fixed_point)
        self._offloads = offloads_of(mesh.layout.offload, self.stages, self.shards, mesh.device)
        self.pipeline = Pipeline(self.stages, mesh, precision.compute)
        self.state = TrainState(job, self.shards, mesh.device)
        for stage in self.stages:
            for layer, block in stage.layers().items():
                block.router_bias = self.state.router_biases.get(layer)
        self.placement = placement_of(job)(job, mesh, self.token_dispatcher, self.stages, self.state)

    def load(self, fill: Callable[[list[TensorShard]], T]) -> T:
        """Takes the whole state from `fill`, with the experts where they were. Uses no collectives of its own."""
        self.state.wait_for_copies()
        if self.placement.migrates_experts:
            fill(self.state.placement_tensor_shards())
            self.placement.adopt()
        result = fill(self.state.tensor_shards())
        self.placement.adopt()
        return result

    def gradients(self, batch: Batch) -> DeviceMetrics:
        """Leaves in each shard the gradient of the mean loss over the global batch, before any clipping."""
        for shard in self.shards:
            shard.drop_grad()
        self.placement.begin_pass(batch.tokens)
        # The only division: every sum over micro-batches and ranks after this is a plain sum.
        forward_context = self._forward_context(batch.micro_batches, "loss", self.loss_scale / batch.total_loss_weight)
        forward_context.z_weight = self.job.run.optimizer.z_loss
        with ExitStack() as stack:
            for offload in self._offloads:
                stack.enter_context(offload.active())
            self._forward_backward(forward_context, batch)
        gradient_sync.sum_over_tensor_ranks(self.shards, self.mesh)
        if self.job.shape.tied and self.mesh.layout.pp > 1:
            gradient_sync.sum_tied_embeddings(self.shards, self.mesh)
        if self.fixed_point:
            torch_private.foreach_mul_([shard.grad for shard in self.shards], 1 / self.loss_scale)
        return self._measure(forward_context, batch)

    def apply(self, device_metrics: DeviceMetrics, lr: float) -> None:
        grads = [shard.grad for shard in self.shards]
        self.state.update(grads, device_metrics.grad_norm, device_metrics.layer_load, device_metrics.sequences, lr)
        for shard in self.shards:
            shard.drop_grad()
        del grads
        self.placement.update(device_metrics.layer_load, device_metrics.grad_norm)

    def drop_gradients(self) -> None:
        for shard in self.shards:
            shard.drop_grad()

    def reference_engines(self) -> dict[str, "Engine"]:
        """Frozen models whose validation losses are logged beside this one's, by the name of the field."""
        return {}

    def gradient_tensor_shards(self) -> list[TensorShard]:
        return [tensor_shard for shard in self.shards for tensor_shard in shard.tensor_shards(shard.grad)]

    def infer(self, batches: Sequence[MicroBatch], goal: Literal["loss", "logits"], weight: float = 1.0) -> Tensor:
        """The weighted sum, over every rank's counted tokens, of their losses or their logits."""
        forward_context = self._forward_context(batches, goal, weight * self.loss_scale)
        self.pipeline.forward(forward_context)
        total = self._total(forward_context.results, () if goal == "loss" else (self.job.shape.vocab,))
        dist.all_reduce(total)
        return total / self.loss_scale

    def release(self) -> None:
        """Frees the parameters that `infer` left gathered."""
        for stage in self.stages:
            release_gathered(stage)

    def _forward_backward(self, forward_context: ForwardContext, batch: Batch) -> None:
        """The balance loss's gradient depends on the whole batch's routing, which must be known before any backward.

        So the batch is first routed without gradients. Outside a pipeline the first micro-batch is spared that trip,
        unless the bits must not depend on which micro-batch comes first.
        """
        experts, layout = self.job.shape.experts, self.mesh.layout
        load = None
        if experts and experts.balance_weight and self.job.run.moe.balance == "previous-step":
            forward_context.pressure = self._pressure(self.state.expert_load, batch)
        elif experts and experts.balance_weight:
            spared = layout.pp == 1 and not self.fixed_point
            load = self._route(batch.micro_batches[spared:])
            if not spared:
                dist.all_reduce(load)
                forward_context.pressure, load = self._pressure(load, batch), None
        if layout.pp > 1:
            self.pipeline.forward_backward(forward_context)
            return
        for turn in range(len(forward_context.batches)):
            loss = self.stages[0](torch.empty(0, device=self.mesh.device), forward_context)
            if load is not None and turn == 0:
                dist.all_reduce(load.add_(forward_context.load.sum(0)))
                forward_context.pressure = self._pressure(load, batch)
            expect_backward(self.stages[0], layout.zero, last=turn == len(forward_context.batches) - 1)
            loss.backward()

    def _route(self, batches: Sequence[MicroBatch]) -> Tensor:
        forward_context = self._forward_context(batches, "routing")
        self.pipeline.forward(forward_context)
        return forward_context.load.sum(0)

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

    def _measure(self, forward_context: ForwardContext, batch: Batch) -> DeviceMetrics:
        device, layout = self.mesh.device, self.mesh.layout
        grads = [shard.grad for shard in self.shards if shard.primary and shard.grad.numel()]
        squares = torch.zeros((), dtype=torch.float64, device=device)
        if self.fixed_point:
            # Twice the uses of one tensor, because a tied embedding's two copies are summed as well.
            terms = 2 * -(-batch.sequences // self.job.micro_batch) * layout.cp * layout.tp
            squares.masked_fill_(self.fixed_point.overflowed(terms), torch.inf)
        elif grads:
            squares += torch.stack(torch_private.foreach_norm(grads)).double().square().sum().to(device)
        z_losses = [self._total(forward_context.z_losses, (1,))] if forward_context.z_weight else []
        routed = torch.cat([forward_context.load, forward_context.probability[None]])
        sums = torch.cat([self._total(forward_context.results, (1,)), squares[None], *z_losses, routed.flatten()])
        dist.all_reduce(sums)
        load, probability = sums[2 + len(z_losses) :].view(routed.shape).split(len(forward_context.load))
        norm = sums[1] + fixed_point.exact_norm(grads, device) if self.fixed_point else sums[1].sqrt()
        z_loss = sums[2] / self.loss_scale if z_losses else torch.zeros_like(norm)
        balance_loss = self._balance_slope(load.sum(0), batch) @ probability[0]
        return DeviceMetrics(sums[0] / self.loss_scale, balance_loss, norm, load, z_loss, batch.sequences)

    def _total(self, results: Sequence[Tensor], shape: tuple[int, ...]) -> Tensor:
        total = torch.zeros(shape, dtype=torch.float64, device=self.mesh.device)
        for result in results:
            total += result.round() if self.fixed_point else result
        return total

    def _forward_context(
        self, batches: Sequence[MicroBatch], goal: Literal["loss", "routing", "logits"], token_weight: float = 1.0
    ) -> ForwardContext:
        load = self.state.expert_load.new_zeros(self.job.shape.layers, len(self.state.expert_load))
        return ForwardContext(batches, goal, load, token_weight)
