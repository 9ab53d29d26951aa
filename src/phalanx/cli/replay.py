"""`phalanx replay`."""

import json
import math
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from phalanx.checkpoint.directory import Checkpoint
from phalanx.checkpoint.rollbacks import surviving_checkpoints
from phalanx.cli.arguments import AsJson, ShareGpu
from phalanx.errors import InputError, RunError
from phalanx.events.log import Record, json_safe
from phalanx.events.reader import read_events
from phalanx.events.surviving import surviving_steps
from phalanx.runtime.process.gpu_sharing import share_gpus

if TYPE_CHECKING:
    from phalanx.spec.job import Job

WORKER = "phalanx.tools.replay.worker"


def replay(
    run_dir: Annotated[Path, typer.Argument(help="The run's folder. The run may be live.")],
    step: Annotated[int, typer.Option(min=1, help="The step to recompute.")],
    share_gpu: ShareGpu = False,
    as_json: AsJson = False,
) -> None:
    """Recompute a past step from the nearest checkpoint, and compare it bit for bit."""
    if share_gpu:
        share_gpus()
    checkpoints = surviving_checkpoints(run_dir)
    origin = next((each for each in checkpoints if each.step < step), None)
    result = next((each for each in checkpoints if each.step == step), None)
    first = origin.step + 1 if origin else 1
    logged = surviving_steps(read_events(run_dir), first, step)
    if missing := next((each for each in range(step, first - 1, -1) if each not in logged), None):
        raise InputError(f"--step: the event log in {run_dir} has no step {missing}. Choose a step that the run took.")
    try:
        figures, unlike = _recompute(run_dir, logged, origin, result)
    except RunError as error:
        if as_json:
            print(json.dumps({"status": "failed", "identical": False, "step": step, "error": str(error)}))
        raise

    differences = [
        {"step": number, "what": name, "logged": logged[number][0].get(name), "replayed": value}
        for number, found in sorted(figures.items())
        for name, value in json_safe(found).items()
        if name in logged[number][0] and logged[number][0][name] != value
        if name != "checksum" or logged[number][1].get("layout") == logged[step][1].get("layout")
    ]
    same = not (differences or unlike)
    if as_json:
        summary: dict[str, Any] = {"status": "identical" if same else "different", "identical": same, "step": step}
        summary |= {"from_step": first - 1, **figures[step], "differences": differences[:100]}
        print(json.dumps(json_safe(summary | {"checkpoint_compared": bool(result), "unlike_checkpoint": unlike[:100]})))
    elif same:
        also = ", and so are the weights and moments in its checkpoint" * bool(result)
        print(f"Step {step}, recomputed from step {first - 1}, is identical in every bit{also}.")
    else:
        print(f"Step {step}, recomputed from step {first - 1}, is DIFFERENT.")
        for each in differences[:1]:
            print("First at step {step}: the {what} was {logged}, and is {replayed} now.".format(**each))
        for name in unlike[:1]:
            print(f"{len(unlike)} tensors differ from the checkpoint's, such as {name}.")
        if changed := next((each for each, (_, start) in logged.items() if _changed(start, logged[step][1])), None):
            print(f"Step {changed} ran under other settings or another layout than step {step}, which can explain it.")
    raise typer.Exit(0 if same else 1)


def _recompute(
    run_dir: Path, logged: dict[int, tuple[Record, Record]], origin: Checkpoint | None, result: Checkpoint | None
) -> tuple[dict[int, dict[str, Any]], list[str]]:
    from phalanx.runtime.process.devices import find_devices
    from phalanx.runtime.process.fork_server import ForkServer
    from phalanx.runtime.process.launch import launch
    from phalanx.train.launch.preflight import refuse_missing_devices

    start = logged[max(logged)][1]
    job, rates = _job_of(run_dir, start), {number: record["lr"] for number, (record, _) in logged.items()}
    with ExitStack() as stack:
        server = stack.enter_context(ForkServer())
        server.preload(WORKER)
        devices = find_devices(start["device"], server)
        refuse_missing_devices(job.run, devices, job.layout.ranks)
        for checkpoint in filter(None, (origin, result)):
            stack.enter_context(checkpoint.pinned())
        order, threads = (job, origin, rates, result), start.get("threads", job.run.train.threads)
        ranks = launch(
            job.layout.ranks, f"{WORKER}:replay", order, device_type=devices.type, threads=threads, server=server
        )
    return ranks[0]


def _job_of(run_dir: Path, start: Record) -> "Job":
    """As it was at that start, on this one node, with no audits and with only the faults that lay in its data."""
    from phalanx.spec.config.faults import DATA_FAULTS
    from phalanx.spec.config.load import load_run
    from phalanx.spec.config.resolved import RESOLVED
    from phalanx.spec.config.run import ClusterSettings, RunFile
    from phalanx.spec.job import resolve_job

    run = RunFile.model_validate(start["settings"]) if "settings" in start else load_run(run_dir / RESOLVED, [])
    changes = {
        "run_dir": run_dir.absolute(),
        "cluster": ClusterSettings(),
        "guard": run.guard.model_copy(update={"audit_every": 0}),
        "train": run.train.model_copy(update={"compile": start["compiled"], "precision": start["precision"]}),
        "faults": tuple(fault for fault in run.faults if fault.kind in DATA_FAULTS),
    }
    job = resolve_job(run.model_copy(update=changes))
    if run.moe.node_ranks == "auto" and (nodes := [each["node"] for each in start.get("workers", ())]):
        # The order of a layer's sums may follow the nodes that the run had.
        job = replace(job, node_ranks=math.gcd(job.layout.ep, nodes.count(nodes[0])))
    return job


def _changed(one: Record, other: Record) -> bool:
    return any(one.get(key) != other.get(key) for key in ("layout", "settings", "threads"))
