import subprocess
import sys

import pytest
from support.command import assert_all_end

from phalanx.errors import InputError, RunError
from phalanx.runtime.process.devices import query_devices
from phalanx.runtime.process.fork_server import ForkServer
from phalanx.runtime.process.launch import RanksHung, launch
from phalanx.runtime.process.threads import choose_threads


def test_one_server_serves_launches_of_any_size():
    reports = []
    with ForkServer() as server:
        values = launch(16, "support.entries:add_up", 2, server=server, report=lambda *a, **k: reports.append((a, k)))
        assert values == [(rank, 240.0, 1) for rank in range(16)]
        assert reports == [(("step",), {"loss": 240.0})]
        assert launch(2, "support.entries:add_up", 5, threads=2, server=server) == [(0, 5.0, 2), (1, 5.0, 2)]
        assert launch(1, "phalanx.runtime.process.devices:query_devices", "auto", server=server) == [
            query_devices("auto")
        ]
        with pytest.raises(RunError, match="No module named 'absent'"):
            launch(2, "absent:entry", server=server)


@pytest.mark.parametrize(
    ("how", "error", "message"),
    [
        ("late", RunError, r"(?s)^Rank 1 failed:\nTraceback.*ValueError: its own words$"),
        ("input", InputError, r"^its own words$"),
        ("run", RunError, r"^its own words$"),
        ("signal", RunError, r"^Rank 1 \(pid \d+\) was killed by SIGKILL"),
        ("exit", RunError, r"^Rank 1 \(pid \d+\) exited with status 0"),
    ],
)
def test_a_failure_is_blamed_on_its_own_rank_and_leaves_no_process(how, error, message):
    events = []
    with pytest.raises(error, match=message) as raised:
        launch(3, "support.entries:fail", how, report=lambda event, **fields: events.append(fields))
    *started, incident = events
    assert (incident["cause"], incident["rank"], incident["evidence"]) == ("crash", 1, str(raised.value))
    assert len(started) == 3
    assert_all_end([pid for event in started for pid in event["pids"]])


def test_a_hang_says_where_each_rank_is_and_blames_the_one_that_waits_for_nobody():
    with pytest.raises(RanksHung) as raised:
        launch(3, "support.entries:hang", 2, detect_hangs=True)
    positions, diagnosis, *stack = str(raised.value).splitlines()
    assert positions.startswith("no progress for 2 s: rank 0, 2 in all_reduce, from hang in support/entries.py:")
    assert "entries.py" in positions.partition("; rank 1 at ")[2]
    assert diagnosis.startswith("Rank 1 is stuck while testing") and "entries.py" in stack[-1] + stack[-2]


def test_threads_follow_the_run_file_then_the_environment_then_the_ranks(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "5")
    assert (choose_threads(3, "cpu", 2), choose_threads("auto", "cpu", 2)) == (3, 5)
    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: set(range(32)))
    assert [choose_threads("auto", *node) for node in [("cpu", 2), ("cpu", 1), ("cuda", 8)]] == [1, 32, 4]


def test_the_launcher_never_imports_pytorch():
    code = "import sys, phalanx.cli.main, phalanx.train.launch.launcher; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], timeout=60).returncode == 0
