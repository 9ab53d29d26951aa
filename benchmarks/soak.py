"""Deal random faults to two nodes and a spare, then compare the result with an undisturbed run on one rank."""

import argparse
import json
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import psutil

from benchmarks.runs import PATIENCE_SECONDS, Log, job, write_run
from benchmarks.shakespeare import MODEL

MIX = {"kill a rank": 60, "kill a rank twice": 15, "freeze a rank": 10, "kill a fork server": 4, "kill a node": 9}
MIX |= {"freeze a node": 2}
GROWTH_SECONDS = 20
"""How long a shrunken job gets to grow again. It will not while the other nodes are left out."""
SETTINGS = {
    "data": {"train": "corpus.txt", "tokenizer": "bytes", "seq_len": 64},
    "train": {"steps": 10**6, "global_batch": 16, "micro_batch": 4, "numerics": "exact", "threads": 1}
    | {"device": "cpu", "compile": False, "sample_tokens": 0},
    "layout": {"dp": 2},
    "guard": {"hang_seconds": 2},
    "checkpoint": {"every": 50},
    "cluster": {"nodes": 2, "spares": 1, "min_nodes": 1, "rendezvous": "127.0.0.1:0"},
}
SMALL_MODEL = MODEL | {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}


class Soak(ExitStack):
    def __init__(self, folder: Path, seed: int) -> None:
        super().__init__()
        self.run_file = write_run(folder, SMALL_MODEL, SETTINGS)
        self.log, self.chance = Log(self.run_file), random.Random(seed)
        self.nodes: dict[str, psutil.Popen] = {}
        self.seen: set[psutil.Process] = set()
        for name in "abc":
            self.start(name)
        self.await_recovery(0.0)

    def start(self, name: str) -> None:
        self.nodes[name] = self.enter_context(job(self.run_file, f"cluster.node={name}"))

    def await_recovery(self, since: float) -> None:
        self.log.wait_until(lambda: len(self.log.steps_since_a_start_after(since)) >= 4)

    def ranks(self) -> list[psutil.Process]:
        return [rank for node in self.nodes.values() for server in node.children() for rank in server.children()]

    def deal(self, fault: str) -> str:
        """Returns the fault that was dealt, once the run has recovered from it."""
        time.sleep(self.chance.uniform(0, 0.1))
        # A job on one node, with no other up, has its state in one place, and no design survives losing that.
        if "node" in fault:
            deadline = time.monotonic() + GROWTH_SECONDS
            self.log.wait_until(lambda: self.on_two_nodes() or time.monotonic() > deadline)
            self.await_recovery(0.0)
            fault = fault if self.on_two_nodes() else "kill a rank"
        self.seen.update(each for node in self.nodes.values() for each in node.children(recursive=True))
        worker, dealt = self.chance.choice(self.log.of("start")[-1]["workers"]), time.time()
        name = worker["node"]
        try:
            rank = psutil.Process(worker["pid"])
            if fault.startswith("kill a rank"):
                rank.kill()
            elif fault == "freeze a rank":
                rank.suspend()
            elif fault == "kill a fork server":
                self.nodes[name].children()[0].kill()
        except psutil.NoSuchProcess:  # The job is between generations, as it grows.
            self.await_recovery(dealt - 1)
            return self.deal(fault)
        if fault == "kill a rank twice":
            fresh = self.log.wait_until(lambda: [each for each in self.ranks() if each not in self.seen])
            dealt = time.time()
            with suppress(psutil.NoSuchProcess):
                fresh[0].kill()
        elif fault == "kill a node":
            self.nodes[name].kill()
            self.nodes[name].wait()
            self.start(name)
        elif fault == "freeze a node":
            family = [self.nodes[name], *self.nodes[name].children(recursive=True)]
            for each in family:
                each.suspend()
            self.await_recovery(dealt)
            for each in family:
                with suppress(psutil.NoSuchProcess):
                    each.resume()
        self.await_recovery(dealt)
        return fault

    def on_two_nodes(self) -> bool:
        return len(self.log.of("start")[-1]["workers"]) == 2

    def stop(self) -> list[int]:
        self.seen.update(each for node in self.nodes.values() for each in node.children(recursive=True))
        for node in self.nodes.values():
            node.send_signal(signal.SIGTERM)
        return [node.wait(PATIENCE_SECONDS) for node in self.nodes.values()]

    def leaked(self) -> list[int]:
        psutil.wait_procs(self.seen, timeout=5)
        return [each.pid for each in self.seen if each.is_running() and each.status() != psutil.STATUS_ZOMBIE]


def outcome(run_file: Path) -> tuple[dict[int, float], bytes]:
    out = run_file.with_name("exported")
    command = [sys.executable, "-m", "phalanx", "export", str(run_file.with_name("run")), "--out", str(out)]
    subprocess.run(command, check=True, capture_output=True)
    return {step["step"]: step["loss"] for step in Log(run_file).of("step")}, (out / "model.safetensors").read_bytes()


def soak(folder: Path, faults: int, seed: int) -> dict[str, Any]:
    began = time.monotonic()
    with Soak(folder / "disturbed", seed) as run:
        dealt = []
        for fault in run.chance.choices(list(MIX), list(MIX.values()), k=faults):
            dealt.append(run.deal(fault))
            print(f"{len(dealt)}: {dealt[-1]}", file=sys.stderr)
        statuses, leaked = run.stop(), run.leaked()
    seconds, last = time.monotonic() - began, run.log.of("checkpoint")[-1]["step"]
    repeated, furthest = [0], 0
    for record in run.log.records:
        if record["event"] == "start":
            repeated.append(furthest - record["step"])
        furthest = record["step"] if record["event"] in ("start", "step") else furthest

    alone = {key: value for key, value in SETTINGS.items() if key not in ("cluster", "guard")}
    twin = write_run(folder / "twin", SMALL_MODEL, alone)
    with job(twin, "layout.dp=1", f"train.steps={last}") as process:
        process.wait()
    return {
        "faults": Counter(dealt),
        "seconds": round(seconds),
        "steps": last,
        "incidents": Counter(incident["cause"] for incident in run.log.of("incident")),
        "restored_from": Counter(start["restored_from"] for start in run.log.of("start")[1:]),
        "most_steps_repeated": max(repeated),
        "exit_statuses": statuses,
        "leaked_processes": leaked,
        "same_bits": outcome(run.run_file) == outcome(twin),
    }


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keep", type=Path, metavar="DIR", help="work in this new folder, and leave it")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="phalanx-soak-") as folder:
        if args.keep:
            args.keep.mkdir()
        report = soak(args.keep or Path(folder), args.faults, args.seed)
    print(json.dumps(report, indent=2))
    return int(not report["same_bits"] or bool(report["leaked_processes"]) or set(report["exit_statuses"]) != {75})


if __name__ == "__main__":
    sys.exit(main())
