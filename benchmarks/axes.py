"""Measure what each axis saves in memory, and how long each pipeline schedule idles, beside what they promise."""

import argparse
import json
import math
import os
import statistics
import tempfile
import time
from pathlib import Path
from weakref import WeakSet

import numpy as np
import torch
import torch._dynamo  # FSDP2 imports it on first use, which would take each forked rank a second
import torch.distributed as dist
from rich import box
from rich.console import Console
from rich.table import Table
from torch.distributed.pipelining import PipelineStage
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from phalanx.data.stream import Samples
from phalanx.distributed.mesh import build_mesh
from phalanx.model.initialize import initialise
from phalanx.spec.config.run import RunFile
from phalanx.spec.job import resolve_job
from phalanx.spec.model.parameters import expert_parameters, parameter_count
from phalanx.train.autotune.device import choose_precision
from phalanx.train.batch import read_batch
from phalanx.train.engine import Engine

DENSE = {
    "model_type": "llama",
    "vocab_size": 256,
    "hidden_size": 128,
    "intermediate_size": 384,
    "num_hidden_layers": 8,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "max_position_embeddings": 256,
}
EXPERTS = DENSE | {"model_type": "mixtral", "num_local_experts": 8, "num_experts_per_tok": 2, "intermediate_size": 128}
BUSY = DENSE | {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 4}
SLEEPY = DENSE | {"hidden_size": 16, "intermediate_size": 16}
SCHEDULES = ("gpipe", "1f1b", "interleaved", "zero-bubble", "dualpipe")
MICRO_BATCHES = 8
TIMED_STEPS = 7
SLEEP_SECONDS = 0.024
"""The forward pass and each half of the backward pass take this long, for a rank's layers and one micro-batch."""


