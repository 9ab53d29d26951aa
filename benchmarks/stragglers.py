"""Slows a rank, its link or its data in a real run, and shows who is ranked first and who is accused."""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from unittest.mock import patch

import psutil

from benchmarks.moe_network import NETWORK
from benchmarks.runs import Log, job, write_run
from benchmarks.shakespeare import MODEL

TINY = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "max_position_embeddings": 64}
FAULTS = "none", "stops", "neighbour", "link", "data"
PERIOD_SECONDS = 0.1
NEIGHBOUR_NICENESS = 5
"""Linux then gives the neighbour a third of what the rank gets, so the rank takes 1.33 times as long."""
SLOW_DISK = """
import os, pathlib, sys, time

def install():
    if prefetch := sys.modules.get("phalanx.train.data_loader"):
        read, delay = prefetch.read_batch, pathlib.Path(__file__).with_name(f"delay-{os.getpid()}")
        prefetch.read_batch = lambda *args: time.sleep(float(delay.read_text()) if delay.exists() else 0) or read(*args)

os.register_at_fork(after_in_child=install)
"""
"""As `sitecustomize`, it makes a rank's reader sleep for as long as a file says."""
EXEC = "-c", "import os, sys; os.execv(sys.argv[1], sys.argv[1:])"


def stop_and_continue(pid: int, factor: float, until: float) -> None:
    """Slows a process by stopping and continuing it. The stops are fitted to the time that the rank really had, since a
    sleep overruns on a busy machine.
    """
    while (began := time.time()) < until:
        time.sleep(PERIOD_SECONDS / factor)
        os.kill(pid, signal.SIGSTOP)
        try:
            time.sleep((time.time() - began) * (factor - 1))
        finally:
            os.kill(pid, signal.SIGCONT)


def share_a_core(pid: int, until: float) -> None:
    core = {max(os.sched_getaffinity(0))}
    os.sched_setaffinity(pid, core)
    # The scheduler weighs sessions before processes, and the job has a session of its own.
    neighbour = subprocess.Popen([sys.executable, "-c", "while True: pass"], start_new_session=True)
    try:
        os.sched_setaffinity(neighbour.pid, core)
        os.setpriority(os.PRIO_PROCESS, neighbour.pid, NEIGHBOUR_NICENESS)
        with suppress(FileNotFoundError):
            Path(f"/proc/{neighbour.pid}/autogroup").write_text(str(NEIGHBOUR_NICENESS))
        time.sleep(until - time.time())
    finally:
        neighbour.kill()
        neighbour.wait()


@contextmanager
def busy(processes: int) -> Iterator[None]:
    """Adds load that falls on all ranks alike, and so is nobody's fault."""
    spinning = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(processes)]
    try:
        yield
    finally:
        for each in spinning:
            each.kill()
            each.wait()


def start(stack: ExitStack, run_file: Path, network: str | None, overrides: list[str]) -> list[psutil.Popen]:
    """Starts one node or, with a `network`, two in namespaces of their own."""
    if not network:
        return [stack.enter_context(job(run_file, *overrides))]
    subprocess.run([NETWORK, "start", network, "2", "1", "none"], check=True)
    stack.callback(subprocess.run, [NETWORK, "stop", network], check=True)
    nodes = []
    for node in "01":
        cluster = f"cluster={{nodes: 2, node: n{node}, rendezvous: '10.77.0.1:29400'}}"
        launcher = *EXEC, NETWORK, "run", network, node, sys.executable
        nodes.append(stack.enter_context(job(run_file, cluster, *overrides, launcher=launcher)))
    return nodes


def trial(layout: str, fault: str, args: argparse.Namespace) -> None:
    settings = {
        "data": {"train": "corpus.txt", "validation": "corpus.txt", "tokenizer": "bytes", "seq_len": 64},
        "train": {"steps": 10**6, "global_batch": 8, "micro_batch": 2, "eval_every": 100, "eval_samples": 16},
        "layout": {axis: int(size) for axis, size in (part.split("=") for part in layout.split(","))},
        "checkpoint": {"every": 50},
    }
    with tempfile.TemporaryDirectory(prefix="phalanx-stragglers-") as folder:
        run_file = write_run(Path(folder), MODEL | TINY, settings)
        log = Log(run_file)
        network = f"slow{os.getpid()}" if fault == "link" else None
        with ExitStack() as stack:
            if fault == "data":
                Path(folder, "sitecustomize.py").write_text(SLOW_DISK)
                stack.enter_context(patch.dict(os.environ, PYTHONPATH=folder))
            nodes = start(stack, run_file, network, ["train.device=cpu", "train.compile=false", *args.overrides])
            log.wait_until(lambda: log.of("step"))
            time.sleep(args.after)
            victim, began, first = log.of("start")[0]["workers"][args.rank], time.time(), len(log.of("step"))
            if network:
                subprocess.run([NETWORK, "rate", network, args.rate], check=True)
            elif fault == "data":
                Path(folder, "delay").write_text(str(args.delay))
                Path(folder, "delay").rename(Path(folder, f"delay-{victim['pid']}"))
            with busy(args.busy):
                if fault == "stops":
                    stop_and_continue(victim["pid"], args.factor, began + args.seconds)
                elif fault == "neighbour":
                    share_a_core(victim["pid"], began + args.seconds)
                else:
                    psutil.wait_procs(nodes, args.seconds)
            for node in nodes:
                if node.poll() is None:
                    node.terminate()
            psutil.wait_procs(nodes, 60)
        paces = [pace for pace in log.of("pace") if pace["time"] - pace["seconds"] / 2 > began and pace["suspects"]]
        tops = [pace["suspects"][0] for pace in paces]
        firsts = Counter(f"rank {top['rank']}'s {top['kind']}" if "rank" in top else top["kind"] for top in tops)
        ranked = ", ".join(f"{suspect} in {n}" for suspect, n in firsts.most_common())
        slowed = "" if fault in ("none", "link") else f" on rank {victim['rank']}"
        print(f"{layout} {fault}{slowed}: {len(log.of('step'))} steps. First in {len(tops)} reports: {ranked}", end="")
        print(f", by up to {max((top['slowdown'] for top in tops), default=1):.2f}x")
        incidents = [incident for incident in log.of("incident") if incident["cause"] == "straggler"]
        for each in incidents:
            print(f"    after {each['time'] - began:.0f} s and {each['step'] - first} steps: {each['evidence']}")
        print(end="" if incidents else "    no incident\n", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.stragglers", description=__doc__)
    parser.add_argument("--layouts", nargs="+", default=["dp=2", "tp=2", "pp=2"])
    parser.add_argument("--faults", nargs="+", default=["none", "stops"], choices=FAULTS)
    parser.add_argument("--factor", type=float, default=1.3, help="how much the stops slow the rank")
    parser.add_argument("--rate", default="100mbit", help="of the slowed link, as tc spells it; needs root")
    parser.add_argument("--delay", type=float, default=0.15, help="seconds that a slowed read of a batch takes")
    parser.add_argument("--busy", type=int, default=0, help="processes that spin beside the run from the fault on")
    parser.add_argument("--rank", type=int, default=1)
    parser.add_argument("--after", type=float, default=0, help="seconds of training before the fault")
    parser.add_argument("--seconds", type=float, default=30)
    parser.add_argument("--set", dest="overrides", nargs="+", default=[], metavar="KEY=VALUE", help="run-file settings")
    args = parser.parse_args()
    for layout in args.layouts:
        for fault in args.faults:
            trial(layout, fault, args)


if __name__ == "__main__":
    main()
