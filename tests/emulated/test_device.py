"""The emulated device itself: it accepts correct use of CUDA, and reports the mistakes that lie next to it."""

import os
import threading
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from support.emulated_cuda import stick_device
from support.ranks import run_ranks


def on_ranks(count, work, *args):
    return run_ranks(count, work, *args, device="cuda", timeout=60)


def frees_what_a_side_stream_reads(rank, careful):
    values, side = torch.ones(4, device="cuda"), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        values.sum()
    if careful:
        values.record_stream(side)
    del values
    torch.zeros(4, device="cuda")


def overwrites_the_source_of_a_copy(rank, careful):
    host = torch.ones(4).pin_memory()
    host.to("cuda", non_blocking=True)
    if careful:
        torch.cuda.current_stream().synchronize()
    host.zero_()


def updates_while_a_thread_awaits_a_snapshot(rank, careful):
    weights, host, side = torch.ones(4, device="cuda"), torch.zeros(4), torch.cuda.Stream()
    torch.cuda.cudart().cudaHostRegister(host.data_ptr(), host.nbytes, 0)
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        host.copy_(weights, non_blocking=True)
    copied, seen = side.record_event(), threading.Event()
    threading.Thread(target=lambda: (copied.synchronize(), seen.set())).start()
    seen.wait()  # The device does not see this, so to it the thread merely happened to finish first.
    if careful:
        copied.wait()
    weights.add_(1)
    assert host.tolist() == [1] * 4


def uses_a_sum_in_flight(rank, careful):
    values = torch.ones(4, device="cuda")
    work = dist.all_reduce(values, async_op=True)
    if careful:
        work.wait()
    values.mul(2)


def sums_on_the_host(rank, careful):
    dist.all_reduce(torch.ones(4, device="cuda" if careful else "cpu"))


def times_a_kernel(rank, careful):
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    torch.ones(4, device="cuda")
    end.record()
    if careful:
        end.synchronize()
    assert start.elapsed_time(end) > 0


def lists_a_copy(rank, careful):
    host = torch.ones(4, device="cuda").to("cpu", non_blocking=True)
    if careful:
        torch.cuda.synchronize()
    assert host.tolist() == [1] * 4


@pytest.mark.parametrize("careful", [True, False], ids=["careful", "careless"])
@pytest.mark.parametrize(
    ("program", "fault"),
    [
        (frees_what_a_side_stream_reads, "stream race: .* may be given freed memory"),
        (overwrites_the_source_of_a_copy, "stream race: aten::zero_ writes host memory"),
        (updates_while_a_thread_awaits_a_snapshot, "stream race: aten::add_ writes"),
        (uses_a_sum_in_flight, "stream race: aten::mul reads on stream 0 what a collective writes"),
        (sums_on_the_host, "device mismatch: allreduce got a tensor on cpu"),
        (times_a_kernel, "early read: elapsed_time"),
        (lists_a_copy, "early read: .* reads the target of a copy"),
    ],
)
def test_only_the_careless_form_is_reported(emulated, program, fault, careful):
    with nullcontext() if careful else pytest.raises(AssertionError, match=fault):
        emulated(on_ranks, 1, program, careful)


def fills_the_memory(rank):
    held = torch.empty(3 * 2**18, dtype=torch.uint8, device="cuda")
    with pytest.raises(torch.OutOfMemoryError, match="CUDA out of memory"):
        torch.empty(2**19, dtype=torch.uint8, device="cuda")
    del held
    assert (torch.cuda.memory_allocated(), torch.accelerator.max_memory_allocated()) == (0, 3 * 2**18)
    torch.cuda.reset_peak_memory_stats()
    assert torch.cuda.max_memory_allocated() == 0
    with pytest.raises(RuntimeError, match="invalid device ordinal"):
        torch.ones(1, device="cuda:3")
    return torch.cuda.get_device_properties(0).total_memory, torch.cuda.device_count()


def test_memory_and_devices_are_limited_as_asked(emulated):
    found = emulated(on_ranks, 1, fills_the_memory, devices=3, variables={"EMULATED_CUDA_MEMORY": str(2**20)})
    assert found == [(2**20, 3)]


def events_around_a_collective(rank, by_signal):
    values, before, after = torch.ones(4, device="cuda"), torch.cuda.Event(), torch.cuda.Event()
    dist.all_reduce(values)
    if by_signal and rank == 1:
        stick_device(os.getpid())
    values.mul_(2)
    before.record()
    dist.all_reduce(values)
    after.record()
    dist.barrier = lambda: None  # The harness ends with one, which a stuck device would never finish.
    return before.query(), after.query()


def test_a_stuck_device_never_reaches_a_collective_and_its_peer_never_leaves_it(emulated):
    assert emulated(on_ranks, 2, events_around_a_collective, False) == [(True, True), (True, True)]
    assert emulated(on_ranks, 2, events_around_a_collective, True) == [(True, False), (False, False)]
    by_count = emulated(on_ranks, 2, events_around_a_collective, False, variables={"EMULATED_CUDA_STUCK": "1:1"})
    assert by_count == [(True, False), (False, False)]
