"""What one rank of `phalanx train` does, from joining the others to leaving."""

import os
import time
from contextlib import suppress
from dataclasses import asdict, replace
from datetime import timedelta

import torch
import torch.distributed as dist

from phalanx.checkpoint.commit import shut_out_earlier_saves
from phalanx.checkpoint.directory import list_checkpoints
from phalanx.checkpoint.resume import saved_position
from phalanx.checkpoint.snapshots import SnapshotManager
from phalanx.data.corpus import Corpus, content_digests, open_corpus
from phalanx.distributed.collectives import broadcast_json, gather_json
from phalanx.distributed.device import join_ranks
from phalanx.distributed.mesh import build_mesh
from phalanx.distributed.monitoring.flight_recorder import record_collectives, record_compilation
from phalanx.errors import InputError
from phalanx.health.timeouts import DEFAULT_SECONDS, STORAGE_SECONDS
from phalanx.runtime.coordinator.admission import other_contents
from phalanx.runtime.process.flight_recorder import FlightRecorder
from phalanx.runtime.process.host_memory import anonymous_memory
from phalanx.runtime.process.rank import RankContext, discard_report
from phalanx.spec.job import Job, settings_of
from phalanx.spec.model.parameters import parameter_count
from phalanx.train.autotune.attention import settle_attention
from phalanx.train.autotune.dispatch import settle_dispatch
from phalanx.train.device import choose_compilation, choose_precision
from phalanx.train.distill import engine_for
from phalanx.train.engine import Engine
from phalanx.train.evaluate import sample_text
from phalanx.train.hooks.predicted_performance import predicted_performance, with_peak_memory
from phalanx.train.interruptions import Interruptions, Stopped
from phalanx.train.loop import Loop
from phalanx.train.progress import Progress
from phalanx.train.rescue import rescue
from phalanx.train.restore import RestoredState, restore

UNWATCHED_HANG_SECONDS = 1800


def train_for_agent(work: tuple[Job, Corpus], rank_context: RankContext) -> bool:
    job, corpus = work
    return train(job, rank_context, corpus)


def train(job: Job, rank_context: RankContext, corpus: Corpus | None = None) -> bool:
    """Starts or resumes the run. Returns True if it finished, and False if it was asked to stop and has saved.

    `corpus` is as the launcher opened it: on every rank under an agent, and otherwise on rank 0 at most.
    """
    tell_agent, agent_resources = rank_context.report, rank_context.agent_resources
    if rank_context.rank != 0:
        rank_context = replace(rank_context, report=discard_report)
    elif rank_context.fence and not (rank_context.claim and rank_context.claim.lost()):
        shut_out_earlier_saves(job.run.run_dir, rank_context.fence)
    recorder = FlightRecorder(rank_context.recorder_fd or anonymous_memory("recorder"))
    if agent_resources and agent_resources.start.save_only:
        rescue(job, rank_context, agent_resources, recorder)
        return False
    timeout = _collective_timeout(job, rank_context)
    device, store = join_ranks(rank_context, timeout, job.run.train)
    if agent_resources:
        record_collectives(recorder, device)
        record_compilation(recorder)
    mesh = build_mesh(job.layout, device, timeout)
    joined, rank_context = time.monotonic(), replace(rank_context, report=with_peak_memory(rank_context.report, device))

    recorder.enter("loading", STORAGE_SECONDS)
    compiled, notice = choose_compilation(job.run.train, device)
    if notice:
        rank_context.report("notice", text=notice)
    rank_context.check_folder()
    interruptions, step, finished = Interruptions(job.run, rank_context, device, recorder), None, False
    with suppress(Stopped):  # Before the loop there is nothing to save, and after it all is saved.
        corpus = (
            corpus if agent_resources and corpus else _open_everywhere(job, corpus, rank_context, device, interruptions)
        )
        for text in corpus.notices:
            rank_context.report("notice", text=text)
        job = settle_attention(job, device, compiled, rank_context)
        if not agent_resources:  # An agent kills ranks that have yet to take a step, wherever they are.
            interruptions.check_stop()
        engine = engine_for(job, mesh, choose_precision(job.run.train, device), compiled)
        restored = restore(engine, corpus.train, rank_context)
        step, snapshots = restored.saved_step, None
        if agent_resources and job.run.checkpoint.snapshots:
            snapshots = SnapshotManager(
                engine.state.tensor_shards(), agent_resources, rank_context.rank, rank_context.world_size, tell_agent
            )
            snapshots = snapshots if _fit_everywhere(snapshots, rank_context, device) else None
        _report_start(engine, restored, rank_context, compiled, joined)
        settle_dispatch(engine, corpus.train, restored.progress, rank_context, interruptions.read)
        loop = Loop(engine, corpus, restored, rank_context, store, recorder, snapshots)
        finished, step = loop.run(), loop.progress.step
        recorder.enter("finishing", DEFAULT_SECONDS)
        if finished and corpus.tokenizer and job.run.train.sample_tokens:
            _report_sample(engine, corpus, loop.progress, rank_context, interruptions)
    if step is None:
        step = max((checkpoint.step for checkpoint in list_checkpoints(job.run.run_dir)), default=0)
    rank_context.report("done" if finished else "stopped", step=step)
    # Rank 0 hosts the store, and must not leave while another rank still needs it.
    dist.barrier()
    dist.destroy_process_group()
    return finished


