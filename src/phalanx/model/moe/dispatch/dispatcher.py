"""One rank's end of expert parallelism, which all its layers share.

Differentiable traffic that is started at one point and waited for at another, in both passes.

Autograd runs later nodes first. So the wait's backward pass starts the way back, the start's waits for it, and what
was computed between the two hides the traffic both times.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from phalanx.distributed.mesh import Mesh
from phalanx.distributed.monitoring.checksums import received, sent
from phalanx.distributed.monitoring.step_timings import Stopwatch, waiting_for
from phalanx.model.moe.dispatch.algorithms import DISPATCHERS
from phalanx.model.moe.dispatch.ep_group import EpGroup
from phalanx.model.moe.dispatch.route import ExpertSlots, Payload, Route
from phalanx.spec.job import Job

Move = Callable[[Payload], Payload]


class CommStream:
    """Makes one rank's moves in the order that they were started, which is the same on every rank."""

    def __init__(self, device: torch.device, overlaps: bool) -> None:
        self.exposed = Stopwatch(device)
        """The time for which the rank could not compute."""
        self._module = torch.get_device_module(device)
        # A second thread could launch NCCL's kernels in another order on each rank, so there it is a second stream.
        self._thread = ThreadPoolExecutor(1, "comm_stream") if overlaps and device.type == "cpu" else None
        self._stream = self._module.Stream(priority=-1) if overlaps and device.type != "cpu" else None

    def start(self, move: Move, payload: Payload) -> Callable[[], Payload]:
        """Returns the call that waits for what arrives."""
        payload = [sent(rows.detach()) for rows in payload]
        if self._thread:
            future = self._thread.submit(move, payload)
            return lambda: self._receive(future.result)
        if self._stream is None:
            arrived = move(payload)
            return lambda: [received(rows) for rows in arrived]
        # Memory that this stream made is used on the other, and is not reused until a later move has waited here.
        self._stream.wait_stream(self._module.current_stream())
        with self._module.stream(self._stream):
            arrived, done = move(payload), self._stream.record_event()

        def wait(held: Payload = payload) -> Payload:
            done.wait()
            return arrived

        return lambda: self._receive(wait)

    def _receive(self, wait: Callable[[], Payload]) -> Payload:
        with self._held_up():
            arrived = wait()
        return [received(rows) for rows in arrived]

    @contextmanager
    def _held_up(self) -> Iterator[None]:
        with self.exposed.running(), waiting_for("ep"):
            yield


class AsyncHandle:
    """Cargo on its way. `back` must be the transpose of `there`."""

    def __init__(self, comm_stream: CommStream, there: Move, back: Move) -> None:
        self._comm_stream, self._there, self._back = comm_stream, there, back
        self._coming: Callable[[], Payload] | None = None

    def start(self, *payload: Tensor) -> Tensor:
        """Returns an empty ticket, through which autograd knows what depends on the trip."""
        return _Start.apply(self, *payload)

    def wait(self, ticket: Tensor) -> tuple[Tensor, ...]:
        return _Wait.apply(self, ticket)

    def _leave(self, payload: Payload, returning: bool) -> Tensor:
        self._coming = self._comm_stream.start(self._back if returning else self._there, payload)
        return payload[0].new_empty(0)

    def _arrive(self) -> tuple[Tensor, ...]:
        assert self._coming
        coming, self._coming = self._coming, None
        return tuple(coming())


class _Start(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, handle: AsyncHandle, *payload: Tensor) -> Tensor:
        ctx.handle = handle
        return handle._leave(payload, returning=False)

    @staticmethod
    def backward(ctx: Any, ticket: Tensor) -> tuple[Tensor | None, ...]:
        handle, ctx.handle = ctx.handle, None
        return None, *handle._arrive()


class _Wait(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, handle: AsyncHandle, ticket: Tensor) -> tuple[Tensor, ...]:
        ctx.handle = handle
        return handle._arrive()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[None, Tensor]:
        handle, ctx.handle = ctx.handle, None
        return None, handle._leave(grads, returning=True)


class TokenDispatcher:
    def __init__(self, job: Job, mesh: Mesh) -> None:
        moe = job.run.moe
        overlaps = job.shape.farskip_layers > 0 and mesh.ep.size > 1
        self.ep_group = EpGroup(mesh.ep, job.node_ranks, mesh.device, moe.rail)
        self.comm_stream = CommStream(mesh.device, overlaps)
        if not overlaps:  # Sorting and copying rows is then the rank's own work, which it would do with no network too.
            self.ep_group.blocked = self.comm_stream.exposed.running
        self.dispatch: str = "plain" if moe.dispatch == "auto" else moe.dispatch
        """Under `auto`, until `train.auto_dispatch` has chosen."""
        self.routed: list[tuple[ExpertSlots, Tensor]] | None = None
        """Each call's slots and choices, while somebody wants to know."""


class DispatchState:
    """One micro-batch's way to a layer's experts and back."""

    route: Route
    """Known once the tokens have arrived: it is planned on the way, so that its small exchanges are hidden too."""

    def __init__(self, token_dispatcher: TokenDispatcher, slots: ExpertSlots, chosen: Tensor) -> None:
        self._token_dispatcher, self._slots, self._chosen = token_dispatcher, slots, chosen
        if token_dispatcher.routed is not None:
            token_dispatcher.routed.append((slots, chosen))

    def dispatch(self) -> AsyncHandle:
        return AsyncHandle(
            self._token_dispatcher.comm_stream, self._plan_and_go, lambda payload: self.route.back(payload)
        )

    def combine(self) -> AsyncHandle:
        return AsyncHandle(self._token_dispatcher.comm_stream, self.route.back, self.route.out)

    @torch.no_grad()
    def _plan_and_go(self, payload: Payload) -> Payload:
        ep_group = self._token_dispatcher.ep_group
        self.route = DISPATCHERS[self._token_dispatcher.dispatch](
            ep_group, self._slots, self._chosen, payload[0][0].nbytes
        )
        arrived = self.route.out(payload)
        ep_group.traffic.tokens += len(self._chosen)
        if ep_group.traffic.loads is not None:
            ep_group.traffic.loads.append(len(arrived[0]))
        return arrived
