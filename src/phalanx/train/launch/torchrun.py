"""`phalanx train` as one rank of a job that torchrun, or srun with a task for each GPU, has started."""

import json
import os
import socket
import time
from contextlib import suppress
from dataclasses import asdict, replace
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

import typer

from phalanx.errors import InputError, RunError
from phalanx.events.log import ENDED_THE_JOB
from phalanx.runtime.faults import PERSISTENT
from phalanx.runtime.process.devices import find_devices
from phalanx.runtime.process.environment import rank_environment
from phalanx.runtime.process.failures import failure_of
from phalanx.runtime.process.rank import RankContext
from phalanx.runtime.process.signals import StopRequest
from phalanx.runtime.process.threads import choose_threads, use_threads
from phalanx.runtime.protocol import OUT_OF_MEMORY
from phalanx.runtime.rendezvous.wire import gloo_environment, own_address
from phalanx.runtime.schedulers import slurm
from phalanx.runtime.schedulers.allocation import step_of_ranks
from phalanx.runtime.schedulers.torchrun import refuse_other_ranks_per_node, under_torchrun
from phalanx.spec.config.load import load_run
from phalanx.spec.config.run import RunFile
from phalanx.spec.job import Job, resolve_job
from phalanx.train.launch.preflight import explain_out_of_memory, planned_job, refuse_missing_devices
from phalanx.train.launch.session import Session

POLL_SECONDS = 0.2
LOG_SECONDS = 10
UNWATCHED = (
    "Each process is one rank, so there is no automatic recovery: a failure ends the job, and the next start resumes "
    "from the last checkpoint. For recovery, run one `phalanx train` on each node (srun --ntasks-per-node=1)."
)


class World(NamedTuple):
    rank: int
    world_size: int
    local_rank: int
    local_world_size: int


def read_world() -> World | None:
    """None unless this process is one rank. A Slurm task that is gets torchrun's variables, which PyTorch reads."""
    if step := step_of_ranks():
        os.environ.update(slurm.rank_variables(step))
        if step.nodes > 1:
            os.environ.update(gloo_environment(own_address([os.environ["MASTER_ADDR"], *step.hosts], wait_seconds=0)))
    if not under_torchrun():
        return None
    variables = {"LOCAL_WORLD_SIZE": "1"} | dict(os.environ)
    fix = "Start the job with torchrun, or unset RANK and WORLD_SIZE so that Phalanx starts its own ranks."
    for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_PORT"):
        if not variables.get(name, "").isdecimal():
            raise InputError(f"RANK and WORLD_SIZE are set, so {name} must be a whole number. {fix}")
    world = World(*(int(variables[name.upper()]) for name in World._fields))
    if world.rank >= world.world_size or not world.local_world_size or not variables.get("MASTER_ADDR"):
        raise InputError(f"RANK must be below WORLD_SIZE, LOCAL_WORLD_SIZE above 0, and MASTER_ADDR set. {fix}")
    return world


