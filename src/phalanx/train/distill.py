"""Self-distillation (FarSkip's FCSD): a rewired model learns the predictions that its weights made before."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch.distributed as dist

from phalanx.checkpoint.hf.load import load_pretrained
from phalanx.distributed.fsdp import Precision, release_gathered
from phalanx.distributed.mesh import Mesh
from phalanx.distributed.shards import TensorShard
from phalanx.model.forward_context import ForwardContext
from phalanx.spec.job import Job
from phalanx.spec.model.routing_limit import CONFIG_KEY
from phalanx.train.batch import Batch
from phalanx.train.engine import DeviceMetrics, Engine
from phalanx.train.guards.layer_hooks import LayerHooks

Fill = Callable[[list[TensorShard]], None]


def engine_for(job: Job, mesh: Mesh, precision: Precision, compiled: bool, fill: Fill | None = None) -> Engine:
    """`fill` gives a teacher its weights, in place of `model.source`."""
    if not job.run.moe.distill:
        return Engine(job, mesh, precision, compiled)
    return Distiller(job, mesh, precision, compiled, fill or partial(load_pretrained, job.model))


class Distiller(Engine):
    """The gradient is that of KL(teacher || student). The teacher never changes, so no checkpoint holds it."""

    def __init__(self, job: Job, mesh: Mesh, precision: Precision, compiled: bool, fill: Fill) -> None:
        experts = job.shape.experts
        if experts and CONFIG_KEY not in job.model.config:  # The teacher was not trained under the run's limit.
            experts = replace(experts, limit=None)
        model = replace(job.model, shape=replace(job.shape, farskip_layers=0, experts=experts))
        run = job.run.model_copy(update={"moe": job.run.moe.model_copy(update={"placement": "fixed"})})
        self._teacher = Engine(replace(job, model=model, run=run), mesh, precision, compiled)
        del self._teacher.state.optimizer  # Before the student is built, which then takes this memory.
        fill(self._teacher.state.weights())
        LayerHooks(
            self._teacher.stages
        )  # An audit then blames the rank where the teacher went wrong, not the last stage.
        super().__init__(job, mesh, precision, compiled)

    @property
    def teacher(self) -> Engine:
        """Its tokens travel as the student's do, which under `moe.dispatch: auto` is settled late."""
        token_dispatcher = self._teacher.token_dispatcher
        token_dispatcher.dispatch, token_dispatcher.ep_group.node_ranks = (
            self.token_dispatcher.dispatch,
            self.token_dispatcher.ep_group.node_ranks,
        )
        return self._teacher

    def reference_engines(self) -> dict[str, Engine]:
        return {"teacher_loss": self.teacher}

    def _forward_backward(self, forward_context: ForwardContext, batch: Batch) -> None:
        teacher = self.teacher
        taught = teacher._forward_context(batch.micro_batches, "loss")
        taught.teaches = True
        teacher.pipeline.forward(taught)
        for stage in teacher.stages:
            release_gathered(stage.blocks)  # The output matrix stays: the student's head makes the teacher's logits.
        forward_context.teacher_outputs = taught.teacher_outputs
        super()._forward_backward(forward_context, batch)
        teacher.release()

    def _measure(self, forward_context: ForwardContext, batch: Batch) -> DeviceMetrics:
        kl = self._total(forward_context.divergences, ())
        dist.all_reduce(kl)
        return replace(super()._measure(forward_context, batch), extra={"kl": kl / self.loss_scale})
