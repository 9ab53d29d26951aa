"""Lists a job's remainders: the awkward cases, such as sizes that its layout does not divide. A twin keeps them."""

import math
from itertools import product

from phalanx.spec.job import Job
from phalanx.spec.layout.layout import Layout
from phalanx.spec.layout.rules import gradient_accumulation_steps
from phalanx.spec.layout.sharding import stage_units

UNEVEN_ROWS = "rows do not divide by the ZeRO shards"
UNEVEN_EXPERT_ROWS = "the experts' rows do not divide by their ZeRO shards"


def remainders(job: Job) -> list[str]:
    shape, layout, seq_len = job.shape, job.layout, job.run.data.seq_len
    experts = shape.experts
    met = {
        **head_remainders(shape.heads, shape.kv_heads, layout.tp),
        "the vocabulary does not divide by tp": shape.vocab % layout.tp > 0,
        "the MLP width does not divide by tp": shape.mlp_width % layout.tp > 0,
        "the shared experts' width does not divide by tp": experts is not None and experts.shared_width % layout.tp > 0,
        **node_remainders(job, layout.ep, job.node_ranks),
        "layers do not divide by the stages": shape.layers % layout.stages > 0,
        "experts do not divide by ep": experts is not None and experts.count % layout.ep > 0,
        "the sequence does not divide by cp x tp": seq_len % sequence_multiple(layout) > 0,
        "the window is shorter than the sequence": bool(shape.windowed_layers) and (shape.window or seq_len) < seq_len,
        "dense and expert layers mix": experts is not None and 0 < len(experts.layers) < shape.layers,
        "the embeddings are tied": shape.tied,
    }
    cases = [met, *(batch_remainders(layout, batch, job.micro_batch) for batch in job.timeline.batches)]
    return [*dict.fromkeys(name for case in cases for name in case if case[name]), *sorted(uneven_shards(job))]


def head_remainders(heads: int, kv_heads: int, tp: int) -> dict[str, bool]:
    return {
        "heads do not divide by tp": heads % tp > 0,
        "there are fewer KV heads than tp": kv_heads < tp,
        "KV heads do not divide by tp": kv_heads > tp and kv_heads % tp > 0,
        "heads share KV heads": heads > kv_heads,
    }


def node_remainders(job: Job, ep: int, node_ranks: int) -> dict[str, bool]:
    """Says how an ep group lies on nodes. Plain dispatch to fixed experts knows nothing of nodes."""
    if ep == 1 or (job.run.moe.dispatch in ("auto", "plain") and job.run.moe.placement == "fixed"):
        return {}
    return {"an ep group spans nodes": node_ranks < ep, "a node has several ranks of an ep group": node_ranks > 1}


def batch_remainders(layout: Layout, batch: int, micro_batch: int) -> dict[str, bool]:
    needed = -(-batch // (layout.dp * micro_batch))
    return {
        "the batch does not divide by dp x micro-batch": batch % (layout.dp * micro_batch) > 0,
        "a micro-batch is part full": batch % micro_batch > 0,
        "the schedule adds empty micro-batches": gradient_accumulation_steps(layout, batch, micro_batch) > needed,
    }


def uneven_shards(job: Job) -> set[str]:
    """Returns the remainders of ZeRO's sharding."""
    layout = job.layout
    # Splits hand their extra rows to the first ranks, so the two ends hold every size.
    ends = [layout.coordinates(rank) for rank in {0, layout.tp - 1, layout.ep - 1}]
    found = set()
    for coordinates, stage in product(ends, range(layout.stages)):
        for unit in stage_units(job.shape, layout, coordinates, stage, job.run.data.seq_len):
            shards = unit.shard_coordinates(coordinates).shards
            if any(parameter.shape[0] % shards for parameter in unit.fused_parameters):
                found.add(UNEVEN_EXPERT_ROWS if unit.kind == "experts" else UNEVEN_ROWS)
    return found


def sequence_multiple(layout: Layout) -> int:
    """Returns the multiple to which sequences are padded."""
    return layout.cp * math.lcm(layout.tp, 2 if layout.cp > 1 else 1)


def step_batches(job: Job) -> list[int]:
    """Returns the batch of each step to check: at least two steps, with each kind of batch in a ramp
    and its largest.
    """
    batches = job.timeline.batches
    kinds = {tuple(batch_remainders(job.layout, batch, job.micro_batch).values()): batch for batch in batches[::-1]}
    chosen = sorted({*kinds.values(), batches[-1]})
    return chosen if len(chosen) > 1 else [chosen[0], chosen[0]]
