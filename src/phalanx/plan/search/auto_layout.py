"""The planner's part in starting a run: it settles `layout: auto`, and warns of a layout that will not fit."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any

from phalanx.events.reader import read_events
from phalanx.plan.cluster.hardware import Hardware
from phalanx.plan.memory.estimate import memory, verdict
from phalanx.plan.output.units import counted, size
from phalanx.plan.request import run_with, search_space
from phalanx.plan.search.advice import spelt, what_would_fit
from phalanx.plan.search.search import Choice, Search
from phalanx.plan.search.space import with_usual_chunks
from phalanx.spec.config.run import LayoutSettings, RunFile
from phalanx.spec.job import Job, resolve_job
from phalanx.spec.layout.layout import Layout
from phalanx.spec.layout.rules import layout_problem

_FREE_UNDER_EXACT_NUMERICS = ("dp", "zero", "replicas")


def settle_job(run: RunFile, ranks: int | None, ranks_per_node: int | None, hardware: Hardware) -> Job:
    """`resolve_job`, with the planner's choice of layout where the run leaves it open, and its warnings as notices."""
    job = resolve_job(run.with_layout(run.layout, run.train.micro_batch), ranks, ranks_per_node)
    asked = run.cluster.ranks_per_node
    per_node = asked if isinstance(asked, int) else ranks_per_node or job.layout.ranks // run.cluster.nodes
    hardware = as_the_job_uses(hardware, job, per_node)
    if run.auto_layout:
        choice, notice = _choose(job, hardware)
        job = resolve_job(run_with(job, *choice), ranks, ranks_per_node, job.model)
        job = replace(job, notices=(f"layout: auto {notice}.", *job.notices))
    return replace(job, notices=(*job.notices, *_memory_warnings(job, hardware)))


def as_the_job_uses(hardware: Hardware, job: Job, ranks_per_node: int) -> Hardware:
    if hardware.on_cpu:  # The ranks share the memory of all their nodes.
        return replace(hardware, memory_bytes=hardware.memory_bytes * job.layout.ranks // ranks_per_node)
    return replace(hardware, devices_per_node=ranks_per_node)


def _choose(job: Job, hardware: Hardware) -> tuple[Choice, str]:
    """The bits depend on the layout, and the search on the release and the measurements. So a run keeps its own."""
    space, earlier = search_space(job, hardware, {}), _earlier_choices(job)
    ranks, asked = counted(space.ranks, "rank"), job.run.train.micro_batch
    for layout, micro_batch in reversed(earlier):
        if layout.ranks == space.ranks:
            kept = Choice(layout, asked or min(micro_batch, space.workload.global_batch))
            return kept, f"keeps {spelt(kept)}, which this run has used on {ranks}"
    found = []
    if earlier and space.workload.exact:
        layout, micro_batch = earlier[-1]
        fixed = {key: value for key, value in asdict(layout).items() if key not in _FREE_UNDER_EXACT_NUMERICS}
        space = replace(space, micro_batch=asked or min(micro_batch, space.workload.global_batch))
        found = Search(replace(space, fixed=fixed)).best(1)
    changed = ". Its bits will differ from the earlier layout's" if earlier and not found else ""
    search = Search(space)
    choice = (found or search.best(1) or [search.leanest()])[0]
    return choice, f"chose {spelt(choice)} for {ranks}{changed}"


def _earlier_choices(job: Job) -> list[Choice]:
    """Those on which the run has taken a step, oldest first. One that never got so far may not have fitted."""
    choices: list[Choice] = []
    start: dict[str, Any] | None = None
    for record in read_events(job.run.run_dir):
        if record["event"] == "start":
            start = record
        elif record["event"] == "step" and start:
            with suppress(ValueError, LookupError, TypeError):  # A log that was edited is no reason to refuse the run.
                settings = LayoutSettings.model_validate(start["layout"])
                layout = with_usual_chunks(Layout(**{**dict(settings), "dp": settings.dp or 1}))
                if layout_problem(job.shape, layout) is None and int(start["micro_batch"]) > 0:
                    choices.append(Choice(layout, int(start["micro_batch"])))
            start = None
    return choices


def _memory_warnings(job: Job, hardware: Hardware) -> Iterator[str]:
    space = search_space(job, hardware, asdict(job.layout))
    needs = memory(space.workload, job.layout, job.micro_batch, hardware.on_cpu)
    figures = f"a rank needs {size(needs.total)} of memory, and has {size(space.device_bytes)}"
    match verdict(needs, space.device_bytes):
        case "oom":
            remedies = " ".join(what_would_fit(space))
            yield f"Warning: this run is predicted not to fit, and to run out of memory: {figures}. {remedies}"
        case "tight":
            yield f"Memory is tight, and the run may not fit: {figures}. phalanx plan shows what would be safe."
    if needs.offloaded > space.host_bytes:
        yield (
            f"Warning: this run is predicted not to fit in host memory: a rank offloads {size(needs.offloaded)}, "
            f"and has {size(space.host_bytes)}. Offload less, or use more nodes."
        )
