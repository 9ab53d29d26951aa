"""Implements learning-rate schedules: warm-up, cosine, linear or WSD decay, and annealing.

Decay follows the tokens seen, so a batch ramp or another layout does not bend it.
"""

import math

from phalanx.checkpoint.metadata import Curve
from phalanx.spec.config.run import OptimizerSettings
from phalanx.spec.job import Job
from phalanx.spec.timeline import Timeline

WSD_DECAY_SHARE = 0.1
MIN_REWARM_STEPS = 10


class Schedule:
    """One run's rate at every step, across resumes that change its batch or its length."""

    def __init__(self, job: Job, curve: Curve) -> None:
        self._settings, self._curve, self._anneal_keep = job.run.optimizer, curve, job.run.checkpoint.anneal_keep
        self._timeline = Timeline(job.run.train.model_copy(update={"global_batch": curve.global_batch}), curve.seq_len)

    def rate(self, step: int, tokens: int) -> float:
        rate, curve = learning_rate(self._settings, self._timeline, step, tokens), self._curve
        if curve.rewarm_step is None:
            return rate
        share = (step - curve.rewarm_step) / max(self._settings.warmup_steps, MIN_REWARM_STEPS)
        return rate if share >= 1 else min(rate, curve.rewarm_rate + (rate - curve.rewarm_rate) * share)

    def ends_anneal_part(self, step_before: int, tokens_before: int, tokens: int) -> bool:
        """Returns whether the next step completes one of the equal parts of the anneal, each of which ends in a
        checkpoint.
        """
        return self._anneal_parts_done(step_before + 1, tokens) > self._anneal_parts_done(step_before, tokens_before)

    def _anneal_parts_done(self, step: int, tokens: int) -> int:
        return math.floor(self._anneal_keep * _annealed(self._settings, self._timeline, step, tokens) + 1e-9)


def learning_rate(settings: OptimizerSettings, timeline: Timeline, step: int, tokens: int) -> float:
    """Returns the rate for `step`, counted from 1, by the end of which `tokens` have been seen."""
    annealed = _annealed(settings, timeline, step, tokens)
    steps = timeline.steps_reached(step, tokens)
    if steps <= settings.warmup_steps:
        return settings.lr * steps / settings.warmup_steps * (1 - annealed)
    warm = timeline.tokens_after(settings.warmup_steps)
    reached = min(timeline.reached(step, tokens), timeline.total_tokens * (1 - settings.anneal))
    progress = min(max(reached - warm, 0) / max(timeline.total_tokens - warm, 1), 1.0)
    height = {
        "constant": 1.0,
        "linear": 1 - progress,
        "cosine": (1 + math.cos(math.pi * progress)) / 2,
        "wsd": min((1 - progress) / WSD_DECAY_SHARE, 1.0),
    }[settings.schedule]
    rate = settings.lr if height == 1 else settings.min_lr + (settings.lr - settings.min_lr) * height
    return rate * (1 - annealed)


def _annealed(settings: OptimizerSettings, timeline: Timeline, step: int, tokens: int) -> float:
    """Returns how much of the anneal is over, from 0 to 1."""
    if not settings.anneal:
        return 0.0
    left = 1 - timeline.reached(step, tokens) / timeline.total_tokens
    return min(max(1 - left / settings.anneal, 0.0), 1.0)
