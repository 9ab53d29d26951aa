"""Holds functions for the launcher's tests to run as ranks."""

import os
import signal
import subprocess
import time

import torch
import torch.distributed as dist

from phalanx.distributed.monitoring.flight_recorder import record_collectives
from phalanx.errors import InputError, RunError
from phalanx.runtime.process.flight_recorder import FlightRecorder


def join(rank_context):
    store = dist.TCPStore(
        *rank_context.store_address,
        rank_context.world_size,
        is_master=rank_context.rank == 0,
        master_listen_fd=rank_context.store_listen_fd,
    )
    dist.init_process_group("gloo", store=store, rank=rank_context.rank, world_size=rank_context.world_size)


def add_up(scale, rank_context):
    join(rank_context)
    total = torch.tensor(float(scale * rank_context.rank))
    dist.all_reduce(total)
    if rank_context.rank == 0:
        rank_context.report("step", loss=total)
    return rank_context.rank, total.item(), torch.get_num_threads()


def hang(timeout, rank_context):
    """Hangs the job: rank 1 never reaches the collective in which the others wait."""
    join(rank_context)
    recorder = FlightRecorder(rank_context.recorder_fd)
    record_collectives(recorder, torch.device("cpu"))
    dist.barrier()
    recorder.enter("testing", timeout)
    if rank_context.rank == 1:
        time.sleep(300)
    dist.all_reduce(torch.zeros(1))


def fail(how, rank_context):
    """Fails the job: rank 1 fails, rank 2 is frozen, and rank 0 waits for both in a collective."""
    join(rank_context)
    rank_context.report("pids", pids=[os.getpid(), subprocess.Popen(["sleep", "300"]).pid])
    dist.barrier()
    if rank_context.rank == 2:
        os.kill(os.getpid(), signal.SIGSTOP)
    if rank_context.rank == 1:
        if how == "late":
            dist.destroy_process_group()
            time.sleep(0.3)
        if how == "signal":
            os.kill(os.getpid(), signal.SIGKILL)
        if how == "exit":
            os._exit(0)
        raise {"input": InputError, "run": RunError}.get(how, ValueError)("its own words")
    dist.recv(torch.zeros(1), src=1)
