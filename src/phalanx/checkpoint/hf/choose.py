"""Chooses the checkpoints that an export holds or averages. It needs no PyTorch, so bad input is refused at once."""

from pathlib import Path

from phalanx.checkpoint.directory import Checkpoint
from phalanx.checkpoint.retention import is_anneal_checkpoint
from phalanx.checkpoint.rollbacks import surviving_checkpoints
from phalanx.errors import InputError


def checkpoints_to_export(run_dir: Path, step: int | None, average: int) -> list[Checkpoint]:
    """Returns them newest first. An average prefers an anneal's evenly spaced checkpoints, if there are enough."""
    checkpoints = surviving_checkpoints(run_dir)
    if not checkpoints:
        raise InputError(f"{run_dir} holds no checkpoint. Name the run_dir of a run that has saved one.")
    if step is not None and all(checkpoint.step != step for checkpoint in checkpoints):
        raise InputError(f"--step: {run_dir} has no checkpoint of step {step}. {describe_saved_steps(checkpoints)}")
    usable = [checkpoint for checkpoint in checkpoints if step is None or checkpoint.step <= step]
    annealed = list(filter(is_anneal_checkpoint, usable)) if average > 1 and is_anneal_checkpoint(usable[0]) else []
    chosen = (annealed if len(annealed) >= average else usable)[:average]
    if len(chosen) < average:
        raise InputError(
            f"--average: {run_dir} has {len(chosen)} of the {average} checkpoints needed up to step {chosen[0].step}. "
            f"{describe_saved_steps(checkpoints)} Average fewer, or train with a larger checkpoint.keep."
        )
    return chosen


def describe_saved_steps(checkpoints: list[Checkpoint]) -> str:
    return f"The saved steps are {', '.join(str(checkpoint.step) for checkpoint in reversed(checkpoints))}."
