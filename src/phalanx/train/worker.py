"""What one rank of `phalanx train` does, from joining the others to leaving."""

import json
import os
import time
from contextlib import suppress
from dataclasses import asdict, replace
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from phalanx.checkpoint.snapshot import Snapshots
from phalanx.comm.mesh import build_mesh
from phalanx.comm.recording import record_collectives, record_compilation
from phalanx.comm.values import broadcast_json, gather_json
from phalanx.data import Corpus, open_corpus
from phalanx.data.contents import contents_of
from phalanx.errors import InputError
from phalanx.fleet.admission import other_contents
from phalanx.fleet.recorder import Recorder
from phalanx.fleet.seat import Seat, tell_nobody
from phalanx.fleet.slot import anonymous_memory
from phalanx.health.patience import STORAGE_SECONDS, UNLEARNT_SECONDS
from phalanx.spec.job import Job, settings_of
from phalanx.spec.parameters import parameter_count
from phalanx.store import list_checkpoints
from phalanx.store.commit import shut_out_earlier_saves
from phalanx.train.auto_attention import settle_attention
from phalanx.train.auto_dispatch import settle_dispatch
from phalanx.train.device import choose_compilation, choose_precision, join_ranks
from phalanx.train.distill import engine_for
from phalanx.train.engine import Engine
from phalanx.train.interruptions import Interruptions, Stopped
from phalanx.train.loop import Loop
from phalanx.train.outlook import outlook, with_peak_memory
from phalanx.train.progress import Progress
from phalanx.train.rescue import rescue
from phalanx.train.restore import Restored, restore
from phalanx.train.sample import sample_text

UNWATCHED_HANG_SECONDS = 1800


def train_for_agent(work: tuple[Job, Corpus], seat: Seat) -> bool:
    job, corpus = work
    return train(job, seat, corpus)


def train(job: Job, seat: Seat, corpus: Corpus | None = None) -> bool:
    """Starts or resumes the run. Returns True if it finished, and False if it was asked to stop and has saved.

    `corpus` is as the launcher opened it: on every rank under an agent, and otherwise on rank 0 at most.
    """
    tell_agent, care = seat.report, seat.care
    if seat.rank != 0:
        seat = replace(seat, report=tell_nobody)
    elif seat.fence and not (seat.claim and seat.claim.lost()):
        shut_out_earlier_saves(job.run.run_dir, seat.fence)
    recorder = Recorder(care.recorder_fd if care else anonymous_memory("recorder"))
    if care and care.start.save_only:
        rescue(job, seat, care, recorder)
        return False
    timeout = _collective_timeout(job, seat)
    device, store = join_ranks(seat, timeout, job.run.train)
    if care:
        record_collectives(recorder, device)
        record_compilation(recorder)
    mesh = build_mesh(job.layout, device, timeout)
    joined, seat = time.monotonic(), replace(seat, report=with_peak_memory(seat.report, device))

    recorder.enter("loading", STORAGE_SECONDS)
    compiled, notice = choose_compilation(job.run.train, device)
    if notice:
        seat.report("notice", text=notice)
    seat.check_folder()
    interruptions, step, finished = Interruptions(job.run, seat, device, recorder), None, False
    with suppress(Stopped):  # Before the loop there is nothing to save, and after it all is saved.
        corpus = corpus if care and corpus else _open_everywhere(job, corpus, seat, device, interruptions)
        for text in corpus.notices:
            seat.report("notice", text=text)
        job = settle_attention(job, device, compiled, seat)
        if not care:  # An agent kills ranks that have yet to take a step, wherever they are.
            interruptions.check_stop()
        engine = engine_for(job, mesh, choose_precision(job.run.train, device), compiled)
        restored = restore(engine, corpus.train, seat)
        step, snapshots = restored.saved_step, None
        if care and job.run.checkpoint.snapshots:
            snapshots = Snapshots(engine.state.pieces(), care, seat.rank, seat.world_size, tell_agent)
            snapshots = snapshots if _fit_everywhere(snapshots, seat, device) else None
        _report_start(engine, restored, seat, compiled, joined)
        settle_dispatch(engine, corpus.train, restored.progress, seat, interruptions.read)
        loop = Loop(engine, corpus, restored, seat, store, recorder, snapshots)
        finished, step = loop.run(), loop.progress.step
        recorder.enter("finishing", UNLEARNT_SECONDS)
        if finished and corpus.tokenizer and job.run.train.sample_tokens:
            _report_sample(engine, corpus, loop.progress, seat, interruptions)
    if step is None:
        step = max((checkpoint.step for checkpoint in list_checkpoints(job.run.run_dir)), default=0)
    seat.report("done" if finished else "stopped", step=step)
    # Rank 0 hosts the store, and must not leave while another rank still needs it.
    dist.barrier()
    dist.destroy_process_group()
    return finished


