"""Scans in real children of a fork server."""

import os
import time
from signal import SIGKILL, SIGSEGV, SIGUSR2

import psutil
import pytest

from phalanx.runtime.agent.scans import SPARE_SECONDS, DeviceScanner, ScanSpec
from phalanx.runtime.process.fork_server import ForkServer
from phalanx.runtime.protocol import Failure

SCAN = "phalanx.tools.doctor.scan"


def hang(device_type, index):
    time.sleep(1000)


def fail(device_type, index):
    raise RuntimeError("the device fell off the bus")


def crash(device_type, index):
    os.kill(os.getpid(), SIGUSR2)


def be_killed(device_type, index):
    os.kill(os.getpid(), SIGKILL)


@pytest.fixture(scope="module")
def server():
    with ForkServer() as server:
        for module in (SCAN, __name__):
            server.preload(module)
        until(lambda: server.collect_all() or server.warm)
        yield server


def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def admitted(server, entry, devices=1):
    scanner = DeviceScanner(ScanSpec(entry, "cpu", devices, 30))
    until(lambda: scanner.poll(server, False, 0) or scanner.admitted)
    return scanner


def test_sound_devices_agree_and_are_scanned_again_only_for_a_reason(server):
    scanner = admitted(server, f"{SCAN}:scan", devices=3)
    first = scanner.result
    assert first.digest.isalnum() and first.flops > 0 and not (first.faults or first.trouble)

    def starts(standing_by, now):
        before = len(server.exit_codes)
        scanner.poll(server, standing_by, now)
        until(lambda: scanner.poll(server, False, now) or not (scanner._workers or scanner.in_doubt))
        return len(server.exit_codes) > before

    assert not starts(True, SPARE_SECONDS - 1) and not starts(False, SPARE_SECONDS) and starts(True, SPARE_SECONDS)
    for number, rescans in [(SIGKILL, False), (SIGKILL, False), (SIGSEGV, False), (SIGSEGV, True)]:
        scanner.note_failures([Failure(0, "Rank 0 was killed.", "death", number)], 700)
        assert starts(False, 700) == rescans
    assert (scanner.result.make, scanner.result.digest) == (first.make, first.digest)


def test_a_scan_that_raises_or_hangs_is_survived(server):
    assert "fell off the bus" in admitted(server, f"{__name__}:fail").result.trouble
    scanner = DeviceScanner(ScanSpec(f"{__name__}:hang", "cpu", 1, 30))
    for now in (0, 29, 31):
        assert not scanner.admitted
        scanner.poll(server, False, now)
    assert scanner.admitted and scanner.result.hung and "hung" in scanner.result.trouble
    until(lambda: not psutil.pid_exists(list(server.exit_codes)[-1]))


def test_a_scan_that_dies_counts_against_the_device_unless_it_was_killed(server):
    assert admitted(server, f"{__name__}:crash").result.trouble == "on device 0 was killed by SIGUSR2."
    assert admitted(server, f"{__name__}:be_killed").result is None


def test_a_request_to_scan_after_a_hang_is_carried_out_once(server):
    scanner = admitted(server, f"{SCAN}:scan")
    scanner.note_hang(0)
    assert not scanner.in_doubt
    before = len(server.exit_codes)
    for _ in range(2):
        scanner.note_hang(4)
        until(lambda: scanner.poll(server, False, 1) or not scanner.in_doubt)
    assert len(server.exit_codes) == before + 1
