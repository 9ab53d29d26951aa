"""An answer as one web page that needs no other file and runs no script."""

from pathlib import Path
from typing import Any, NamedTuple

from jinja2 import Environment, StrictUndefined

from phalanx.errors import InputError
from phalanx.plan.costing import Plan
from phalanx.plan.memory.estimate import SAFE_SHARE
from phalanx.plan.output import text as wording
from phalanx.plan.output.units import duration, size
from phalanx.plan.result import PlanResult

TEMPLATE = Path(__file__).with_name("page.html")
NODES_DRAWN = 12
RANKS_DRAWN = 16
"""Of one node's."""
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
    name: str
    colour: str
    percent: float
    text: str


def write_page(answer: PlanResult, path: Path) -> None:
    save_page(page(answer), path)


def save_page(text: str, path: Path) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        raise InputError(f"--out: {path} cannot be written: {error.strerror}. Choose another path.") from None


def page(answer: PlanResult) -> str:
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    slowest = max(plan.time.seconds for plan in answer.plans)
    return environment.from_string(TEMPLATE.read_text(encoding="utf-8")).render(
        answer=answer,
        subject=wording.subject(answer),
        headline=wording.headline(answer),
        rows=wording.rows(answer),
        methods_title=wording.METHODS_TITLE,
        methods=wording.method_rows(answer),
        text_columns=wording.TEXT_COLUMNS,
        cards=[_card(answer, plan, slowest) for plan in answer.plans],
    )


def _card(answer: PlanResult, plan: Plan, slowest: float) -> dict[str, Any]:
    device = plan.space.device_bytes
    scale = max(device, plan.memory.total)

    def time_text(share: float) -> str:
        return f"{share:.0%}" if plan.trust.ratios_only else f"{duration(share * plan.time.seconds)} ({share:.0%})"

    return {
        "plan": plan,
        "memory": [
            _Segment(part, _MEMORY_COLOURS[part], 100 * count / scale, size(count))
            for part, count in wording.memory_parts(plan).items()
        ],
        "memory_text": f"{size(plan.memory.total)} of {size(device)}",
        "marks": {
            "80%": 100 * SAFE_SHARE * device / scale,
            **({"full": 100 * device / scale} if scale > device else {}),
        },
        "time": [
            _Segment(part, _TIME_COLOURS.get(part, _OTHER_WAITING), 100 * share, time_text(share))
            for part, share in wording.time_shares(plan).items()
        ],
        "time_width": 100 * plan.time.seconds / slowest,
        "time_text": "" if plan.trust.ratios_only else duration(plan.time.seconds),
        "facts": list(wording.facts(answer, plan)),
        "map": rank_map(plan),
    }


def rank_map(plan: Plan) -> dict[str, Any]:
    """For each axis in use, the ranks of some nodes with their index on it. Rank 0's partners are marked."""
    layout = plan.layout
    per_node = plan.space.hardware.ranks_per_node(layout.ranks)
    count = -(-layout.ranks // per_node)
    # The first few nodes show the inner axes, and nodes spread over the rest show the outer ones.
    first = NODES_DRAWN * 2 // 3
    spread = (count * turn // (NODES_DRAWN - first) - (turn == NODES_DRAWN - first) for turn in range(1, 5))
    nodes = range(count) if count <= NODES_DRAWN else sorted({*range(first), *spread})
    strides = {"tp": 1, "cp": layout.tp, "dp": layout.tp * layout.cp, "pp": layout.stage_ranks, "ep": 1}

    def cell(rank: int, axis: str) -> dict[str, Any]:
        place, degree = layout.coordinates(rank), getattr(layout, axis)
        where = ", ".join(f"{each} {getattr(place, each)}" for each in _AXES if getattr(layout, each) > 1)
        index = getattr(place, axis)
        return {
            "index": index,
            "hue": 215 + index * (300 // degree if degree <= 16 else 47),
            "partner": rank == index * strides[axis],
            "title": f"rank {rank}: {where}" if where else f"rank {rank}",
        }

    def ranks_of(node: int) -> range:
        return range(node * per_node, min((node + 1) * per_node, layout.ranks))[:RANKS_DRAWN]

    axes = [axis for axis in _AXES if getattr(layout, axis) > 1] or ["dp"]
    return {
        "nodes": [(node, index > 0 and node != nodes[index - 1] + 1) for index, node in enumerate(nodes)],
        "count": count,
        "per_node": per_node,
        "drawn_per_node": min(per_node, RANKS_DRAWN),
        "rows": [
            (
                _AXES[axis],
                axis,
                getattr(layout, axis),
                [[cell(rank, axis) for rank in ranks_of(node)] for node in nodes],
            )
            for axis in axes
        ],
    }