def train_as_one_rank(world: World, run_file: Path, overrides: list[str], session: Session, stop: StopRequest) -> bool:
    os.environ.update(rank_environment(one_node=world.local_world_size == world.world_size))
    stop.defer()  # An exception thrown into PyTorch's import can abort the process.
    gate = _Gate(world)
    with stop.at_once():
        if world.rank == 0:
            try:
                job, rank_context = _join_as_rank(run_file, overrides, world)
                verdict = "train" if session.open(job, stop) else "finished"
            except (InputError, RunError):
                stop.defer()  # torchrun answers the first exit with SIGTERM, and the message must still get out.
                gate.announce("refused")
                raise
            gate.share_layout(job)
            gate.announce(verdict)
            rank_context = replace(rank_context, report=session.report, claim=session.folder)
        elif (verdict := gate.wait()) == "refused":
            raise typer.Exit(2)
        elif verdict == "train":
            job, rank_context = _join_as_rank(run_file, [*overrides, *gate.layout_overrides()], world)
    if verdict == "finished":
        return True
    from phalanx.train.worker import train

    use_threads(rank_context.threads)
    try:
        rank_context = replace(rank_context, stop_requested=lambda: stop() or session.folder_lost)
        return train(job, rank_context, session.corpus if world.rank == 0 else None)
    except Exception as error:
        failure = failure_of(world.rank, error)
        blame = {} if failure.kind == "lost peer" else {"rank": failure.rank}
        what = {"cause": "corruption", "kind": PERSISTENT} if failure.kind == "bad device" else {"cause": "crash"}
        rank_context.report("incident", **what, **blame, evidence=failure.message, action=ENDED_THE_JOB)
        if failure.kind == "bad device":
            gate.wait_for_the_log()
        if failure.kind in OUT_OF_MEMORY:
            devices, here = find_devices(rank_context.device_type), world.local_world_size
            message = explain_out_of_memory(failure.message, failure.kind, job, devices, here, world.world_size // here)
            raise RunError(message) from None
        raise (InputError if failure.kind == "input" else RunError)(failure.message) from None


def _join_as_rank(run_file: Path, overrides: list[str], world: World) -> tuple[Job, RankContext]:
    run = load_run(run_file, overrides)
    _refuse_what_needs_agents(run)
    refuse_other_ranks_per_node(run, world.local_world_size)
    devices = find_devices(run.train.device)
    if devices.count == 1 and slurm.binds_gpus_to_tasks():
        world = world._replace(local_rank=0)
    else:
        refuse_missing_devices(run, devices, needed=world.local_world_size)
    rank_context = RankContext(
        **world._asdict(),
        node=run.cluster.node or os.environ.get("SLURMD_NODENAME") or socket.gethostname(),
        device_type=devices.type,
        threads=choose_threads(run.train.threads, devices.type, world.local_world_size),
    )
    if world.rank == 0:
        job = planned_job(run, devices, world.world_size, world.local_world_size)
        return replace(job, notices=(*job.notices, UNWATCHED)), rank_context
    return resolve_job(run, world.world_size, world.local_world_size), rank_context


def _refuse_what_needs_agents(run: RunFile) -> None:
    cluster = run.cluster
    for key, asked in (("spares", cluster.spares), ("min_nodes", cluster.min_nodes not in (None, cluster.nodes))):
        if asked:
            raise InputError(
                f"{run.origin}: cluster.{key} cannot work where each process is one rank. Remove it, or run one "
                "`phalanx train` on each node, without torchrun."
            )


class _Gate:
    """Holds the other ranks until rank 0 has claimed the folder and checked the input, however long that takes."""

    def __init__(self, world: World) -> None:
        import torch.distributed as dist

        self._world = world
        store, _, _ = next(dist.rendezvous("env://", world.rank, world.world_size))
        self._store = dist.PrefixStore(f"preflight-{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)

    def announce(self, verdict: str) -> None:
        self._store.set("verdict", verdict)
        if verdict != "train":  # This process is about to leave, and may be the store's host.
            self._store.wait([f"heard-{rank}" for rank in range(1, self._world.world_size)])

    def wait_for_the_log(self) -> None:
        """torchrun answers the first exit by ending the other ranks, and rank 0 has an incident to write."""
        with suppress(RuntimeError):  # The store may have gone with rank 0.
            if self._world.rank == 0:
                self._store.set("logged", "")
            self._store.wait(["logged"], timedelta(seconds=LOG_SECONDS))

    def share_layout(self, job: Job) -> None:
        """Only rank 0 settles `layout: auto`: other nodes may have other measurements, and would choose otherwise."""
        overrides = [f"layout={json.dumps(asdict(job.layout))}", f"train.micro_batch={job.micro_batch}"]
        self._store.set("layout", json.dumps(overrides))

    def layout_overrides(self) -> list[str]:
        return json.loads(self._store.get("layout"))

    def wait(self) -> str:
        while not self._store.check(["verdict"]):
            time.sleep(POLL_SECONDS)
        verdict = self._store.get("verdict").decode()
        self._store.set(f"heard-{self._world.rank}", "")
        return verdict
