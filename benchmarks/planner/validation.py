"""Writes the held-out errors by kind of run, which the planner's gates read and its plans state."""

import json
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np

from benchmarks.planner import cpu_times, published
from benchmarks.planner.fit import fitted_tables, predicted_seconds
from benchmarks.planner.published import Run
from phalanx.plan.time.error_bounds import VALIDATED_FILE, run_kind, run_traits, validated


def held_out_runs() -> list[Run]:
    """All but Ultra-Scale, whose like runs differ tenfold, and SuperMUC-NG, which settled how its links are read."""
    never_fitted = [*published.torchtitan(), *published.narayanan(), *published.llama3()]
    on_cpu = cpu_times.runs_of(cpu_times.RECORD.read_text(encoding="utf-8"))
    return [*(run for runs in fitted_tables().values() for run in runs), *never_fitted, *on_cpu]


def by_kind(runs: Iterable[Run]) -> dict[str, Any]:
    kinds = defaultdict(list)
    for run in runs:
        kinds[run_kind(run.workload, run.layout, run.hardware)].append(run)
    return {kind: _seen(kinds[kind]) for kind in sorted(kinds)}


def write_validated() -> None:
    text = json.dumps({"version": 1, "kinds": by_kind(held_out_runs())}, indent=1)
    VALIDATED_FILE.write_text(text + "\n", encoding="utf-8")
    validated.cache_clear()


def _seen(runs: list[Run]) -> dict[str, Any]:
    errors = np.abs([predicted_seconds(run) / run.seconds - 1 for run in runs])
    sizes, features = zip(*(run_traits(run.workload, run.layout, run.hardware) for run in runs), strict=True)
    return {
        "runs": len(runs),
        "mean": round(float(errors.mean()), 4),
        "tail": round(float(np.quantile(errors, 0.9)), 4),
        "sizes": {name: [min(each[name] for each in sizes), max(each[name] for each in sizes)] for name in sizes[0]},
        "features": sorted(set().union(*features)),
    }
