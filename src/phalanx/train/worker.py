"""What one rank of `phalanx train` does, from joining the others to leaving."""

import os
from dataclasses import asdict, replace
from datetime import timedelta

import torch
import torch.distributed as dist

from phalanx.comm.mesh import build_mesh
from phalanx.comm.values import gather_json
from phalanx.data import open_corpus
from phalanx.fleet.seat import Seat
from phalanx.spec.job import Job
from phalanx.spec.parameters import parameter_count
from phalanx.train.device import apply_numerics, choose_compilation, choose_precision, join_ranks
from phalanx.train.engine import Engine
from phalanx.train.loop import Loop
from phalanx.train.restore import restore
from phalanx.train.sample import sample_text

AUTO_HANG_SECONDS = 1800


def train(job: Job, seat: Seat) -> bool:
    """Starts or resumes the run. Returns True if it finished, and False if it was asked to stop and has saved."""
    if seat.rank != 0:
        seat = replace(seat, report=lambda event, **fields: None)
    hang_seconds = job.run.guard.hang_seconds
    timeout = timedelta(seconds=AUTO_HANG_SECONDS if hang_seconds == "auto" else hang_seconds)
    device, store = join_ranks(seat, timeout)
    apply_numerics(job.run.train, device)
    compiled, notice = choose_compilation(job.run.train, device)
    if notice:
        seat.report("notice", text=notice)
    corpus = open_corpus(job)
    engine = Engine(job, build_mesh(job.layout, device, timeout), choose_precision(job.run.train, device), compiled)
    progress = restore(engine, corpus.train, seat.report)
    seat.report(
        "start",
        step=progress.step,
        layout={**asdict(job.layout), "chunks": job.layout.stages_per_rank},
        workers=gather_json({"rank": seat.rank, "node": seat.node, "pid": os.getpid()}, device),
        micro_batch=job.micro_batch,
        parameters=parameter_count(job.shape),
        precision={torch.bfloat16: "bf16", torch.float32: "fp32", torch.float64: "fp64"}[engine.precision.compute],
        device=device.type,
        compiled=compiled,
        total_steps=job.timeline.total_steps,
    )
    loop = Loop(engine, corpus, progress, seat, store)
    finished = loop.run()
    if finished and corpus.tokenizer and job.run.train.sample_tokens:
        prompt, text = sample_text(engine, corpus, loop.progress)
        seat.report("sample", prompt=prompt, text=text)
    seat.report("done" if finished else "stopped", step=loop.progress.step)
    # Rank 0 hosts the store, and must not leave while another rank still needs it.
    dist.barrier()
    dist.destroy_process_group()
    return finished
