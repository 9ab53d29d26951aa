"""How far to trust a predicted step time: the error on held-out runs of its kind, and the gate that it must pass."""

import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from phalanx.plan.cluster.hardware import Hardware
from phalanx.plan.workload import Workload
from phalanx.spec.layout.layout import Layout

VALIDATED_FILE = Path(__file__).with_name("validated.json")

# The gate was fixed before any constant was fitted. A kind of run that fails it gets ratios only.
MOST_MEAN_ERROR = 0.15
MOST_TAIL_ERROR = 0.30
"""For the 90th percentile."""
FEWEST_RUNS = 5

SMALL_LAYER_FLOPS = 2e11
"""Under this much forward arithmetic in a rank's layer, an accelerator's step may be set by its host."""


@dataclass(frozen=True)
class ErrorBounds:
    kind: str
    error: float | None
    """The mean relative error of step times on held-out runs of this kind. None if there are none."""
    extrapolation: list[str]
    """Each way in which the plan lies outside those runs."""
    ratios_only: bool
    why: str


def run_kind(workload: Workload, layout: Layout, hardware: Hardware) -> str:
    if hardware.on_cpu:
        return "CPU ranks"
    if workload.shape.experts:
        return "mixture of experts"
    if layout.cp > 1:
        return "context parallel"
    if 24 * workload.shape.hidden**2 * workload.seq_len / layout.tp < SMALL_LAYER_FLOPS and layout.tp * layout.pp > 1:
        return "small layers, split"
    if layout.tp == layout.pp == 1:
        return "data parallel"
    return f"tensor or pipeline parallel, {'one node' if layout.ranks <= hardware.devices_per_node else 'many nodes'}"


def run_traits(workload: Workload, layout: Layout, hardware: Hardware) -> tuple[dict[str, int], set[str]]:
    """The sizes and the features by which a plan is held against the measured runs of its kind."""
    sizes = {"ranks": layout.ranks, "seq_len": workload.seq_len, "hidden": workload.shape.hidden}
    sizes |= {axis: getattr(layout, axis) for axis in ("tp", "pp", "cp", "ep")}
    if hardware.on_cpu:
        sizes["cores"] = hardware.devices_per_node
    device = "a CPU" if hardware.on_cpu else f"{hardware.generation} devices"
    features = {hardware.name if device == "other devices" else device, f"{workload.precision} precision"}
    features |= {f"offloaded {what}" for what in layout.offload}
    if layout.pp > 1:
        features.add(f"the {layout.schedule} schedule")
    optional = {
        "exact numerics": workload.exact,
        "rates that phalanx doctor measured": bool(hardware.matmuls),
        "assumed rates for a CPU": hardware.on_cpu and not hardware.matmuls,
        "more ranks than cores": hardware.on_cpu and layout.ranks > hardware.devices_per_node,
        f"{workload.dispatch} dispatch": workload.dispatch != "plain" and layout.ep > 1,
        "balanced experts": workload.placement == "balanced" and layout.ep > 1,
        "FarSkip's wiring": workload.shape.farskip_layers > 0,
        "a document mask": workload.document_mask,
        "sliding windows": workload.shape.window is not None and workload.shape.window < workload.seq_len,
        "oversubscribed pods": 0 < hardware.pod_devices < layout.ranks and hardware.oversubscription > 1,
    }
    return sizes, features | {feature for feature, present in optional.items() if present}


def gate_problem(seen: dict[str, Any]) -> str | None:
    if seen["runs"] < FEWEST_RUNS:
        return f"only {seen['runs']} held-out runs of this kind exist, and the gate asks for {FEWEST_RUNS}"
    if seen["mean"] > MOST_MEAN_ERROR:
        return f"the mean error on held-out runs is {seen['mean']:.1%}, over the gate of {MOST_MEAN_ERROR:.0%}"
    if seen["tail"] > MOST_TAIL_ERROR:
        return f"one held-out run in ten is off by {seen['tail']:.1%} or more, over the gate of {MOST_TAIL_ERROR:.0%}"
    return None


def trust(workload: Workload, layout: Layout, hardware: Hardware) -> ErrorBounds:
    kind = run_kind(workload, layout, hardware)
    seen = validated().get(kind)
    if seen is None:
        return ErrorBounds(
            kind, None, [f"no measured run is of the kind `{kind}`"], False, "Nothing has tested this time."
        )
    sizes, features = run_traits(workload, layout, hardware)
    outside = [f"no run of this kind had {feature}" for feature in sorted(features.difference(seen["features"]))]
    for name, size in sizes.items():
        least, most = seen["sizes"][name]
        if not least <= size <= most:
            had = f"only {most:,}" if least == most else f"{least:,} to {most:,}"
            outside.append(f"{name} is {size:,}, and the measured runs had {had}")
    if workload.shape.experts and layout.ep > 1 and not hardware.on_cpu:
        outside.append("the measured runs had even routing, so the experts' imbalance is assumed")
    if problem := gate_problem(seen):
        return ErrorBounds(kind, seen["mean"], outside, True, f"Only ratios between plans are given: {problem}.")
    whose = "of Phalanx on one machine" if hardware.on_cpu else "of other trainers; Phalanx has not been timed on a GPU"
    why = f"The mean error is {seen['mean']:.1%} on {seen['runs']:,} held-out runs {whose}."
    return ErrorBounds(kind, seen["mean"], outside, False, why)


@cache
def validated() -> dict[str, Any]:
    return json.loads(VALIDATED_FILE.read_text(encoding="utf-8")).get("kinds", {})
