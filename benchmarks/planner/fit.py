"""Fits the time model's constants, and scores each run with constants that never saw its model.

Each table's models alternate between two folds, from the smallest up. A fit on one fold scores the other, and the
constants that ship are fitted on both. The held-out errors by kind of run are what each plan states.
"""

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from functools import cache
from pathlib import Path

import numpy as np

from benchmarks.planner import cpu_times, published
from benchmarks.planner.published import Run
from phalanx.plan.time.constants import FITTED_FILE, FORMAT_VERSION, Constants, fitted, read_constants
from phalanx.plan.time.error_bounds import VALIDATED_FILE, HeldOutRuns, rail_bandwidth, run_kind, run_traits, validated
from phalanx.plan.time.step_time import step_time

FOLD_FILES = [Path(__file__).with_name(f"without_fold_{fold}.json") for fold in (0, 1)]
MAX_ROWS = 50
"""A fit takes about this many runs from a table, evenly spaced, so that no table drowns the others."""
LEANING = 0.02
"""Moving a constant from its first guess by a factor of e weighs as much as this relative error in every run."""
OUTLIER = 0.04
"""Past this relative error a run pulls no harder."""
ITERATIONS = 5


@cache
def fitted_tables() -> dict[str, list[Run]]:
    tables = {
        "vTrain, many nodes": [run for run in published.vtrain() if run.row["subset"] != "single_node"],
        "vTrain, one node": [run for run in published.vtrain() if run.row["subset"] == "single_node"],
        "LLM Foundry": published.llm_foundry(),
        "SimuMax": published.simumax(),
        "BLOOM": published.bloom(),
        "Korthikanti": published.korthikanti(),
    }
    return {name: [run for run in runs if run.seconds] for name, runs in tables.items()}


@cache
def folds() -> dict[Run, int]:
    fold_of = {}
    for runs in fitted_tables().values():
        models = sorted({_model(run) for run in runs})
        fold_of |= {run: models.index(_model(run)) % 2 for run in runs}
    return fold_of


def predicted_seconds(run: Run, constants: Constants | None = None) -> float:
    """Returns a run's predicted step time. Unless `constants` are given, it uses those that were fitted without this
    run.
    """
    if constants is None:
        constants = _without(folds()[run]) if run in folds() else fitted()
    return step_time(run.workload, run.layout, run.micro_batch, run.hardware, run.trainer, constants).seconds


def refit() -> None:
    for left_out, path in (*enumerate(FOLD_FILES), (None, FITTED_FILE)):
        tables = [[run for run in runs if folds()[run] != left_out] for runs in fitted_tables().values()]
        constants = fit([runs[:: -(-len(runs) // MAX_ROWS)] for runs in tables])
        values = {name: float(f"{value:.4g}") for name, value in asdict(constants).items()}
        path.write_text(json.dumps({"version": FORMAT_VERSION, **values}, indent=2) + "\n", encoding="utf-8")
    fitted.cache_clear()
    _without.cache_clear()


def fit(tables: Sequence[Sequence[Run]]) -> Constants:
    """Fits the constants by Gauss-Newton on the logarithms of the constants and of the times, with Huber's weights."""
    runs = [run for table in tables for run in table]
    shares = np.array([len(table) ** -0.5 for table in tables for _ in table])
    shares /= shares.sum()
    guesses = asdict(Constants())

    def constants_at(moves: np.ndarray) -> Constants:
        return Constants(*(np.array(list(guesses.values())) * np.exp(moves)).tolist())

    def errors_at(moves: np.ndarray) -> np.ndarray:
        constants = constants_at(moves)
        return np.log([predicted_seconds(run, constants) / run.seconds for run in runs])

    moves, axes, nudge = np.zeros(len(guesses)), np.eye(len(guesses)), 0.02
    for _ in range(ITERATIONS):
        errors = errors_at(moves)
        slopes = np.stack([(errors_at(moves + nudge * axis) - errors) / nudge for axis in axes], axis=1)
        step = np.zeros_like(moves)
        for _ in range(10):
            weighted = slopes.T * shares / np.maximum(1, np.abs(errors + slopes @ step) / OUTLIER)
            step = np.linalg.solve(weighted @ slopes + LEANING**2 * axes, -weighted @ errors - LEANING**2 * moves)
        moves += step / max(1, np.abs(step).max() / 0.5)
    return constants_at(moves)


def held_out_runs() -> list[Run]:
    """Leaves out Ultra-Scale, whose like runs differ tenfold, and SuperMUC-NG, which settled how its links are read."""
    never_fitted = [*published.torchtitan(), *published.narayanan(), *published.llama3()]
    on_cpu = cpu_times.runs_of(cpu_times.RECORD.read_text(encoding="utf-8"))
    return [*(run for runs in fitted_tables().values() for run in runs), *never_fitted, *on_cpu]


def by_kind(runs: Iterable[Run]) -> dict[str, HeldOutRuns]:
    kinds = defaultdict(list)
    for run in runs:
        kinds[run_kind(run.workload, run.layout, run.hardware)].append(run)
    return {kind: _summary(kinds[kind]) for kind in sorted(kinds)}


def write_validated() -> None:
    text = json.dumps({"version": 1, "kinds": by_kind(held_out_runs())}, indent=1)
    VALIDATED_FILE.write_text(text + "\n", encoding="utf-8")
    validated.cache_clear()


def _summary(runs: list[Run]) -> HeldOutRuns:
    errors = np.abs([predicted_seconds(run) / run.seconds - 1 for run in runs])
    traits = [run_traits(run.workload, run.layout, run.hardware) for run in runs]
    sizes = [each.sizes for each in traits]
    return {
        "runs": len(runs),
        "mean": round(float(errors.mean()), 4),
        "tail": round(float(np.quantile(errors, 0.9)), 4),
        "sizes": {name: [min(each[name] for each in sizes), max(each[name] for each in sizes)] for name in sizes[0]},
        "features": sorted(set().union(*(each.features for each in traits))),
        "slowest_rail": min(filter(None, (rail_bandwidth(run.layout, run.hardware) for run in runs)), default=None),
    }


def _model(run: Run) -> tuple[int, int]:
    return run.workload.shape.hidden, run.workload.shape.layers


@cache
def _without(fold: int) -> Constants:
    return read_constants(FOLD_FILES[fold])
