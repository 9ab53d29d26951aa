"""`phalanx train`, and `phalanx convert`, which is a kind of training."""

import json
import sys
from functools import partial
from pathlib import Path

import typer

from phalanx.cli.arguments import AsJsonWithProgress, Overrides, RunPath, ShareGpu
from phalanx.cli.text import harmless
from phalanx.errors import ExcludedNode, RunError, TooFewNodes
from phalanx.runtime.process.gpu_sharing import share_gpus
from phalanx.runtime.process.signals import StoppedEarly, StopRequest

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
    from phalanx.cli.progress import Display
    from phalanx.runtime.schedulers.allocation import in_pod
    from phalanx.train.launch import conversion, torchrun
    from phalanx.train.launch.node import train_as_one_node
    from phalanx.train.launch.session import Session

    world = torchrun.read_world()
    speaks = world is None or world.rank == 0
    session = Session(Display(sys.stderr if as_json else sys.stdout))
    start = partial(torchrun.train_as_one_rank, world) if world else train_as_one_node
    try:
        with session, stop.at_once():
            overrides = conversion.converting(run_file, overrides) if converts else overrides
            status = "finished" if start(run_file, overrides, session, stop) else "stopped"
    except StoppedEarly:
        status = "stopped"
    except KeyboardInterrupt:
        status = "killed"
    except RunError as error:
        if as_json and speaks:
            failure = {"error": str(error), "too_few_nodes": isinstance(error, TooFewNodes)}
            print(json.dumps({"status": "failed", **session.summary, **failure}))
        # Kubernetes sees only the status, and must replace such a pod without counting it against the job.
        if isinstance(error, ExcludedNode | TooFewNodes) and in_pod():
            print(f"error: {harmless(str(error))}", file=sys.stderr)
            raise typer.Exit(EXIT_STATUS["stopped"]) from None
        raise
    if speaks:
        session.display.say(session.closing_words(status))
        run = session.job.run if status == "finished" and hasattr(session, "job") else None
        if run and run.moe.distill and (found := conversion.outcome(run.run_dir)):
            session.display.say(conversion.in_words(found, run.run_dir))
            session.summary["conversion"] = found
        if as_json:
            print(json.dumps({"status": status, **session.summary}))
    raise typer.Exit(EXIT_STATUS[status])
