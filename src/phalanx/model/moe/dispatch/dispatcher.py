"""Implements the token dispatcher: differentiable all-to-alls that take tokens to their experts and back, beside the
compute.

Traffic is started at one point and waited for at another, in both passes. Autograd runs later nodes first. So the
wait's backward pass starts the way back, the start's waits for it, and what was computed between the two hides the
traffic both times.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from phalanx.distributed.mesh import Mesh
from phalanx.distributed.monitoring.checksums import received, sent
from phalanx.distributed.monitoring.step_timings import Stopwatch, waiting_for
from phalanx.model.moe.dispatch.algorithms import DISPATCHERS
from phalanx.model.moe.dispatch.ep_group import EpGroup
from phalanx.model.moe.dispatch.route import ChosenSlots, ExpertSlots, Payload, Route
from phalanx.spec.job import Job

Transfer = Callable[[Payload], Payload]
"""Sends a payload, and returns what arrives."""


class CommStream:
    """Runs one rank's transfers in the order that they were started, which is the same on every rank."""

    def __init__(self, device: torch.device, overlaps: bool) -> None:
        self.exposed = Stopwatch(device)
        """Holds the time for which the rank could not compute."""
        self._module = torch.get_device_module(device)
        # A second thread could launch NCCL's kernels in another order on each rank, so there it is a second stream.
        self._thread = ThreadPoolExecutor(1, "comm_stream") if overlaps and device.type == "cpu" else None
        self._stream = self._module.Stream(priority=-1) if overlaps and device.type != "cpu" else None

    def start(self, transfer: Transfer, payload: Payload) -> Callable[[], Payload]:
        """Returns the call that waits for what arrives."""
        payload = [sent(rows.detach()) for rows in payload]
        if self._thread:
            future = self._thread.submit(transfer, payload)
            return lambda: self._receive(future.result)
        if self._stream is None:
            arrived = transfer(payload)
            return lambda: [received(rows) for rows in arrived]
        # Memory that this stream made is used on the other, and is not reused until a later transfer has waited here.
        self._stream.wait_stream(self._module.current_stream())
        with self._module.stream(self._stream):
            arrived, done = transfer(payload), self._stream.record_event()

        def wait(held: Payload = payload) -> Payload:
            # The default argument keeps what was sent alive until the transfer has ended.
            done.wait()
            return arrived

        return lambda: self._receive(wait)

    def _receive(self, wait: Callable[[], Payload]) -> Payload:
        with self._exposed_wait():
            arrived = wait()
        return [received(rows) for rows in arrived]

    @contextmanager
    def _exposed_wait(self) -> Iterator[None]:
        with self.exposed.running(), waiting_for("ep"):
            yield


class AsyncHandle:
    """A differentiable transfer that may still be in flight. `back` must be the transpose of `there`."""

    def __init__(self, comm_stream: CommStream, there: Transfer, back: Transfer) -> None:
        self._comm_stream, self._there, self._back = comm_stream, there, back
        self._pending: Callable[[], Payload] | None = None

    def start(self, *payload: Tensor) -> Tensor:
        """Returns an empty tensor for `wait`, through which autograd knows what depends on the transfer."""
        return _Start.apply(self, *payload)

    def wait(self, dependency: Tensor) -> tuple[Tensor, ...]:
        return _Wait.apply(self, dependency)

    def _launch(self, payload: Payload, returning: bool) -> Tensor:
        self._pending = self._comm_stream.start(self._back if returning else self._there, payload)
        return payload[0].new_empty(0)

    def _finish(self) -> tuple[Tensor, ...]:
        assert self._pending
        pending, self._pending = self._pending, None
        return tuple(pending())


class TokenDispatcher:
    """One rank's end of expert parallelism, which all its layers share."""

    def __init__(self, job: Job, mesh: Mesh) -> None:
        moe = job.run.moe
        overlaps = job.shape.farskip_layers > 0 and mesh.ep.size > 1
        self.comm_stream = CommStream(mesh.device, overlaps)
        # Without overlap only the exchanges are exposed: a rank would sort and copy rows with no network too.
        blocked = nullcontext if overlaps else self.comm_stream.exposed.running
        self.ep_group = EpGroup(mesh.ep, job.node_ranks, mesh.device, moe.rail, blocked=blocked)
        self._algorithm: str = "plain" if moe.dispatch == "auto" else moe.dispatch
        self._recorded: list[ChosenSlots] | None = None

    @property
    def algorithm(self) -> str:
        """Returns the name of the dispatch algorithm. Under `moe.dispatch: auto` it is `plain` until `select` is
        called.
        """
        return self._algorithm

    def select(self, algorithm: str, node_ranks: int | None = None) -> None:
        """Changes the algorithm, between passes, and optionally how many ranks it takes for one node."""
        self._algorithm = algorithm
        if node_ranks is not None:
            self.ep_group.node_ranks = node_ranks

    @contextmanager
    def recording_routing(self) -> Iterator[list[ChosenSlots]]:
        """Gives a list, which gains the routing of each dispatch."""
        self._recorded = []
        try:
            yield self._recorded
        finally:
            self._recorded = None

    def record(self, routing: ChosenSlots) -> None:
        if self._recorded is not None:
            self._recorded.append(routing)


class DispatchState:
    """One micro-batch's way to a layer's experts and back."""

    route: Route
    """The route is known once the tokens have arrived: it is planned on the way, so that its small exchanges are hidden
    too."""

    def __init__(self, token_dispatcher: TokenDispatcher, slots: ExpertSlots, chosen: Tensor) -> None:
        self._token_dispatcher, self._slots, self._chosen = token_dispatcher, slots, chosen
        token_dispatcher.record(ChosenSlots(slots, chosen))

    def dispatch(self) -> AsyncHandle:
        return AsyncHandle(
            self._token_dispatcher.comm_stream, self._plan_and_send, lambda payload: self.route.back(payload)
        )

    def combine(self) -> AsyncHandle:
        return AsyncHandle(self._token_dispatcher.comm_stream, self.route.back, self.route.out)

    @torch.no_grad()
    def _plan_and_send(self, payload: Payload) -> Payload:
        ep_group, plan = self._token_dispatcher.ep_group, DISPATCHERS[self._token_dispatcher.algorithm]
        hidden = payload[0]
        self.route = plan(ep_group, self._slots, self._chosen, hidden[0].nbytes)
        arrived = self.route.out(payload)
        ep_group.traffic.count_dispatch(tokens=len(self._chosen), load=len(arrived[0]))
        return arrived


class _Start(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, handle: AsyncHandle, *payload: Tensor) -> Tensor:
        ctx.handle = handle
        return handle._launch(payload, returning=False)

    @staticmethod
    def backward(ctx: Any, dependency: Tensor) -> tuple[Tensor | None, ...]:
        handle, ctx.handle = ctx.handle, None
        return None, *handle._finish()


class _Wait(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, handle: AsyncHandle, dependency: Tensor) -> tuple[Tensor, ...]:
        ctx.handle = handle
        return handle._finish()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[None, Tensor]:
        handle, ctx.handle = ctx.handle, None
        return None, handle._launch(grads, returning=True)
