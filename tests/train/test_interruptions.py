"""The loop with no agent, as under torchrun: what it saves when it cannot go on."""

import time

import pytest
from support.training import train

from phalanx.checkpoint.directory import list_checkpoints
from phalanx.data.stream import SampleStream
from phalanx.runtime.process.rank import RankContext
from phalanx.train.engine import Engine

RUN = ("train.steps=30", "checkpoint.every=1000")


def saved_steps(folder):
    return [checkpoint.step for checkpoint in list_checkpoints(folder / "run")]


def test_a_bug_on_every_rank_leaves_the_step_before_it_on_disk(tmp_path, monkeypatch):
    expected, measure, calls = train(tmp_path / "twin", *RUN), Engine._measure, []

    def fail_in_the_fifth_step(*arguments):
        calls.append(None)
        if len(calls) == 5:
            raise ValueError("the planted bug")
        return measure(*arguments)

    with monkeypatch.context() as patch, pytest.raises(AssertionError, match="the planted bug"):
        patch.setattr(Engine, "_measure", fail_in_the_fifth_step)
        train(tmp_path, *RUN)
    assert saved_steps(tmp_path) == [4] and train(tmp_path, *RUN).same_bits(expected)


def test_a_bug_in_the_middle_of_an_update_saves_nothing(tmp_path, monkeypatch):
    apply = Engine.apply

    def fail_after_the_third_update(self, *arguments):
        apply(self, *arguments)
        if int(self.state.optimizer.updates[0]) == 3:
            raise ValueError("the planted bug")

    monkeypatch.setattr(Engine, "apply", fail_after_the_third_update)
    with pytest.raises(AssertionError, match="the planted bug"):
        train(tmp_path, *RUN)
    assert not saved_steps(tmp_path)


def test_a_divergence_is_saved(tmp_path):
    faults = [{"kind": "bad_gradient", "step": 6, "steps": 20, "factor": 1e39}]
    diverged = train(tmp_path, *RUN, "guard.spikes=skip", faults=faults)
    assert "has diverged" in diverged.error[1] and saved_steps(tmp_path) == [14]


def test_a_stop_does_not_wait_for_a_read_that_blocks(tmp_path, monkeypatch):
    read, make, blocked_at = SampleStream.read, RankContext.__init__, []

    def block_in_the_fourth_step(self, position, rows):
        if position.drawn == 18:
            blocked_at.append(time.monotonic())
            while not saved_steps(tmp_path) and time.monotonic() - blocked_at[0] < 30:
                time.sleep(0.05)
        return read(self, position, rows)

    def stop_requested():
        return bool(blocked_at) and time.monotonic() - blocked_at[0] > 1

    monkeypatch.setattr(SampleStream, "read", block_in_the_fourth_step)
    monkeypatch.setattr(RankContext, "__init__", lambda self, **at: make(self, **at, stop_requested=stop_requested))
    assert not train(tmp_path, *RUN).error and saved_steps(tmp_path) == [3]
