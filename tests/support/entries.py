"""Functions for the launcher's tests to run as ranks."""

import os
import signal
import subprocess
import time

import torch
import torch.distributed as dist

from phalanx.errors import InputError, RunError


def join(seat):
    store = dist.TCPStore(
        *seat.store_address, seat.world_size, is_master=seat.rank == 0, master_listen_fd=seat.store_listen_fd
    )
    dist.init_process_group("gloo", store=store, rank=seat.rank, world_size=seat.world_size)


def add_up(scale, seat):
    join(seat)
    total = torch.tensor(float(scale * seat.rank))
    dist.all_reduce(total)
    if seat.rank == 0:
        seat.report("step", loss=total)
    return seat.rank, total.item(), torch.get_num_threads()


def fail(how, seat):
    """Rank 1 fails, rank 2 is frozen, and rank 0 waits for both in a collective."""
    join(seat)
    seat.report("pids", pids=[os.getpid(), subprocess.Popen(["sleep", "300"]).pid])
    dist.barrier()
    if seat.rank == 2:
        os.kill(os.getpid(), signal.SIGSTOP)
    if seat.rank == 1:
        if how == "late":
            dist.destroy_process_group()
            time.sleep(0.3)
        if how == "signal":
            os.kill(os.getpid(), signal.SIGKILL)
        if how == "exit":
            os._exit(0)
        raise {"input": InputError, "run": RunError}.get(how, ValueError)("its own words")
    dist.recv(torch.zeros(1), src=1)
