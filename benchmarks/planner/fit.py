"""Fits the time model's constants, and scores each run with constants that never saw its model.

Each table's models are dealt into two folds, from the smallest up. A fit on one fold scores the other, and the
constants that ship are fitted on both.
"""

import json
from collections.abc import Sequence
from dataclasses import asdict
from functools import cache
from pathlib import Path

import numpy as np

from benchmarks.planner import published
from benchmarks.planner.published import Run
from phalanx.plan.time.constants import FITTED_FILE, FORMAT_VERSION, Constants, fitted, read_constants
from phalanx.plan.time.step_time import step_time

FOLD_FILES = [Path(__file__).with_name(f"without_fold_{fold}.json") for fold in (0, 1)]
MOST_ROWS = 50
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
    dealt = {}
    for runs in fitted_tables().values():
        models = sorted({_model(run) for run in runs})
        dealt |= {run: models.index(_model(run)) % 2 for run in runs}
    return dealt


def predicted_seconds(run: Run, constants: Constants | None = None) -> float:
    """By default with constants that were fitted without this run."""
    constants = constants or (_without(folds()[run]) if run in folds() else fitted())
    return step_time(run.workload, run.layout, run.micro_batch, run.hardware, run.trainer, constants).seconds


def refit() -> None:
    for left_out, path in (*enumerate(FOLD_FILES), (None, FITTED_FILE)):
        tables = [[run for run in runs if folds()[run] != left_out] for runs in fitted_tables().values()]
        constants = fit([runs[:: -(-len(runs) // MOST_ROWS)] for runs in tables])
        values = {name: float(f"{value:.4g}") for name, value in asdict(constants).items()}
        path.write_text(json.dumps({"version": FORMAT_VERSION, **values}, indent=2) + "\n", encoding="utf-8")
    fitted.cache_clear()
    _without.cache_clear()


def fit(tables: Sequence[Sequence[Run]]) -> Constants:
    """Gauss-Newton on the logarithms of the constants and of the times, with Huber's weights."""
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


def _model(run: Run) -> tuple[int, int]:
    return run.workload.shape.hidden, run.workload.shape.layers


@cache
def _without(fold: int) -> Constants:
    return read_constants(FOLD_FILES[fold])
