"""Each placement on the routing of a model trained on real text, and the planners' time at a large model's size."""

import json
import statistics
import subprocess
import sys
import tempfile
import timeit
from pathlib import Path

import numpy as np

from benchmarks.moe_network import WARM_STEPS, write_run
from phalanx.model.moe.placement import affinity, replicas

PLACEMENTS = {"fixed": (), "affinity": (), "balanced": ("moe.slots=10",)}


def time_planners() -> None:
    generator = np.random.default_rng(0)
    load = (1e5 * generator.lognormal(size=(60, 256))).astype(np.int64)
    prices = replicas.Prices.of(7168, 2048, recomputes=False)
    seconds = min(timeit.repeat(lambda: replicas.lay_out(load, 64, 8, 8, prices), number=1, repeat=3))
    print(f"balanced, 60 layers of 256 experts on 64 ranks: {seconds:.3f} s")
    merits = generator.normal(size=(8192, 8)) @ generator.normal(size=(8, 256))
    sample, held_out = np.split(affinity.sample_of(merits.argsort(1)[:, :8], 256), 2)
    seconds = timeit.timeit(lambda: affinity.regroup(sample, held_out, np.arange(256) // 4, 8), number=1)
    print(f"affinity, one such layer: {seconds:.2f} s", flush=True)


def main() -> None:
    time_planners()
    with tempfile.TemporaryDirectory(prefix="phalanx-placement-") as name:
        write_run(folder := Path(name), WARM_STEPS + 3, ranks=4)
        for number, (title, overrides) in enumerate(PLACEMENTS.items()):
            words = [f"run_dir={folder / str(number)}", f"moe.placement={title}", *overrides]
            words += ["moe.dispatch=dedup", "moe.node_ranks=2", "guard.admission=false"]
            command = [sys.executable, "-m", "phalanx", "train", str(folder / "run.yaml"), *words]
            subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
            records = map(json.loads, (folder / str(number) / "events.jsonl").read_text().splitlines())
            steps = [each for each in records if each["event"] == "routing" and each["step"] > WARM_STEPS]
            keys = "busiest", "rows_per_token", "bytes_between_nodes"
            print(title, {key: round(statistics.median(each[key] for each in steps), 3) for key in keys}, flush=True)


if __name__ == "__main__":
    main()
