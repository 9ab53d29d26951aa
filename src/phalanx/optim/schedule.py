"""The learning rate. Decay follows the tokens seen, so a batch ramp or another layout does not bend it."""

import math

from phalanx.spec.run import OptimizerSettings
from phalanx.spec.timeline import Timeline

WSD_DECAY_SHARE = 0.1


def learning_rate(settings: OptimizerSettings, timeline: Timeline, step: int, tokens: int) -> float:
    """The rate for `step`, counted from 1, by the end of which `tokens` have been seen."""
    if step <= settings.warmup_steps:
        return settings.lr * step / settings.warmup_steps
    warm = timeline.tokens_after(settings.warmup_steps)
    progress = min(max(timeline.reached(step, tokens) - warm, 0) / max(timeline.total_tokens - warm, 1), 1.0)
    height = {
        "constant": 1.0,
        "linear": 1 - progress,
        "cosine": (1 + math.cos(math.pi * progress)) / 2,
        "wsd": min((1 - progress) / WSD_DECAY_SHARE, 1.0),
    }[settings.schedule]
    return settings.lr if height == 1 else settings.min_lr + (settings.lr - settings.min_lr) * height
