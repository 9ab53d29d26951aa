"""What single kernels cost on a device: matmuls by their shape, attention, and passes over memory."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from phalanx.plan.cluster.hardware import Hardware
from phalanx.plan.time.constants import Constants

ELEMENT_BYTES = {"bf16": 2, "fp32": 4, "fp64": 8}
TILE = 64
"""Tensor cores work in tiles, so a matmul's sizes round up to this."""
THREAD_EFFICIENCY = 0.85
"""What each core is worth when one CPU rank spreads a matmul over several. Other kernels gain only the root."""
REAL_OPERATOR = 3.2
"""An operator in a model, with its Python, over one in the tight chain that `doctor` times."""
COLD_OPERATOR = 1.2
"""What a CPU's operator costs on top, in proportion, once the tensors have pushed its code out of the core's cache."""
CORE_CACHE_BYTES = 2**20
PUBLISHED_ATTENTION = {
    ("cudnn", False): (565.7, 469.8),
    ("sdpa", True): (306.2, 166.0),
    ("fa3", True): (659.8, 474.0),
    ("fa3", False): (659.8, 574.7),
}
"""TFLOP/s forward and backward, by kernel and whether it is deterministic, for causal heads of 128 at 8,192 tokens.

They are jayhshah's, from github.com/Dao-AILab/flash-attention/pull/1893. Deterministic `sdpa` is FlashAttention-2.
"""


class AttentionCall(NamedTuple):
    queries: float
    """Those of all heads."""
    keys: float
    """How many a query sees on average."""
    head_dim: int
    value_dim: int
    seq_len: int
    kernels: Sequence[str]
    """Those that the run may take, as `train.attention` names them. Another trainer's run has none."""
    deterministic: bool

    @property
    def mean_width(self) -> float:
        return (self.head_dim + self.value_dim) / 2

    def width(self, kernel: str) -> float:
        """PyTorch's flash kernel takes one size, so the narrower of keys and values is padded."""
        return max(self.head_dim, self.value_dim) if kernel == "sdpa" else self.mean_width


