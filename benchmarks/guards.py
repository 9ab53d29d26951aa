"""What the audits catch, what they cost, and whether the guards ever accuse a clean run. On real text."""

import argparse
import json
import random
import statistics
import tempfile
from collections import Counter
from pathlib import Path

from benchmarks.runs import Log, job, write_run
from benchmarks.shakespeare import CORPUS, MODEL
from phalanx.checkpoint.directory import list_checkpoints

SMALL = MODEL | {"hidden_size": 32, "intermediate_size": 88, "num_hidden_layers": 2, "num_key_value_heads": 2}
LAYOUTS = ("{dp: 2}", "{dp: 1, tp: 2}", "{dp: 1, pp: 2}", "{dp: 1, cp: 2}")
WARM_STEPS = 20


def run(folder: Path, corpus: list[Path], *overrides: str) -> Log:
    settings = {
        "data": {"train": [str(path.resolve()) for path in corpus], "tokenizer": "bytes", "seq_len": 32},
        "train": {"steps": 1, "global_batch": 4, "compile": False, "sample_tokens": 0},
    }
    run_file = write_run(folder, SMALL, settings)
    with job(run_file, *overrides) as process:
        if process.wait(3600):
            raise SystemExit((folder / "output.txt").read_text())
    return Log(run_file)


def last_bits(folder: Path) -> list[bytes]:
    return [path.read_bytes() for path in sorted(list_checkpoints(folder / "run")[0].path.glob("*.safetensors"))]


def flips(folder: Path, corpus: list[Path], count: int, overrides: list[str]) -> None:
    """Injects bit flips, and prints how many were found. Each layout gets its share of the flips, one a step: once with
    every step audited, and once with the default.
    """
    dice, tally = random.Random(0), Counter()
    for number, layout in enumerate(LAYOUTS):
        faults = []
        for step in range(WARM_STEPS + 1, WARM_STEPS + 1 + count // len(LAYOUTS)):
            rank, where = dice.randrange(2), dice.choice(["activation", "activation_gradient", "gradient"])
            layer = rank if "pp" in layout else dice.randrange(2)
            place = {"rank": rank, "layer": layer, "where": where, "index": dice.getrandbits(32)}
            faults.append({"kind": "bitflip", "step": step, "bit": dice.randrange(32), **place})
        settings = f"layout={layout}", f"train.steps={faults[-1]['step']}", *overrides
        folders = {name: folder / f"{name}-{number}" for name in ("clean", "audited", "default")}
        run(folders["clean"], corpus, *settings)
        for name, audit in (("audited", ["guard.audit_every=1"]), ("default", [])):
            log = run(folders[name], corpus, *settings, *audit, f"faults={json.dumps(faults)}")
            found = {(each.get("step"), each.get("rank"), each.get("layer")) for each in log.of("incident")}
            right = len(found & {(each["step"], each["rank"], each["layer"]) for each in faults})
            tally[f"{name}: found, with the right rank and layer"] += right
            tally[f"{name}: other incidents"] += len(found) - right
            same = last_bits(folders[name]) == last_bits(folders["clean"])
            tally[f"{name}: layouts that ended with the clean run's bits"] += same
    print(f"{count} flips on {len(LAYOUTS)} layouts", *(f"{what}: {n}" for what, n in sorted(tally.items())), sep="\n")


def clean(folder: Path, corpus: list[Path], steps: int, overrides: list[str]) -> None:
    ramp = [{"from_tokens": tokens * steps, "batch": batch} for tokens, batch in ((0, 4), (32, 8), (128, 16))]
    settings = "layout={dp: 2, zero: 1}", "data.validation=0.05", "train.eval_samples=64", "checkpoint.every=250"
    rate = "optimizer.lr=3e-3", "optimizer.schedule=cosine", "optimizer.warmup_steps=100"
    length = f"train.steps={steps}", f"train.global_batch={json.dumps(ramp)}"
    log = run(folder, corpus, *settings, *rate, *length, *overrides)
    taken = log.of("step")
    audits = [each["audit_seconds"] for each in taken if "audit_seconds" in each]
    print(f"{len(taken):,} steps, {len(log.of('eval'))} evaluations, {len(log.of('checkpoint'))} checkpoints")
    print(f"steps computed again: {len(audits)}, of which {steps // 200} were due")
    print(f"their share of the steps' time: {sum(audits) / sum(each['seconds'] for each in taken):.2%}")
    print(f"median step: {statistics.median(each['seconds'] for each in taken) * 1e3:.1f} ms")
    print(f"incidents: {len(log.of('incident'))}", *log.of("incident"), sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["flips", "clean"])
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--corpus", type=Path, nargs="+", default=[CORPUS])
    parser.add_argument("--count", type=int, help="Flips (100) or clean steps (10,000).")
    options = parser.parse_args()
    work, count = {"flips": (flips, 100), "clean": (clean, 10_000)}[options.what]
    with tempfile.TemporaryDirectory(prefix="phalanx-guards-") as name:
        work(Path(name), options.corpus, options.count or count, options.overrides)


if __name__ == "__main__":
    main()
