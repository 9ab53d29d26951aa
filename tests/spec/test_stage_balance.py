"""How layers are dealt out to pipeline stages, against a search of every cut."""

import random
from itertools import combinations_with_replacement, pairwise

import pytest

from phalanx.spec.layout.stages import layer_multiplies, stage_layers
from phalanx.spec.model.shape import ModelShape, MoeShape

SEQ_LEN = 512


def shape_of(layers, vocab, **more):
    return ModelShape("llama", vocab, 64, layers, heads=4, kv_heads=2, head_dim=16, mlp_width=192, **more)


def slowest(shape, runs):
    costs = [sum(layer_multiplies(shape, layer, SEQ_LEN) for layer in run) for run in runs]
    return max(*costs, costs[-1] + shape.vocab * shape.hidden)


def test_the_head_counts_as_the_layers_that_it_costs():
    # A layer has 12,288 multiplies in projections, 32,768 in attention and 36,864 in the MLP: 1,280 tokens of head.
    assert [len(run) for run in stage_layers(shape_of(14, 2 * 1280), 4, SEQ_LEN)] == [4, 4, 4, 2]
    assert [len(run) for run in stage_layers(shape_of(6, 50 * 1280), 4, SEQ_LEN)] == [2, 2, 2, 0]


@pytest.mark.parametrize("seed", range(4))
def test_the_slowest_stage_is_that_of_the_best_cuts(seed):
    draw = random.Random(seed)
    for _ in range(40):
        layers = draw.randint(1, 9)
        experts = MoeShape(8, 2, draw.choice([16, 600]), tuple(at for at in range(layers) if draw.random() < 0.5))
        shape = shape_of(layers, draw.choice([50, 900, 2000, 5000]), experts=draw.choice([None, experts]))
        stages = draw.randint(1, min(layers + 2, 5))
        runs = stage_layers(shape, stages, SEQ_LEN)
        assert len(runs) == stages and [layer for run in runs for layer in run] == list(range(layers))
        assert all(runs[1:-1])
        cuts = combinations_with_replacement(range(layers + 1), stages - 1)
        best = min(slowest(shape, [range(*ends) for ends in pairwise((0, *cut, layers))]) for cut in cuts)
        assert slowest(shape, runs) == best, (shape, runs)
