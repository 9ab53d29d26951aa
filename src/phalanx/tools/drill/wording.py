"""Puts a drill's result into words and tables, for the terminal."""

from collections.abc import Iterator, Sequence
from statistics import mean
from typing import Any

from phalanx.plan.output.units import counted, duration, figure
from phalanx.tools.drill.script import DAYS, INTERRUPTIONS, KINDS


def of_rehearsal(result: dict[str, Any]) -> Iterator[str]:
    faults, bits = result["faults"], result["bits"]
    yield ""
    if faults:
        yield from _table([("step", "fault", "victim", "noticed", "blamed", "cost", "response"), *map(_row, faults)])
    for incident in result["unprovoked_incidents"]:
        yield f"Also, unprovoked: {incident['cause']}. {incident['evidence'].splitlines()[0]}"
    losses = sorted(result["lost_seconds"].items(), key=lambda pair: -pair[1])
    lost = ", ".join(f"{cause} {seconds:.1f} s" for cause, seconds in losses if seconds >= 0.05)
    yield f"\nGoodput: {result['goodput']:.1%} of {duration(result['elapsed_seconds'])}. Lost to {lost}."
    if faults and bits:
        cost, apart = mean(each["cost_seconds"] for each in faults), DAYS * 86400 / INTERRUPTIONS
        yield f"The twin's is {result['twin_goodput']:.1%}."
        yield f"A fault cost {cost:.1f} s on average. Llama 3 had one every {duration(apart)}."
    if bits and bits["identical"]:
        yield f"Bits: identical to the twin's, in all {bits['tensors']} tensors and {bits['steps']} steps."
    elif bits:
        where = f"from step {bits['first_unlike_step']}" if bits["first_unlike_step"] else "in the last checkpoint"
        excuse = "" if bits["promised"] else f": {bits['why_not_promised']}"
        yield f"Bits: DIFFERENT from the twin's, {where}{excuse}."
    yield from _ending(result)


def of_simulation(result: dict[str, Any]) -> Iterator[str]:
    yield (
        f"SIMULATED: {duration(result['days'] * 86400)} of {counted(result['ranks'], 'rank')} on "
        f"{counted(result['nodes'], 'node')} with {counted(result['spares'], 'spare')}, "
        f"under {counted(result['faults_dealt'], 'fault')}.\n"
    )
    costs = [(name, figure(each["value"]), each["source"]) for name, each in result["assumptions"].items()]
    yield from _table([("--assume", "value", "source"), *costs])
    both = result, result["disk_only"]
    causes = sorted(
        {*both[0]["lost_seconds"], *both[1]["lost_seconds"]}, key=lambda c: -result["lost_seconds"].get(c, 0)
    )
    rows = [("goodput", *(f"{each['goodput']:.2%}" for each in both))]
    for cause in causes:
        rows.append((cause, *(f"{each['lost_seconds'].get(cause, 0) / each['elapsed_seconds']:.2%}" for each in both)))
    yield ""
    yield from _table([("", "this run", "disk-only restarts"), *rows])
    costs = [
        (KINDS[kind].words, str(each["count"]), duration(each["cost_seconds"]))
        for kind, each in result["faults"].items()
    ]
    yield ""
    yield from _table([("fault", "times", "mean cost"), *costs])
    yield ""
    yield from result["notes"]
    yield from _ending(result)


def _ending(result: dict[str, Any]) -> Iterator[str]:
    yield f"See it with: phalanx status {result['run_dir']}"
    yield from result["problems"]
    yield f"The drill {'passed' if result['verdict'] == 'passed' else 'FAILED'}."


def _row(fault: dict[str, Any]) -> tuple[str, ...]:
    return (
        str(fault["step"]),
        KINDS[fault["kind"]].words,
        f"rank {fault['rank']}" if fault["rank"] is not None else fault["node"] or "",
        _noticed(fault),
        {True: "rightly", False: "WRONGLY", None: ""}[fault["blamed_rightly"]],
        f"{fault['cost_seconds']:.1f} s",
        fault["incident"]["action"] if fault["incident"] else "",
    )


def _noticed(fault: dict[str, Any]) -> str:
    if fault["detected"]:
        return "yes"
    return "NO" if fault["dealt"] else "not dealt"


def _table(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  ".join(text.ljust(width) for text, width in zip(row, widths, strict=True)).rstrip()