def _open_everywhere(
    job: Job, opened: Corpus | None, seat: Seat, device: torch.device, interruptions: Interruptions
) -> Corpus:
    """Without agents: every rank opens the files that rank 0 found, and each node compares its own with rank 0's."""
    opened = interruptions.read(lambda: opened or (open_corpus(job) if seat.rank == 0 else None))
    files = broadcast_json(opened and opened.files, device)
    corpus = interruptions.read(lambda: opened or open_corpus(job, files=files))
    contents = interruptions.read(lambda: contents_of(job, corpus) if seat.local_rank == 0 else None)
    first, *others = gather_json([seat.node, contents], device)
    for node, theirs in others:
        if theirs and (problem := other_contents(node, theirs, *first)):
            raise InputError(f"{job.run.origin}: {problem}")
    return corpus


def _report_sample(
    engine: Engine, corpus: Corpus, progress: Progress, seat: Seat, interruptions: Interruptions
) -> None:
    """The run is finished with or without it."""
    try:
        prompt, text = sample_text(engine, corpus, progress, interruptions)
    except InputError as error:
        seat.report("notice", text=f"There is no sample, for want of a prompt: {error}")
    else:
        seat.report("sample", prompt=prompt, text=text)


def _collective_timeout(job: Job, seat: Seat) -> timedelta:
    """An agent judges hangs itself, and PyTorch must not give up first."""
    if seat.care:
        return timedelta(days=1)
    fixed = job.run.guard.hang_seconds
    return timedelta(seconds=UNWATCHED_HANG_SECONDS if fixed == "auto" else fixed)


def _fit_everywhere(snapshots: Snapshots, seat: Seat, device: torch.device) -> bool:
    assert seat.care is not None
    needed, room = max(gather_json([snapshots.bytes, seat.care.room], device), key=lambda both: both[0] - both[1])
    if needed > room:
        text = (
            f"A rank's snapshot takes {needed / 1e9:,.2f} GB of host memory, and there is room for {room / 1e9:,.2f}."
        )
        seat.report(
            "notice", text=f"{text} The run goes without snapshots, so a failure returns to the last checkpoint."
        )
    return needed <= room


def _report_start(engine: Engine, restored: Restored, seat: Seat, compiled: bool, joined: float) -> None:
    job, device = engine.job, engine.mesh.device
    # The last records before a failure may never have reached the log.
    earlier: list[dict[str, Any]] = [json.loads(line) for line in restored.pace.get("recent", "").splitlines()]
    if saved := restored.newest_saved:
        earlier.append({"event": "checkpoint", "step": saved.step, "path": str(saved.path)})
    settings = settings_of(job)
    del settings["guard"]["on_incident"]  # A webhook's address is often a secret, and logs get passed around.
    precision = engine.precision.name
    expected = outlook(job, device, seat.local_world_size, precision, compiled) if seat.rank == 0 else {}
    seat.report(
        "start",
        step=restored.progress.step,
        layout={**asdict(job.layout), "chunks": job.layout.stages_per_rank},
        workers=gather_json({"rank": seat.rank, "node": seat.node, "pid": os.getpid()}, device),
        micro_batch=job.micro_batch,
        parameters=parameter_count(job.shape),
        precision=precision,
        device=device.type,
        compiled=compiled,
        total_steps=job.timeline.total_steps,
        threads=torch.get_num_threads(),
        settings=settings,
        restored_from=restored.source,
        saved_step=restored.saved_step,
        earlier=earlier,
        loading_seconds=time.monotonic() - joined,
        **expected,
    )
