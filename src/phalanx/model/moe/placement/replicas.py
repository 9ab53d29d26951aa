"""Implements LAER-MoE's planner (arXiv 2602.11686): how many replicas each expert gets, where they go, and which a
token uses.

All layers are planned at once, and in whole numbers, so that ranks on any processor agree without a message. Data
ranks draw from one stream, so every rank is taken to have the same share of each expert's tokens.
"""

from typing import NamedTuple

import numpy as np

WHOLE_LOAD = 2**30
"""A layer's load is scaled to this sum."""
FULL = 2**62
"""Stands for the load of a rank that has no free slot."""


class Prices(NamedTuple):
    """Seconds for one token at one expert, over a step's passes."""

    compute: float
    in_node: float
    between_nodes: float

    @classmethod
    def of(cls, hidden: int, width: int, recomputes: bool) -> "Prices":
        """Uses the authors' links, and their time for a token of Mixtral as a rate. Only the ratios matter."""
        passes = 4 if recomputes else 3
        return cls(
            compute=passes * 6 * hidden * width / 238e12, in_node=8 * hidden / 216e9, between_nodes=8 * hidden / 89e9
        )


def lay_out(load: np.ndarray, ranks: int, slots: int, nodes: int, prices: Prices) -> np.ndarray:
    """Returns the expert in each [layer, slot], given each [layer, expert]'s tokens. Slots run through the ranks."""
    (layers, experts), total = load.shape, ranks * slots
    load = 1 + load * WHOLE_LOAD // np.maximum(load.sum(1, keepdims=True), 1)
    candidates = [proportional(load, total, nodes)]
    if total % experts == 0:
        candidates.append(np.full_like(load, total // experts))
    load = np.tile(load, (len(candidates), 1))
    layouts = place(load, np.concatenate(candidates), ranks, nodes)
    best = cost(load, layouts, ranks, nodes, prices).reshape(-1, layers).argmin(0)
    return layouts[best * layers + np.arange(layers)]


def proportional(load: np.ndarray, total: int, nodes: int) -> np.ndarray:
    """Returns each expert's number of replicas.

    Spare slots go to the largest load for each replica. An expert on every node gains one on each at a time.
    """
    replicas = np.full_like(load, nodes if nodes * load.shape[1] <= total else 1)
    spare, layers = total - replicas.sum(1), np.arange(len(load))
    each, gain = load // replicas, np.where(replicas < nodes, 1, nodes)
    while spare.any():
        at = layers, np.where(gain <= spare[:, None], each, -1).argmax(1)
        given = np.where(spare > 0, gain[at], 0)
        replicas[at] += given
        spare -= given
        each[at], gain[at] = load[at] // replicas[at], np.where(replicas[at] < nodes, 1, nodes)
    return replicas


def place(load: np.ndarray, replicas: np.ndarray, ranks: int, nodes: int) -> np.ndarray:
    """Puts each replica, heaviest first, on the least loaded rank with room in the nodes with fewest of its kind."""
    layers, each = np.arange(len(load)), load // replicas
    heaviest = np.argsort(-each, kind="stable")
    queue = heaviest.ravel().repeat(np.take_along_axis(replicas, heaviest, 1).ravel()).reshape(len(load), -1)
    slots, width = queue.shape[1] // ranks, ranks // nodes
    rank_load, used = np.zeros((2, len(load), ranks), np.int64)
    alike = np.zeros((*load.shape, nodes), np.int64)
    layout = np.empty_like(queue)
    for expert in queue.T:
        rank = (rank_load + alike[layers, expert].repeat(width, 1) * (2 * WHOLE_LOAD)).argmin(1)
        at = layers, rank
        layout[layers, rank * slots + used[at]] = expert
        alike[layers, expert, rank // width] += 1
        used[at] += 1
        rank_load[at] = np.where(used[at] < slots, rank_load[at] + each[layers, expert], FULL)
    return layout


def cost(load: np.ndarray, layout: np.ndarray, ranks: int, nodes: int, prices: Prices) -> np.ndarray:
    """Returns each layout's cost in seconds. Traffic is summed over the ranks, and compute is the busiest rank's."""
    near, far = slot_loads(load, layout, nodes)
    busiest = (near + far).reshape(len(load), ranks, -1).sum(2).max(1)
    leaves_rank = 1 - nodes / ranks
    return prices.compute * busiest + prices.in_node * leaves_rank * near.sum(1) + prices.between_nodes * far.sum(1)


def slot_loads(load: np.ndarray, layout: np.ndarray, nodes: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the tokens that reach each slot from its own node and from the others, if they follow `choices`."""
    layers, node = np.arange(len(load))[:, None], np.arange(layout.shape[1]) * nodes // layout.shape[1]
    held = np.zeros((*load.shape, nodes), np.int64)
    np.add.at(held, (layers, layout, node), 1)
    share, nodes_without = load[layers, layout] // nodes, (held == 0).sum(2)[layers, layout]
    replicas = held.sum(2)[layers, layout]
    return share // held[layers, layout, node], share * nodes_without // replicas


def choices(layout: np.ndarray, experts: int, own_node: range) -> tuple[np.ndarray, np.ndarray]:
    """Returns the slots that a node uses in one layer, in the order of their experts, and how many each expert has.

    They are the node's own replicas of an expert or, where it has none, all of them.
    """
    usable = np.bincount(layout[own_node.start : own_node.stop], minlength=experts)[layout] == 0
    usable[own_node.start : own_node.stop] = True
    slots = np.flatnonzero(usable)
    return slots[layout[slots].argsort(kind="stable")], np.bincount(layout[slots], minlength=experts)
