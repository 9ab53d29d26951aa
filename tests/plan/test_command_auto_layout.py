"""`layout: auto`, and the warning before a run that will not fit."""

import json
from dataclasses import replace
from types import SimpleNamespace

import pytest
from support.command import TINY_MODEL, events, write_tiny_run
from support.warm import phalanx, running

from phalanx.events.log import EventLog
from phalanx.plan.cluster.hardware import Link, write_hardware
from phalanx.plan.cluster.this_machine import guess_hardware
from phalanx.plan.search.auto_layout import settle_job
from phalanx.spec.config.load import load_run

CPU = guess_hardware("cpu", None, None, None)


def test_a_run_takes_the_first_plan_and_keeps_it_when_the_planner_changes_its_mind(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    local = tmp_path / "phalanx" / "local-hardware.yaml"
    words = [write_tiny_run(tmp_path), "layout=auto", "cluster.ranks_per_node=2"]

    def measured(**rates):
        write_hardware(replace(CPU, **rates), local)
        best = json.loads(phalanx("plan", *words, "--json").stdout)["plans"][0]
        return best["layout"], best["micro_batch"]

    first = measured(node_link=Link(bandwidth=1e3, latency=0))
    phalanx("train", *words, "train.steps=2")
    assert measured(node_link=Link(bandwidth=1e15, latency=0), fp32_flops=1e6) != first
    assert "keeps" in phalanx("train", *words, "train.steps=4").stdout
    starts = events(tmp_path / "run", "start")
    assert [(start["step"], start["layout"], start["micro_batch"]) for start in starts] == [(0, *first), (2, *first)]


@pytest.fixture
def settle(tmp_path):
    """Settles `layout: auto` after earlier starts, each a layout and whether it took a step."""
    run_file = write_tiny_run(tmp_path)
    (tmp_path / "run").mkdir()

    def settled(ranks, starts, *overrides):
        log = EventLog(tmp_path / "run")
        for layout, stepped in starts:
            log.write("start", step=0, layout=layout, micro_batch=1)
            log.write("step" if stepped else "incident", step=1)
        log.close()
        return settle_job(load_run(run_file, ["layout=auto", *overrides]), ranks, ranks, CPU)

    return settled


def test_the_layout_that_is_kept_is_the_last_to_have_run_on_as_many_ranks(settle):
    worked = {"dp": 2, "tp": 2, "recompute": "full"}
    job = settle(4, [({"dp": 4}, True), (worked, True), ({"dp": 2}, True), ({"dp": 1, "cp": 4}, False)])
    assert vars(job.layout).items() >= worked.items() and job.micro_batch == 1


def test_on_other_ranks_exact_numerics_change_only_the_data_axis(settle):
    job = settle(6, [({"dp": 1, "tp": 2, "recompute": "full"}, True)], "train.numerics=exact")
    assert (job.layout.dp, job.layout.tp, job.layout.recompute, job.micro_batch) == (3, 2, "full", 1)
    assert not any("bits will differ" in notice for notice in job.notices)
    assert "bits will differ" in settle(3, [], "train.numerics=exact").notices[0]


def test_only_a_run_that_will_not_fit_is_warned(tmp_path, monkeypatch):
    run_file = write_tiny_run(tmp_path)
    assert not settle_job(load_run(run_file), None, None, CPU).notices
    # One embedding of 4 TiB, which no machine starts to fill.
    (tmp_path / "model.json").write_text(json.dumps(TINY_MODEL | {"vocab_size": 2**24, "hidden_size": 2**16}))
    # On a real disk its checkpoints would be refused first.
    monkeypatch.setattr("shutil.disk_usage", lambda path: SimpleNamespace(total=2**60, free=2**60))
    with running("train", run_file) as job:
        job.wait_until(lambda: "predicted not to fit" in job.output())
    assert not events(tmp_path / "run", "start")