def _open_everywhere(
    job: Job, opened: Corpus | None, rank_context: RankContext, device: torch.device, interruptions: Interruptions
) -> Corpus:
    """Without agents: every rank opens the files that rank 0 found, and each node compares its own with rank 0's."""
    opened = interruptions.read(
        lambda: opened or (open_corpus(job, saved_position(job.run.run_dir)) if rank_context.rank == 0 else None)
    )
    files = broadcast_json(opened and opened.files, device)
    corpus = interruptions.read(lambda: opened or open_corpus(job, saved_position(job.run.run_dir), files=files))
    contents = interruptions.read(lambda: content_digests(job, corpus) if rank_context.local_rank == 0 else None)
    first, *others = gather_json([rank_context.node, contents], device)
    for node, theirs in others:
        if theirs and (problem := other_contents(node, theirs, *first)):
            raise InputError(f"{job.run.origin}: {problem}")
    return corpus


def _report_sample(
    engine: Engine, corpus: Corpus, progress: Progress, rank_context: RankContext, interruptions: Interruptions
) -> None:
    """The run is finished with or without it."""
    try:
        prompt, text = sample_text(engine, corpus, progress, interruptions)
    except InputError as error:
        rank_context.report("notice", text=f"There is no sample, for want of a prompt: {error}")
    else:
        rank_context.report("sample", prompt=prompt, text=text)


def _collective_timeout(job: Job, rank_context: RankContext) -> timedelta:
    """An agent judges hangs itself, and PyTorch must not give up first."""
    if rank_context.agent_resources:
        return timedelta(days=1)
    fixed = job.run.guard.hang_seconds
    return timedelta(seconds=UNWATCHED_HANG_SECONDS if fixed == "auto" else fixed)


def _fit_everywhere(snapshots: SnapshotManager, rank_context: RankContext, device: torch.device) -> bool:
    assert rank_context.agent_resources is not None
    needed, room = max(
        gather_json([snapshots.bytes, rank_context.agent_resources.snapshot_capacity], device),
        key=lambda both: both[0] - both[1],
    )
    if needed > room:
        text = (
            f"A rank's snapshot takes {needed / 1e9:,.2f} GB of host memory, and there is room for {room / 1e9:,.2f}."
        )
        rank_context.report(
            "notice", text=f"{text} The run goes without snapshots, so a failure returns to the last checkpoint."
        )
    return needed <= room


def _report_start(
    engine: Engine, restored: RestoredState, rank_context: RankContext, compiled: bool, joined: float
) -> None:
    job, device = engine.job, engine.mesh.device
    # The last records before a failure may never have reached the log.
    earlier = restored.extras.events()
    if saved := restored.newest_saved:
        earlier.append({"event": "checkpoint", "step": saved.step, "path": str(saved.path)})
    settings = settings_of(job)
    del settings["guard"]["on_incident"]  # A webhook's address is often a secret, and logs get passed around.
    precision = engine.precision.name
    expected = (
        predicted_performance(job, device, rank_context.local_world_size, precision, compiled)
        if rank_context.rank == 0
        else {}
    )
    rank_context.report(
        "start",
        step=restored.progress.step,
        layout={**asdict(job.layout), "chunks": job.layout.stages_per_rank},
        workers=gather_json({"rank": rank_context.rank, "node": rank_context.node, "pid": os.getpid()}, device),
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