def on_ranks(work, config, layout, seq_len, micro_batches, *args):
    """Returns the job, and by rank the results of `work(job, *args)`."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "config.json").write_text(json.dumps(config))
        train = {"steps": 1, "global_batch": micro_batches * layout.get("dp", 1), "micro_batch": 1, "precision": "fp32"}
        data = {"train": "unused", "seq_len": seq_len}
        job = resolve_job(RunFile(model={"source": name}, data=data, train=train, layout=layout))
        ranks = job.layout.ranks
        torch.multiprocessing.start_processes(_rank, (folder, work, job, args), ranks, start_method="fork")
        return job, [json.loads((folder / f"{rank}.json").read_text()) for rank in range(ranks)]


def _rank(rank, folder, work, job, args):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=job.layout.ranks)
    (folder / f"{rank}.json").write_text(json.dumps(work(job, *args)))
    dist.barrier()


def new_engine(job):
    """Returns an engine and a batch for it."""
    device = torch.device("cpu")
    engine = Engine(job, build_mesh(job.layout, device), choose_precision(job.run.train, device))
    initialise(job.shape, 0, engine.state.weights())
    size = (job.timeline.batch_at(0), job.run.data.seq_len + 1)
    tokens = np.random.default_rng(0).integers(job.shape.vocab, size=size)
    return engine, read_batch(lambda rows: Samples(tokens[list(rows)], None), len(tokens), job, engine.mesh)


class LiveBytes(TorchDispatchMode):
    """After every operator, adds up the storages that are alive, and those of them that autograd has saved."""

    def __init__(self):
        super().__init__()
        self.storages, self.saved = WeakSet(), WeakSet()
        self.peaks = {"peak": 0, "state": 0, "activations": 0}
        self.measuring = False

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented  # it comes back as operators on its local tensor
        result = operator(*args, **kwargs or {})
        for leaf in tree_leaves(result):
            if type(leaf) is torch.Tensor and leaf.is_cpu:
                self.storages.add(leaf.untyped_storage())
        if self.measuring:
            total, saved = self.total(), sum(storage.nbytes() for storage in self.saved)
            for name, size in (("peak", total), ("state", total - saved), ("activations", saved)):
                self.peaks[name] = max(self.peaks[name], size)
        return result

    def total(self):
        return sum(storage.nbytes() for storage in self.storages)

    def note_saved(self, tensor):
        if not isinstance(tensor if tensor._base is None else tensor._base, torch.nn.Parameter):
            self.storages.add(tensor.untyped_storage())
            self.saved.add(tensor.untyped_storage())
        return tensor.detach()


def measure_memory(job):
    with LiveBytes() as live:
        engine, batch = new_engine(job)
        live.measuring = True
        with torch.autograd.graph.saved_tensors_hooks(live.note_saved, lambda tensor: tensor):
            device_metrics = engine.gradients(batch)
        lasting = live.total()
        engine.apply(device_metrics, 1e-3)
    return live.peaks | {"lasting": lasting}


def promised_memory(job, activations_alone):
    """Returns the bytes that the layout should need. In fp32 a parameter has 4 bytes each of master, gathered copy and
    gradient, and 8 of moments.
    """
    shape, layout = job.shape, job.layout
    layers = shape.experts.layers if shape.experts else ()
    in_experts = sum(math.prod(each.shape) for layer in layers for each in expert_parameters(shape, layer, 0))
    in_experts *= shape.experts.count if shape.experts else 0
    held = ((parameter_count(shape) - in_experts) / layout.tp + in_experts / layout.ep) / layout.pp
    shards = layout.dense_shards
    stage = 1 if layout.pp > 1 else layout.zero
    state = 12 / shards + (4 if stage < 3 else 0) + (4 if stage < 2 else 4 / shards)
    activations = activations_alone / (layout.tp * layout.cp)
    if layout.recompute == "full":
        activations = 4 * shape.layers * job.run.data.seq_len * shape.hidden
    return {
        "lasting": 16 * held / shards,
        "state": state * held,
        "activations": None if layout.recompute == "selective" else activations,
    }


def memory_rows():
    dense = [{}, *({"dp": degree, "zero": zero} for zero in (1, 2, 3) for degree in (2, 4))]
    dense += [{axis: degree} for axis in ("tp", "pp", "cp") for degree in (2, 4)]
    dense += [{"recompute": "selective"}, {"recompute": "full"}]
    # At stage 0 nothing but ep cuts anything.
    experts = [{"zero": 0}, *({"dp": degree, "zero": 0, "ep": degree} for degree in (2, 4))]
    rows = []
    for model, config, layouts in (("dense", DENSE, dense), ("experts", EXPERTS, experts)):
        alone = None
        for layout in layouts:
            job, by_rank = on_ranks(measure_memory, config, layout, 128, max(2, layout.get("pp", 1)))
            measured = {name: max(rank[name] for rank in by_rank) for name in by_rank[0]}
            alone = alone or measured["activations"]
            promised = promised_memory(job, alone)
            rows.append({"model": model, "layout": job.layout.describe(), "measured": measured, "promised": promised})
    return rows


def time_passes(job, sleep):
    """Returns, by step, this rank's passes as (kind, start, end). With `sleep`, each is stretched to its set length."""
    passes = []

    def timed(method, kind):
        def run(*args, **kwargs):
            start = time.monotonic()
            result = method(*args, **kwargs)
            if sleep:
                halves = 2 if kind == "backward" and kwargs.get("full_backward", True) else 1
                time.sleep(max(start + halves * sleep / job.layout.stages_per_rank - time.monotonic(), 0))
            passes.append((kind, start, time.monotonic()))
            return result

        return run

    PipelineStage.forward_one_chunk = timed(PipelineStage.forward_one_chunk, "forward")
    PipelineStage.backward_one_chunk = timed(PipelineStage.backward_one_chunk, "backward")
    PipelineStage.backward_weight_one_chunk = timed(PipelineStage.backward_weight_one_chunk, "weight")
    engine, batch = new_engine(job)
    steps = []
    for _ in range(1 + TIMED_STEPS):
        dist.barrier()
        engine.gradients(batch)
        steps.append(passes.copy())
        passes.clear()
    return steps[1:]


