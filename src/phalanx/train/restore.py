"""Fills a new engine from the furthest whole state: a snapshot or a checkpoint, else pretrained or random weights.

Compares this start with what the restored state was trained with, and carries the run's history on.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from phalanx.checkpoint.commit import discard
from phalanx.checkpoint.directory import Checkpoint, DamagedCheckpoint, list_checkpoints, set_aside
from phalanx.checkpoint.hf.load import load_pretrained
from phalanx.checkpoint.hf.model_record import ModelRecord, read_model_record
from phalanx.checkpoint.history import Curve, TrainingHistory
from phalanx.checkpoint.load import load
from phalanx.checkpoint.metadata import CheckpointMetadata, SnapshotExtras
from phalanx.checkpoint.retention import within_reach
from phalanx.checkpoint.rollbacks import SETTINGS, Rollback, is_void, read_rollbacks, withdraw_skips, write_rollbacks
from phalanx.checkpoint.snapshots import DamagedSnapshot, SnapshotLoader
from phalanx.data.position import Position
from phalanx.data.stream import SampleStream
from phalanx.distributed.collectives import broadcast_json, gather_json
from phalanx.errors import InputError, RunError
from phalanx.model.initialize import initialise
from phalanx.runtime.process.rank import RankContext
from phalanx.runtime.protocol import CompleteSnapshot
from phalanx.spec.config.changes import Change, affects_training, changed_settings, dotted
from phalanx.spec.hf.weights import weights_digest
from phalanx.spec.job import Job, settings_of
from phalanx.train.engine import Engine
from phalanx.train.optim.schedule import Schedule
from phalanx.train.progress import Progress

VOID = "void"
"""In place of damage: the state is whole, and the run has given it up."""


@dataclass(frozen=True)
class RestoredState:
    progress: Progress
    source: str | None
    """`memory`, `peer` (another node's memory, for at least one rank) or `disk`. None for a new run."""
    newest_saved: Checkpoint | None = None
    metadata: CheckpointMetadata | None = None
    """None for a new run."""
    extras: SnapshotExtras = field(default_factory=SnapshotExtras)
    snapshot: CompleteSnapshot | None = None
    rollbacks: Sequence[Rollback] = ()

    @property
    def saved_step(self) -> int:
        return self.newest_saved.step if self.newest_saved else 0


def restore(engine: Engine, stream: SampleStream, rank_context: RankContext, from_disk: bool = False) -> RestoredState:
    rank_context.check_folder()
    restored = _restore(engine, stream, rank_context, from_disk)
    rank_context.check_folder()  # Otherwise what was read may be another job's.
    return restored


def _restore(engine: Engine, stream: SampleStream, rank_context: RankContext, from_disk: bool) -> RestoredState:
    job = engine.job
    checkpoints = list_checkpoints(job.run.run_dir)
    # Nodes may be late to see a new folder on a shared disk, and all must try the same ones.
    steps = broadcast_json([each.step for each in checkpoints], engine.mesh.device)
    rollbacks = _from_rank_0(partial(read_rollbacks, job.run.run_dir), engine, rank_context)
    seen = {each.step: each for each in checkpoints}
    checkpoints = [seen.get(step) or Checkpoint.expected(job.run.run_dir, step) for step in steps]
    offered = rank_context.agent_resources.start.snapshots if rank_context.agent_resources and not from_disk else []
    snapshots = [_with_holders(each, engine, rank_context) for each in offered]
    damaged: list[tuple[Checkpoint | CompleteSnapshot, str]] = []
    states: list[Checkpoint | CompleteSnapshot] = [*snapshots, *checkpoints]
    for state in sorted(states, key=lambda state: -state.step):
        restored = _try_on_all_ranks(state, engine, stream, rank_context, rollbacks)
        if isinstance(restored, str):
            damaged.append((state, restored))
            continue
        _report_damage(damaged, f"resumed from step {state.step}", rank_context)
        newest = next((each for each in checkpoints if each.step <= state.step and (each, VOID) not in damaged), None)
        if newest and newest.step == state.step:  # A stop's snapshot is taken just before its step goes to disk.
            restored = replace(restored, extras=replace(restored.extras, unsaved_seconds=0.0))
        return replace(restored, newest_saved=newest, snapshot=state if isinstance(state, CompleteSnapshot) else None)
    if broken := [damage for state, damage in damaged if isinstance(state, Checkpoint) and damage != VOID]:
        raise RunError(
            f"No checkpoint in {job.run.run_dir} is whole. The newest: {broken[0]} "
            "Restore one from a copy, or choose another run_dir to start again."
        )
    _report_damage(damaged, "started again", rank_context)
    if damaged or from_disk:
        engine.state.forget_updates()
        engine.placement.adopt()
    return RestoredState(begin_anew(engine, stream), None, rollbacks=rollbacks)


def begin_anew(engine: Engine, stream: SampleStream) -> Progress:
    job = engine.job
    if job.run.model.init == "pretrained":
        load_pretrained(job.model, engine.state.weights())
    else:
        record = read_model_record(job.run.run_dir) or ModelRecord()
        initialise(job.shape, job.run.seed, engine.state.weights(), record.zero_row)
    return Progress(0, 0, stream.start(None))


def enter_rollback(entry: Rollback, earlier: Sequence[Rollback], engine: Engine, rank_context: RankContext) -> Rollback:
    """Puts it in the ledger, after which any restore obeys it. A long run is never sent back to its very start."""
    run = engine.job.run

    def enter() -> list[Rollback]:
        if entry.cause == SETTINGS:
            entries = [*withdraw_skips(earlier, entry.sound_step), entry]
        else:
            entries = [*earlier, within_reach(entry, run.run_dir, run.guard.rollback_steps)]
        rank_context.check_may_write()
        try:
            write_rollbacks(run.run_dir, entries)
        except OSError as error:
            raise RunError(
                f"The run must go back to step {entries[-1].sound_step}, and cannot note that: {error}."
            ) from None
        return entries[-1:]

    return _from_rank_0(enter, engine, rank_context)[0]


def _from_rank_0(work: Callable[[], list[Rollback]], engine: Engine, rank_context: RankContext) -> list[Rollback]:
    """Only rank 0 touches the ledger. Every rank ends with its entries, or with its error."""
    entries, trouble, bad_input = [], None, False
    try:
        entries = [entry.model_dump() for entry in work()] if rank_context.rank == 0 else []
    except (InputError, RunError) as error:
        trouble, bad_input = str(error), isinstance(error, InputError)
    entries, trouble, bad_input = broadcast_json([entries, trouble, bad_input], engine.mesh.device)
    if trouble:
        raise (InputError if bad_input else RunError)(trouble)
    return [Rollback(**entry) for entry in entries]


def _with_holders(snapshot: CompleteSnapshot, engine: Engine, rank_context: RankContext) -> CompleteSnapshot:
    """After a change of size any part may be needed, and only rank 0's node was told where they all are."""
    if snapshot.ranks == rank_context.world_size:
        return snapshot
    holders = broadcast_json(snapshot.holders, engine.mesh.device)
    return replace(snapshot, holders={int(part): list(map(tuple, each)) for part, each in holders.items()})


def _try_on_all_ranks(
    state: Checkpoint | CompleteSnapshot,
    engine: Engine,
    stream: SampleStream,
    rank_context: RankContext,
    rollbacks: Sequence[Rollback],
) -> RestoredState | str:
    """Returns what is wrong with the state, if any rank finds anything."""
    extras, source, damage = SnapshotExtras(), "disk", None
    try:
        if isinstance(state, Checkpoint):
            metadata = state.metadata
            if not is_void(state.step, metadata, rollbacks):
                engine.load(partial(load, state))
        else:
            assert rank_context.agent_resources, "only an agent offers snapshots"
            snapshot_loader = SnapshotLoader(state, rank_context.agent_resources)
            saved = engine.load(partial(snapshot_loader.fill, rank=rank_context.rank, ranks=rank_context.world_size))
            metadata, extras = saved.checkpoint, saved.extras
            source = "peer" if snapshot_loader.from_peers else "memory"
        damage = VOID if is_void(state.step, metadata, rollbacks) else None
        progress = None if damage else Progress.from_metadata(state.step, metadata, stream)
    except (DamagedCheckpoint, DamagedSnapshot) as error:
        damage = str(error)
    damages, sources = zip(*gather_json([damage, source], engine.mesh.device), strict=True)
    if damage := next(filter(None, damages), None):
        return damage
    assert progress
    source = "peer" if "peer" in sources else source
    return RestoredState(progress, source, metadata=metadata, extras=extras, rollbacks=rollbacks)


def _report_damage(
    damaged: list[tuple[Checkpoint | CompleteSnapshot, str]], action: str, rank_context: RankContext
) -> None:
    for state, evidence in damaged if rank_context.rank == 0 else ():
        if isinstance(state, Checkpoint):
            rank_context.check_may_write()
            if evidence == VOID:
                discard(state.path)
                continue
            set_aside(state)
            rank_context.report(
                "incident", cause="storage", evidence=evidence, action=f"set step {state.step} aside and {action}"
            )
        elif evidence != VOID:
            rank_context.report("incident", cause="corruption", evidence=evidence, action=action)


UNKNOWN = Change("settings", "may have changed, since neither the checkpoint nor the log says what they were")


def continue_history(
    engine: Engine, stream: SampleStream, restored: RestoredState, rank_context: RankContext
) -> tuple[TrainingHistory, list[Change]]:
    """Returns the history that later saves carry, and every difference from the restored state's.

    Only rank 0 reads the log, the data and the weights for this, and every rank gets its answer.
    """
    answer: dict[str, Any] = {}
    if rank_context.rank == 0:
        try:
            history, changes = _continue(engine.job, engine.precision.name, stream, restored)
            answer = {"history": history.model_dump(mode="json"), "changes": changes}
        except InputError as error:
            answer = {"error": str(error)}
    answer = broadcast_json(answer, engine.mesh.device)
    if "error" in answer:
        raise InputError(answer["error"])
    return TrainingHistory.model_validate(answer["history"]), [Change(*each) for each in answer["changes"]]


def _continue(
    job: Job, precision: str, stream: SampleStream, restored: RestoredState
) -> tuple[TrainingHistory, list[Change]]:
    progress, metadata = restored.progress, restored.metadata
    settings = dotted(settings_of(job)) | {"train.precision": precision}
    curve = Curve(global_batch=job.run.train.global_batch, seq_len=job.run.data.seq_len)
    if metadata is None or progress.step == 0:
        weights = weights_digest(job.model) if job.run.model.init == "pretrained" else None
        return TrainingHistory(settings=settings, curve=curve, data=_digests(stream, progress), weights=weights), []

    earlier = metadata.history_at(progress.step, job.run.run_dir)
    listed = changed_settings(earlier.settings, settings) if earlier else []
    earlier = earlier or TrainingHistory(settings={}, curve=curve)
    # A snapshot is of this same job, whose data is as it was.
    digests = earlier.data | _digests(stream, progress) if restored.source == "disk" else earlier.data
    of_the_data = list(_changed_data(metadata.position, progress.position, earlier.data, digests))
    changes = [change for change in listed if affects_training(change.key)] + of_the_data
    if not earlier.settings:
        changes.append(UNKNOWN)

    update: dict[str, Any] = {"settings": settings, "data": digests}
    if changes:
        update["changed_at"], update["changes"] = (*earlier.changed_at, progress.step), tuple(changes)
        update["curve"] = _continued_curve(job, curve, earlier, progress, metadata.trend.rate)
    return earlier.model_copy(update=update), listed + of_the_data


def _digests(stream: SampleStream, progress: Progress) -> dict[str, str]:
    cursors = progress.position.cursors[: progress.position.blended]
    return {str(cursor.shuffle): digest for cursor, digest in zip(cursors, stream.digests(), strict=True)}


def _changed_data(
    before: Position, now: Position, digests_before: dict[str, str], digests: dict[str, str]
) -> Iterator[Change]:
    was = {cursor.shuffle: cursor for cursor in before.cursors}
    totals = [sum(cursor.weight for cursor in position.cursors) for position in (before, now)]
    for cursor in now.cursors:
        old, number = was.get(cursor.shuffle), str(cursor.shuffle)
        old_weight = old.weight if old else 0
        if old_weight * totals[1] != cursor.weight * totals[0]:
            old_share, share = old_weight / totals[0], cursor.weight / totals[1]
            yield Change("data.train", f"took {old_share:.1%} of its samples from {cursor.path}, and takes {share:.1%}")
        known = digests_before.get(number)
        if old and (old.fingerprint != cursor.fingerprint or (known and known != digests[number])):
            yield Change("data.train", f"has other tokens in {cursor.path}")
    order_before, order = ([cursor.shuffle for cursor in each.cursors[: each.blended]] for each in (before, now))
    if order != order_before and sorted(order) == sorted(order_before):
        yield Change("data.train", "lists its sources in another order")


def _continued_curve(
    job: Job, fresh: Curve, earlier: TrainingHistory, progress: Progress, last_rate: float | None
) -> Curve:
    """Another batch must not bend the curve in tokens, and another length must not make the rate jump."""
    optimizer, curve = job.run.optimizer, fresh
    if job.run.train.tokens and optimizer.warmup_steps == earlier.settings.get("optimizer.warmup_steps"):
        curve = Curve(global_batch=earlier.curve.global_batch, seq_len=earlier.curve.seq_len)
    earlier_peak = earlier.settings.get("optimizer.lr", optimizer.lr)
    if last_rate is None or not earlier_peak:
        return curve
    # Someone who raises the rate itself has asked for that much of a jump.
    last_rate *= max(1.0, optimizer.lr / earlier_peak)

    def rate_under(candidate: Curve) -> float:
        return Schedule(job, candidate).rate(progress.step, progress.tokens)

    going_on = curve.model_copy(update=earlier.curve.model_dump(include={"rewarm_step", "rewarm_rate"}))
    if optimizer.lr > earlier_peak:
        going_on = curve
    if rate_under(going_on) <= last_rate * (1 + 1e-9):
        return going_on
    return curve.model_copy(update={"rewarm_step": progress.step, "rewarm_rate": last_rate})
