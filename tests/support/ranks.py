"""Provides the one harness for tests on several ranks: real forked processes, joined by gloo."""

import gc
import multiprocessing
import os
import pickle
import tempfile
import traceback
from multiprocessing.connection import wait
from pathlib import Path

import torch
import torch._dynamo  # FSDP2 imports it on first use, which would take each forked rank a second
import torch.distributed as dist

from phalanx.distributed.device import claim_device


def run_ranks(count, work, *args, timeout=240, device="cpu"):
    """Calls `work(rank, *args)` on `count` ranks and returns their results by rank. The first failure is raised.

    GPU ranks come from a fork server, so their `work` must be a function of a `support` module.
    """
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        context = multiprocessing.get_context("fork") if device == "cpu" else gpu_context()
        ranks = [context.Process(target=_rank, args=(rank, count, folder, device, work, args)) for rank in range(count)]
        for process in ranks:
            process.start()
        try:
            running = {process.sentinel: rank for rank, process in enumerate(ranks)}
            while running:
                ended = wait(list(running), timeout)
                assert ended, f"ranks {sorted(running.values())} still ran after {timeout} s"
                for rank in map(running.pop, ended):
                    ranks[rank].join()
                    errors = sorted(folder.glob("*.error"), key=lambda path: path.stat().st_mtime_ns)
                    assert ranks[rank].exitcode == 0, errors[0].read_text() if errors else f"rank {rank} died"
        finally:
            for process in ranks:
                process.kill()
                process.join()
        return [pickle.loads((folder / f"{rank}.result").read_bytes()) for rank in range(count)]


def gpu_context():
    """Returns the multiprocessing context for GPU ranks. A backward pass in this process would stop its children from
    using a GPU, so they come from a fork server.
    """
    # Asked through NVML, whether there is a GPU leaves the server able to fork.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    multiprocessing.set_forkserver_preload(["torch", "torch._dynamo", "phalanx.train.worker"])
    return multiprocessing.get_context("forkserver")


def show_gpus(environment=os.environ):
    """Undoes conftest's hiding of them, for a process that has not yet looked for one."""
    environment["CUDA_VISIBLE_DEVICES"] = environment["GPUS_FOR_TESTS"]
    if environment["CUDA_VISIBLE_DEVICES"] == "all":
        del environment["CUDA_VISIBLE_DEVICES"]
    return environment


def _rank(rank, count, folder, device, work, args):
    gc.freeze()  # A collection would walk, and so copy, all that the parent has imported.
    torch.set_num_threads(1)  # PyTorch makes its thread pool anew after a fork, and aborts if two threads race to.
    try:
        if device == "cuda":
            show_gpus()
            claim_device(device, rank, rank)
        backend, store = dist.get_default_backend_for_device(device), dist.FileStore(str(folder / "store"), count)
        dist.init_process_group(backend, store=store, rank=rank, world_size=count)
        (folder / f"{rank}.result").write_bytes(pickle.dumps(work(rank, *args)))
        dist.barrier()
    except BaseException:
        (folder / f"{rank}.error").write_text(f"rank {rank}:\n{traceback.format_exc()}")
        raise


# A process that has started OpenMP threads cannot be forked safely.
torch.set_num_threads(1)
