"""Checks that all ranks run the same units in the same order. If they did not, their collectives would hang."""

from collections.abc import Sequence
from datetime import timedelta

import torch
import torch.distributed as dist

from phalanx.distributed.shard_api.arguments import refusal

TIMEOUT = timedelta(minutes=5)
"""A rank that has left the usual order waits this long for the others. NCCL's own limit is ten minutes."""
ADVICE = (
    "All must run the same units in the same order. Leave the modules that only some ranks use out of units; "
    "units=[] always works"
)


class CallOrder:
    """Compares the point that each rank has reached, host to host, so that no host waits for its device.

    A comparison at every unit is slow on many nodes. With `remember`, ranks compare only at the end of a pass and
    where they leave the order that they last agreed on. That suits accelerators, on which a rank that keeps the order
    queues its collectives and reaches the end of the pass. On a CPU it would wait inside the first of them.
    """

    def __init__(self, points: Sequence[str], hosts: dist.ProcessGroup, remember: bool) -> None:
        self._points, self._hosts, self._remember = points, hosts, remember
        self._next: dict[int, int] = {}
        """Maps each point to the one that followed it when the ranks last compared."""
        self._last = -1
        self._unchecked = 0

    def reach(self, point: int, ends_a_pass: bool = False) -> None:
        before, self._last = self._last, point
        leaves_the_order = self._next.get(before, point) != point
        if self._remember and before in self._next and not leaves_the_order and not ends_a_pass:
            self._unchecked += 1
            return
        self._compare(point, may_be_alone=self._remember and leaves_the_order)
        self._next[before], self._unchecked = point, 0

    def _compare(self, point: int, may_be_alone: bool) -> None:
        # Ranks that have passed equally many points since they last agreed have passed the same ones.
        position = self._unchecked * len(self._points) + point
        extremes = torch.tensor([position, -position], device="cpu")
        work = dist.all_reduce(extremes, dist.ReduceOp.MAX, self._hosts, async_op=True)
        if not may_be_alone:
            work.wait()
        else:
            try:
                work.wait(TIMEOUT)
            except RuntimeError as error:
                raise refusal(f"this rank is {self._points[point]}, and no other has come there. {ADVICE}") from error
        last, first = extremes.abs().tolist()
        if first != last:
            one, another = (self._points[each % len(self._points)] for each in (first, last))
            raise refusal(f"one rank is {one} while another is {another}. {ADVICE}")