class Kernels:
    def __init__(self, hardware: Hardware, precision: str, threads: int, constants: Constants) -> None:
        self.constants, self.element, self.on_cpu = constants, ELEMENT_BYTES[precision], hardware.on_cpu
        self.speed_up = max(1.0, threads * THREAD_EFFICIENCY)
        self.streaming = math.sqrt(threads)
        self.bandwidth = hardware.memory_bandwidth * self.streaming * (1 if hardware.measured else constants.memory)
        self.op_seconds = hardware.op_seconds * REAL_OPERATOR if hardware.op_seconds else constants.op_seconds
        peak = hardware.peak_flops(precision)
        best = peak * (hardware.best_matmul_flops or 0.8 * hardware.bf16_flops) / hardware.bf16_flops
        self.matmul_rate = best * constants.matmul_share(hardware.generation)
        self.attention_rates = {
            kernel: best * constants.attention_share(hardware.generation, kernel)
            for kernel in ("triton", "pytorch", "tuned")
        }
        self.matmuls = [
            ((each.rows, each.inner, each.columns), each.flops)
            for each in hardware.matmuls
            if each.precision == precision
        ]
        self.attentions: dict[tuple[str, bool], list[tuple[tuple[int, int], float]]] = {}
        for each in (each for each in hardware.attention if each.precision == precision):
            rates = self.attentions.setdefault((each.kernel, each.deterministic), [])
            rates.append(((each.seq_len, each.head_dim), each.flops))
        self.takes_flash = precision == "bf16" and not hardware.on_cpu
        self.prefers_cudnn = hardware.generation in ("hopper", "blackwell")
        self._linears: dict[tuple[float, int, int, int], tuple[float, float, float]] = {}

    def linear(self, rows: float, inner: int, columns: int, count: int = 1) -> tuple[float, float, float]:
        """`count` products in one kernel: the forward pass, the inputs' gradient and the weight's."""
        key = (rows, inner, columns, count)
        if key not in self._linears:
            if self.matmuls:
                rate = _nearby_rate((rows, inner, columns), self.matmuls) * self.speed_up
                each = 2 * count * rows * inner * columns / rate
                self._linears[key] = (each, each, each)
            else:
                self._linears[key] = (
                    self._matmul(rows, inner, columns, count),
                    self._matmul(rows, columns, inner, count),
                    self._matmul(columns, rows, inner, count),
                )
        return self._linears[key]

    def attention(self, call: AttentionCall, family: str) -> tuple[float, float]:
        """Fused attention, forward and backward, on the fastest of the call's kernels.

        `family` is the trainer's `attention_kernel`.
        """
        if (seconds := self._measured_attention(call)) is not None:
            # The backward pass makes the scores again: five products to the forward's two.
            return seconds / 3.5, 2.5 * seconds / 3.5
        # Only `doctor` can tell whether FlashAttention-3 is installed, so it counts only where the run names it.
        kernels = [kernel for kernel in call.kernels if kernel != "fa3" or len(call.kernels) == 1]
        times = [self._published_attention(call, kernel, family) for kernel in kernels if self.takes_flash]
        forward = self._attention_forward(call, call.mean_width, family)
        usual = forward, 2.5 * forward
        if "flex" in kernels:
            times.append(usual)
        return min(filter(None, times), key=sum, default=usual)

    def _published_attention(self, call: AttentionCall, kernel: str, family: str) -> tuple[float, float] | None:
        """From a kernel's published speed beside cuDNN's, for which the fitted rate of the maker's kernel stands."""
        if kernel == "sdpa" and not call.deterministic and self.prefers_cudnn:
            kernel = "cudnn"
        if (published := PUBLISHED_ATTENTION.get((kernel, call.deterministic))) is None:
            return None
        forward_cost, backward_cost = (
            cudnn / own for cudnn, own in zip(PUBLISHED_ATTENTION["cudnn", False], published, strict=True)
        )
        if self.prefers_cudnn:
            forward = self._attention_forward(call, call.width(kernel), "tuned")
            return forward * forward_cost, 2.5 * forward * backward_cost
        # Nothing was published for this device. Determinism is taken to slow the backward pass in the same ratio.
        forward = self._attention_forward(call, call.width(kernel), family)
        return forward, 2.5 * forward * backward_cost / forward_cost

    def _measured_attention(self, call: AttentionCall) -> float | None:
        """Both passes on the fastest kernel that `doctor` timed and the run may take. A CPU has one kernel."""
        times = []
        for (kernel, deterministic), rates in self.attentions.items():
            is_allowed = kernel in (call.kernels or ("sdpa",)) and (deterministic or not call.deterministic)
            if self.on_cpu or is_allowed:
                width = call.mean_width if self.on_cpu else call.width(kernel)
                rate = _nearby_rate((call.seq_len, width), rates) * self.streaming
                times.append(12 * call.queries * call.keys * width / rate)
        return min(times, default=None)

    def _attention_forward(self, call: AttentionCall, width: float, family: str) -> float:
        if self.on_cpu:
            return 4 * call.queries * call.keys * width / (self.attention_rates[family] * self.streaming)
        outputs = call.queries * 32 * math.ceil(width / 32) + self.constants.tail_outputs
        return 4 * outputs * (call.keys + self.constants.attention_ramp) / self.attention_rates[family]

    def operators(self, count: int, touched_bytes: float) -> float:
        """The host's time, in a unit whose tensors take `touched_bytes`."""
        cold = touched_bytes / (touched_bytes + CORE_CACHE_BYTES) if self.on_cpu else 0.0
        return count * self.op_seconds * (1 + COLD_OPERATOR * cold)

    def passes(self, elements: float) -> float:
        """Elements read plus elements written, in the compute precision."""
        return elements * self.element / self.bandwidth

    def _matmul(self, rows: float, inner: float, columns: float, count: int) -> float:
        if self.on_cpu:
            return 2 * count * rows * inner * columns / (self.matmul_rate * self.speed_up)
        outputs = count * TILE * TILE * math.ceil(rows / TILE) * math.ceil(columns / TILE)
        arithmetic = 2 * (outputs + self.constants.tail_outputs) * TILE * math.ceil(inner / TILE) / self.matmul_rate
        traffic = self.passes(count * (rows * inner + inner * columns + rows * columns))
        return max(arithmetic, traffic) + self.constants.matmul_traffic * min(arithmetic, traffic)


@lru_cache(maxsize=64)
def kernels(hardware: Hardware, precision: str, threads: int, constants: Constants) -> Kernels:
    return Kernels(hardware, precision, threads, constants)


def _nearby_rate(sizes: Sequence[float], measured: Sequence[tuple[Sequence[int], float]]) -> float:
    """A mean of the measured rates in which the nearest shapes, by ratio, count for most."""
    weights = [
        (0.01 + sum(math.log(size / other) ** 2 for size, other in zip(sizes, shape, strict=True))) ** -2
        for shape, _ in measured
    ]
    return sum(weights) / sum(weight / rate for weight, (_, rate) in zip(weights, measured, strict=True))
