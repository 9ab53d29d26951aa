"""Fills a new engine from the furthest whole state: a snapshot or a checkpoint, else pretrained or random weights."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from phalanx.checkpoint import load
from phalanx.checkpoint.recall import DamagedSnapshot, Recall
from phalanx.comm.values import broadcast_json, gather_json
from phalanx.data import Stream
from phalanx.errors import InputError, RunError
from phalanx.fleet.protocol import Snapshot
from phalanx.fleet.seat import Seat
from phalanx.model.hugging_face import load_pretrained
from phalanx.model.initial import initialise
from phalanx.store import Checkpoint, DamagedCheckpoint, list_checkpoints, set_aside
from phalanx.store.commit import discard
from phalanx.store.model_record import ModelRecord, read_model_record
from phalanx.store.retention import within_reach
from phalanx.store.rollbacks import SETTINGS, Rollback, is_void, read_rollbacks, withdraw_skips, write_rollbacks
from phalanx.train.engine import Engine
from phalanx.train.progress import Progress

VOID = "void"
"""In place of damage: the state is whole, and the run has given it up."""


@dataclass(frozen=True)
class Restored:
    progress: Progress
    source: str | None
    """`memory`, `peer` (another node's memory, for at least one rank) or `disk`. None for a new run."""
    newest_saved: Checkpoint | None = None
    meta: dict[str, Any] = field(default_factory=dict)
    snapshot: Snapshot | None = None
    rollbacks: Sequence[Rollback] = ()

    @property
    def pace(self) -> dict[str, Any]:
        """What the ranks before had measured."""
        pace = self.meta.get("pace", {})
        # A stop's snapshot is taken just before its step goes to disk.
        return pace | {"unsaved_seconds": 0.0} if self.progress.step == self.saved_step else pace

    @property
    def saved_step(self) -> int:
        return self.newest_saved.step if self.newest_saved else 0


def restore(engine: Engine, stream: Stream, seat: Seat, from_disk: bool = False) -> Restored:
    seat.check_folder()
    restored = _restore(engine, stream, seat, from_disk)
    seat.check_folder()  # Otherwise what was read may be another job's.
    return restored


def _restore(engine: Engine, stream: Stream, seat: Seat, from_disk: bool) -> Restored:
    job = engine.job
    checkpoints = list_checkpoints(job.run.run_dir)
    # Nodes may be late to see a new folder on a shared disk, and all must try the same ones.
    steps = broadcast_json([each.step for each in checkpoints], engine.mesh.device)
    rollbacks = _from_rank_0(partial(read_rollbacks, job.run.run_dir), engine, seat)
    seen = {each.step: each for each in checkpoints}
    checkpoints = [seen.get(step) or Checkpoint.expected(job.run.run_dir, step) for step in steps]
    offered = seat.care.start.snapshots if seat.care and not from_disk else []
    snapshots = [_with_holders(each, engine, seat) for each in offered]
    damaged: list[tuple[Checkpoint | Snapshot, str]] = []
    states: list[Checkpoint | Snapshot] = [*snapshots, *checkpoints]
    for state in sorted(states, key=lambda state: -state.step):
        restored = _try_on_all_ranks(state, engine, stream, seat, rollbacks)
        if isinstance(restored, str):
            damaged.append((state, restored))
            continue
        _report_damage(damaged, f"resumed from step {state.step}", seat)
        newest = next((each for each in checkpoints if each.step <= state.step and (each, VOID) not in damaged), None)
        return replace(restored, newest_saved=newest, snapshot=state if isinstance(state, Snapshot) else None)
    if broken := [damage for state, damage in damaged if isinstance(state, Checkpoint) and damage != VOID]:
        raise RunError(
            f"No checkpoint in {job.run.run_dir} is whole. The newest: {broken[0]} "
            "Restore one from a copy, or choose another run_dir to start again."
        )
    _report_damage(damaged, "started again", seat)
    if damaged or from_disk:
        engine.state.forget_updates()
        engine.placement.adopt()
    return Restored(begin_anew(engine, stream), None, rollbacks=rollbacks)


def begin_anew(engine: Engine, stream: Stream) -> Progress:
    job = engine.job
    if job.run.model.init == "pretrained":
        load_pretrained(job.model, engine.state.weights())
    else:
        record = read_model_record(job.run.run_dir) or ModelRecord()
        initialise(job.shape, job.run.seed, engine.state.weights(), record.zero_row)
    return Progress(0, 0, stream.start(None))


def enter_rollback(entry: Rollback, earlier: Sequence[Rollback], engine: Engine, seat: Seat) -> Rollback:
    """Puts it in the ledger, after which any restore obeys it. A long run is never sent back to its very start."""
    run = engine.job.run

    def enter() -> list[Rollback]:
        if entry.cause == SETTINGS:
            entries = [*withdraw_skips(earlier, entry.sound_step), entry]
        else:
            entries = [*earlier, within_reach(entry, run.run_dir, run.guard.rollback_steps)]
        seat.check_may_write()
        try:
            write_rollbacks(run.run_dir, entries)
        except OSError as error:
            raise RunError(
                f"The run must go back to step {entries[-1].sound_step}, and cannot note that: {error}."
            ) from None
        return entries[-1:]

    return _from_rank_0(enter, engine, seat)[0]


def _from_rank_0(work: Callable[[], list[Rollback]], engine: Engine, seat: Seat) -> list[Rollback]:
    """Only rank 0 touches the ledger. Every rank ends with its entries, or with its error."""
    entries, trouble, bad_input = [], None, False
    try:
        entries = [entry.model_dump() for entry in work()] if seat.rank == 0 else []
    except (InputError, RunError) as error:
        trouble, bad_input = str(error), isinstance(error, InputError)
    entries, trouble, bad_input = broadcast_json([entries, trouble, bad_input], engine.mesh.device)
    if trouble:
        raise (InputError if bad_input else RunError)(trouble)
    return [Rollback(**entry) for entry in entries]


def _with_holders(snapshot: Snapshot, engine: Engine, seat: Seat) -> Snapshot:
    """After a change of size any part may be needed, and only rank 0's node was told where they all are."""
    if snapshot.ranks == seat.world_size:
        return snapshot
    holders = broadcast_json(snapshot.holders, engine.mesh.device)
    return replace(snapshot, holders={int(part): list(map(tuple, each)) for part, each in holders.items()})


def _try_on_all_ranks(
    state: Checkpoint | Snapshot, engine: Engine, stream: Stream, seat: Seat, rollbacks: Sequence[Rollback]
) -> Restored | str:
    """Returns what is wrong with the state, if any rank finds anything."""
    meta, source, damage = {}, "disk", None
    try:
        if isinstance(state, Checkpoint):
            meta = state.meta
            if not is_void(state.step, meta, rollbacks):
                engine.load(partial(load, state))
        elif seat.care:
            recall = Recall(state, seat.care)
            meta = engine.load(partial(recall.fill, rank=seat.rank, ranks=seat.world_size))
            source = "peer" if recall.from_peers else "memory"
        damage = VOID if is_void(state.step, meta, rollbacks) else None
        progress = None if damage else Progress.from_meta(state.step, meta, stream)
    except (DamagedCheckpoint, DamagedSnapshot) as error:
        damage = str(error)
    damages, sources = zip(*gather_json([damage, source], engine.mesh.device), strict=True)
    if damage := next(filter(None, damages), None):
        return damage
    assert progress
    return Restored(progress, "peer" if "peer" in sources else source, meta=meta, rollbacks=rollbacks)


def _report_damage(damaged: list[tuple[Checkpoint | Snapshot, str]], action: str, seat: Seat) -> None:
    for state, evidence in damaged if seat.rank == 0 else ():
        if isinstance(state, Checkpoint):
            seat.check_may_write()
            if evidence == VOID:
                discard(state.path)
                continue
            set_aside(state)
            seat.report(
                "incident", cause="storage", evidence=evidence, action=f"set step {state.step} aside and {action}"
            )
        elif evidence != VOID:
            seat.report("incident", cause="corruption", evidence=evidence, action=action)
