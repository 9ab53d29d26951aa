"""Predicts everything about one layout: memory, traffic, step time, its error bounds, and goodput."""

from dataclasses import asdict, dataclass
from typing import Any

from phalanx.plan.memory.estimate import Memory, MemoryVerdict, estimate_memory, verdict
from phalanx.plan.memory.placement import paper_figures, placements
from phalanx.plan.search.space import SearchSpace
from phalanx.plan.time.error_bounds import ErrorBounds, error_bounds
from phalanx.plan.time.goodput import Forecast, forecast
from phalanx.plan.time.step_time import StepTime, model_flops, step_time
from phalanx.plan.time.traffic import Traffic, traffic
from phalanx.spec.layout.layout import Layout
from phalanx.spec.layout.rules import gradient_accumulation_steps
from phalanx.spec.model.parameters import parameter_count

MEMORY_PARTS = ("parameters", "gradients", "optimizer", "activations", "buffers")


@dataclass(frozen=True)
class Plan:
    """A layout and a micro-batch size, with all that is predicted for them."""

    space: SearchSpace
    layout: Layout
    micro_batch: int
    verdict: MemoryVerdict
    memory: Memory
    traffic: Traffic
    time: StepTime
    error_bounds: ErrorBounds
    forecast: Forecast

    @property
    def tokens_per_s(self) -> float:
        return self.space.workload.step_tokens / self.time.seconds

    @property
    def mfu(self) -> float:
        workload, hardware, devices = self.space.workload, self.space.hardware, self.layout.ranks
        if hardware.on_cpu and devices == 1:  # A lone rank takes all the cores.
            devices = hardware.devices_per_node
        elif hardware.on_cpu and hardware.rail_link is None:
            devices = min(devices, hardware.devices_per_node)
        return model_flops(workload) / (self.time.seconds * devices * hardware.peak_flops(workload.precision))

    @property
    def memory_parts(self) -> dict[str, int]:
        return {part: getattr(self.memory, part) for part in MEMORY_PARTS}

    @property
    def snapshot_bytes(self) -> int:
        """Returns the host memory that a rank's snapshots need. Past `space.snapshot_room` the run takes none."""
        return self.space.snapshot_copies * self.memory.snapshot

    def to_json(self, best_seconds: float) -> dict[str, Any]:
        layout = self.layout
        placed = vars(placements(layout, on_cpu=self.space.hardware.on_cpu))
        return {
            "layout": {**asdict(layout), "chunks": layout.stages_per_rank, "offload": list(layout.offload)},
            "micro_batch": self.micro_batch,
            "verdict": self.verdict,
            "memory_bytes": {**self.memory_parts, "total": self.memory.total},
            "host_bytes": {"offloaded": self.memory.offloaded, "snapshots": self.snapshot_bytes},
            "busiest_stage": self.memory.stage,
            "communication_bytes": asdict(self.traffic),
            "step_seconds": self.time.seconds,
            "tokens_per_s": self.tokens_per_s,
            "mfu": self.mfu,
            "relative_time": self.time.seconds / best_seconds,
            "time_seconds": self.time.parts,
            "wall": self.time.bottleneck,
            "trust": asdict(self.error_bounds),
            "forecast": None if self.error_bounds.ratios_only else _with_lists(asdict(self.forecast)),
            "placements": {
                state: {"at_rest": each.at_rest.name.lower(), "in_step": each.in_step.name.lower()}
                for state, each in placed.items()
            },
            "zero_paper_bytes": self._zero_paper_bytes(),
        }

    def _zero_paper_bytes(self) -> dict[str, int] | None:
        layout, workload = self.layout, self.space.workload
        if layout.dp != layout.ranks:
            return None
        num_micro_batches = gradient_accumulation_steps(layout, workload.global_batch, self.micro_batch)
        return paper_figures(parameter_count(workload.shape), layout.dp, layout.zero, num_micro_batches)._asdict()


def cost_layout(space: SearchSpace, layout: Layout, micro_batch: int, tokens: int | None) -> Plan:
    """Predicts one layout's memory and time. With a budget of `tokens`, the forecast includes days and dollars."""
    workload, hardware = space.workload, space.hardware
    memory = estimate_memory(workload, layout, micro_batch, hardware.on_cpu)
    time = step_time(workload, layout, micro_batch, hardware)
    bounds = error_bounds(workload, layout, hardware)
    return Plan(
        space=space,
        layout=layout,
        micro_batch=micro_batch,
        verdict=verdict(memory, space.device_bytes),
        memory=memory,
        traffic=traffic(workload, layout, micro_batch),
        time=time,
        error_bounds=bounds,
        forecast=forecast(workload, layout, hardware, time.seconds, bounds.margin, tokens),
    )


def _with_lists(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: list(value) if isinstance(value, tuple) else value for key, value in fields.items()}
