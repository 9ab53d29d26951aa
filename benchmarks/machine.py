"""Measures what this machine can do at best, and how much of its memory a job holds."""

import multiprocessing
import statistics
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from threading import Barrier

# Dense bf16 TFLOP/s from the makers' data sheets. The first name found in the device's name counts.
BF16_PEAKS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "H800": 989, "A100": 312}
BF16_PEAKS |= {"GB200": 2500, "B200": 2250, "L40S": 362, "MI300X": 1307}

# Rows, inputs and outputs: the works' own products, and a square one.
MATMULS = ((2048, 384, 1024), (2048, 1024, 384), (2048, 384, 8192), (1024, 1024, 1024))

SPAWN = multiprocessing.get_context("spawn")


@dataclass(frozen=True)
class Limit:
    flops: float
    source: str


def matmul_rate(cores: int, seconds_each: float) -> Limit:
    """Returns the best fp32 rate of MKL and oneDNN, with all the cores multiplying at once."""
    with SPAWN.Manager() as manager, ProcessPoolExecutor(cores, SPAWN) as pool:
        rates = list(pool.map(_core_rates, [manager.Barrier(cores)] * cores, [seconds_each] * cores))
    return Limit(
        *max((sum(core[name] for core in rates), f"{name}, measured on {cores} cores at once") for name in rates[0])
    )


def _core_rates(barrier: Barrier, seconds_each: float) -> dict[str, float]:
    import torch

    torch.set_num_threads(1)
    libraries = {"MKL" if torch.backends.mkl.is_available() else "BLAS": torch.nn.functional.linear}
    if torch.backends.mkldnn.is_available():
        libraries["oneDNN"] = lambda x, weight: torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")
    rates = {}
    for rows, inputs, outputs in MATMULS:
        x, weight = torch.randn(rows, inputs), torch.randn(outputs, inputs)
        for library, linear in libraries.items():
            linear(x, weight)
            barrier.wait(timeout=120)
            ticks = [time.perf_counter()]
            while ticks[-1] - ticks[0] < seconds_each:
                linear(x, weight)
                ticks.append(time.perf_counter())
            seconds = statistics.median(later - earlier for earlier, later in pairwise(ticks))
            rates[f"{library} fp32, {rows} x {inputs} x {outputs}"] = 2 * rows * inputs * outputs / seconds
    return rates


def gpu_peak(tflops: float | None) -> Limit:
    import torch

    if not torch.cuda.is_available():
        raise LookupError(f"this suite needs a GPU, and PyTorch {torch.__version__} sees none")
    name = torch.cuda.get_device_name()
    tflops = tflops or next((peak for part, peak in BF16_PEAKS.items() if part in name), None)
    if tflops is None:
        raise LookupError(f"the dense bf16 peak of {name} is not known here: give it with --peak-tflops")
    return Limit(tflops * 1e12, f"dense bf16 peak of {name}")


class HostMemory:
    """Linux's own high-water mark of each rank's resident memory.

    File-backed pages are left out: a forked rank maps fewer of PyTorch's library pages than one that imported it, and
    would look smaller for it. The heap that it inherits counts in full, as does shared memory that it has touched.
    """

    meaning = "the largest rank's peak resident memory after warm-up, less file-backed pages (VmHWM - RssFile)"

    def reset(self, pids: Sequence[int]) -> None:
        for pid in pids:
            Path(f"/proc/{pid}/clear_refs").write_text("5")

    def peak(self, pids: Sequence[int]) -> int:
        return max(map(self._peak_of, pids))

    def snapshots(self, pids: Sequence[int]) -> int:
        """Returns the part of the peak that is shared memory, where Phalanx keeps its snapshots."""
        return max(self._status(pid, "RssShmem") for pid in pids)

    def _peak_of(self, pid: int) -> int:
        return self._status(pid, "VmHWM") - self._status(pid, "RssFile")

    @staticmethod
    def _status(pid: int, key: str) -> int:
        status = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
        return int(status[key].removesuffix("kB")) * 1024


class DeviceMemory:
    """The driver's count. PyTorch keeps every block that it has reserved, so what it holds at the end is its peak."""

    meaning = "device memory that the job holds after its timed steps: PyTorch's peak reservation and the CUDA context"

    def __init__(self) -> None:
        self._free_before = self._free()

    def reset(self, pids: Sequence[int]) -> None:
        """Does nothing, since another process's reservation cannot be reset."""

    def peak(self, pids: Sequence[int]) -> int:
        return self._free_before - self._free()

    def snapshots(self, pids: Sequence[int]) -> int:
        """Returns 0, since snapshots are in host memory."""
        return 0

    @staticmethod
    def _free() -> int:
        import torch

        return torch.cuda.mem_get_info()[0]


MEMORY: dict[str, type[HostMemory] | type[DeviceMemory]] = {"cpu": HostMemory, "cuda": DeviceMemory}
