"""Estimates what single kernels cost on a device: matmuls by their shape, attention, and passes over memory.

Where `phalanx doctor` has measured rates, they are used. Otherwise a rate is the hardware's times a fitted efficiency.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from phalanx.plan.cluster.hardware import Hardware
from phalanx.plan.memory.sizes import ELEMENT_BYTES
from phalanx.plan.time.constants import Constants

TILE = 64
"""Tensor cores work in tiles, so a matmul's sizes round up to this."""
DEFAULT_MATMUL_SHARE = 0.8
"""This is the share of its peak that a device's best matmul is taken to reach, where nobody has measured one."""
THREAD_EFFICIENCY = 0.85
"""This is what each core is worth when one CPU rank spreads a matmul over several. Other kernels gain only the root."""
REAL_OPERATOR = 3.2
"""This is the time of an operator in a model, with its Python, over that of one in the tight chain that `doctor`
times."""
COLD_OPERATOR = 1.2
"""This is what a CPU's operator costs on top, in proportion, once the tensors have pushed its code out of the core's
cache."""
CORE_CACHE_BYTES = 2**20
ATTENTION_BACKWARD_RATIO = 2.5
"""Attention's backward pass takes this many times as long as its forward pass. The backward pass computes the scores
again, and so has five matmuls to the forward pass's two."""


class _PublishedRate(NamedTuple):
    forward: float
    backward: float


PUBLISHED_ATTENTION = {
    ("cudnn", False): _PublishedRate(565.7, 469.8),
    ("sdpa", True): _PublishedRate(306.2, 166.0),
    ("fa3", True): _PublishedRate(659.8, 474.0),
    ("fa3", False): _PublishedRate(659.8, 574.7),
}
"""These are TFLOP/s by kernel and whether it is deterministic, for causal heads of 128 at 8,192 tokens.

They are jayhshah's, from github.com/Dao-AILab/flash-attention/pull/1893. Deterministic `sdpa` is FlashAttention-2.
"""


class LinearSeconds(NamedTuple):
    """The times of a linear layer's three matmuls."""

    forward: float
    input_grad: float
    weight_grad: float


class PassSeconds(NamedTuple):
    """The times of a kernel's two passes."""

    forward: float
    backward: float


class AttentionCall(NamedTuple):
    """The sizes of one call of fused attention, and the kernels that may serve it."""

    queries: float
    """Holds the number of queries of all heads together."""
    keys: float
    """Holds the number of keys that a query sees on average."""
    head_dim: int
    value_dim: int
    seq_len: int
    kernels: Sequence[str]
    """Holds the kernels that the run may take, as `train.attention` names them. Another trainer's run has none."""
    deterministic: bool

    @property
    def mean_width(self) -> float:
        return (self.head_dim + self.value_dim) / 2

    def width(self, kernel: str) -> float:
        """Returns the head size that a kernel computes with. PyTorch's flash kernel pads keys or values to one size."""
        return max(self.head_dim, self.value_dim) if kernel == "sdpa" else self.mean_width


class _Measurement(NamedTuple):
    sizes: tuple[int, ...]
    flops: float


