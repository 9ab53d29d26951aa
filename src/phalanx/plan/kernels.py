"""What single kernels cost on a device: matmuls by their shape, attention, and passes over memory."""

import math
from collections.abc import Sequence
from functools import lru_cache

from phalanx.plan.constants import Constants
from phalanx.plan.hardware import Hardware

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
        self.attentions = [
            ((each.seq_len, each.head_dim), each.flops) for each in hardware.attention if each.precision == precision
        ]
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

    def attention(self, queries: float, keys: float, head_dim: float, seq_len: int, kernel: str) -> tuple[float, float]:
        """Fused attention, forward and backward, for queries (of all heads) that see `keys` keys on average."""
        if self.attentions:
            rate = _nearby_rate((seq_len, head_dim), self.attentions) * self.streaming
            forward = 12 * queries * keys * head_dim / rate / 3.5
        elif self.on_cpu:
            forward = 4 * queries * keys * head_dim / (self.attention_rates[kernel] * self.streaming)
        else:
            outputs = queries * 32 * math.ceil(head_dim / 32) + self.constants.tail_outputs
            forward = 4 * outputs * (keys + self.constants.attention_ramp) / self.attention_rates[kernel]
        # The backward pass makes the scores again: five products to the forward's two.
        return forward, 2.5 * forward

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
