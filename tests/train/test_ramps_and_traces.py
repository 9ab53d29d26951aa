import json
import threading

import pytest
import torch
from support.training import train

from phalanx.events.profile_request import ProfileRequest
from phalanx.runtime.process.rank import RankContext
from phalanx.train.hooks.power_smoothing import PowerSmoother

SHORT = ("train.steps=6", "checkpoint.every=2", "guard.stragglers=true")
RAMP = ("power.device_watts=100", "power.idle_watts=40", "power.max_ramp=200")


def test_filler_and_a_trace_leave_the_bits_alone(tmp_path, monkeypatch):
    plain = train(tmp_path / "plain", *SHORT)
    run_dir = tmp_path / "busy" / "run"
    run_dir.mkdir(parents=True)
    ProfileRequest(steps=2, ranks=[1]).post(run_dir)
    (run_dir / "profiles" / "torn.request").write_text('{"steps": ')
    multiply, work = torch.mm, PowerSmoother._work

    def noted_work(self, level):
        threading.current_thread().mark = tmp_path / f"filled-{self._rank_context.rank}"
        work(self, level)

    def noted_multiply(*arguments, **options):
        if mark := getattr(threading.current_thread(), "mark", None):
            mark.touch()
        return multiply(*arguments, **options)

    monkeypatch.setattr(PowerSmoother, "_work", noted_work)
    monkeypatch.setattr(torch, "mm", noted_multiply)
    busy = train(tmp_path / "busy", *SHORT, *RAMP)

    assert busy.same_bits(plain) and not busy.of("incident") and not busy.of("notice") and not plain.of("ramp")
    assert [(each["direction"], each["swing_watts"]) for each in busy.of("ramp")] == [("up", 120), ("down", 120)]
    assert len(list(tmp_path.glob("filled-*"))) == 2
    (traced,) = busy.of("profile")
    path = run_dir / "profiles" / "step-2" / "rank-1.json"
    assert (traced["first_step"], traced["steps"], traced["paths"], traced["errors"]) == (2, 2, [str(path)], [])
    assert "aten::mm" in {each.get("name") for each in json.loads(path.read_text())["traceEvents"]}


def test_a_signal_outranks_the_limit_and_the_log_says_so(tmp_path, monkeypatch):
    make = RankContext.__init__
    monkeypatch.setattr(
        RankContext, "__init__", lambda self, **at: make(self, **at, stop_requested=lambda: at["rank"] == 1)
    )
    stopped = train(tmp_path, *RAMP, "power.max_ramp=0.001", "power.stop_seconds=0.2")
    cut_short, steep = (each["text"] for each in stopped.of("notice"))
    assert "cut the ramp short" in cut_short and "power.stop_seconds allows 0.2 s" in steep
    assert not stopped.error and not stopped.of("step") and not stopped.of("checkpoint")


def test_a_trace_that_cannot_be_written_costs_only_itself(tmp_path):
    (tmp_path / "run").mkdir()
    ProfileRequest(steps=9, ranks=[0]).post(tmp_path / "run")
    (tmp_path / "run" / "profiles" / "step-2").touch()
    trained = train(tmp_path, "train.steps=3", "layout.dp=1")
    (traced,) = trained.of("profile")
    assert not trained.error and traced["steps"] == 2 and not traced["paths"]
    assert "could not write" in traced["errors"][0]


def test_a_limit_without_watts_is_refused(tmp_path):
    with pytest.raises(AssertionError, match=r"InputError: .*Set power\.device_watts"):
        train(tmp_path, "power.max_ramp=10", "layout.dp=1")
