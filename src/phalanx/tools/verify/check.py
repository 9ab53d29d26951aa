"""The whole check: the placements at full scale, then the engine against one device."""

import math
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from phalanx.errors import InputError, RunError
from phalanx.plan.cluster.this_machine import local_hardware
from phalanx.plan.output.units import counted
from phalanx.plan.search.auto_layout import settle_job
from phalanx.runtime.process.devices import Devices, refuse_sharing_without_a_gpu
from phalanx.spec.config.run import RunFile
from phalanx.spec.job import Job, resolve_job
from phalanx.spec.layout.layout import Layout
from phalanx.tools.verify.compare import Comparison, compare
from phalanx.tools.verify.diagnose import diagnose
from phalanx.tools.verify.placements import check_placements
from phalanx.tools.verify.ranks import Ranks
from phalanx.tools.verify.remainders import remainders, step_batches
from phalanx.tools.verify.sizing import fit, one_device_rows
from phalanx.tools.verify.trial import LEARNING_RATE, Finding, Trial, TrialReadings
from phalanx.tools.verify.twin import shrunk

PATIENCE = 120
LONG_PATIENCE = 1800


@dataclass(frozen=True)
class VerifyOptions:
    as_configured: bool = False
    real_size: bool = False
    max_ranks: int | None = None
    timeout: float | None = None


@dataclass
class VerifyResult:
    job: Job
    findings: list[Finding] = field(default_factory=list)
    axis: str | None = None
    diagnosis: str | None = None
    ran: Job | None = None
    """The job itself or its twin. None if the placements are wrong already."""
    device: str | None = None
    differences: list[str] = field(default_factory=list)
    """How the check departed from the run file, apart from sizes."""
    comparison: Comparison | None = None
    attention: str | None = None
    """The kernel, where the check took the ones that training takes on an accelerator."""
    in_fp64: "VerifyResult | None" = None
    """The check that passed before this one."""

    @property
    def kept(self) -> list[str]:
        """The job's remainders that were met."""
        met = remainders(self.ran or self.job)
        return [case for case in remainders(self.job) if case in met]


def verify(run: RunFile, options: VerifyOptions, ranks: Ranks, say: Callable[[str], None]) -> VerifyResult:
    devices = ranks.devices(run.train.device)
    refuse_sharing_without_a_gpu(devices)
    job = _resolve(run, devices)
    small, _ = fit(job, options.max_ranks, devices.count or 0, options.real_size)
    say(f"Layout: {job.layout.describe()} on {counted(job.layout.ranks, 'rank')}.")
    for notice in job.notices:
        say(f"warning: {notice}")
    if findings := check_placements(job):
        return VerifyResult(job, findings, findings[0].axis, f"{findings[0]}.")
    say("Placements: gradient integrity and state consistency hold at full scale.")
    device = devices.type if devices.shared or (devices.count or 0) >= small.layout.ranks else "cpu"
    short = f" (this machine has {counted(devices.count or 0, f'{devices.type} device')})" * (device != devices.type)

    def check(as_configured: bool) -> VerifyResult:
        same_kernels = as_configured and device != "cpu"
        ran, reason = fit(job, options.max_ranks, devices.count or 0, options.real_size, same_kernels)
        verdict = VerifyResult(job, ran=ran, device=device)
        if reason:
            say(f"Using a twin, because {reason}.")
            sizes = ", ".join(f"{name} {real} -> {now}" for name, (real, now) in shrunk(job, ran).items())
            say(f"  Shrunk: {sizes or 'nothing, as it is no larger than its twin'}.")
            say(f"  Kept: every axis and layout setting{''.join(f'; {case}' for case in verdict.kept)}.")
        where = counted(ran.layout.ranks, f"{device} rank")
        say(f"Running {'the twin' if reason else 'the real size'} on {where}{short}.")
        checked = _hastened(ran if as_configured else _with_train(ran, precision="fp64", compile=False))
        patience = options.timeout or (LONG_PATIENCE if as_configured or options.real_size else PATIENCE)
        with tempfile.TemporaryDirectory(prefix="phalanx-verify-") as folder:
            trial = Trial(_with_train(checked, attention="auto"), tuple(step_batches(ran)), Path(folder), patience)
            _against_one_device(verdict, replace(trial, real=job if same_kernels else None), ranks, say)
        return verdict

    verdict = check(options.as_configured)
    trains_otherwise = run.train.precision != "fp64" or run.train.compile
    if device == "cpu" or options.as_configured or verdict.findings or not trains_otherwise:
        return verdict
    say("The layout is right in fp64, which takes no fused kernel. Now with the kernels that training takes.")
    return replace(check(as_configured=True), in_fp64=verdict)


