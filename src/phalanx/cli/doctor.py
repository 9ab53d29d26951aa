"""Defines the arguments and the output of `phalanx doctor`. `tools/doctor/` does the work."""

import socket
from dataclasses import asdict
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from phalanx.cli.arguments import AsJson
from phalanx.cli.text import print_json, say
from phalanx.errors import InputError, RunError
from phalanx.runtime.process.signals import exit_on_sigterm

if TYPE_CHECKING:
    from phalanx.tools.doctor.check import NodeDiagnosis

Device = StrEnum("Device", ["auto", "cpu", "cuda", "xpu"])


def doctor(
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write the hardware file here, to plan elsewhere.")
    ] = None,
    device: Annotated[Device, typer.Option(case_sensitive=False, help="What to test.")] = Device.auto,
    ranks: Annotated[
        int | None, typer.Option(min=1, max=64, metavar="N", help="Default: one a GPU, or one a core up to 8.")
    ] = None,
    seconds: Annotated[int, typer.Option(min=1, max=3600, metavar="N", help="About how long to measure for.")] = 10,
    peers: Annotated[
        list[Path] | None, typer.Option(metavar="FILE...", help="Compare with what --json printed on other nodes.")
    ] = None,
    more_peers: Annotated[list[Path] | None, typer.Argument(hidden=True, metavar="")] = None,
    node: Annotated[str | None, typer.Option(metavar="NAME", help="Its name among them. Default: the host's.")] = None,
    as_json: AsJson = False,
) -> None:
    """Test this node's arithmetic, memory and links, and measure it for `plan --hardware local`."""
    from phalanx.tools.doctor.check import examine_node
    from phalanx.tools.doctor.hardware_files import write_hardware_files
    from phalanx.tools.doctor.peers import compare_with_peers, read_peers

    exit_on_sigterm()
    if out and out.is_dir():
        raise InputError(f"--out: {out} is a folder. Name a file, such as {out / 'hardware.yaml'}.")
    if more_peers and not peers:
        raise InputError(f"doctor takes no argument, and got {more_peers[0]}. Put --peers before other nodes' results.")
    node = node or socket.gethostname()
    scans = read_peers([*(peers or ()), *(more_peers or ())], node)
    say("Measuring. Other work on this machine will lower the figures.", aside=True)
    try:
        found = examine_node(device.value, ranks, seconds)
    except RunError as error:
        if as_json:
            print_json({"status": "failed", "faults": [str(error)], "files": []})
        raise
    if peers:
        faults, notes = compare_with_peers(found.scan, scans)
        found.faults.extend(faults)
        found.notes.extend(notes)
    files: list[str] = []
    if not found.faults:
        files, notes = write_hardware_files(found.hardware, out)
        found.notes.extend(notes)
    if as_json:
        status = "failed" if found.faults else "passed"
        print_json({"version": 1, "status": status, "node": node, **asdict(found), "files": files})
    else:
        say("\n".join(_lines(found, files)))
    raise typer.Exit(1 if found.faults else 0)


def _reading(name: str, value: float | None) -> str:
    if value is None:
        return "unknown"
    return f"{int(value):#x}" if name == "throttle" else f"{value:.0f}"


def _lines(found: "NodeDiagnosis", files: list[str]) -> list[str]:
    from phalanx.plan.output.units import counted, duration, rate, size

    hardware = found.hardware
    lines = [f"{found.device}: {counted(found.ranks, 'rank')} at once. Rates are the slowest rank's."]
    for precision in dict.fromkeys(matmul.precision for matmul in hardware.matmuls):
        flops = [matmul.flops for matmul in hardware.matmuls if matmul.precision == precision]
        span = f"{rate(min(flops), 'FLOP')} to {rate(max(flops), 'FLOP')}"
        lines.append(f"  {precision} matmul  {span} over {counted(len(flops), 'shape')}")
    for kernel, deterministic in dict.fromkeys((each.kernel, each.deterministic) for each in hardware.attention):
        flops = [
            each.flops for each in hardware.attention if (each.kernel, each.deterministic) == (kernel, deterministic)
        ]
        how = "" if hardware.on_cpu else f" on {kernel}, numerics: {'repeatable' if deterministic else 'fast'}"
        lines.append(f"  attention    {rate(min(flops), 'FLOP')} to {rate(max(flops), 'FLOP')}{how}")
    lines.append(f"  memory       {size(hardware.memory_bytes)} at {rate(hardware.memory_bandwidth, 'B')}")
    lines.append(f"  an operator  {duration(hardware.op_seconds or 0)}")
    if found.ranks > 1:
        link = hardware.node_link
        lines.append(f"  links        {rate(link.bandwidth, 'B')} each way, {duration(link.latency)} a message")
    for part, readings in found.telemetry.items():
        shown = (f"{name.replace('_', ' ')} {_reading(name, value)}" for name, value in readings.items())
        lines.append(f"  {part:<12} {', '.join(shown)}")
    if not found.telemetry:
        lines.append("  sensors      unknown")
    lines += [f"note: {note}" for note in found.notes]
    if found.faults:
        return [*lines, *(f"FAILED: {fault}." for fault in found.faults), "No hardware file was written."]
    checked = "Matrix products, memory and collectives" if found.ranks > 1 else "Matrix products and memory"
    return [*lines, f"PASSED: {checked} gave the known answers.", *(f"Wrote {file}" for file in files)]
