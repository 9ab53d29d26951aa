"""Defines the arguments and the output of `phalanx verify`. `tools/verify/` does the work."""

from contextlib import closing
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

import typer

from phalanx.cli.arguments import AsJsonWithProgress, Overrides, RunPath, ShareGpu
from phalanx.cli.text import print_json, say
from phalanx.runtime.process.gpu_sharing import share_gpus
from phalanx.runtime.process.signals import exit_on_sigterm

if TYPE_CHECKING:
    from phalanx.tools.verify.check import VerifyResult

FINDINGS_SHOWN = 8


def verify(
    run_file: RunPath,
    overrides: Overrides = None,
    as_configured: Annotated[
        bool, typer.Option("--as-configured", help="Keep the run's precision and compilation, with a wider tolerance.")
    ] = False,
    real_size: Annotated[bool, typer.Option("--real-size", help="Never use a twin, however long it takes.")] = False,
    max_ranks: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="The most ranks to start. Default: about 16.")
    ] = None,
    timeout: Annotated[
        int | None,
        typer.Option(min=1, max=10**6, metavar="SECONDS", help="Time without progress that counts as a hang."),
    ] = None,
    share_gpu: ShareGpu = False,
    as_json: AsJsonWithProgress = False,
) -> None:
    """Show that the run's layout computes what one device would."""
    from phalanx.spec.config.load import load_run
    from phalanx.tools.verify import check
    from phalanx.tools.verify.ranks import Ranks

    tell = partial(say, aside=as_json)
    exit_on_sigterm()
    if share_gpu:
        share_gpus()
    run = load_run(run_file, overrides or [])
    with closing(Ranks()) as ranks:
        verdict = check.verify(run, check.VerifyOptions(as_configured, real_size, max_ranks, timeout), ranks, tell)
    tell("\n".join(_closing_lines(verdict, as_configured)))
    if as_json:
        print_json(_summary(verdict))
    raise typer.Exit(1 if verdict.findings else 0)


def _closing_lines(verdict: "VerifyResult", as_configured: bool) -> list[str]:
    lines, findings = [], verdict.findings
    if comparison := verdict.comparison:
        lines.append(f"Unlike the run file, the check used: {'; '.join(verdict.differences)}.")
        if verdict.attention:
            lines.append(f"Attention ran on {verdict.attention}, as it does in training.")
        elif not as_configured and any("train." in difference for difference in verdict.differences):
            lines.append("  --as-configured keeps the run's precision and compilation.")
        exact = verdict.job.run.train.numerics == "exact"
        rounding = ", plus what train.numerics: exact rounds off" if exact else ""
        lines.append(f"Largest relative errors (gradients are held to {comparison.tolerance:g}{rounding}):")
        lines += [f"  {quantity:<16} {error:.1e}" for quantity, error in comparison.worst.items()]
        if verdict.in_fp64 and verdict.in_fp64.comparison:
            first = verdict.in_fp64.comparison
            lines.append(f"In fp64 the largest was {max(first.worst.values()):.1e}, held to {first.tolerance:g}.")
        if not findings:
            counts = f"{comparison.tensors:,} tensors match one device, and {comparison.copies:,} copies agree"
            return [*lines, f"PASSED: {counts} in every bit."]
    if len(findings) > 1:
        lines += ["Findings:", *(f"  {finding}" for finding in findings[:FINDINGS_SHOWN])]
    if len(findings) > FINDINGS_SHOWN:
        lines.append(f"  and {len(findings) - FINDINGS_SHOWN:,} more, which --json lists")
    lines.append(f"FAILED: {verdict.diagnosis}")
    if verdict.axis:
        lines.append(f"Likely axis: {verdict.axis}")
    return lines


def _summary(verdict: "VerifyResult") -> dict[str, Any]:
    from phalanx.tools.verify.twin import shrunk

    job, ran, comparison = verdict.job, verdict.ran, verdict.comparison
    twin = None
    if ran is not None and ran is not job:
        sizes = {name: {"real": real, "twin": small} for name, (real, small) in shrunk(job, ran).items()}
        twin = {"layout": asdict(ran.layout), "ranks": ran.layout.ranks, "shrunk": sizes, "kept": verdict.kept}
    return {
        "status": "failed" if verdict.findings else "passed",
        "layout": asdict(job.layout),
        "ranks": job.layout.ranks,
        "placements": "failed" if ran is None else "passed",
        "twin": twin,
        "device": verdict.device,
        "differences": verdict.differences,
        "tolerance": comparison and comparison.tolerance,
        "errors": comparison and comparison.worst,
        "tensors": comparison and comparison.tensors,
        "copies": comparison and comparison.copies,
        "axis": verdict.axis,
        "diagnosis": verdict.diagnosis,
        "findings": [asdict(finding) for finding in verdict.findings],
        "attention": verdict.attention,
        "fp64": verdict.in_fp64 and _summary(verdict.in_fp64),
    }
