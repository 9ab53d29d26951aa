"""Work whose answer is known exactly, so that any difference is a fault. Each check returns what went wrong."""

from collections.abc import Iterator

import torch
import torch.distributed as dist

from phalanx.distributed import collectives
from phalanx.train.guards.known_answer import wrong_rows

_PRIME = 8191


def check_matmul(dtype: torch.dtype, device: torch.device) -> Iterator[str]:
    if wrong := wrong_rows(dtype, device):
        yield f"a {str(dtype).removeprefix('torch.')} matrix product is wrong in {wrong} of its rows"


def check_memory(count: int, device: torch.device) -> Iterator[str]:
    """Every word holds its own address, and then the complement, so each bit is seen both set and clear."""
    written = torch.arange(count, dtype=torch.int32, device=device)
    copy = written.clone()
    if not bool((copy.bitwise_not_().add_(written) == -1).all()):
        yield "memory did not give back what was written to it"


def check_collectives(count: int, device: torch.device, group: dist.ProcessGroup) -> Iterator[str]:
    ranks, rank = group.size(), group.rank()
    pattern = (torch.arange(count, device=device) % _PRIME).float()
    by_rank = pattern + torch.arange(ranks, device=device)[:, None]
    rank_sum = ranks * (ranks - 1) // 2

    gathered = torch.zeros_like(by_rank)
    collectives.all_gather_into(gathered.view(-1), by_rank[rank].clone(), group)
    scattered = torch.zeros_like(pattern)
    collectives.reduce_scatter_into(scattered, (by_rank + rank).view(-1), group)
    summed = by_rank[rank].clone()
    dist.all_reduce(summed, group=group)
    swapped = torch.zeros_like(by_rank)
    dist.all_to_all_single(swapped, by_rank + ranks * rank, group=group)

    for name, found, expected in (
        ("all-gather", gathered, by_rank),
        ("reduce-scatter", scattered, ranks * by_rank[rank] + rank_sum),
        ("all-reduce", summed, ranks * pattern + rank_sum),
        ("all-to-all", swapped, by_rank[rank] + ranks * torch.arange(ranks, device=device)[:, None]),
    ):
        if wrong := int((found != expected).sum()):
            yield f"{name} gave {wrong:,} wrong values of {found.numel():,}"
