"""Snapshot traffic leaves room for heartbeats. A loaded machine only slows a sender, which breaks no bound here."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.snapshot_traffic import measure

from phalanx.runtime.rendezvous.pacing import (
    BURST_SECONDS,
    LARGEST_BURST_BYTES,
    SMALLEST_BURST_BYTES,
    BurstSize,
    DutyCycle,
)


def send_bursts(size, rate, latency, count=12):
    """Over a modelled link. Returns how long each burst took up the link."""
    seconds = []
    for _ in range(count):
        seconds.append(size.bytes / rate)
        size.learn(size.bytes, latency + seconds[-1], seconds[-1])
    return seconds


@pytest.mark.parametrize("latency", [1e-4, 0.2])
@pytest.mark.parametrize("rate", [1e4, 1e6, 1e8, 1e10])
def test_bursts_fit_a_link_of_any_speed_and_length(rate, latency):
    seconds = send_bursts(BurstSize(), rate, latency)
    fitting = min(max(BURST_SECONDS, SMALLEST_BURST_BYTES / rate), LARGEST_BURST_BYTES / rate)
    assert max(seconds) == pytest.approx(fitting, rel=0.01)
    assert seconds[-1] == pytest.approx(fitting, rel=0.01)


def test_bursts_follow_a_link_that_slows_down_but_not_a_queue_that_others_fill():
    size = BurstSize()
    send_bursts(size, 1e8, 1e-4)
    assert send_bursts(size, 1e8, 0.5)[-1] == pytest.approx(BURST_SECONDS, rel=0.01)
    assert send_bursts(size, 1e6, 1e-4)[1] == pytest.approx(BURST_SECONDS, rel=0.01)


def test_a_receiver_that_reads_late_does_not_make_bursts_grow():
    size = BurstSize()
    send_bursts(size, 1e7, 1e-4)
    for _ in range(10):
        size.learn(size.bytes, 1e-4 + size.bytes / 1e7, 0.0)  # All of it lay in its buffer by then.
    assert size.bytes / 1e7 == pytest.approx(BURST_SECONDS, rel=0.01)


def test_connections_send_together_and_pause_together():
    duty_cycle, spans = DutyCycle(1 / 3), []

    def send():
        for _ in range(10):
            with duty_cycle.burst():
                began = time.monotonic()
                time.sleep(0.004)
                spans.append((began, time.monotonic()))

    threads = [threading.Thread(target=send) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    with duty_cycle.burst():
        elapsed = time.monotonic() - min(spans)[0]
    busy = reached = 0.0
    for began, ended in sorted(spans):
        busy, reached = busy + max(0.0, ended - max(began, reached)), max(reached, ended)
    assert len(spans) == 40
    assert busy / elapsed <= 1 / 3


def test_a_burst_that_fails_does_not_hold_up_the_next():
    duty_cycle = DutyCycle(1 / 3)

    def fail():
        with duty_cycle.burst():
            time.sleep(2 * BURST_SECONDS)
            raise ConnectionResetError

    with ThreadPoolExecutor(1) as pool:
        for _ in range(2):
            assert isinstance(pool.submit(fail).exception(timeout=20), ConnectionResetError)


def test_on_a_shaped_link_copies_take_a_share_and_no_traffic_fills_the_queue():
    """The queue holds 4 MB, which is 0.8 s of this link. Unpaced, these transfers fill half of it or more."""
    if not (measured := measure(megabits=40, megabytes=0.8)):
        pytest.skip("needs iproute2 and the privilege to make network namespaces")
    # The shaper lets 68 kB through at once after each pause, which adds to the third.
    assert measured["copy"]["link_share"] < 0.6
    assert measured["copy"]["most_queued"] < 1.5e6
    assert measured["fetch"]["most_queued"] < 1.5e6
