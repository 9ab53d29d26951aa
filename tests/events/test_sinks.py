import json
import signal
import sys
import threading
from unittest.mock import MagicMock

import psutil
import pytest
from support.command import assert_all_end, events, phalanx, refusal, running, write_tiny_run

from phalanx.errors import InputError
from phalanx.events import sinks
from phalanx.events.log import EventLog, fence_previous_writer
from phalanx.events.sink_process import follow


def write_steps(run_dir, event, after, last, loss):
    log = EventLog(run_dir)
    log.write(event, step=after, settings={"seed": 7})
    for step in range(after + 1, last + 1):
        log.write("step", step=step, loss=loss)
    log.close()


def losses_in_tensorboard(run_dir):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    found = reader.EventAccumulator(str(run_dir / "tensorboard"), {"scalars": 0}).Reload()
    return [(each.step, each.value) for each in found.Scalars("train/loss")]


def test_tensorboard_shows_each_surviving_step_once(tmp_path):
    pytest.importorskip("tensorboard")
    dismissed, note = threading.Event(), tmp_path / ".tensorboard.sent"
    dismissed.set()
    write_steps(tmp_path, "start", 0, 5, 1.0)
    write_steps(tmp_path, "rollback", 2, 6, 2.0)
    follow("tensorboard", tmp_path, "True", dismissed)
    noted = note.read_text()
    fence_previous_writer(tmp_path)
    write_steps(tmp_path, "start", 3, 4, 3.0)
    follow("tensorboard", tmp_path, "True", dismissed)
    expected = [(1, 1.0), (2, 1.0), (3, 2.0), (4, 3.0)]
    assert losses_in_tensorboard(tmp_path) == expected
    note.write_text(noted)  # As if that sink had died before it noted how far it came.
    follow("tensorboard", tmp_path, "True", dismissed)
    assert losses_in_tensorboard(tmp_path) == expected


def test_wandb_gets_one_run_across_writers(tmp_path, monkeypatch):
    protos = pytest.importorskip("wandb.proto.wandb_internal_pb2")
    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    for name in ("CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path / "home"))
    monkeypatch.setattr(sinks, "LAST_SECONDS", 120)
    for after in (0, 2):
        write_steps(tmp_path, "start", after, after + 2, 1.5)
        feeds = sinks.Sinks(pytest.fail)
        feeds.start({"wandb": "team/trial"}, tmp_path)
        [(_, process)] = feeds._processes
        while process.poll() is None and (tmp_path / "events.jsonl").stat().st_size != sent(tmp_path / ".wandb.sent"):
            threading.Event().wait(0.05)
        feeds.close()

    records = [protos.Record.FromString(each) for path in sorted(tmp_path.rglob("*.wandb")) for each in frames(path)]
    assert len({(each.run.run_id, each.run.entity, each.run.project) for each in records if each.HasField("run")}) == 1
    rows = [{item.key or item.nested_key[0]: json.loads(item.value_json) for item in r.history.item} for r in records]
    assert [(row["step"], row["train/loss"]) for row in rows if "train/loss" in row] == [(n, 1.5) for n in (1, 2, 3, 4)]


@pytest.mark.parametrize(
    ("release", "offline", "second"),
    [("0.31.3", True, [1, 2, 3, 4]), ("0.31.3", False, [3, 4]), ("0.32.0", True, [3, 4])],
)
def test_a_wandb_that_cannot_resume_gets_every_step_again(tmp_path, monkeypatch, release, offline, second):
    wandb, dismissed = MagicMock(__version__=release), threading.Event()
    run = wandb.init.return_value
    run.offline = offline
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    dismissed.set()
    for after, expected in ((0, [1, 2]), (2, second)):
        run.log.reset_mock()
        write_steps(tmp_path, "start", after, after + 2, 1.5)
        follow("wandb", tmp_path, "trial", dismissed)
        assert [call.args[0]["step"] for call in run.log.call_args_list if "train/loss" in call.args[0]] == expected


def sent(note):
    return int((note.read_text().split() or [0, 0])[1]) if note.exists() else 0


def frames(path):
    """A short file in LevelDB's log format, after W&B's header."""
    data = path.read_bytes()[7:]
    while data:
        end = 7 + int.from_bytes(data[4:6], "little")
        yield data[7:end]
        data = data[end:]


def test_a_sink_that_hangs_or_fails_is_left_behind(tmp_path, monkeypatch, capfd):
    (tmp_path / "wandb.py").write_text("import time\ntime.sleep(1000)")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sinks, "LAST_SECONDS", 1)
    write_steps(tmp_path, "start", 0, 2, 1.0)
    troubles = []
    feeds = sinks.Sinks(troubles.append)
    feeds.start({"wandb": "trial"}, tmp_path)
    [(_, process)] = feeds._processes
    feeds.close()
    assert process.wait(30) == -signal.SIGKILL and "log.wandb did not finish" in troubles.pop()

    monkeypatch.setattr(sinks, "LAST_SECONDS", 120)
    (tmp_path / "tensorboard").touch()
    feeds.start({"tensorboard": "True"}, tmp_path)
    feeds.close()
    assert not troubles and capfd.readouterr().err.count("warning: log.tensorboard failed") == 1


def test_a_missing_package_is_refused_by_name(monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(InputError, match=r"run\.yaml: log\.wandb needs .*phalanx\[wandb\]"):
        sinks.refuse_missing_packages({"wandb": "trial"}, "run.yaml")


def test_a_live_run_feeds_tensorboard_and_gives_a_trace(tmp_path):
    pytest.importorskip("tensorboard")
    run_dir = tmp_path / "run"
    settings = ("train.steps=1e6", "log.tensorboard=true", "checkpoint.every=1e6", "guard.admission=false")
    with running("train", write_tiny_run(tmp_path), *settings) as job:
        job.wait_until(lambda: events(run_dir, "step"))
        paths = phalanx("profile", run_dir, "--steps", 1, "--rank", 1, "--rank", 0).stdout.split()
        family = job.family()
        assert any("phalanx.events.sink_process" in psutil.Process(pid).cmdline() for pid in family)
        job.process.send_signal(signal.SIGTERM)
        job.ends_with(75)
    assert_all_end(family)
    assert len(paths) == 2 and paths == events(run_dir, "profile")[0]["paths"]
    logged = [(each["step"], pytest.approx(each["loss"])) for each in events(run_dir, "step")]
    assert losses_in_tensorboard(run_dir) == logged
    assert "not live, but stopped" in refusal("profile", run_dir)
