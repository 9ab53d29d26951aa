"""Renders plans as one web page that needs no other file and runs no script."""

from pathlib import Path
from typing import Any, NamedTuple

from jinja2 import Environment, StrictUndefined

from phalanx.errors import InputError
from phalanx.plan.costing import Plan
from phalanx.plan.memory.estimate import SAFE_SHARE
from phalanx.plan.output.text import (
    METHODS_TITLE,
    TEXT_COLUMNS,
    facts,
    headline,
    method_rows,
    plan_rows,
    subject,
    time_shares,
)
from phalanx.plan.output.units import duration, size
from phalanx.plan.result import PlanResult
from phalanx.spec.layout.layout import Layout

TEMPLATE = Path(__file__).with_name("page.html")
NODES_DRAWN = 12
RANKS_DRAWN = 16
"""At most this many ranks of each node are drawn."""
_AXES = {"pp": "pipeline", "dp": "data", "cp": "context", "tp": "tensor", "ep": "expert"}
_MEMORY_COLOURS = {
    "parameters": "#3565b0",
    "gradients": "#79a6dc",
    "optimizer": "#7b5eb5",
    "activations": "#2f9c86",
    "buffers": "#9aa3ad",
}
# Blues and greens compute, warm colours communicate, and greys wait.
_TIME_COLOURS = {
    "matmul": "#3565b0",
    "attention": "#79a6dc",
    "elementwise": "#2f9c86",
    "recompute": "#8fcfb4",
    "optimizer": "#7b5eb5",
    "routing": "#b6a2dd",
    "dp": "#e08a2e",
    "tp": "#c9503f",
    "pp": "#e6c040",
    "cp": "#dd84a8",
    "ep": "#a2643a",
    "offload": "#8d3b62",
    "bubble": "#6d7680",
    "padding": "#49505a",
    "launch": "#c9ced4",
}
_OTHER_WAITING = "#9aa3ad"


class _Segment(NamedTuple):
    """One part of a stacked bar."""

    name: str
    colour: str
    percent: float
    text: str


def write_page(result: PlanResult, path: Path) -> None:
    save_page(render_page(result), path)


def save_page(text: str, path: Path) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        raise InputError(f"--out: {path} cannot be written: {error.strerror}. Choose another path.") from None


def render_page(result: PlanResult) -> str:
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    slowest = max(plan.time.seconds for plan in result.plans)
    return environment.from_string(TEMPLATE.read_text(encoding="utf-8")).render(
        result=result,
        subject=subject(result),
        headline=headline(result),
        rows=plan_rows(result),
        methods_title=METHODS_TITLE,
        methods=method_rows(result),
        text_columns=TEXT_COLUMNS,
        cards=[_card(result, plan, slowest) for plan in result.plans],
    )


def _card(result: PlanResult, plan: Plan, slowest: float) -> dict[str, Any]:
    device = plan.space.device_bytes
    scale = max(device, plan.memory.total)
    marks = {"80%": 100 * SAFE_SHARE * device / scale}
    if scale > device:
        marks["full"] = 100 * device / scale

    def time_text(share: float) -> str:
        return (
            f"{share:.0%}" if plan.error_bounds.ratios_only else f"{duration(share * plan.time.seconds)} ({share:.0%})"
        )

    return {
        "plan": plan,
        "memory": [
            _Segment(part, _MEMORY_COLOURS[part], 100 * count / scale, size(count))
            for part, count in plan.memory_parts.items()
        ],
        "memory_text": f"{size(plan.memory.total)} of {size(device)}",
        "marks": marks,
        "time": [
            _Segment(part, _TIME_COLOURS.get(part, _OTHER_WAITING), 100 * share, time_text(share))
            for part, share in time_shares(plan).items()
        ],
        "time_width": 100 * plan.time.seconds / slowest,
        "time_text": "" if plan.error_bounds.ratios_only else duration(plan.time.seconds),
        "facts": list(facts(result, plan)),
        "map": _rank_map(plan),
    }


def _rank_map(plan: Plan) -> dict[str, Any]:
    """Returns, for each axis in use, the ranks of some nodes with their index on it. Rank 0's group is marked."""
    layout = plan.layout
    per_node = plan.space.hardware.ranks_per_node(layout.ranks)
    count = -(-layout.ranks // per_node)
    nodes = _drawn_nodes(count)

    def cells(node: int, axis: str) -> list[dict[str, Any]]:
        ranks = range(node * per_node, min((node + 1) * per_node, layout.ranks))
        return [_rank_cell(layout, rank, axis) for rank in ranks[:RANKS_DRAWN]]

    return {
        "nodes": [{"number": node, "after_gap": node > 0 and node - 1 not in nodes} for node in nodes],
        "count": count,
        "per_node": per_node,
        "drawn_per_node": min(per_node, RANKS_DRAWN),
        "rows": [
            (_AXES[axis], axis, getattr(layout, axis), [cells(node, axis) for node in nodes])
            for axis in _axes_in_use(layout) or ["dp"]
        ],
    }


def _drawn_nodes(count: int) -> list[int]:
    """Chooses the nodes to draw. The first few nodes show the inner axes, and nodes spread over the rest show the outer
    ones.
    """
    if count <= NODES_DRAWN:
        return list(range(count))
    first = NODES_DRAWN * 2 // 3
    others = NODES_DRAWN - first
    return sorted({*range(first), *(count * part // others for part in range(1, others)), count - 1})


def _rank_cell(layout: Layout, rank: int, axis: str) -> dict[str, Any]:
    coordinates, degree = layout.coordinates(rank), getattr(layout, axis)
    index = getattr(coordinates, axis)
    strides = {"tp": 1, "cp": layout.tp, "dp": layout.tp * layout.cp, "pp": layout.stage_ranks, "ep": 1}
    where = ", ".join(f"{each} {getattr(coordinates, each)}" for each in _axes_in_use(layout))
    return {
        "index": index,
        "hue": 215 + index * (300 // degree if degree <= 16 else 47),
        "partner": rank == index * strides[axis],
        "title": f"rank {rank}: {where}" if where else f"rank {rank}",
    }


def _axes_in_use(layout: Layout) -> list[str]:
    return [axis for axis in _AXES if getattr(layout, axis) > 1]
