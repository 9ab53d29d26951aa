"""Fills a new engine: from the newest whole checkpoint, else from pretrained or random weights."""

from collections.abc import Callable

import torch.distributed as dist

from phalanx.checkpoint import load
from phalanx.comm.values import gather_json
from phalanx.data import Stream
from phalanx.errors import RunError
from phalanx.model.hugging_face import load_pretrained
from phalanx.model.initial import initialise
from phalanx.store import Checkpoint, DamagedCheckpoint, list_checkpoints, set_aside
from phalanx.train.engine import Engine
from phalanx.train.progress import Progress


def restore(engine: Engine, stream: Stream, report: Callable[..., None]) -> Progress:
    job = engine.job
    checkpoints = list_checkpoints(job.run.run_dir)
    if not checkpoints:
        if job.run.model.init == "pretrained":
            load_pretrained(job.model, engine.state.weights())
        else:
            initialise(job.shape, job.run.seed, engine.state.weights())
        return Progress(0, 0, stream.start(None))
    damaged: list[tuple[Checkpoint, str]] = []
    for checkpoint in checkpoints:
        damage = _load_on_all_ranks(engine, checkpoint)
        if damage:
            damaged.append((checkpoint, damage))
            continue
        for lost, evidence in damaged if dist.get_rank() == 0 else ():
            set_aside(lost)
            action = f"set step {lost.step} aside and resumed from step {checkpoint.step}"
            report("incident", cause="storage", evidence=evidence, action=action)
        return Progress(checkpoint.step, checkpoint.meta["tokens"], stream.start(checkpoint.meta["data"]))
    raise RunError(
        f"No checkpoint in {job.run.run_dir} is whole. The newest: {damaged[0][1]} "
        "Restore one from a copy, or choose another run_dir to start again."
    )


def _load_on_all_ranks(engine: Engine, checkpoint: Checkpoint) -> str | None:
    """Returns what is wrong with the checkpoint, if any rank finds anything."""
    try:
        load(checkpoint, engine.state.pieces())
        damage = None
    except DamagedCheckpoint as error:
        damage = str(error)
    return next(filter(None, gather_json(damage, engine.mesh.device)), None)