class Kernels:
    """The seconds that kernels take on one device, in one precision."""

    def __init__(self, hardware: Hardware, precision: str, threads: int, constants: Constants) -> None:
        self.constants, self.on_cpu = constants, hardware.on_cpu
        self.element = ELEMENT_BYTES[precision]
        self._matmul_speed_up = max(1.0, threads * THREAD_EFFICIENCY)
        self._other_speed_up = math.sqrt(threads)
        self.bandwidth = hardware.memory_bandwidth * self._other_speed_up
        if not hardware.measured:
            self.bandwidth *= constants.memory
        self.op_seconds = hardware.op_seconds * REAL_OPERATOR if hardware.op_seconds else constants.op_seconds

        best_bf16 = hardware.best_matmul_flops or DEFAULT_MATMUL_SHARE * hardware.bf16_flops
        best = hardware.peak_flops(precision) * best_bf16 / hardware.bf16_flops
        self._matmul_rate = best * constants.matmul_share(hardware.generation)
        self._attention_rates = {
            family: best * constants.attention_share(hardware.generation, family)
            for family in ("triton", "pytorch", "tuned")
        }
        self.measured_matmuls = [
            _Measurement((rate.rows, rate.inner, rate.columns), rate.flops)
            for rate in hardware.matmuls
            if rate.precision == precision
        ]
        self._measured_attention: dict[tuple[str, bool], list[_Measurement]] = {}
        for rate in hardware.attention:
            if rate.precision == precision:
                measurements = self._measured_attention.setdefault((rate.kernel, rate.deterministic), [])
                measurements.append(_Measurement((rate.seq_len, rate.head_dim), rate.flops))
        self._has_flash_kernels = precision == "bf16" and not hardware.on_cpu
        self._prefers_cudnn = hardware.generation in ("hopper", "blackwell")
        self._linear_cache: dict[tuple[float, int, int, int], LinearSeconds] = {}

    def linear(self, rows: float, inner: int, columns: int, count: int = 1) -> LinearSeconds:
        """Returns the times of `count` products of `rows x inner` by `inner x columns` in one kernel."""
        key = (rows, inner, columns, count)
        if key not in self._linear_cache:
            if self.measured_matmuls:
                rate = _interpolated_rate((rows, inner, columns), self.measured_matmuls) * self._matmul_speed_up
                each = 2 * count * rows * inner * columns / rate
                self._linear_cache[key] = LinearSeconds(each, each, each)
            else:
                self._linear_cache[key] = LinearSeconds(
                    forward=self._matmul(rows, inner, columns, count),
                    input_grad=self._matmul(rows, columns, inner, count),
                    weight_grad=self._matmul(columns, rows, inner, count),
                )
        return self._linear_cache[key]

    def attention(self, call: AttentionCall, family: str) -> PassSeconds:
        """Returns the times of fused attention on the fastest of the call's kernels. `family` is the trainer's
        `attention_kernel`.
        """
        both_passes = self._attention_as_measured(call)
        if both_passes is not None:
            shares = 1 + ATTENTION_BACKWARD_RATIO
            return PassSeconds(both_passes / shares, ATTENTION_BACKWARD_RATIO * both_passes / shares)
        forward = self._attention_forward(call, call.mean_width, family)
        fitted = PassSeconds(forward, ATTENTION_BACKWARD_RATIO * forward)
        # Only `doctor` can tell whether FlashAttention-3 is installed, so it counts only where the run names it.
        allowed = [kernel for kernel in call.kernels if kernel != "fa3" or len(call.kernels) == 1]
        times = []
        if self._has_flash_kernels:
            times = [self._attention_as_published(call, kernel, family) for kernel in allowed]
        if "flex" in allowed:
            times.append(fitted)
        return min(filter(None, times), key=lambda each: each.forward + each.backward, default=fitted)

    def host_seconds(self, ops: int, touched_bytes: float) -> float:
        """Returns the time to launch so many operators, in a unit whose tensors take `touched_bytes`."""
        cold_share = touched_bytes / (touched_bytes + CORE_CACHE_BYTES) if self.on_cpu else 0.0
        return ops * self.op_seconds * (1 + COLD_OPERATOR * cold_share)

    def memory_seconds(self, elements: float) -> float:
        """Returns the time to read or write so many elements in the compute precision."""
        return elements * self.element / self.bandwidth

    def _matmul(self, rows: float, inner: float, columns: float, count: int) -> float:
        """Returns a matmul's seconds by a roofline with whole tiles, in which arithmetic and memory traffic hide each
        other only in part.
        """
        if self.on_cpu:
            return 2 * count * rows * inner * columns / (self._matmul_rate * self._matmul_speed_up)
        outputs = count * TILE * TILE * math.ceil(rows / TILE) * math.ceil(columns / TILE)
        arithmetic = 2 * (outputs + self.constants.tail_outputs) * TILE * math.ceil(inner / TILE) / self._matmul_rate
        traffic = self.memory_seconds(count * (rows * inner + inner * columns + rows * columns))
        return max(arithmetic, traffic) + self.constants.matmul_traffic * min(arithmetic, traffic)

    def _attention_as_measured(self, call: AttentionCall) -> float | None:
        """Returns the seconds of both passes on the fastest kernel that `doctor` timed and the run may take. A CPU has
        one kernel.
        """
        times = []
        for (kernel, deterministic), measurements in self._measured_attention.items():
            is_allowed = kernel in (call.kernels or ("sdpa",)) and (deterministic or not call.deterministic)
            if self.on_cpu or is_allowed:
                width = call.mean_width if self.on_cpu else call.width(kernel)
                rate = _interpolated_rate((call.seq_len, width), measurements) * self._other_speed_up
                times.append(12 * call.queries * call.keys * width / rate)
        return min(times, default=None)

    def _attention_as_published(self, call: AttentionCall, kernel: str, family: str) -> PassSeconds | None:
        """Scales the fitted rate of the maker's kernel, which stands for cuDNN's, by a kernel's published speed."""
        if kernel == "sdpa" and not call.deterministic and self._prefers_cudnn:
            kernel = "cudnn"
        published = PUBLISHED_ATTENTION.get((kernel, call.deterministic))
        if published is None:
            return None
        cudnn = PUBLISHED_ATTENTION["cudnn", False]
        forward_slowdown, backward_slowdown = cudnn.forward / published.forward, cudnn.backward / published.backward
        if self._prefers_cudnn:
            forward = self._attention_forward(call, call.width(kernel), "tuned")
            return PassSeconds(forward * forward_slowdown, ATTENTION_BACKWARD_RATIO * forward * backward_slowdown)
        # Nothing was published for this device. Determinism is taken to slow the backward pass in the same ratio.
        forward = self._attention_forward(call, call.width(kernel), family)
        return PassSeconds(forward, ATTENTION_BACKWARD_RATIO * forward * backward_slowdown / forward_slowdown)

    def _attention_forward(self, call: AttentionCall, width: float, family: str) -> float:
        if self.on_cpu:
            return 4 * call.queries * call.keys * width / (self._attention_rates[family] * self._other_speed_up)
        outputs = call.queries * 32 * math.ceil(width / 32) + self.constants.tail_outputs
        return 4 * outputs * (call.keys + self.constants.attention_ramp) / self._attention_rates[family]


@lru_cache(maxsize=64)
def kernels(hardware: Hardware, precision: str, threads: int, constants: Constants) -> Kernels:
    return Kernels(hardware, precision, threads, constants)


def _interpolated_rate(sizes: Sequence[float], measurements: Sequence[_Measurement]) -> float:
    """Returns a harmonic mean of the measured rates in which the nearest shapes, by ratio, count for most."""
    weights = []
    for measurement in measurements:
        distance = sum(math.log(size / other) ** 2 for size, other in zip(sizes, measurement.sizes, strict=True))
        weights.append((0.01 + distance) ** -2)
    return sum(weights) / sum(weight / each.flops for weight, each in zip(weights, measurements, strict=True))
