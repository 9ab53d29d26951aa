"""How far an accelerator has got through the work that its host has queued.

The host runs ahead of its device, so a rank whose device is stuck in a kernel still appears to begin the calls that
follow. Events before and after each collective, and each wait for one, tell the two apart.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from phalanx.fleet.recorder import FINISHED, Recorder


class _Queued(NamedTuple):
    event: Any
    tickets: Sequence[int]
    ends_a_wait: bool


class DeviceProgress:
    """The rank's threads record the events, and the pulse thread polls them. Nothing here waits for the device."""

    def __init__(self, recorder: Recorder, module: Any) -> None:
        """`module` is the device's, such as `torch.cuda`."""
        self._recorder, self._module = recorder, module
        self._queued: deque[_Queued] = deque()
        """In the host's order, over all streams. A stream can only be held up by what was queued before."""
        self._streams = {module.current_stream()}
        self._host_in_a_call = False

    @contextmanager
    def entering(self, tickets: Sequence[int]) -> Iterator[None]:
        """Surrounds the launch of these calls, or the wait for them."""
        self._record(tickets, ends_a_wait=False)
        self._host_in_a_call = True
        try:
            yield
        finally:
            self._host_in_a_call = False

    def waited_for(self, tickets: Sequence[int]) -> None:
        """A wait only orders the stream, so the calls end when the device gets this far."""
        self._record(tickets, ends_a_wait=True)

    def poll(self) -> None:
        """Notes what has finished, and whether the device is busy with work that needs no other rank."""
        while self._queued and self._queued[0].event.query():
            _, tickets, ends_a_wait = self._queued.popleft()
            self._recorder.note_move()
            for ticket in tickets if ends_a_wait else ():
                self._recorder.mark(ticket, FINISHED)
        if self._queued:
            _, tickets, ends_a_wait = self._queued[0]
            self._recorder.note_device(computing=not ends_a_wait, next_ticket=next(iter(tickets), None))
        else:
            # A host that waits for its device, as for a tensor's value, queues no call behind the kernel.
            busy = not self._host_in_a_call and not all(stream.query() for stream in list(self._streams))
            self._recorder.note_device(computing=busy, next_ticket=None)

    def _record(self, tickets: Sequence[int], ends_a_wait: bool) -> None:
        stream, event = self._module.current_stream(), self._module.Event()
        event.record(stream)
        self._streams.add(stream)
        self._queued.append(_Queued(event, tickets, ends_a_wait))
