"""Compares this start with what the restored state was trained with, and carries the run's history on."""

from collections.abc import Iterator
from typing import Any

from phalanx.comm.values import broadcast_json
from phalanx.data import Position, Stream
from phalanx.errors import InputError
from phalanx.fleet.seat import Seat
from phalanx.optim.schedule import Schedule
from phalanx.spec.changes import Change, affects_training, changed_settings, dotted
from phalanx.spec.job import Job, settings_of
from phalanx.spec.weights_digest import weights_digest
from phalanx.store.history import Curve, History, history_of
from phalanx.train.engine import Engine
from phalanx.train.progress import Progress
from phalanx.train.restore import Restored

UNKNOWN = Change("settings", "may have changed, since neither the checkpoint nor the log says what they were")


def continue_history(engine: Engine, stream: Stream, restored: Restored, seat: Seat) -> tuple[History, list[Change]]:
    """Returns the history that later saves carry, and every difference from the restored state's.

    Only rank 0 reads the log, the data and the weights for this, and every rank gets its answer.
    """
    answer: dict[str, Any] = {}
    if seat.rank == 0:
        try:
            history, changes = _continue(engine.job, engine.precision.name, stream, restored)
            answer = {"history": history.model_dump(mode="json"), "changes": changes}
        except InputError as error:
            answer = {"error": str(error)}
    answer = broadcast_json(answer, engine.mesh.device)
    if "error" in answer:
        raise InputError(answer["error"])
    return History.model_validate(answer["history"]), [Change(*each) for each in answer["changes"]]


def _continue(job: Job, precision: str, stream: Stream, restored: Restored) -> tuple[History, list[Change]]:
    progress, meta = restored.progress, restored.meta
    settings = dotted(settings_of(job)) | {"train.precision": precision}
    curve = Curve(global_batch=job.run.train.global_batch, seq_len=job.run.data.seq_len)
    if progress.step == 0:
        weights = weights_digest(job.model) if job.run.model.init == "pretrained" else None
        return History(settings=settings, curve=curve, data=_digests(stream, progress), weights=weights), []

    earlier = history_of(progress.step, meta, job.run.run_dir)
    listed = changed_settings(earlier.settings, settings) if earlier else []
    earlier = earlier or History(settings={}, curve=curve)
    # A snapshot is of this same job, whose data is as it was.
    digests = earlier.data | _digests(stream, progress) if restored.source == "disk" else earlier.data
    of_the_data = list(_changed_data(Position.from_json(meta["data"]), progress.position, earlier.data, digests))
    changes = [change for change in listed if affects_training(change.key)] + of_the_data
    if not earlier.settings:
        changes.append(UNKNOWN)

    update: dict[str, Any] = {"settings": settings, "data": digests}
    if changes:
        update["changed_at"], update["changes"] = (*earlier.changed_at, progress.step), tuple(changes)
        update["curve"] = _continued_curve(job, curve, earlier, progress, meta.get("trend", {}).get("rate"))
    return earlier.model_copy(update=update), listed + of_the_data


def _digests(stream: Stream, progress: Progress) -> dict[str, str]:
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


def _continued_curve(job: Job, fresh: Curve, earlier: History, progress: Progress, last_rate: float | None) -> Curve:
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
