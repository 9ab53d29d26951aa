"""Everything that is predicted for one layout."""

from dataclasses import asdict, dataclass
from typing import Any

from phalanx.plan.memory.estimate import Memory, Verdict, memory, verdict
from phalanx.plan.memory.placement import paper_figures, placements
from phalanx.plan.search.space import SearchSpace
from phalanx.plan.time.error_bounds import MOST_MEAN_ERROR, MOST_TAIL_ERROR, ErrorBounds, trust
from phalanx.plan.time.goodput import Forecast, forecast
from phalanx.plan.time.step_time import StepTime, model_flops, step_time
from phalanx.plan.time.traffic import Traffic, traffic
from phalanx.spec.layout.layout import Layout
from phalanx.spec.layout.rules import gradient_accumulation_steps
from phalanx.spec.model.parameters import parameter_count

MEMORY_PARTS = ("parameters", "gradients", "optimizer", "activations", "buffers")


@dataclass(frozen=True)
class Plan:
    space: SearchSpace
    layout: Layout
    micro_batch: int
    verdict: Verdict
    memory: Memory
    traffic: Traffic
    time: StepTime
    trust: ErrorBounds
    forecast: Forecast

    @property
    def tokens_per_s(self) -> float:
        return self.space.workload.step_tokens / self.time.seconds

    @property
    def mfu(self) -> float:
        workload, hardware, devices = self.space.workload, self.space.hardware, self.layout.ranks
        if hardware.on_cpu and (devices == 1 or hardware.rail_link is None):  # A lone rank takes all the cores.
            devices = hardware.devices_per_node if devices == 1 else min(devices, hardware.devices_per_node)
        return model_flops(workload) / (self.time.seconds * devices * hardware.peak_flops(workload.precision))

    @property
    def rounds(self) -> int:
        return gradient_accumulation_steps(self.layout, self.space.workload.global_batch, self.micro_batch)

    @property
    def snapshot_bytes(self) -> int:
        """What a rank's snapshots need of the host. Past `space.snapshot_room` the run takes none."""
        return self.space.snapshot_copies * self.memory.snapshot

    def run_file_lines(self) -> str:
        pairs = (pair.split("=") for pair in self.layout.describe().split(","))
        settings = [
            f"{key}: [{text.replace('+', ', ')}]" if key == "offload" else f"{key}: {text}" for key, text in pairs
        ]
        batches = f"  global_batch: {self.space.workload.global_batch}\n  micro_batch: {self.micro_batch}\n"
        workload = self.space.workload
        share = round(workload.shape.farskip_layers / workload.shape.layers, 4)
        moe = {"dispatch": workload.dispatch, "placement": workload.placement, "farskip": share}
        unusual = ", ".join(f"{key}: {value}" for key, value in moe.items() if value not in ("plain", "fixed", 0))
        return f"layout: {{{', '.join(settings)}}}\ntrain:\n{batches}" + f"moe: {{{unusual}}}\n" * bool(unusual)

    def to_json(self, best_seconds: float) -> dict[str, Any]:
        layout, parameters = self.layout, parameter_count(self.space.workload.shape)
        placed = vars(placements(layout, on_cpu=self.space.hardware.on_cpu))
        paper = paper_figures(parameters, layout.dp, layout.zero, self.rounds) if layout.dp == layout.ranks else None
        return {
            "layout": {**asdict(layout), "chunks": layout.stages_per_rank, "offload": list(layout.offload)},
            "micro_batch": self.micro_batch,
            "verdict": self.verdict,
            "memory_bytes": {part: getattr(self.memory, part) for part in (*MEMORY_PARTS, "total")},
            "host_bytes": {"offloaded": self.memory.offloaded, "snapshots": self.snapshot_bytes},
            "busiest_stage": self.memory.stage,
            "communication_bytes": asdict(self.traffic),
            "step_seconds": self.time.seconds,
            "tokens_per_s": self.tokens_per_s,
            "mfu": self.mfu,
            "relative_time": self.time.seconds / best_seconds,
            "time_seconds": self.time.parts,
            "wall": self.time.wall,
            "trust": asdict(self.trust),
            "forecast": None if self.trust.ratios_only else _with_lists(asdict(self.forecast)),
            "placements": {
                state: {"at_rest": each.at_rest.name.lower(), "in_step": each.in_step.name.lower()}
                for state, each in placed.items()
            },
            "zero_paper_bytes": paper and paper._asdict(),
            "run_file": self.run_file_lines(),
        }


def cost_layout(space: SearchSpace, layout: Layout, micro_batch: int, tokens: int | None) -> Plan:
    workload, hardware = space.workload, space.hardware
    needs = memory(workload, layout, micro_batch, hardware.on_cpu)
    time, trusted = step_time(workload, layout, micro_batch, hardware), trust(workload, layout, hardware)
    ahead = forecast(workload, layout, hardware, time.seconds, doubt(trusted), tokens)
    sent = traffic(workload, layout, micro_batch)
    return Plan(space, layout, micro_batch, verdict(needs, space.device_bytes), needs, sent, time, trusted, ahead)


def doubt(trusted: ErrorBounds) -> float:
    """What ranges allow for the step time. Beyond the measured runs, their error is not enough."""
    if trusted.error is None:
        return MOST_TAIL_ERROR
    return max(trusted.error, MOST_MEAN_ERROR) if trusted.extrapolation else trusted.error


def _with_lists(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: list(value) if isinstance(value, tuple) else value for key, value in fields.items()}
