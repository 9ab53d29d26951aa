"""What one rank of `phalanx doctor` does. All ranks work at once, as they do in training."""

import time
from collections import defaultdict
from collections.abc import Callable
from datetime import timedelta
from itertools import product

import torch
import torch.distributed as dist
import torch.nn.functional as F

from phalanx.distributed import collectives
from phalanx.distributed.device import join_ranks
from phalanx.distributed.fsdp import DTYPES
from phalanx.distributed.mesh import all_ranks
from phalanx.runtime.process.rank import RankContext
from phalanx.spec.config.run import TrainSettings
from phalanx.tools.doctor import known_answers
from phalanx.tools.doctor.attention import attention_tasks
from phalanx.tools.doctor.readings import DoctorReadings, Key, Task, sustained
from phalanx.tools.doctor.scan import scan
from phalanx.train.autotune.device import has_fast_bf16

PATIENCE = timedelta(seconds=120)
FEWEST_PASSES, MOST_PASSES, PASS_SECONDS = 3, 30, 2
"""Everything is timed in each pass."""
SLICES = 60
"""About how many timings share a pass."""
CPU_ROWS, CPU_WIDTHS = (32, 128, 512, 2048), ((64, 128), (128, 384), (256, 768), (512, 1536), (1024, 2048))
GPU_ROWS, GPU_WIDTHS = (512, 2048, 8192), ((1024, 1024), (2048, 6144), (4096, 4096), (4096, 14336), (8192, 28672))
CPU_LARGE_WORDS, GPU_LARGE_WORDS = 2**23, 2**27
CPU_MESSAGE_BYTES, GPU_MESSAGE_BYTES = 2**23, 2**28
CHAIN = 100


def examine(seconds: float, rank_context: RankContext) -> DoctorReadings:
    device, _ = join_ranks(rank_context, PATIENCE, TrainSettings(compile=False))
    group = all_ranks()
    torch.manual_seed(rank_context.rank)
    passes = min(max(FEWEST_PASSES, int(seconds / PASS_SECONDS)), MOST_PASSES)
    clock = _Clock(device, seconds / passes / SLICES)
    faults: list[str] = []
    attention, notes = attention_tasks(_precisions(device)[0], device)
    for _ in range(passes):
        dist.barrier()
        for precision in _precisions(device):
            _time_matmuls(clock, precision)
            faults += known_answers.check_matmul(DTYPES[precision], device)
            clock.time(*_operators(device))  # One figure carries all the host's work, so it is timed most often.
        for task in (*attention, _elementwise(device), _operators(device)):
            clock.time(*task)
        faults += known_answers.check_memory(_large(device), device)
        if group.size() > 1:
            _time_links(clock, group)
            faults += known_answers.check_collectives(2**18, device, group)
    dist.barrier()
    dist.destroy_process_group()
    rates = {key: sustained(each) for key, each in clock.rates.items()}
    return DoctorReadings(rates, list(dict.fromkeys(faults)), scan(device.type, rank_context.local_rank), notes)


class _Clock:
    def __init__(self, device: torch.device, slice_seconds: float) -> None:
        self.device, self.slice_seconds = device, slice_seconds
        self.rates: dict[Key, list[float]] = defaultdict(list)

    def time(self, key: Key, work: float, call: Callable[[], object], calls: int | None = None) -> float:
        """Makes `calls` calls, or enough to fill a slice, after one that warms up. Returns the rate."""
        once = self._seconds(call, 1)
        calls = calls or max(1, int(self.slice_seconds / once))
        self.rates[key].append(work * calls / self._seconds(call, calls))
        return self.rates[key][-1]

    def _seconds(self, call: Callable[[], object], calls: int) -> float:
        wait = torch.get_device_module(self.device).synchronize
        wait()
        started = time.perf_counter()
        for _ in range(calls):
            call()
        wait()
        return time.perf_counter() - started


def _precisions(device: torch.device) -> list[str]:
    """The one that training uses by default comes first."""
    if not has_fast_bf16(device):
        return ["fp32", "bf16", "fp64"]
    lacks_fp64 = device.type == "xpu" and not torch.xpu.get_device_properties(device).has_fp64
    return ["bf16", "fp32"] if lacks_fp64 else ["bf16", "fp32", "fp64"]


def _time_matmuls(clock: _Clock, precision: str) -> None:
    """From small to large, as far as the time allows: emulated bf16 is many times slower than the rest."""
    rows, widths = (CPU_ROWS, CPU_WIDTHS) if clock.device.type == "cpu" else (GPU_ROWS, GPU_WIDTHS)
    every = 1 if precision == _precisions(clock.device)[0] else 2
    most_flops = float("inf")
    for flops, *shape in sorted((6 * m * k * n, m, k, n) for m, (k, n) in product(rows[::every], widths[::every])):
        if flops <= most_flops:
            rate = clock.time(("matmul", precision, *shape), flops, _matmul(shape, DTYPES[precision], clock.device))
            most_flops = 4 * clock.slice_seconds * rate


def _matmul(shape: list[int], dtype: torch.dtype, device: torch.device) -> Callable[[], object]:
    rows, inner, columns = shape
    sizes = ((rows, inner), (columns, inner), (rows, columns))
    inputs, weight, grad = (torch.empty(size, dtype=dtype, device=device).uniform_(-1, 1) for size in sizes)
    return lambda: (F.linear(inputs, weight), grad @ weight, grad.T @ inputs)


def _large(device: torch.device) -> int:
    """Four-byte words in a tensor that no cache holds."""
    return CPU_LARGE_WORDS if device.type == "cpu" else GPU_LARGE_WORDS


def _elementwise(device: torch.device) -> Task:
    left, right, total = torch.ones(3, _large(device), device=device)
    return ("memory",), 3 * total.nbytes, lambda: torch.add(left, right, out=total)


def _operators(device: torch.device) -> Task:
    start, factor = torch.ones(4, device=device, requires_grad=True), torch.ones(4, device=device)

    def chain() -> None:
        value = start
        for _ in range(CHAIN):
            value = value * factor
        value.sum().backward()

    return ("operators",), 2 * CHAIN, chain


def _time_links(clock: _Clock, group: dist.ProcessGroup) -> None:
    """Around a ring. The number of calls is fixed, since every rank must make the same."""
    after, before = (group.rank() + 1) % group.size(), (group.rank() - 1) % group.size()
    large = CPU_MESSAGE_BYTES if clock.device.type == "cpu" else GPU_MESSAGE_BYTES
    for name, size, work, calls in (("latency", 8, 1, 100), ("bandwidth", large, large, 10)):
        sent, received = torch.zeros(2, size, dtype=torch.uint8, device=clock.device)

        def swap(sent: torch.Tensor = sent, received: torch.Tensor = received) -> None:
            collectives.exchange([(after, sent)], [(before, received)], group)

        dist.barrier()
        if name == "latency" and clock.device.type == "cpu":
            clock.rates[name,].append(1 / _seconds_amid_compute(swap, calls))
        else:
            clock.time((name,), work, swap, calls)


def _seconds_amid_compute(swap: Callable[[], None], calls: int) -> float:
    """Gloo's thread must win a core from the arithmetic, which can take many times a message on an idle machine."""
    square, seconds = torch.ones(256, 256), 0.0
    for _ in range(calls):
        for _ in range(5):
            square @ square
        started = time.perf_counter()
        swap()
        seconds += time.perf_counter() - started
    return seconds / calls
