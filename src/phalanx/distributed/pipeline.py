"""Running micro-batches through the stages of a pipeline, on `torch.distributed.pipelining`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed import pipelining

from phalanx.distributed import torch_private
from phalanx.distributed.collectives import exchange
from phalanx.distributed.mesh import Mesh
from phalanx.model.forward_context import ForwardContext
from phalanx.model.linear import DeferredWgrad
from phalanx.model.stage import Stage

_SCHEDULES: dict[str, Any] = {
    "gpipe": pipelining.ScheduleGPipe,
    "1f1b": pipelining.Schedule1F1B,
    "interleaved": pipelining.ScheduleInterleaved1F1B,
    "zero-bubble": pipelining.ScheduleInterleavedZeroBubble,
    "dualpipe": pipelining.ScheduleDualPipeV,
}


class Pipeline:
    """This rank's stages. Only hidden states cross between ranks: every stage reads the tokens for itself."""

    def __init__(self, stages: Sequence[Stage], mesh: Mesh, dtype: torch.dtype) -> None:
        self.stages, self.mesh, self.dtype = stages, mesh, dtype
        layout = mesh.layout
        self.rank_of = {stage: rank for rank in range(layout.pp) for stage in layout.stages_of(rank)}
        self.weight_work = {stage.index: DeferredWgrad() for stage in stages if layout.splits_backward}
        for stage in stages:
            for unit in stage.units():
                unit.later = self.weight_work.get(stage.index)
        self._schedule: Any = None
        self._rounds = 0

    def forward_backward(self, forward_context: ForwardContext) -> None:
        rounds = len(forward_context.batches)
        if rounds != self._rounds:
            self._schedule, self._rounds = self._new_schedule(forward_context), rounds
        # The schedule wants inputs and targets to cut up; the real ones travel in the sweep.
        nothing = torch.zeros(rounds, device=self.mesh.device)
        inputs = (nothing,) if self.stages[0].index == 0 else ()
        self._schedule.step(*inputs, target=nothing, return_outputs=False, forward_context=forward_context)

    @torch.no_grad()
    def forward(self, forward_context: ForwardContext) -> None:
        """Forward passes alone, in lockstep: at each tick stage s takes micro-batch `tick - s`, and all hand on."""
        rounds, last, here = len(forward_context.batches), self.mesh.layout.stages - 1, self.mesh.pp.index
        inbox = {0: torch.empty(0, device=self.mesh.device)}
        for tick in range(rounds + last):
            busy = [stage for stage in self.stages if 0 <= tick - stage.index < rounds]
            made = {stage.index + 1: stage(inbox[stage.index], forward_context) for stage in busy}
            sends, receives = [], []
            for stage in range(max(tick - rounds + 2, 1), min(tick + 1, last) + 1):
                source, target = self.rank_of[stage - 1], self.rank_of[stage]
                if source == target == here:
                    inbox[stage] = made[stage]
                elif source == here:
                    sends.append((target, made[stage]))
                elif target == here:
                    inbox[stage] = self._input_like(stage, forward_context, self.mesh.device)
                    receives.append((source, inbox[stage]))
            if sends or receives:
                exchange(sends, receives, self.mesh.pp.group)

    def _input_like(self, stage: int, forward_context: ForwardContext, device: torch.device | str) -> Tensor:
        tokens = forward_context.batches[0].tokens.numel() // self.mesh.tp.size * self.stages[0].streams[stage]
        return torch.empty(tokens, self.stages[0].shape.hidden, dtype=self.dtype, device=device)

    def _new_schedule(self, forward_context: ForwardContext) -> Any:
        layout = self.mesh.layout
        # Stating the shapes spares a trial forward pass, and the pickles in which ranks would report them.
        hidden = [self._input_like(stage, forward_context, "meta").requires_grad_() for stage in range(layout.stages)]
        loss = torch.empty((), dtype=torch.float64, device="meta", requires_grad=True)
        stages = [
            pipelining.PipelineStage(
                stage,
                stage.index,
                layout.stages,
                self.mesh.device,
                input_args=(hidden[stage.index] if stage.embedding is None else torch.empty(1, device="meta"),),
                output_args=(hidden[stage.index + 1] if stage.head is None else loss,),
                group=self.mesh.pp.group,
                dw_builder=self.weight_work[stage.index].take if layout.splits_backward else None,
            )
            for stage in self.stages
        ]
        for each in stages:
            torch_private.skip_warm_up_with_self(each)
        one_stage = layout.schedule in ("gpipe", "1f1b")
        return _SCHEDULES[layout.schedule](
            stages[0] if one_stage else stages,
            len(forward_context.batches),
            loss_fn=lambda loss, _: loss,
            scale_grads=False,
        )
