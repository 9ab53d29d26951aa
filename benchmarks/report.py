"""Times `status`, `report` and a start's reading on a made-up log of a large run, beside a pass of `json.loads`.

python benchmarks/report.py [--steps 1000000] [--incidents 419] [--bare] [--folder DIR]
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

LAYOUT = {"zero": 2, "tp": 8, "pp": 16, "schedule": "interleaved", "chunks": 2}
STEP_TOKENS = 2**24
BARE_EVENTS = {"start", "step", "checkpoint", "incident", "done"}
BARE_KEYS = {"time", "event", "step", "layout", "workers", "loss", "lr", "tokens", "tokens_per_s", "path"}
BARE_KEYS |= {"cause", "rank", "evidence", "action"}
AS_AT_A_START = """import sys, pathlib
from phalanx.events.display import Display
from phalanx.events.writer import LogWriter
LogWriter(Display(sys.stderr)).read_state(pathlib.Path(sys.argv[1]))"""


def made_up_records(steps: int, incidents: int, ranks: int = 1024) -> Iterator[dict[str, Any]]:
    """Yields steps of a second, with the other records as often as a run writes them."""
    dice, now = random.Random(0), 1.8e9
    faults = set(dice.sample(range(2, steps), incidents))
    workers = [{"rank": rank, "node": f"node-{rank // 8:04}", "pid": 1000 + rank} for rank in range(ranks)]
    start = {
        "layout": LAYOUT | {"dp": ranks // 128},
        "total_steps": steps,
        "parameters": 4 * 10**9,
        "micro_batch": 1,
        "precision": "bf16",
    }
    start |= {"device_name": "NVIDIA H100 80GB HBM3", "loading_seconds": 6.0, "flops_per_token": 2.4e10}
    start |= {"peak_flops": 989e12, "peak_basis": "the dense bf16 peak", "settings": {"train": {"global_batch": 2048}}}
    watts = {"nodes": ranks // 8, "device_watts": {"count": ranks, "mean": 640}}

    def record(seconds: float, event: str, /, **fields: Any) -> dict[str, Any]:
        nonlocal now
        now += seconds
        return {"time": now, "event": event, **fields, "version": 1}

    def step_record(step: int, spike: float = 1) -> dict[str, Any]:
        seconds, loss = 1 + dice.random() / 20, spike * (1.5 + 9 / step**0.3 + dice.random() / 20)
        figures = {"loss": loss, "lr": 8e-5 * (1 - step / steps), "tokens": step * STEP_TOKENS}
        figures |= {"tokens_per_s": STEP_TOKENS / seconds, "seconds": round(seconds, 6)}
        figures |= {"grad_norm": spike**4 * (0.2 + dice.random() / 10), "checksum": f"{dice.getrandbits(32):08x}"}
        return record(seconds, "step", step=step, **figures, snapshot_seconds=dice.random() / 200)

    yield record(0, "launch")
    yield record(90, "start", step=0, workers=workers, **start)
    for step in range(1, steps + 1):
        if step in faults:
            yield step_record(step, spike=2 if dice.random() < 0.03 else 1)
            rank, cause = dice.randrange(ranks), dice.choice(["crash", "hang", "node_lost"])
            blame = {"rank": rank, "node": f"node-{rank // 8:04}", "evidence": f"Rank {rank} was killed by SIGKILL."}
            yield record(9, "incident", cause=cause, **blame, action="restarted the ranks", since_noticed=4.0)
            yield record(15, "start", step=step - 1, workers=workers, **start)
        yield step_record(step)
        if step % 35 == 0:
            split = {
                name: [share + dice.randrange(4) for _ in range(8)] for name, share in (("compute", 70), ("pp", 18))
            }
            suspects = [{"rank": dice.randrange(ranks), "kind": "device", "slowdown": 1.02, "lateness": 0.0}]
            yield record(0, "pace", step=step, seconds=35, suspects=suspects, ranks_per_lane=ranks // 8, split=split)
        if step % 60 == 0:
            yield record(0, "telemetry", watts=ranks * dice.uniform(600, 680), **watts)
        if step % 500 == 0:
            yield record(2, "checkpoint", step=step, path="-", bytes=5e12, seconds=40.0, stall_seconds=2.0)
    yield record(0, "done", step=steps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10**6)
    parser.add_argument("--incidents", type=int, default=419)
    parser.add_argument("--bare", action="store_true", help="Only the events and fields that every log has.")
    parser.add_argument("--folder", type=Path, help="Keeps the log and the page, and uses a log that is there.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.folder or Path(scratch)
        log, page = folder / "events.jsonl", folder / "report.html"
        if not log.exists():
            folder.mkdir(parents=True, exist_ok=True)
            records = made_up_records(options.steps, options.incidents)
            if options.bare:
                kept = (each for each in records if each["event"] in BARE_EVENTS)
                records = ({key: each[key] for key in each if key in BARE_KEYS} for each in kept)
            with log.open("w") as file:
                file.writelines(json.dumps(each) + "\n" for each in records)
        print(f"log: {log.stat().st_size / 1e6:.0f} MB")
        commands = {
            "json.loads alone": ["-c", "import json, sys\nfor line in open(sys.argv[1]): json.loads(line)", log],
            "a start's reading": ["-c", AS_AT_A_START, folder],
            "status": ["-m", "phalanx", "status", folder],
            "report": ["-m", "phalanx", "report", folder, "--out", page],
        }
        for name, words in commands.items():
            began = time.perf_counter()
            with subprocess.Popen([sys.executable, *words], stdout=subprocess.DEVNULL) as process:
                _, status, usage = os.wait4(process.pid, 0)
            if status:
                sys.exit(f"{name} failed.")
            seconds, on_a_core = time.perf_counter() - began, usage.ru_utime + usage.ru_stime
            print(
                f"{name}: {seconds:.1f} s, {on_a_core:.1f} s on a core, {usage.ru_maxrss * 1024 / 1e6:.0f} MB at most"
            )
        print(f"page: {page.stat().st_size / 1e6:.2f} MB")


if __name__ == "__main__":
    main()
