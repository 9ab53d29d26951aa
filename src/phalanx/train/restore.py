"""Fills a new engine from the furthest whole state: a snapshot or a checkpoint, else pretrained or random weights."""

from dataclasses import dataclass, field, replace
from typing import Any

from phalanx.checkpoint import load
from phalanx.checkpoint.recall import DamagedSnapshot, Recall
from phalanx.comm.values import broadcast_json, gather_json
from phalanx.data import Stream
from phalanx.errors import RunError
from phalanx.fleet.protocol import Snapshot
from phalanx.fleet.seat import Seat
from phalanx.model.hugging_face import load_pretrained
from phalanx.model.initial import initialise
from phalanx.store import Checkpoint, DamagedCheckpoint, list_checkpoints, set_aside
from phalanx.store.commit import check_fence
from phalanx.train.engine import Engine
from phalanx.train.progress import Progress


@dataclass(frozen=True)
class Restored:
    progress: Progress
    source: str | None
    """`memory`, `peer` (another node's memory, for at least one rank) or `disk`. None for a new run."""
    newest_saved: Checkpoint | None = None
    pace: dict[str, Any] = field(default_factory=dict)
    """What the ranks before had measured."""
    snapshot: Snapshot | None = None

    @property
    def saved_step(self) -> int:
        return self.newest_saved.step if self.newest_saved else 0


def restore(engine: Engine, stream: Stream, seat: Seat) -> Restored:
    job = engine.job
    checkpoints = list_checkpoints(job.run.run_dir)
    # Nodes may be late to see a new folder on a shared disk, and all must try the same ones.
    steps = broadcast_json([each.step for each in checkpoints], engine.mesh.device)
    seen = {each.step: each for each in checkpoints}
    checkpoints = [seen.get(step) or Checkpoint.expected(job.run.run_dir, step) for step in steps]
    snapshots = [_with_holders(each, engine, seat) for each in seat.care.start.snapshots] if seat.care else []
    damaged: list[tuple[Checkpoint | Snapshot, str]] = []
    states: list[Checkpoint | Snapshot] = [*snapshots, *checkpoints]
    for state in sorted(states, key=lambda state: -state.step):
        restored = _try_on_all_ranks(state, engine, stream, seat)
        if isinstance(restored, str):
            damaged.append((state, restored))
            continue
        _report_damage(damaged, f"resumed from step {state.step}", seat)
        newest = next((each for each in checkpoints if each.step <= state.step), None)
        return replace(restored, newest_saved=newest, snapshot=state if isinstance(state, Snapshot) else None)
    if checkpoints:
        raise RunError(
            f"No checkpoint in {job.run.run_dir} is whole. The newest: {damaged[0][1]} "
            "Restore one from a copy, or choose another run_dir to start again."
        )
    _report_damage(damaged, "started again", seat)
    if job.run.model.init == "pretrained":
        load_pretrained(job.model, engine.state.weights())
    else:
        initialise(job.shape, job.run.seed, engine.state.weights())
    if damaged:
        engine.state.forget_updates()
    return Restored(Progress(0, 0, stream.start(None)), None)


def _with_holders(snapshot: Snapshot, engine: Engine, seat: Seat) -> Snapshot:
    """After a change of size any part may be needed, and only rank 0's node was told where they all are."""
    if snapshot.ranks == seat.world_size:
        return snapshot
    holders = broadcast_json(snapshot.holders, engine.mesh.device)
    return replace(snapshot, holders={int(part): list(map(tuple, each)) for part, each in holders.items()})


def _try_on_all_ranks(state: Checkpoint | Snapshot, engine: Engine, stream: Stream, seat: Seat) -> Restored | str:
    """Returns what is wrong with the state, if any rank finds anything."""
    meta, source, damage = {}, "disk", None
    try:
        if isinstance(state, Checkpoint):
            load(state, engine.state.pieces())
            meta = state.meta
        elif seat.care:
            recall = Recall(state, seat.care)
            meta = recall.fill(engine.state.pieces(), seat.rank, seat.world_size)
            source = "peer" if recall.from_peers else "memory"
    except (DamagedCheckpoint, DamagedSnapshot) as error:
        damage = str(error)
    damages, sources = zip(*gather_json([damage, source], engine.mesh.device), strict=True)
    if damage := next(filter(None, damages), None):
        return damage
    progress = Progress(state.step, meta["tokens"], stream.start(meta["data"]))
    return Restored(progress, "peer" if "peer" in sources else source, pace=meta.get("pace", {}))


def _report_damage(damaged: list[tuple[Checkpoint | Snapshot, str]], action: str, seat: Seat) -> None:
    for state, evidence in damaged if seat.rank == 0 else ():
        if isinstance(state, Checkpoint):
            check_fence(seat.care.fence if seat.care else None)
            set_aside(state)
            seat.report(
                "incident", cause="storage", evidence=evidence, action=f"set step {state.step} aside and {action}"
            )
        else:
            seat.report("incident", cause="corruption", evidence=evidence, action=action)
