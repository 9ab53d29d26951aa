"""Time from killing a rank to the next finished step, under Phalanx's agent and under `torchrun --max-restarts`."""

import argparse
import os
import random
import signal
import statistics
import tempfile
import time
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

from benchmarks.runs import Log, job, write_run
from benchmarks.shakespeare import MODEL

SAVE_EVERY = 10
TORCHRUN = ("-m", "torch.distributed.run", "--nproc-per-node=2", "--max-restarts=100", "--monitor-interval=0.1")
TORCHRUN += ("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1")


def race(name: str, launcher: Sequence[str], kills: int, compiled: bool) -> float:
    settings = {
        "data": {"train": "corpus.txt", "tokenizer": "bytes", "seq_len": 128},
        "train": {"steps": 10**6, "global_batch": 16, "device": "cpu", "compile": compiled},
        "layout": {"dp": 2},
        "checkpoint": {"every": SAVE_EVERY},
    }
    chance, seconds, repeated = random.Random(0), [], []
    with tempfile.TemporaryDirectory(prefix="phalanx-recovery-") as folder:
        run_file = write_run(Path(folder), MODEL | {"max_position_embeddings": 128}, settings)
        log, killed = Log(run_file), 0.0
        with job(run_file, launcher=launcher):
            for kill in range(kills):
                wanted = SAVE_EVERY + chance.randint(2, SAVE_EVERY)
                log.wait_until(lambda: len(log.steps_since_a_start_after(killed)) >= wanted)  # noqa: B023
                time.sleep(chance.uniform(0, 0.2))
                killed = time.time()
                os.kill(log.of("start")[-1]["workers"][kill % 2]["pid"], signal.SIGKILL)
                first = log.wait_until(lambda: log.steps_since_a_start_after(killed))[0]  # noqa: B023
                before = [step["step"] for step in log.of("step") if step["time"] < log.of("start")[-1]["time"]][-1]
                seconds.append(first["time"] - killed)
                repeated.append(before - first["step"] + 1)
    gaps = [later["time"] - earlier["time"] for earlier, later in pairwise(log.of("step"))]
    snapshots = sum(step.get("snapshot_seconds", 0) for step in log.of("step")) / len(gaps) / statistics.median(gaps)
    print(
        f"{name:<9} kill to next step {statistics.median(seconds):5.2f} s ({min(seconds):.2f} to {max(seconds):.2f}), "
        f"up to {max(repeated)} steps repeated, {statistics.median(gaps):.3f} s a step, {snapshots:.1%} in snapshots"
    )
    return statistics.median(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.recovery", description=__doc__)
    parser.add_argument("--kills", type=int, default=5)
    parser.add_argument("--compile", action="store_true", help="train with compiled blocks")
    args = parser.parse_args()
    ours = race("phalanx", (), args.kills, args.compile)
    theirs = race("torchrun", TORCHRUN, args.kills, args.compile)
    print(f"{theirs / ours:.1f} times faster")


if __name__ == "__main__":
    main()
