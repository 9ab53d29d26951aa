"""The pure planners and the limited routings, against the papers' examples and plain recounts."""

from itertools import combinations

import numpy as np
import pytest
import torch

from phalanx.model.moe.placement import affinity, replicas
from phalanx.model.moe.router import route
from phalanx.spec.model.shape import MoeShape, RoutingLimit

PRICES = replicas.Prices.of(4096, 14336, recomputes=False)


def routed(load, layout, ranks, nodes):
    """Each rank's tokens, with every node's share of an expert split among the slots that it may use."""
    taken, size = np.zeros(len(layout)), len(layout) // nodes
    for node in range(nodes):
        slots, counts = replicas.choices(layout, len(load), range(node * size, (node + 1) * size))
        taken[slots] += (load / nodes / counts)[layout[slots]]
    return taken.reshape(ranks, -1).sum(1)


def test_the_example_of_one_hot_expert():
    load = np.array([[700, 100, 100, 100]])
    assert replicas.proportional(load, 8, 1).tolist() == [[5, 1, 1, 1]]
    assert routed(load[0], replicas.place(load, np.full_like(load, 2), 4, 1)[0], 4, 1).max() == 400
    assert sorted(routed(load[0], replicas.lay_out(load, 4, 2, 1, PRICES)[0], 4, 1)) == [240, 240, 240, 280]


@pytest.mark.parametrize(("experts", "ranks", "slots", "nodes"), [(256, 64, 8, 8), (32, 4, 16, 2), (7, 6, 2, 3)])
def test_every_expert_has_a_slot_and_the_cost_counts_the_real_routing(experts, ranks, slots, nodes):
    load = (1e6 * np.random.default_rng(0).lognormal(size=(4, experts))).astype(np.int64)
    load[0], load[1, 1:] = 0, 0
    layouts = replicas.lay_out(load, ranks, slots, nodes, PRICES)
    predicted = sum(replicas.slot_loads(load, layouts, nodes)).reshape(4, ranks, slots).sum(2)
    for each, layout, expected in zip(load, layouts, predicted, strict=True):
        assert set(layout) == set(range(experts))
        np.testing.assert_allclose(routed(each, layout, ranks, nodes), expected, atol=nodes * slots)
    assert experts < 32 or predicted[3].max() < 1.1 * predicted[3].mean()


def halves(chosen, experts):
    return [affinity.sample_of(half, experts) for half in (chosen[::2], chosen[1::2])]


def rows_a_token(chosen, group_of):
    return np.mean([len(set(row)) for row in group_of[chosen]])


@pytest.mark.parametrize("node_ranks", [1, 2, 4])
def test_planted_cliques_take_one_row_a_token(node_ranks):
    generator = np.random.default_rng(node_ranks)
    chosen = generator.permutation(16).reshape(4, 4)[generator.integers(4, size=2000)]
    assert rows_a_token(chosen, affinity.regroup(*halves(chosen, 16), np.arange(16) // 4, node_ranks)) == 1


def test_cliques_of_two_ranks_share_a_node():
    generator = np.random.default_rng(0)
    cliques = generator.permutation(24).reshape(3, 8)[generator.integers(3, size=3000)]
    chosen = generator.permuted(cliques, axis=1)[:, :3]
    assert rows_a_token(chosen, affinity.regroup(*halves(chosen, 24), np.arange(24) // 4, 2) // 2) == 1


def test_nothing_moves_without_a_gain_or_beyond_the_load_cap():
    generator, rank_of = np.random.default_rng(0), np.arange(16) // 4
    uniform = generator.random((4000, 16)).argsort(1)[:, :4]
    assert (affinity.regroup(*halves(uniform, 16), rank_of, 4) == rank_of).all()
    one_hot_clique = np.arange(16).reshape(4, 4).T[generator.choice(4, 4000, p=[0.55, 0.15, 0.15, 0.15])]
    found = affinity.regroup(*halves(one_hot_clique, 16), rank_of, 4)
    assert np.bincount(found[one_hot_clique].ravel()).max() <= 1.02 * affinity.LOAD_CAP * 4000


def test_swaps_end_where_no_swap_helps():
    generator, pairs = np.random.default_rng(0), list(combinations(range(11), 2))
    chosen = (generator.random((300, 11)) * generator.random(11) ** 0.3).argsort(1)[:, :3]
    found = affinity.swap(affinity.sample_of(chosen, 11), np.arange(11) % 4, cap=900)
    assert np.bincount(found).tolist() == [3, 3, 3, 2]
    for one, other in pairs:
        swapped = found.copy()
        swapped[[one, other]] = found[[other, one]]
        assert rows_a_token(chosen, swapped) >= rows_a_token(chosen, found)


def choose(logits, limit, order=None):
    return route(logits, torch.ones(len(logits)), MoeShape(16, 4, 8, (0,), limit=limit), order=order)[0]


def test_a_lone_normalised_weight_gives_its_router_no_gradient_at_all():
    logits = torch.randn(200, 16, requires_grad=True)
    weights = route(logits, torch.ones(200), MoeShape(16, 1, 8, (0,), sigmoid=True, scale=2.5))[1]
    weights.backward(torch.randn_like(weights))
    assert (weights == 2.5).all() and not logits.grad.any()


def test_pruning_walks_the_experts_until_it_has_enough_groups():
    logits, order = torch.randn(200, 16), torch.randperm(16)
    group_of = (order.argsort() // 4).tolist()
    for ranked, chosen in zip(
        logits.argsort(descending=True).tolist(), choose(logits, RoutingLimit("prune", 4, 2), order), strict=True
    ):
        groups = list(dict.fromkeys(group_of[expert] for expert in ranked))[:2]
        assert chosen.tolist() == [expert for expert in ranked if group_of[expert] in groups][:4]
    assert choose(logits, RoutingLimit("prune", 4, 4), order).equal(choose(logits, None))


def test_t_route_takes_the_best_choice_with_equal_quotas():
    logits = torch.randn(20, 16, dtype=torch.float64)
    legal = [four for four in combinations(range(16), 4) if sorted(np.bincount(np.array(four) // 4))[-2:] == [2, 2]]
    legal = torch.tensor(legal)
    assert (
        choose(logits, RoutingLimit("t-route", 4, 2))
        .sort()
        .values.equal(legal[logits.exp()[:, legal].sum(2).argmax(1)])
    )
