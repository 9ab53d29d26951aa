"""Defines `phalanx train`, and `phalanx convert`, which is a kind of training."""

import sys
from pathlib import Path

import typer

from phalanx.cli.arguments import AsJsonWithProgress, Overrides, RunPath, ShareGpu
from phalanx.cli.text import print_json, say
from phalanx.errors import ExcludedNode, RunError, TooFewNodes
from phalanx.runtime.process.gpu_sharing import share_gpus
from phalanx.runtime.process.signals import StopRequest

EXIT_STATUS = {"finished": 0, "stopped": 75, "killed": 130}


def train(
    run_file: RunPath, overrides: Overrides = None, as_json: AsJsonWithProgress = False, share_gpu: ShareGpu = False
) -> None:
    """Start the run, or resume it if run_dir holds one."""
    _train(run_file, overrides or [], as_json, share_gpu, converts=False)


def convert(
    run_file: RunPath, overrides: Overrides = None, as_json: AsJsonWithProgress = False, share_gpu: ShareGpu = False
) -> None:
    """Convert a trained model to FarSkip's wiring, by self-distillation.

    This is train with moe.distill=true and model.init=pretrained. Unless moe.farskip is above 0, it is 0.75.
    """
    _train(run_file, overrides or [], as_json, share_gpu, converts=True)


def _train(run_file: Path, overrides: list[str], as_json: bool, share_gpu: bool, converts: bool) -> None:
    # Before the slow imports, since SIGUSR1 kills a process that has no handler.
    stop = StopRequest()
    stop.listen()
    if share_gpu:
        share_gpus()
    from phalanx.events.display import Display
    from phalanx.runtime.schedulers.allocation import in_pod
    from phalanx.train.launch.conversion import conversion_overrides
    from phalanx.train.launch.launcher import Launcher
    from phalanx.train.launch.torchrun import RefusedByRankZero

    if converts:
        overrides = conversion_overrides(run_file, overrides)
    launcher = Launcher(Display(sys.stderr if as_json else sys.stdout), stop)
    try:
        result = launcher.train(run_file, overrides)
    except RefusedByRankZero:
        raise typer.Exit(2) from None
    except RunError as error:
        if as_json and launcher.prints_result:
            print_json(launcher.failure(error))
        # Kubernetes sees only the status, and must replace such a pod without counting it against the job.
        if isinstance(error, ExcludedNode | TooFewNodes) and in_pod():
            say(f"error: {error}", aside=True)
            raise typer.Exit(EXIT_STATUS["stopped"]) from None
        raise
    if as_json and launcher.prints_result:
        print_json(result)
    raise typer.Exit(EXIT_STATUS[result["status"]])
