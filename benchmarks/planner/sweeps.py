"""In each published sweep of layouts, how much slower than the measured best is the one that the planner picks?"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from statistics import median

from benchmarks.planner import published
from benchmarks.planner.fit import fitted_tables
from benchmarks.planner.published import Run

FEWEST_LAYOUTS = 3
Sweep = list[list[Run]]
"""For each layout and micro-batch, its repeats."""


def sweeps() -> dict[str, list[Sweep]]:
    tables = fitted_tables() | {"Ultra-Scale Playbook": published.ultrascale()}
    return {name: found for name, runs in tables.items() if (found := sweeps_in(runs))}


def sweeps_in(runs: Iterable[Run]) -> list[Sweep]:
    """Runs of one model and batch on the same devices. BLOOM's software changed from one `section` to the next."""
    grouped: dict[tuple, dict[tuple, list[Run]]] = defaultdict(lambda: defaultdict(list))
    for run in runs:
        key = run.workload, run.layout.ranks, run.hardware.name, run.row.get("section")
        grouped[key][run.layout, run.micro_batch].append(run)
    return [list(layouts.values()) for layouts in grouped.values() if len(layouts) >= FEWEST_LAYOUTS]


def regret(sweep: Sweep, predict: Callable[[Run], float]) -> float:
    measured = [median(run.seconds for run in repeats) for repeats in sweep]
    picked = min(range(len(sweep)), key=lambda index: predict(sweep[index][0]))
    return measured[picked] / min(measured) - 1
