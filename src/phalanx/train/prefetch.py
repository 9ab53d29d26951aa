"""Reads the next batch while this one trains."""

from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

import torch

from phalanx.comm.mesh import Mesh
from phalanx.data import Stream
from phalanx.spec.job import Job
from phalanx.train.batch import Batch, read_batch
from phalanx.train.progress import Progress


def prefetched_steps(stream: Stream, progress: Progress, job: Job, mesh: Mesh) -> Iterator[tuple[Batch, Progress]]:
    """Each remaining step's batch, and where the run stands once that step is taken."""

    def bind_device() -> None:
        # Each thread has a current device of its own, and pinning memory would start a context on the first.
        if mesh.device.type != "cpu":
            torch.get_device_module(mesh.device).set_device(mesh.device)

    with ThreadPoolExecutor(1, "prefetch", bind_device) as reader:

        def fetch(at: Progress) -> Future[Batch] | None:
            if at.finished(job):
                return None
            return reader.submit(read_batch, partial(stream.read, at.position), at.next_batch_size(job), job, mesh)

        coming = fetch(progress)
        while coming is not None:
            batch, progress = coming.result(), progress.after_step(job, stream)
            coming = fetch(progress)
            yield batch, progress
