import multiprocessing
import os
import signal

import pytest

from phalanx.health.flight_recorder import CollectiveCall
from phalanx.health.timeouts import COMPILING_SECONDS
from phalanx.runtime.process.flight_recorder import CALLS, FINISHED, LATEST_CALLS, NAMES, WAITING, FlightRecorder
from phalanx.runtime.process.host_memory import anonymous_memory

WORLD, PAIR, SUM = ("world", 0, 4, 1), ("pair", 1, 4, 2), ("all_reduce", "float32")


@pytest.fixture
def ends():
    """The rank's and the agent's."""
    fd = anonymous_memory("test")
    yield FlightRecorder(fd), FlightRecorder(fd)
    os.close(fd)


def test_a_frozen_process_can_be_read(ends):
    rank, agent = ends

    def freeze():
        rank.enter("training", 20)
        rank.mark(rank.issue(WORLD, SUM, "norm", 8), FINISHED)
        rank.mark(rank.issue(PAIR, ("all_to_all", "int64"), "experts", -1), WAITING)
        rank.note_alive("a long stack that is replaced")
        rank.note_alive("in naïve.py")
        os.kill(os.getpid(), signal.SIGSTOP)

    (process := multiprocessing.get_context("fork").Process(target=freeze)).start()
    try:
        assert os.WIFSTOPPED(os.waitpid(process.pid, os.WUNTRACED)[1])
        flight = agent.read(3, frozen=True)
    finally:
        process.kill()
        process.join()
    assert (flight.phase, flight.stack, flight.issued) == ("training", "in naïve.py", {"world": 1, "pair": 1})
    assert flight.blocked_in == [CollectiveCall("pair", (1, 4, 2), 1, "all_to_all", "int64", "experts", True)]
    assert (agent.alive_count, agent.timeout) == (2, 20)


def test_the_ring_wraps_and_keeps_the_latest_calls_and_those_waited_for(ends):
    rank, agent = ends
    overwritten = rank.issue(PAIR, SUM, "old", 1)
    for number in range(1, 2 * CALLS + 1):
        rank.mark(rank.issue(WORLD, SUM, "norm", number), WAITING if number == CALLS + 100 else FINISHED)
    rank.mark(overwritten, WAITING)
    flight = agent.read(0, frozen=False)
    latest = range(2 * CALLS - LATEST_CALLS + 1, 2 * CALLS + 1)
    assert [call.number for call in flight.calls] == [CALLS + 100, *latest]
    assert [call.payload for call in flight.calls if call.waiting] == [f"{CALLS + 100} x float32"]


def test_too_many_names_or_too_long_a_stack_spoil_nothing_else(ends):
    rank, agent = ends
    for site in range(NAMES + 10):
        rank.issue(WORLD, SUM, f"site {site}", 1)
    rank.issue(WORLD, SUM, "site 0", 1)
    rank.note_alive("é" * 100_000 + "innermost")
    flight = agent.read(0, frozen=False)
    assert flight.issued == {"world": NAMES + 11}
    assert (flight.calls[-1].site, flight.calls[-1].number) == ("site 0", NAMES + 11)
    assert flight.stack.endswith("innermost")


def test_saving_and_compiling_are_allowed_longer_only_while_they_last(ends):
    rank, agent = ends
    rank.enter("training", 15)
    moves = agent.progress_count
    with rank.during("saving", 900):
        assert (agent.read(0, False).phase, agent.timeout) == ("saving", 900)
    rank.set_compiling(True)
    assert (agent.read(0, False).phase, agent.timeout) == ("compiling", COMPILING_SECONDS)
    rank.set_compiling(False)
    assert (agent.read(0, False).phase, agent.timeout) == ("training", 15)
    assert agent.progress_count == moves + 4
