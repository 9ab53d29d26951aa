"""Finds the parallel axis that is likely to blame for a mismatch, by running each axis alone."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

from phalanx.spec.job import Job
from phalanx.spec.layout.layout import Layout
from phalanx.spec.layout.rules import gradient_accumulation_steps
from phalanx.spec.model.parameters import parameter_table
from phalanx.tools.verify.trial import Finding

AXES = ("dp", "replicas", "cp", "tp", "pp", "ep")
ACCUMULATION = "accumulation"


def diagnose(job: Job, findings: list[Finding], fails: Callable[[Layout], bool]) -> tuple[str | None, str]:
    """Returns the axis, and a few sentences on the first finding. `fails` runs the job again on another layout."""
    first = findings[0]
    alike = [finding for finding in findings if (finding.step, finding.check) == (first.step, first.check)]
    pattern, suspects = _pattern(job, alike)
    differing = next((finding for finding in alike if finding.axis), None)
    if differing:
        first, axis, evidence = differing, differing.axis, f"Copies differ along {differing.axis} and no other axis."
    else:
        axis, evidence = _isolate(job, fails, first, suspects)
    loss_is_wrong = first.check != "loss" and any((each.step, each.check) == (first.step, "loss") for each in findings)
    forward = "The loss is wrong too, so the fault is there before the backward pass." if loss_is_wrong else ""
    return axis, " ".join(filter(None, [f"{first}{_cause(job, first, axis)}.", pattern, forward, evidence]))


def _isolate(job: Job, fails: Callable[[Layout], bool], first: Finding, suspects: list[str]) -> tuple[str | None, str]:
    for axis, layout in _one_at_a_time(job.layout):
        if layout.describe() != job.layout.describe() and not fails(layout):
            continue
        if axis != ACCUMULATION:
            return axis, f"It fails with {axis} alone ({layout.describe()}), and not without."
        if first.check in ("gradient", "loss"):
            return axis, "One rank fails too, so look at how micro-batches add up, the numerics and compilation."
        return None, "One rank fails too, so no axis is to blame."
    used = [axis for axis in AXES if getattr(job.layout, axis) > 1]
    by_ratio = [axis for axis in used if _cause(job, first, axis)]
    by_pattern = [axis for axis in suspects if axis in used]
    likely = [axis for axis in by_pattern if axis in by_ratio] or by_ratio or by_pattern
    fitting = f" The evidence fits {' or '.join(likely)}." if likely else ""
    only = likely[0] if len(likely) == 1 else None
    return only, f"No axis fails alone, so the fault is in how they combine.{fitting}"


def _one_at_a_time(layout: Layout) -> Iterator[tuple[str, Layout]]:
    """Yields layouts that each keep one setting. Replicas and experts lie over data ranks, so dp is tried before."""
    plain = Layout(zero=layout.zero)
    alone = {
        "recompute": replace(plain, recompute=layout.recompute),
        "offload": replace(plain, offload=layout.offload),
        "dp": replace(plain, dp=layout.dp),
        "replicas": replace(plain, dp=layout.dp, replicas=layout.replicas),
        "cp": replace(plain, cp=layout.cp),
        "tp": replace(plain, tp=layout.tp),
        "pp": replace(plain, pp=layout.pp, schedule=layout.schedule, chunks=layout.chunks),
        "ep": replace(plain, dp=layout.ep, ep=layout.ep),
    }
    yield ACCUMULATION, plain
    yield from ((axis, only) for axis, only in alone.items() if getattr(layout, axis) != getattr(plain, axis))


def _cause(job: Job, finding: Finding, axis: str | None) -> str:
    """Returns a clause on the usual mistakes along this axis that would give the finding's factor, or else nothing."""
    if finding.axis and finding.check == "gradient":
        return f": not summed over {axis}"
    if finding.ratio is None:
        return ""
    layout, causes = job.layout, []
    if axis in AXES:
        degree = getattr(layout, axis)
        causes += [(degree, f"summed over {axis} twice"), (1 / degree, f"averaged over {axis} instead of summed")]
    if axis in ("pp", ACCUMULATION):
        for batch in job.timeline.batches:
            count = gradient_accumulation_steps(layout, batch, job.micro_batch)
            causes.append((1 / count, f"divided again by the {count} micro-batches"))
            causes.append((count, f"counted once for each of the {count} micro-batches"))
    fitting = [text for ratio, text in causes if ratio != 1 and math.isclose(finding.ratio, ratio, rel_tol=0.03)]
    return f": {', or '.join(dict.fromkeys(fitting))}" if fitting else ""


def _pattern(job: Job, findings: list[Finding]) -> tuple[str, list[str]]:
    """Says what the wrong tensors have in common, and the axes that treat just those tensors apart."""
    table = list(parameter_table(job.shape))
    names = {each.name for each in table}
    wrong = {finding.tensor.replace("*", "0") for finding in findings} & names
    shared = {each.name for each in table if each.split is None and each.expert is None}
    copied = {each.name for each in table if each.split == "kv_heads" and job.shape.kv_heads < job.layout.tp}
    kinds = [
        ("the tied embedding", {table[0].name} if job.shape.tied else set(), ["pp"]),
        ("routers", {each.name for each in table if each.fused_into == "router"}, ["ep", "tp"]),
        ("experts", {each.name for each in table if each.expert is not None}, ["ep"]),
        ("copied KV heads", copied, ["tp"]),
        ("tensors that tensor ranks share", shared | copied if job.layout.tp > 1 else set(), ["tp"]),
    ]
    if not wrong:
        return "", []
    for kind, members, axes in kinds:
        if wrong <= members:
            return f"Wrong: only {kind} ({len(wrong)} of {len(names)} tensors).", axes
    return f"Wrong: {len(wrong)} of {len(names)} tensors.", []
