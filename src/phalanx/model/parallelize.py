"""Builds one rank's part of a model: split, compile, add recomputation, shard, and only then take memory."""

from collections.abc import Callable
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

from phalanx.distributed import torch_private
from phalanx.distributed.fixed_point import FixedPointGradients
from phalanx.distributed.fsdp import Precision, shard_module
from phalanx.distributed.mesh import Mesh
from phalanx.distributed.shards import ParameterShard
from phalanx.model.block import Block
from phalanx.model.module import UnitModule
from phalanx.model.moe.dispatch.dispatcher import TokenDispatcher
from phalanx.model.moe.experts import ExpertParallelExperts, GroupedExperts
from phalanx.model.stage import Stage
from phalanx.spec.job import Job
from phalanx.spec.layout.sharding import FsdpUnit

MOST_COMPILED_VARIANTS = 64


def build_stages(
    job: Job,
    mesh: Mesh,
    token_dispatcher: TokenDispatcher,
    precision: Precision,
    compiled: bool,
    fixed_point: FixedPointGradients | None,
) -> tuple[list[Stage], list[ParameterShard]]:
    """The shards' values are left uninitialised."""
    layout, seq_len = mesh.layout, job.run.data.seq_len
    slots = job.run.moe.slots_among(layout.ep, job.shape.experts)
    stages = [
        Stage(job.shape, mesh, token_dispatcher, index, seq_len, precision.master, slots)
        for index in layout.stages_of(mesh.coordinates.pp)
    ]
    for stage in stages:
        if job.run.train.attention != "auto":
            stage.attention = job.run.train.attention
        if compiled:
            _compile(stage)
        _add_recomputation(stage, mesh)
        _shard(stage, mesh, precision)
        stage.to_empty(device="cpu" if "parameters" in layout.offload else mesh.device)
        if fixed_point or layout.splits_backward:
            on_gathered_weights(
                stage, partial(_prepare, fixed_point, precision.reduce if layout.splits_backward else None)
            )
    shards = [
        ParameterShard(
            fused_parameter, module.unit.shard_coordinates(mesh.coordinates), getattr(module, fused_parameter.name)
        )
        for stage in stages
        for module in stage.units()
        for fused_parameter in module.unit.fused_parameters
    ]
    return stages, shards


def on_gathered_weights(stage: Stage, prepare: Callable[[FsdpUnit, str, Tensor], None]) -> None:
    """FSDP2 makes the whole weights at their first use and keeps the same objects, so each is prepared once, then.

    Several callers prepare a weight in the order of their calls.
    """
    prepared: set[int] = set()

    @torch.compiler.disable
    def visit(root: nn.Module, _: Any) -> None:
        for module in (each for each in root.modules() if isinstance(each, UnitModule)):
            for name, weight in module.named_parameters(recurse=False):
                if not isinstance(weight, DTensor) and id(weight) not in prepared:
                    prepared.add(id(weight))
                    prepare(module.unit, name, weight)
        # A compiled block has traced its experts' hooks, and would be compiled again without one.
        if not isinstance(root, GroupedExperts):
            hooks[root].remove()

    roots: list[nn.Module] = [module for module in stage.modules() if isinstance(module, FSDPModule)]
    hooks = {root: root.register_forward_pre_hook(visit) for root in roots}


def _compile(stage: Stage) -> None:
    """Blocks are compiled one by one, and share their code, so compile time does not grow with depth."""
    # Dense or not, windowed or not, training or not: past 8 variants the default would warn and go on eagerly.
    torch_private.set_recompile_limit(MOST_COMPILED_VARIANTS)
    for module, name in _regions(stage):
        if not isinstance(module, ExpertParallelExperts):
            setattr(module, name, torch.compile(getattr(module, name), dynamic=False))
    if stage.head is not None:
        stage.head.log_sum_exp = torch.compile(stage.head.log_sum_exp, dynamic=False)
        stage.head.logit_grad = torch.compile(stage.head.logit_grad, dynamic=False)


def _add_recomputation(stage: Stage, mesh: Mesh) -> None:
    layout = mesh.layout
    for unit in stage.units():
        unit.selective = layout.recompute == "selective"
    for module, name in _regions(stage) if layout.recompute == "full" else ():
        setattr(module, name, partial(_recomputed, getattr(module, name)))
    if stage.head is not None:
        # GPipe runs every forward pass first, and would hold a gradient of the output matrix for each.
        stage.head.grads_in_forward = layout.pp == 1 or layout.schedule != "gpipe"


def _regions(stage: Stage) -> list[tuple[nn.Module, str]]:
    return [region for block in stage.blocks for region in cast(Block, block).regions()]


def _recomputed(forward: Callable[..., Any], *inputs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*inputs)
    return checkpoint(forward, *inputs, use_reentrant=False, preserve_rng_state=False)


def _shard(stage: Stage, mesh: Mesh, precision: Precision) -> None:
    layout = mesh.layout
    shard = partial(shard_module, precision=precision, offload="parameters" in layout.offload)
    # A pipeline would gather every micro-batch anew, so it keeps its parameters for the step whatever the stage.
    keep = layout.zero < 3 or layout.pp > 1
    for block in stage.blocks:
        if isinstance(block.experts, nn.Module) and mesh.experts is not mesh.dense:
            experts = shard(block.experts, mesh.experts, keep_gathered=keep)
            # Fetched during attention: waiting for the all-to-all's sizes stops the host from running ahead.
            shard(block, mesh.dense, keep_gathered=keep).set_modules_to_forward_prefetch([experts])
        else:
            shard(block, mesh.dense, keep_gathered=keep)
    if stage.embedding is not None and not stage.lends_embedding:
        shard(stage.embedding, mesh.dense, keep_gathered=keep).set_unshard_in_backward(False)
    if stage.head is not None:
        shard(stage.head, mesh.dense, keep_gathered=True)
    shard(stage, mesh.dense, keep_gathered=True)
    for block, following in zip(stage.blocks, stage.blocks[1:], strict=False):
        if isinstance(block.experts, FSDPModule):
            block.experts.set_modules_to_forward_prefetch([cast(FSDPModule, following)])


def _prepare(
    fixed_point: FixedPointGradients | None, grad_dtype: torch.dtype | None, unit: FsdpUnit, name: str, weight: Tensor
) -> None:
    if fixed_point:
        weight.register_hook(fixed_point.round)
    if grad_dtype:
        # Late weight gradients pile up behind FSDP2's back, and must not do so in bf16.
        weight.grad_dtype = grad_dtype
