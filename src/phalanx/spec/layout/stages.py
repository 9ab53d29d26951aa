"""Assigns layers to pipeline stages, so that the stages take about the same time."""

from bisect import bisect_left, bisect_right
from functools import lru_cache
from itertools import accumulate

from phalanx.spec.model.shape import ModelShape


def layer_multiplies(shape: ModelShape, layer: int, seq_len: int) -> int:
    """Counts the multiply-adds for one token in a layer's forward pass, over the visible keys only."""
    projections = 2 * shape.hidden * shape.head_dim * (shape.heads + shape.kv_heads)
    if latent := shape.latent:
        queries = shape.heads * shape.head_dim
        query_projection = latent.query_rank * (shape.hidden + queries) if latent.query_rank else shape.hidden * queries
        projections = (
            query_projection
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
        """Returns how far the first 0, 1, 2... stages get if none costs more than `limit`."""
        ends = [0]
        for _ in range(stages):
            ends.append(bisect_right(before, before[ends[-1]] + limit) - 1)
        return ends

    mean = before[-1] // stages
    limits = range(max(mean, *costs), mean + max(costs) + 1)
    limit = limits[bisect_left(limits, True, key=lambda limit: reaches(limit)[-1] == len(costs))]
    # That is the lowest limit within which the stages reach the end. The cuts are now chosen from the last stage back.
    reach, stop, runs = reaches(limit), len(costs), []
    for stage in range(stages - 1, 0, -1):
        # Every earlier stage but the first needs a layer of its own.
        earliest = max(bisect_left(before, before[stop] - limit), stage - 1)
        start, share = min(stop - 1, reach[stage]), before[stop] / (stage + 1)
        # Of the cuts that keep within the limit, take the nearest to an even share of what is left.
        while start > earliest and before[stop] - before[start] + costs[start - 1] / 2 < share:
            start -= 1
        runs.append(range(start, min(stop, shape.layers)))
        stop = start
    return (range(min(stop, shape.layers)), *reversed(runs))
