"""Advises on what to change after a run has run out of memory, as overrides that can be pasted behind its command."""

import shlex
from collections.abc import Iterator
from dataclasses import asdict, replace
from itertools import product
from typing import Any, get_args

from phalanx.plan.cluster.hardware import Hardware
from phalanx.plan.memory.estimate import SAFE_SHARE, verdict
from phalanx.plan.output.units import counted, size
from phalanx.plan.request import search_space
from phalanx.plan.search.auto_layout import hardware_of_job
from phalanx.plan.search.search import Candidate, Search
from phalanx.plan.search.space import OFFLOADS, divisors
from phalanx.spec.job import Job
from phalanx.spec.layout.layout import Layout, Recompute, with_implied_offloads
from phalanx.spec.layout.rules import layout_problem

LEANER = 0.85
"""The run has shown that its own layout is too large, so advice must need at most this share of that one's memory."""


def advise(job: Job, hardware: Hardware, ranks_per_node: int, on_host: bool) -> str:
    """Says what to change after the job has run out of memory.

    `on_host` says that the allocation which failed was of host memory. With CPU ranks there is no other.
    """
    hardware = hardware_of_job(hardware, job, ranks_per_node)
    search = Search(replace(search_space(job, hardware, {}), micro_batch=None))
    failed, room = Candidate(job.layout, job.micro_batch), search.space.device_bytes
    if on_host and not hardware.on_cpu:
        return _for_the_host(job, search, failed)
    needed = search.memory(failed)
    figures = f"The planner puts a rank of {failed.describe()} at {size(needed.total)}, of {size(room)}."
    if verdict(needed, room) == "safe":
        figures += " That should have fitted, so look for a limit on memory, or for another process that holds some."
    fit = _nearest(search, failed, min(SAFE_SHARE * room, LEANER * needed.total))
    # A tight layout is better than none.
    fit = fit or _nearest(search, failed, min(room, LEANER * needed.total))
    if fit is None:
        ranks = counted(job.layout.ranks, "rank")
        return (
            f"{figures} No leaner layout fits on {ranks}. Use more devices, a shorter data.seq_len or a smaller model."
        )
    found = f"The nearest layout that fits is {fit.describe()}, at {size(search.memory(fit).total)}."
    return f"{figures} {found} {_to_paste(_overrides(fit))}"


def _nearest(search: Search, failed: Candidate, limit: float) -> Candidate | None:
    """Returns the candidate that fits with the fewest changes on the same mesh, or else the fastest other mesh.
    Offloading is slow, and comes last.
    """
    space = search.space
    for offload in (False, True):
        fitting = [
            candidate
            for candidate in _on_the_same_mesh(search, failed, offload)
            if search.memory(candidate).total <= limit and search.memory(candidate).offloaded <= space.host_bytes
        ]
        if fitting:
            return min(fitting, key=lambda candidate: (len(_changes(failed, candidate)), search.seconds(candidate)))
        if found := search.fastest(1, limit / space.device_bytes, offload):
            return found[0]
    return None


def _on_the_same_mesh(search: Search, failed: Candidate, offload: bool) -> Iterator[Candidate]:
    layout, ways = failed.layout, get_args(Recompute)
    offloads = [layout.offload]
    if offload and not search.space.hardware.on_cpu:
        offloads = [with_implied_offloads(tuple(dict.fromkeys(layout.offload + more))) for more in OFFLOADS]
    highest_zero = max(layout.zero, 3 if layout.pp == 1 else 1)
    for micro_batch, zero, replicas, recompute, offloaded in product(
        divisors(failed.micro_batch),
        range(layout.zero, highest_zero + 1),
        dict.fromkeys([layout.replicas, 1]),
        ways[ways.index(layout.recompute) :],
        offloads,
    ):
        changed = replace(layout, zero=zero, replicas=replicas, recompute=recompute, offload=offloaded)
        if layout_problem(search.space.workload.shape, changed) is None:
            yield Candidate(changed, micro_batch)


def _for_the_host(job: Job, search: Search, failed: Candidate) -> str:
    """Returns advice for a host that ran out of memory. Beside an accelerator, the host holds snapshots and what is
    offloaded.
    """
    overrides, uses, needed = [], [], search.memory(failed)
    if job.run.checkpoint.snapshots:
        uses.append(f"its snapshots take up to {size(search.space.snapshot_copies * needed.snapshot)}")
        overrides.append("checkpoint.snapshots=false")
    if needed.offloaded:
        uses.append(f"it offloads {size(needed.offloaded)}")
        if without_offload := search.fastest(1, SAFE_SHARE):
            overrides += _overrides(without_offload[0])
    figures = f"A rank has {size(search.space.host_bytes)} of host memory" + "".join(f", and {use}" for use in uses)
    if not overrides:
        return f"{figures}. No layout that fits the devices needs less. Give the job more host memory."
    return f"{figures}. Give the job more host memory, or use less. {_to_paste(overrides)}"


def _changes(failed: Candidate, fit: Candidate) -> dict[str, Any]:
    before, after = (asdict(each.layout) | {"micro_batch": each.micro_batch} for each in (failed, fit))
    return {key: value for key, value in after.items() if value != before[key]}


def _overrides(fit: Candidate) -> list[str]:
    """Returns the overrides that select `fit`. The layout is given whole, since the run file may say `layout: auto`,
    into which no dotted key can reach.
    """
    defaults = asdict(Layout(dp=1))
    settings = {key: value for key, value in asdict(fit.layout).items() if key == "dp" or value != defaults[key]}
    if "offload" in settings:
        settings["offload"] = f"[{', '.join(fit.layout.offload)}]"
    layout = ", ".join(f"{key}: {value}" for key, value in settings.items())
    return [f"layout={{{layout}}}", f"train.micro_batch={fit.micro_batch}"]


def _to_paste(overrides: list[str]) -> str:
    return f"Add this to the command:\n  {shlex.join(overrides)}"
