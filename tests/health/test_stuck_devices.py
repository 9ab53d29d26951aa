"""The real hook, recorder and diagnosis over a model of a device, whose streams stop at work that never ends."""

import os
from contextlib import contextmanager
from dataclasses import replace
from enum import Enum
from types import SimpleNamespace

import pytest
import torch

from phalanx.distributed.monitoring import flight_recorder
from phalanx.health.hangs import diagnose
from phalanx.runtime.process.flight_recorder import FlightRecorder
from phalanx.runtime.process.host_memory import anonymous_memory


class Stream:
    stopped = False

    def query(self):
        return not self.stopped


class Event:
    def record(self, stream):
        self.fired = not stream.stopped

    def query(self):
        return self.fired


class Rank:
    """It stands for `torch.cuda` too. Its host never blocks, unless a test makes it."""

    Event = Event

    def __init__(self, number, ranks, monkeypatch):
        self.number, self.stream = number, Stream()
        self.group = SimpleNamespace(group_name="world", rank=lambda: number)
        fd = anonymous_memory("test")
        self.recorder = FlightRecorder(fd)
        os.close(fd)
        self.recorder.enter("training", 15)
        monkeypatch.setattr(flight_recorder, "_members", lambda _: list(range(ranks)))
        monkeypatch.setattr(torch, "get_device_module", lambda _: self)
        self.hook = flight_recorder._RecordingHook(self.recorder, torch.device("xpu"))

    def current_stream(self):
        return self.stream

    @contextmanager
    def on_another_stream(self):
        usual, self.stream = self.stream, Stream()
        yield
        self.stream = usual

    def stop(self):
        self.stream.stopped = True

    def all_reduce(self, ends=True):
        self.hook.call(lambda: None if ends else self.stop(), self.group, "all_reduce", ([torch.zeros(8)],))

    def post(self, operation, peer):
        """As a batch of one, which runs on the communicator's own stream."""
        self.hook.begin_batch(lambda: None)
        self.hook.call(lambda: None, self.group, operation, ([torch.zeros(8)], peer))
        return self.hook.end_batch(object, self.group)

    def wait(self, work, ends=True):
        self.hook.wait(lambda: None if ends else self.stop(), work)

    def flight(self):
        self.hook._poll_device()
        return self.recorder.read(self.number, frozen=False)


@pytest.fixture
def start(monkeypatch):
    return lambda count: [Rank(number, count, monkeypatch) for number in range(count)]


def verdict(ranks, ranks_per_node=1):
    found = diagnose([rank.flight() for rank in ranks], ranks_per_node)
    return found.kind, found.rank


@pytest.mark.parametrize("host_runs_ahead", [0, 1, 40])
@pytest.mark.parametrize(("count", "stuck"), [(1, 0), (2, 0), (4, 2)])
def test_a_stuck_device_is_named_however_far_its_host_got(start, count, stuck, host_runs_ahead):
    ranks = start(count)
    for rank in ranks:
        rank.all_reduce()
        if rank.number == stuck:
            rank.stop()
        for _ in range(host_runs_ahead if rank.number == stuck else 3):
            rank.all_reduce(ends=False)
    assert verdict(ranks) == ("device", stuck)
    words = "never reached all_reduce of 8 x float32 (call 2" if host_runs_ahead else "No collective is queued"
    assert words in diagnose([rank.flight() for rank in ranks]).evidence


def test_a_call_that_every_device_reached_is_a_dead_link_and_an_idle_device_is_its_hosts_fault(start):
    ranks = start(3)
    for rank in ranks[:2]:
        rank.all_reduce(ends=False)
        rank.all_reduce(ends=False)
    assert verdict(ranks) == ("stuck", 2)
    ranks[2].all_reduce(ends=False)
    assert verdict(ranks) == ("link", None)


def test_a_stream_that_waits_behind_another_streams_collective_is_a_victim(start):
    victim, stuck = ranks = start(2)
    with victim.on_another_stream():
        victim.all_reduce(ends=False)
    victim.stop()  # It waits for the other stream's event.
    victim.all_reduce()
    with stuck.on_another_stream():
        stuck.stop()
        stuck.all_reduce()
    stuck.all_reduce(ends=False)
    assert verdict(ranks) == ("device", 1)


@pytest.mark.parametrize("stuck", range(3))
def test_in_a_pipeline_receives_that_were_posted_early_excuse_no_device(start, stuck):
    ranks = start(3)
    for rank in ranks:
        number = rank.number
        gradient = rank.post("recv", number + 1) if number < 2 else None
        if number > 0:
            rank.wait(rank.post("recv", number - 1), ends=number <= stuck)
        if number == stuck:
            rank.stop()
        if gradient:
            rank.post("send", number + 1)
            rank.wait(gradient, ends=False)
        if number > 0:
            rank.post("send", number - 1)
    assert verdict(ranks) == ("device", stuck)


def test_a_host_that_blocks_inside_a_collective_does_not_blame_its_device(start):
    (rank,), flights = start(1), []
    rank.hook.call(lambda: rank.stop() or flights.append(rank.flight()), rank.group, "barrier", ())
    assert not flights[0].device_computing


@pytest.mark.parametrize(
    ("stuck", "ranks_per_node", "blamed"), [((2, 3), 2, 2), ((1, 2), 2, None), ((0, 1, 2, 3), 4, None)]
)
def test_several_stuck_devices_blame_a_node_only_if_it_stands_out(start, stuck, ranks_per_node, blamed):
    ranks = start(4)
    for rank in ranks:
        if rank.number in stuck:
            rank.stop()
        rank.all_reduce(ends=False)
    assert verdict(ranks, ranks_per_node) == ("device", blamed)


@pytest.mark.parametrize(
    ("frozen", "suspended", "expected"),
    [
        ((0,), False, ("device", 2)),
        ((0, 3), False, ("device", 2)),
        ((0, 2), False, ("frozen", None)),
        ((2,), False, ("frozen", 2)),
        ((0,), True, ("frozen", 0)),
    ],
)
def test_a_victim_whose_host_froze_in_a_launch_is_not_blamed_for_a_stuck_device(start, frozen, suspended, expected):
    ranks = start(4)
    ranks[2].stop()
    for rank in ranks:
        rank.all_reduce(ends=False)
    flights = [rank.flight() for rank in ranks]
    for number in frozen:  # Its last poll may date from when its device was still at work.
        flights[number] = replace(flights[number], frozen=True, suspended=suspended, device_computing=True)
    found = diagnose(flights)
    assert (found.kind, found.rank) == expected


def test_an_error_that_only_nccls_watchdog_saw_reaches_the_recorder(start, monkeypatch):
    errors = Enum("ErrorType", ["SUCCESS", "COMM_ERROR"])
    backend = SimpleNamespace(get_error=lambda: errors.SUCCESS)
    monkeypatch.setattr(flight_recorder, "nccl_backend", lambda *_: backend)
    (rank,) = start(1)
    rank.all_reduce()
    rank.flight()
    assert not rank.recorder.link_error
    backend.get_error = lambda: errors.COMM_ERROR
    rank.flight()
    assert rank.recorder.link_error
