"""Computes the rows on step time of the planner's table of errors."""

import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from statistics import fmean, median

from benchmarks.planner import published
from benchmarks.planner.fit import fitted_tables, predicted_seconds
from benchmarks.planner.published import Run
from phalanx.plan.cluster.hardware import load_hardware
from phalanx.plan.time.error_bounds import accuracy_problem, validated
from phalanx.plan.time.step_time import step_time
from phalanx.plan.workload import PHALANX

Row = tuple[str, str, str]
"""A row holds what the planner is compared with, the target, and the measured result."""
TARGETS = {"vTrain, many nodes": "mean 10%", "LLM Foundry": "mean 7%", "SimuMax": "mean 5%"}
MIN_LAYOUTS = 3
Sweep = list[list[Run]]
"""A sweep holds the repeated runs of each layout and micro-batch."""
_built_in = cache(load_hardware)


def plain_seconds(run: Run) -> float:
    """Returns what `phalanx plan` says of the run's model and layout: Phalanx's own kernels, on
    the built-in hardware.
    """
    hardware = _built_in(run.hardware.name.replace("h100-96gb", "h100-sxm"))
    return step_time(replace(run.workload, compiled=True), run.layout, run.micro_batch, hardware, PHALANX).seconds


def errors(runs: Sequence[Run], predict: Callable[[Run], float] = predicted_seconds) -> list[float]:
    return [predict(run) / run.seconds - 1 for run in runs]


def published_rows() -> Iterator[Row]:
    never_fitted = {"Narayanan": published.narayanan(), "torchtitan": published.torchtitan()}
    never_fitted["Ultra-Scale Playbook"] = published.ultrascale()
    for name, runs in (fitted_tables() | never_fitted).items():
        against = f"{name}: {len(runs):,} runs, {'never fitted' if name in never_fitted else 'held out'}"
        yield against, TARGETS.get(name, ""), f"{_mean(errors(runs))}; plain {_mean(errors(runs, plain_seconds))}"
    for share, count in ((1.0, "12Lhs for attention"), (0.5, "its causal half")):
        own, plain = (_each(errors(published.llama3(share), way)) for way in (predicted_seconds, plain_seconds))
        yield f"Llama 3 Table 4, never fitted, counting {count}", "each within 10%", f"{own}; plain {plain}"


def supermuc_row() -> Row:
    run = published.supermuc()
    one_link = replace(run, hardware=replace(run.hardware, node_link=replace(run.hardware.node_link, bandwidth=15e9)))
    best = run.hardware.best_matmul_flops
    assert best is not None
    capped = replace(run, hardware=replace(run.hardware, best_matmul_flops=best * 450 / 600))
    usual, slow, low_power = (57 * run.seconds / predicted_seconds(each) for each in (run, one_link, capped))
    return (
        "SuperMUC-NG, 175B, tp 8, pp 16",
        "beside 57 TFLOP/s a tile",
        f"{usual:.0f}; {low_power:.0f} if matmuls slow in step with its cap of 450 W for 600; "
        f"{slow:.0f} if tp used one of a tile's seven links",
    )


def sweep_rows() -> Iterator[Row]:
    for name, found in sweeps().items():
        own, plain = (_picks([regret(sweep, way) for sweep in found]) for way in (predicted_seconds, plain_seconds))
        yield f"{name}: {len(found)} sweeps", "pick within 5%", f"{own}; plain {plain}"


def sweeps() -> dict[str, list[Sweep]]:
    tables = fitted_tables() | {"Ultra-Scale Playbook": published.ultrascale()}
    return {name: found for name, runs in tables.items() if (found := sweeps_in(runs))}


def sweeps_in(runs: Iterable[Run]) -> list[Sweep]:
    """Groups the runs of one model and batch on the same devices. BLOOM's software changed from one `section` to the
    next.
    """
    grouped: dict[tuple, dict[tuple, list[Run]]] = defaultdict(lambda: defaultdict(list))
    for run in runs:
        key = run.workload, run.layout.ranks, run.hardware.name, run.row.get("section")
        grouped[key][run.layout, run.micro_batch].append(run)
    return [list(layouts.values()) for layouts in grouped.values() if len(layouts) >= MIN_LAYOUTS]


def regret(sweep: Sweep, predict: Callable[[Run], float]) -> float:
    """Returns how much slower than the measured best is the layout that the planner picks."""
    measured = [median(run.seconds for run in repeats) for repeats in sweep]
    picked = min(range(len(sweep)), key=lambda index: predict(sweep[index][0]))
    return measured[picked] / min(measured) - 1


def cpu_rows(runs: Sequence[Run], when: str) -> Iterator[Row]:
    found = errors(runs)
    within = sum(abs(error) <= 0.15 for error in found)
    measured = f"{within} within; {_mean(found)}, from {min(found):+.0%} to {max(found):+.0%}"
    yield f"Phalanx on CPU ranks: {len(runs)} runs, {when}", "step time within 15%", measured


def search_row() -> Row:
    """Times a search as the whole command, with Python's start included."""
    model = published.DATA / "configs" / "Llama-3.1-405B.json"
    options = ["--hardware", "h100-sxm", "--gpus", "16384", "--seq-len", "8192", "--global-batch", "2048", "--json"]
    seconds = []
    for _ in range(3):
        started = time.perf_counter()
        subprocess.run([sys.executable, "-m", "phalanx", "plan", model, *options], check=True, capture_output=True)
        seconds.append(time.perf_counter() - started)
    return "a whole search for 405B on 16,384 GPUs", "under 3 s", f"{median(seconds):.1f} s, the median of 3"


def accuracy_limit_rows() -> Iterator[Row]:
    for kind, seen in validated().items():
        verdict = "fails: ratios only" if accuracy_problem(seen) else "passes"
        measured = f"{seen['mean']:.1%} and {seen['tail']:.1%}: {verdict}"
        yield f"accuracy limit for {kind}: {seen['runs']:,} runs", "mean 15%, nine in ten 30%", measured


def _mean(found: Sequence[float]) -> str:
    return f"{fmean(map(abs, found)):.1%} (bias {fmean(found):+.0%})"


def _each(found: Sequence[float]) -> str:
    return ", ".join(f"{error:+.1%}" for error in found)


def _picks(regrets: Sequence[float]) -> str:
    return f"{sum(each <= 0.05 for each in regrets)} within, worst {max(regrets):.1%}"