def _against_one_device(verdict: VerifyResult, trial: Trial, ranks: Ranks, say: Callable[[str], None]) -> None:
    job, device = trial.job, verdict.device or "cpu"
    plain = _with_train(job, precision="fp64", compile=False, numerics="repeatable")
    one_device = replace(_on(plain, Layout()), micro_batch=one_device_rows(job))
    running = "one device"
    try:
        reference = ranks.run(replace(trial, job=one_device, is_reference=True, real=None), device)[0]
        running = "the layout"
        by_rank = ranks.run(trial, device)
    except RunError as error:
        verdict.findings = [Finding("run", running, str(error))]
        verdict.diagnosis = str(verdict.findings[0])
        return
    if trial.real:
        verdict.attention = by_rank[0].attention
        job, trial = _with_train(job, attention=verdict.attention), replace(trial, real=None)
    verdict.differences = _differences(verdict.job, by_rank[0])
    verdict.comparison = compare(job, reference, by_rank)
    verdict.findings = verdict.comparison.findings
    if verdict.comparison.may_be_rerouting and not trial.fixed_routing:
        say("Rounding may have sent tokens to other experts. Checking again with every token's experts fixed.")
        verdict.comparison = None
        _against_one_device(verdict, replace(trial, job=job, fixed_routing=True), ranks, say)
        verdict.differences.append("the same experts for every token")
        return

    def fails(layout: Layout) -> bool:
        say(f"Looking for the axis: {layout.describe()}")
        simpler = _on(job, layout)
        with suppress(RunError):
            return bool(compare(simpler, reference, ranks.run(replace(trial, job=simpler), device)).findings)
        return True

    if verdict.findings:
        verdict.axis, verdict.diagnosis = diagnose(job, verdict.findings, fails)


def _resolve(run: RunFile, devices: Devices) -> Job:
    """Where the run file leaves the ranks open, they are those that `train` would start on nodes like this one."""
    if run.auto_layout:
        hardware = local_hardware(devices.type, devices.count, devices.name, devices.memory_bytes)
        per_node = devices.most_ranks or None if run.cluster.ranks_per_node == "auto" else None
        return settle_job(run, per_node and run.cluster.nodes * per_node, per_node, hardware)
    if devices.most_ranks and run.layout.dp is None and run.cluster.ranks_per_node == "auto":
        with suppress(InputError):
            return resolve_job(run, run.cluster.nodes * devices.most_ranks, devices.most_ranks)
    return resolve_job(run)


def _on(job: Job, layout: Layout) -> Job:
    return replace(job, layout=layout, node_ranks=math.gcd(job.node_ranks, layout.ep))


def _with_train(job: Job, **settings: object) -> Job:
    return replace(job, run=job.run.model_copy(update={"train": job.run.train.model_copy(update=settings)}))


def _hastened(job: Job) -> Job:
    """The check would otherwise end before AdaGC clips any tensor on its own."""
    settings = job.run.optimizer
    settings = settings.model_copy(update={"adagc": settings.adagc.model_copy(update={"warmup_steps": 1})})
    return replace(job, run=job.run.model_copy(update={"optimizer": settings}))


def _differences(job: Job, ran: TrialReadings) -> list[str]:
    run, differences = job.run, []
    if ran.precision != run.train.precision:
        differences.append(f"{ran.precision} for train.precision: {run.train.precision}")
    if run.train.compile and not ran.compiled:
        differences.append(f"no compilation for train.compile: {str(run.train.compile).lower()}")
    if run.train.attention not in ("auto", ran.attention):
        differences.append(f"PyTorch's own kernel for train.attention: {run.train.attention}")
    if run.moe.dispatch == "auto" and job.layout.ep > 1:
        differences.append("plain for moe.dispatch: auto")
    if run.moe.placement != "fixed" and job.layout.ep > 1:
        differences.append("a random placement of the experts after each step")
    if run.optimizer.clip == "adagc":
        differences.append("one step of AdaGC's warm-up")
    return [
        *differences,
        "random tokens" + (" in random documents" if run.data.document_mask else ""),
        "random weights, with norms and biases moved off 1 and 0",
        *(["skewed routing with idle experts in the last step"] if job.shape.experts else []),
        f"a learning rate of {LEARNING_RATE:g}",
    ]
