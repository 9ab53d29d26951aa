"""Runs the real `phalanx train` on a tiny model, for comparing a run on the emulated device with one on a CPU."""

from dataclasses import dataclass

import numpy as np
from support.drill import Drill

from phalanx.events.reader import read_events

# The run file leaves every guard at its default. These bring the rarer work into so few steps.
SHORT_RUN = (
    *("train.steps=4", "train.global_batch=8", "train.micro_batch=2", "data.validation=0.1"),
    *("train.eval_samples=8", "guard.audit_every=3", "checkpoint.every=100", "layout.dp=1"),
)


@dataclass
class Run:
    records: list

    def of(self, event):
        """Returns the events of one kind, without stragglers. A busy machine can make real stragglers, which no test
        here is about.
        """
        return [each for each in self.records if each["event"] == event and each.get("cause") != "straggler"]

    @property
    def losses(self):
        """Returns the loss of each step as it was last computed, and then of the validation set."""
        by_step = {record["step"]: record["loss"] for record in self.of("step")}
        return [*by_step.values(), self.of("eval")[-1]["loss"]]


def train(folder, *overrides, model=None, plan=()):
    """Trains a short run, and returns its events. `plan` injects faults, as in `support.drill`."""
    with Drill(folder, *SHORT_RUN, *overrides, model=model, plan=plan) as drill:
        drill.start()
        return Run(list(read_events(drill.finish().run_dir)))


def assert_same_losses(run, expected, tolerance=1e-5):
    assert run.of("start")[-1]["device"].startswith("cuda") and expected.of("start")[-1]["device"] == "cpu"
    assert np.isfinite(run.losses).all()
    np.testing.assert_allclose(run.losses, expected.losses, rtol=tolerance)
