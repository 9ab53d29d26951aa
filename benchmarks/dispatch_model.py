"""TerraceMoE's breakeven table, and then what `moe.dispatch: auto` measures and chooses on two shaped nodes.

The second part needs root.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from benchmarks.moe_network import NETWORK, NODES, write_run
from benchmarks.terrace_published import ASCEND, Geometry
from phalanx.events.reader import read_events
from phalanx.model.moe.dispatch.cost_model import breakeven

RAILS = 2


def published() -> None:
    print("| Microseconds a row | Breakeven | G at 2 | 4 | 9 | 18 |\n" + "|---" * 6 + "|")
    for chain in (ASCEND.chain, 12e-9, 0):
        machine, gain = replace(ASCEND, chain=chain), Geometry().gain
        gains = " | ".join(f"{gain(machine.at_ratio(ratio)):.2f}" for ratio in (2, 4, 9, 18))
        print(f"| {chain * 1e6:.4f} | {breakeven(gain, machine):.2f} | {gains} |")


def surveys(network: str, rate: str, runs: int) -> list[dict]:
    """Returns the `dispatch` events of fresh runs."""
    subprocess.run([NETWORK, "rate", network, rate], check=True)
    with tempfile.TemporaryDirectory(prefix="phalanx-auto-") as name:
        write_run(Path(name), steps=1, ranks=NODES * RAILS)
        order = json.dumps([name, {str(run): ["moe.dispatch=auto"] for run in range(runs)}])
        command = [NETWORK, "ranks", network, sys.executable, "-m", "benchmarks.moe_network", "--as-rank", order]
        subprocess.run(command, stdout=subprocess.DEVNULL, check=True, env=os.environ | {"OMP_NUM_THREADS": "1"})
        records = (record for run in range(runs) for record in read_events(Path(name, str(run))))
        return [record for record in records if record["event"] == "dispatch"]


def row(rate: str, found: dict) -> str:
    links, gate = found["links"], found["gate"]
    times = " / ".join(f"{1e3 * each['seconds']:.0f}" for each in (found["predictions"] or {}).values())
    ratios = " / ".join(f"{ratio:.1f}" if ratio else "never" for ratio in (found["breakeven"] or {}).values())
    return (
        f"| {rate} | {links['slow'] / 1e6:.1f} | {links['ratio']:.1f} | {gate['median_error']:.0%} "
        f"| {gate['worst_error']:.0%} | {times or 'withheld'} | {ratios or 'withheld'} | {found['choice']} "
        f"| {found['seconds']:.1f} s |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rates", nargs="*", default=["50mbit", "400mbit"], help="as tc spells them")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--json", action="store_true", help="print the whole events too")
    options = parser.parse_args()
    published()
    if not options.rates:
        return
    print("\n| Rails | MB/s | Ratio | Median error | Worst | ms: plain / dedup / two-hop / rail ", end="")
    print("| Breakeven: dedup / two-hop / rail | Choice | Took |\n" + "|---" * 9 + "|")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the network is removed
    network = f"auto{os.getpid()}"
    subprocess.run([NETWORK, "start", network, str(NODES), str(RAILS), "none"], check=True)
    try:
        for rate in options.rates:
            for found in surveys(network, rate, options.runs):
                print(row(rate, found), *[json.dumps(found)] * options.json, sep="\n", flush=True)
    finally:
        subprocess.run([NETWORK, "stop", network], check=True)


if __name__ == "__main__":
    main()
