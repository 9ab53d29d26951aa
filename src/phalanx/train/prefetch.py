"""Reads the next batch while this one trains."""

from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import torch

from phalanx.checkpoint.rollbacks import Rollback
from phalanx.data.stream import Samples, Stream
from phalanx.distributed.mesh import Mesh
from phalanx.errors import InputError
from phalanx.runtime.process.rank import never
from phalanx.spec.job import Job
from phalanx.train.batch import Batch, Progress, read_batch
from phalanx.train.guards.fault_injection import spoil

BLOCKED_SECONDS = 0.5


@dataclass(frozen=True)
class PreparedStep:
    batch: Batch
    before: Progress
    after: Progress
    follows_skip: bool
    batch_of: Callable[[int], Batch]
    """Reads what the data rank this many further on has."""
    is_read: bool = True
    """If not, `batch` holds placeholders. With those this rank can tell the others so in the step's own collectives."""


def prefetched_steps(
    stream: Stream,
    progress: Progress,
    rollbacks: Sequence[Rollback],
    job: Job,
    mesh: Mesh,
    stop_requested: Callable[[], bool] = never,
) -> Generator[PreparedStep, None, None]:
    def bind_device() -> None:
        # Each thread has a current device of its own, and pinning memory would start a context on the first.
        if mesh.device.type != "cpu":
            torch.get_device_module(mesh.device).set_device(mesh.device)

    def batch_of(at: Progress, shift: int) -> Batch:
        def read(rows: Sequence[int]) -> Samples:
            return spoil(stream.read(at.position, rows), rows, at, job)

        coordinates = replace(mesh.coordinates, dp=(mesh.coordinates.dp + shift) % mesh.layout.dp)
        return read_batch(read, at.next_batch_size(job), job, replace(mesh, coordinates=coordinates))

    def plan(last: Progress, read: bool) -> PreparedStep:
        at, batch = last.past_skipped_data(rollbacks, stream), None
        if read:
            with suppress(InputError):  # The loop reads it again, together with the other ranks.
                batch = batch_of(at, 0)
        stand_in = batch or read_batch(placeholders, at.next_batch_size(job), job, mesh)
        return PreparedStep(
            stand_in, at, at.after_step(job, stream), at is not last, partial(batch_of, at), bool(batch)
        )

    def placeholders(rows: Sequence[int]) -> Samples:
        return stream.placeholders(len(rows), job.shape.vocab)

    def fetch(last: Progress) -> Future[PreparedStep] | None:
        return None if last.finished(job) else reader.submit(plan, last, True)

    def collect(coming: Future[PreparedStep], last: Progress) -> PreparedStep:
        """A file server that is down may block a read instead of failing it, and a stop must not wait for that."""
        while wait([coming], BLOCKED_SECONDS).not_done:
            if stop_requested():
                return plan(last, read=False)
        return coming.result()

    reader = ThreadPoolExecutor(1, "prefetch", bind_device)
    try:
        coming = fetch(progress)
        while coming is not None:
            step = collect(coming, progress)
            progress, coming = step.after, fetch(step.after)
            yield step
    finally:
        reader.shutdown(wait=False, cancel_futures=True)