def idle_formula(layout, forward, backward, weight):
    """Returns a rank's idle time in a step, from its times for one micro-batch. `weight` is a part of `backward`."""
    bubble = {
        "gpipe": forward + backward,
        "1f1b": forward + backward,
        "interleaved": forward + backward,
        "zero-bubble": forward + backward - 2 * weight,
        "dualpipe": forward + 2 * backward - 3 * weight,
    }[layout.schedule]
    return (layout.pp - 1) * bubble / layout.stages_per_rank


def idle_shares(layout, passes):
    """Returns the measured share of one step, and the formula's at that step's own pass times."""
    seconds = {
        kind: [end - start for each, start, end in passes if each == kind] for kind in ("forward", "backward", "weight")
    }
    busy = sum(map(sum, seconds.values())) / layout.pp
    span = max(end for *_, end in passes) - min(start for _, start, _ in passes)
    forward = sum(seconds["forward"]) / (layout.pp * MICRO_BATCHES)
    weight = statistics.mean(seconds["weight"] or [0]) * layout.stages_per_rank
    idle = idle_formula(layout, forward, busy / MICRO_BATCHES - forward, weight)
    return 1 - busy / span, idle / (busy + idle)


def idle_rows():
    rows = []
    for pp, config, seq_len, sleep in ((2, BUSY, 128, 0), (4, SLEEPY, 8, SLEEP_SECONDS)):
        for schedule in SCHEDULES:
            layout = {"pp": pp, "schedule": schedule}
            job, by_rank = on_ranks(time_passes, config, layout, seq_len, MICRO_BATCHES, sleep)
            steps = [[each for rank in step for each in rank] for step in zip(*by_rank, strict=True)]
            shares = sorted(idle_shares(job.layout, passes) for passes in steps)
            measured, formula = shares[len(shares) // 2]
            figures = {"measured": measured, "least": shares[0][0], "most": shares[-1][0], "formula": formula}
            rows.append({**layout, "work": "sleeps" if sleep else "compute", **figures})
    return rows


def show(title, headings, lines):
    table = Table(*headings, box=box.MARKDOWN, title=title)
    for line in lines:
        table.add_row(*line)
    Console(width=140).print(table)


def memory_line(row):
    def cell(name):
        promised = row["promised"].get(name)
        return f"{row['measured'][name] / 1e6:.1f}" + (f" ({promised / 1e6:.1f})" if promised else "")

    return row["model"], row["layout"], *map(cell, ("lasting", "state", "activations", "peak"))


def idle_line(row):
    measured = f"{row['measured']:.1%} ({row['least']:.1%} to {row['most']:.1%})"
    return str(row["pp"]), row["work"], row["schedule"], measured, f"{row['formula']:.1%}"


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.axes", description=__doc__)
    parser.add_argument("--only", choices=("memory", "idle"), help="only this table")
    parser.add_argument("--json", action="store_true", help="print one JSON object in place of the tables")
    options = parser.parse_args()
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    torch.set_num_threads(1)
    tables = {"memory": memory_rows, "idle": idle_rows}
    results = {name: rows() for name, rows in tables.items() if options.only in (None, name)}
    if options.json:
        print(json.dumps(results))
        return
    if "memory" in results:
        headings = ("Model", "Layout", "Lasting state", "Working state", "Activations", "Peak")
        show("MB on the fullest rank: measured (promised)", headings, map(memory_line, results["memory"]))
    if "idle" in results:
        headings = ("pp", "Stage work", "Schedule", "Measured: median (range)", "Formula")
        show(f"Idle share of a step of {MICRO_BATCHES} micro-batches", headings, map(idle_line, results["idle"]))


if __name__ == "__main__":
    main()
