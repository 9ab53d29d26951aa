"""Groups experts that are chosen together on one rank, after Occult (arXiv 2505.13345).

A sample is [tokens, experts]: 1 where the token chose the expert. Every figure is a whole count, so neither the
order of the tokens nor the processor changes a result.
"""

import numpy as np

LOAD_CAP = 1.15
"""No move takes a rank's load over the mean beyond this, unless the placement before it was worse."""
MIN_GAIN = 0.02
"""Experts move only for a placement that saves this share of the rows."""
NODE_ROWS = 4
"""A row to another node costs as much as this many more within one."""
OVERLOAD_ROWS = 100
"""A token above a group's cap costs as much as this many rows."""
MAX_SWAP_PASSES = 64


def sample_of(chosen: np.ndarray, experts: int) -> np.ndarray:
    sample = np.zeros((len(chosen), experts), np.float32)
    np.put_along_axis(sample, chosen, 1, axis=1)
    return sample


def regroup(sample: np.ndarray, held_out: np.ndarray, rank_of: np.ndarray, node_ranks: int) -> np.ndarray:
    """Returns each expert's rank: `rank_of`, unless another placement does clearly better on the held-out tokens."""
    load = sample.sum(0, dtype=np.float64)
    cap = int(LOAD_CAP * load.sum() / (rank_of.max() + 1))
    allowed = max(cap, np.bincount(rank_of, load).max())

    def cost(ranks: np.ndarray) -> float:
        spans_nodes = node_ranks <= ranks.max()
        between_nodes = rows(held_out, ranks // node_ranks) if spans_nodes else 0
        return rows(held_out, ranks) + NODE_ROWS * between_nodes

    best = rank_of
    # The placement that is only mended comes first, since it moves fewer experts.
    for afresh in (False, True):
        found = _by_node_and_rank(sample, rank_of, node_ranks, cap, afresh)
        if np.bincount(found, load).max() <= allowed and cost(found) < (1 - MIN_GAIN) * cost(best):
            best = found
    return best


def rows(sample: np.ndarray, group_of: np.ndarray) -> int:
    """Counts the copies of the tokens that it takes to give one to each group that has some of a token's experts."""
    return int(np.count_nonzero(_choices_by_group(sample, group_of)))


def group_greedily(together: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Returns a group for each expert, so that experts which are chosen together share one.

    `together` counts the tokens that chose both of two experts. A group starts far from those before it.
    """
    together = together * (1 - np.eye(len(together)))
    group_of = np.full(len(together), -1)
    for group, size in enumerate(sizes):
        affinity = -together[group_of >= 0].sum(0) if group else together.max(0)
        for _ in range(size):
            group_of[np.where(group_of < 0, affinity, -np.inf).argmax()] = group
            affinity = together[group_of == group].sum(0)
    return group_of


def swap(sample: np.ndarray, group_of: np.ndarray, cap: int) -> np.ndarray:
    """Swaps pairs of experts while that lowers the groups' load above `cap`, or else the rows."""
    group_of, load = group_of.copy(), sample.sum(0, dtype=np.float64)
    for _ in range(MAX_SWAP_PASSES):
        met = _choices_by_group(sample, group_of)
        alone = np.where((met == 1)[:, group_of], sample, 0)
        # At [i, j], what comes of i leaving its group for j's. A token that chose both is where it was.
        change = (sample.T @ (met == 0).astype(np.float32))[:, group_of] - alone.sum(0)[:, None] + alone.T @ sample
        over = (np.bincount(group_of, load) - cap)[group_of, None]
        change = change + OVERLOAD_ROWS * ((over - load[:, None] + load).clip(0) - over.clip(0))
        change = np.where(group_of[:, None] < group_of, change + change.T, 0)
        if change.min() >= 0:
            break
        while change.min() < 0:  # Swaps between different groups do not affect each other.
            pair = list(divmod(int(change.argmin()), len(change)))
            group_of[pair] = group_of[pair[::-1]]
            settled = np.isin(group_of, group_of[pair])
            change[settled] = change[:, settled] = 0
    return group_of


def _by_node_and_rank(sample: np.ndarray, rank_of: np.ndarray, width: int, cap: int, afresh: bool) -> np.ndarray:
    sizes = np.bincount(rank_of).reshape(-1, width)
    node_of = group_greedily(sample.T @ sample, sizes.sum(1)) if afresh else rank_of // width
    node_of, found = swap(sample, node_of, cap * width), np.empty_like(rank_of)
    for node, own_sizes in enumerate(sizes):
        own, was_here = np.flatnonzero(node_of == node), rank_of // width == node
        part, start = sample[:, own], rank_of[own] % width
        start[~was_here[own]] = rank_of[was_here & (node_of != node)] % width
        found[own] = node * width + swap(part, group_greedily(part.T @ part, own_sizes) if afresh else start, cap)
    return found


def _choices_by_group(sample: np.ndarray, group_of: np.ndarray) -> np.ndarray:
    """Counts how many of its experts each token has in each group."""
    return sample @ np.eye(group_of.max() + 1, dtype=np.float32)[group_of]
