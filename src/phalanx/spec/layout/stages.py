"""How the work is cut up: layers into pipeline stages, attention into tiles, and the loss into chunks."""

import math
from bisect import bisect_left, bisect_right
from functools import lru_cache
from itertools import accumulate

from phalanx.spec.model.shape import ModelShape

SMALLEST_TILE = 64
TILES_A_SPAN = 4
CPU_TILES_UP_TO = 512
"""The CPU's causal kernel skips hidden keys only in blocks of this many, so shorter sequences gain from tiles."""


def layer_multiplies(shape: ModelShape, layer: int, seq_len: int) -> int:
    """Multiply-adds for one token in a layer's forward pass, with only the visible keys counted."""
    projections = 2 * shape.hidden * shape.head_dim * (shape.heads + shape.kv_heads)
    if latent := shape.latent:
        queries = shape.heads * shape.head_dim
        projections = (
            (latent.query_rank * (shape.hidden + queries) or shape.hidden * queries)
            + shape.hidden * (latent.kv_rank + latent.rope_dim)
            + latent.kv_rank * shape.heads * (shape.head_dim - latent.rope_dim + latent.value_dim)
            + shape.heads * latent.value_dim * shape.hidden
        )
    keys = min(seq_len // 2, shape.window_of(layer) or seq_len)
    attention = shape.heads * (shape.head_dim + shape.value_dim) * keys
    if shape.experts and shape.has_experts(layer):
        width = shape.experts.width * shape.experts.top_k + shape.experts.shared_width
        mlp = shape.hidden * (3 * width + shape.experts.count)
    else:
        mlp = shape.mlp_matrices * shape.hidden * shape.mlp_width
    return projections + attention + mlp


@lru_cache(maxsize=256)
def stage_layers(shape: ModelShape, stages: int, seq_len: int) -> tuple[range, ...]:
    """Splits the layers into runs so that the slowest, with the head counted in the last, is as fast as it can be.

    The first stage may be left with the embedding alone, and the last with the head alone.
    """
    costs = [layer_multiplies(shape, layer, seq_len) for layer in range(shape.layers)]
    costs.append(shape.vocab * shape.hidden)
    before = [0, *accumulate(costs)]

    def reaches(limit: int) -> list[int]:
        """How far the first 0, 1, 2... stages get if none costs more than `limit`."""
        ends = [0]
        for _ in range(stages):
            ends.append(bisect_right(before, before[ends[-1]] + limit) - 1)
        return ends

    mean = before[-1] // stages
    limits = range(max(mean, *costs), mean + max(costs) + 1)
    limit = limits[bisect_left(limits, True, key=lambda limit: reaches(limit)[-1] == len(costs))]
    reach, stop, runs = reaches(limit), len(costs), []
    for stage in range(stages - 1, 0, -1):
        # Every earlier stage but the first needs a layer of its own.
        earliest = max(bisect_left(before, before[stop] - limit), stage - 1)
        start, share = min(stop - 1, reach[stage]), before[stop] / (stage + 1)
        # Of the cuts that keep within the limit, the nearest to an even share of what is left.
        while start > earliest and before[stop] - before[start] + costs[start - 1] / 2 < share:
            start -= 1
        runs.append(range(start, min(stop, shape.layers)))
        stop = start
    return (range(min(stop, shape.layers)), *reversed(runs))


def padded_length(seq_len: int, tp: int, cp: int) -> int:
    """The next length that divides among the context ranks, two chunks to each, and then among the tensor ranks."""
    multiple = cp * math.lcm(tp, 2 if cp > 1 else 1)
    return -(-seq_len // multiple) * multiple


def loss_chunk_tokens(shape: ModelShape, tp: int, tokens: int, on_cpu: bool) -> int:
    """Tokens whose logits the loss holds at once: enough for efficient matmuls, few enough for a CPU's cache."""
    logits = 2**22 if on_cpu else 2**28
    most = max(logits // -(-shape.vocab // tp), 256)
    chunks = -(-tokens // most)
    return -(-tokens // chunks)


def gains_from_cpu_tiles(keys: int) -> bool:
    return 2 * SMALLEST_TILE <= keys <= CPU_TILES_UP_TO


def attention_tiles(spans: tuple[range, ...], window: int | None) -> list[tuple[range, range]]:
    """Where attention needs a mask on a CPU: runs of queries, each with the keys that any of them can see."""
    size = max(-(-len(spans[0]) // TILES_A_SPAN), SMALLEST_TILE)
    tiles = [span[start : start + size] for span in spans for start in range(0, len(span), size)]
    return [(tile, range(max(tile.start - window + 1, 0) if window else 0, tile.stop)) for tile in tiles]


def streams_into(shape: ModelShape, stages: int, seq_len: int) -> list[int]:
    """For each stage, and then for the end: 2 where FarSkip keeps the last experts' output apart from the residual."""
    layers = stage_layers(shape, stages, seq_len)
    return [1 + bool(own and shape.farskips(own[0] - 1) and shape.has_experts(own[0] - 1)) for own in (*layers, ())]
