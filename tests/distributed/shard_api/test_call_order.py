"""On accelerators, the ranks of `phalanx.shard` compare their progress only where the order of units changes."""

from datetime import timedelta
from unittest import mock

import pytest
import torch.distributed as dist
from support.ranks import run_ranks

from phalanx.distributed.shard_api import call_order
from phalanx.errors import InputError

USUAL = "abcde"
POINTS = [*(f"entering {name}" for name in USUAL), "ending the pass"]


def run_pass(calls, names):
    """Returns how many times the ranks compared their progress."""
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
        for name in names:
            calls.reach(USUAL.index(name))
        calls.reach(len(USUAL), ends_a_pass=True)
    return all_reduce.call_count


def settled():
    calls = call_order.CallOrder(POINTS, dist.new_group(backend="gloo"), remember=True)
    assert [run_pass(calls, USUAL) for _ in range(3)] == [6, 2, 1]
    return calls


def test_a_change_that_all_ranks_make_costs_one_comparison():
    def work(rank):
        calls = settled()
        return [run_pass(calls, names) for names in ("abde", "abde", USUAL)]

    assert run_ranks(2, work) == [[2, 1, 2]] * 2


@pytest.mark.parametrize("orders", [(USUAL, "abde"), ("ae", "abce"), ("abcd", USUAL)])
def test_ranks_that_differ_all_hear_of_it(orders):
    def work(rank):
        calls = settled()
        with pytest.raises(InputError, match=r"one rank is .* while another is"):
            run_pass(calls, orders[rank])

    run_ranks(2, work, timeout=60)


def test_a_rank_that_leaves_the_order_alone_does_not_wait_for_ever(monkeypatch):
    monkeypatch.setattr(call_order, "TIMEOUT", timedelta(seconds=0.2))

    def work(rank):
        calls = settled()
        if rank == 0:
            with pytest.raises(InputError, match="this rank is entering d, and no other has come there"):
                run_pass(calls, "abde")
        dist.barrier()  # Until now the other rank stands for one that waits for its device.
        if rank == 1:
            with pytest.raises(InputError, match="one rank is entering d"):
                run_pass(calls, USUAL)

    run_ranks(2, work, timeout=60)
