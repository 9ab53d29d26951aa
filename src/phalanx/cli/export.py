"""`phalanx export`."""

import json
import sys
from dataclasses import asdict
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from phalanx.checkpoint.directory import Checkpoint, DamagedCheckpoint
from phalanx.checkpoint.retention import is_spared
from phalanx.checkpoint.rollbacks import surviving_checkpoints
from phalanx.cli.arguments import AsJson
from phalanx.cli.text import say
from phalanx.errors import InputError, RunError


class Dtype(StrEnum):
    fp32 = "fp32"
    bf16 = "bf16"
    fp16 = "fp16"


def export(
    run_dir: Annotated[Path, typer.Argument(help="The run's folder. The run may be live.")],
    out: Annotated[Path, typer.Option(help="The folder to write.")],
    step: Annotated[int | None, typer.Option(help="The checkpoint to export. By default, the newest.")] = None,
    average: Annotated[int, typer.Option(min=1, help="Average this many checkpoints, the newest up to --step.")] = 1,
    dtype: Annotated[Dtype, typer.Option(case_sensitive=False, help="The type of the weights.")] = Dtype.fp32,
    as_json: AsJson = False,
) -> None:
    """Write a checkpoint as a folder that transformers loads."""
    _choose(run_dir, step, average)  # Bad input need not wait for PyTorch.
    from phalanx.checkpoint.hf.export import export_model

    chosen = _choose(run_dir, step, average)  # Again, as a live run may have moved on during the import.
    try:
        exported = export_model(chosen, run_dir, out, dtype.value)
    except DamagedCheckpoint as error:
        raise RunError(f"{error} Choose another with --step. {_steps(surviving_checkpoints(run_dir))}") from None
    steps = [checkpoint.step for checkpoint in chosen]
    if as_json:
        print(json.dumps({"out": str(out), "step": steps[0], "steps": steps, "dtype": dtype.value, **asdict(exported)}))
    else:
        what = f"step {steps[0]}" if average == 1 else f"the mean of steps {', '.join(map(str, reversed(steps)))}"
        say(f"Exported {what} to {out}: {exported.parameters:,} parameters in {dtype.value}.")
    for warning in exported.warnings:
        print(f"warning: {warning}", file=sys.stderr)
    if exported.limit:
        print(
            f"warning: This model was trained with moe.limit ({exported.limit}). transformers routes without that "
            "limit, and so computes something else. Phalanx applies it when the folder is model.source.",
            file=sys.stderr,
        )
    if exported.farskip_layers:
        print(
            f"This is not an ordinary model: its last {exported.farskip_layers} layers have FarSkip's wiring. Load it "
            "with AutoModelForCausalLM and trust_remote_code=True, or name it as model.source.",
            file=sys.stderr if as_json else sys.stdout,
        )


def _choose(run_dir: Path, step: int | None, average: int) -> list[Checkpoint]:
    """The evenly spaced checkpoints of an anneal are preferred for an average, where there are enough."""
    checkpoints = surviving_checkpoints(run_dir)
    if not checkpoints:
        raise InputError(f"{run_dir} holds no checkpoint. Name the run_dir of a run that has saved one.")
    if step is not None and all(checkpoint.step != step for checkpoint in checkpoints):
        raise InputError(f"--step: {run_dir} has no checkpoint of step {step}. {_steps(checkpoints)}")
    usable = [checkpoint for checkpoint in checkpoints if step is None or checkpoint.step <= step]
    annealed = list(filter(is_spared, usable)) if average > 1 and is_spared(usable[0]) else []
    chosen = (annealed if len(annealed) >= average else usable)[:average]
    if len(chosen) < average:
        raise InputError(
            f"--average: {run_dir} has {len(chosen)} of the {average} checkpoints needed up to step {chosen[0].step}. "
            f"{_steps(checkpoints)} Average fewer, or train with a larger checkpoint.keep."
        )
    return chosen


def _steps(checkpoints: list[Checkpoint]) -> str:
    return f"The saved steps are {', '.join(str(checkpoint.step) for checkpoint in reversed(checkpoints))}."
