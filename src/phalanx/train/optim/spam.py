"""Implements SPAM (Huang et al., arXiv 2501.06842): Adam that clips single elements, and forgets its moments on a fixed
clock.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from phalanx.distributed.mesh import Mesh
from phalanx.distributed.shards import ParameterShard
from phalanx.spec.config.run import SpamSettings
from phalanx.spec.job import Job
from phalanx.train.optim.optimizer import Optimizer, chunks_of, on_weights_device


class Rates(NamedTuple):
    """The scalars of one update. As tensors, they can follow a count that only the device knows."""

    threshold: Tensor
    first_kept: Tensor
    first_added: Tensor
    second_kept: Tensor
    second_added: Tensor
    step_size: Tensor
    lr: Tensor


NO_CHANGE = {
    "threshold": math.inf,
    "first_kept": 1.0,
    "first_added": 0.0,
    "second_kept": 1.0,
    "second_added": 0.0,
    "step_size": 0.0,
    "lr": 0.0,
}
"""These are the rates of a step that is skipped."""


def rates_at(step: Tensor, lr: float, betas: tuple[float, float], settings: SpamSettings) -> Rates:
    """Returns the coefficients of one update.

    `step` is an fp64 scalar, counted from 1. As published, a reset does not restart the bias correction.
    """
    beta1, beta2 = betas
    phase, one = step % settings.period, torch.ones_like(step)
    kept = torch.where(phase == 0, 0, one)
    ramp = 1 - 0.99 * (1 + torch.cos(math.pi * phase / (settings.warmup_steps + 1))) / 2
    ramp = torch.where((step < settings.period) | (phase >= settings.warmup_steps), one, ramp)
    threshold = torch.where(phase >= max(settings.grace_steps, 1), one * settings.threshold, math.inf)
    step_size = lr * ramp * (1 - beta2**step).sqrt() / (1 - beta1**step)
    return Rates(
        threshold=threshold,
        first_kept=beta1 * kept,
        first_added=(1 - beta1) * one,
        second_kept=beta2 * kept,
        second_added=(1 - beta2) * one,
        step_size=step_size,
        lr=lr * one,
    )


def update(weight: Tensor, grad: Tensor, first: Tensor, second: Tensor, rates: Rates, eps: float, decay: float) -> None:
    """Updates in place. No operation fuses two roundings, so an element's bits do not depend on where a shard ends."""
    # Unlike the authors' code, this spares an element with no history, which would be frozen until the next reset.
    limit = (second * rates.threshold).sqrt_().masked_fill_(second == 0, math.inf)
    grad = grad.minimum(limit)
    torch.maximum(grad, limit.neg_(), out=grad)
    first.mul_(rates.first_kept).add_(torch.mul(grad, rates.first_added, out=limit))
    second.mul_(rates.second_kept).add_(grad.square_().mul_(rates.second_added))
    weight.sub_(torch.div(first, torch.sqrt(second, out=limit).add_(eps), out=limit).mul_(rates.step_size))
    if decay:
        weight.mul_(1 - rates.lr * decay)


class Spam(Optimizer):
    """The engine's SPAM. `updates` stays the age of the moments, so a resumed run may change to AdamW and back."""

    def __init__(self, job: Job, shards: Sequence[ParameterShard], mesh: Mesh) -> None:
        super().__init__(job, shards, mesh)
        self._forgotten = torch.zeros_like(self.updates)
        """Holds the updates before the last periodic reset."""

    def counters(self) -> dict[str, Tensor]:
        return {"spam/forgotten": self._forgotten}

    def step(self, grads: Sequence[Tensor], norm: Tensor, lr: float) -> None:
        settings, norm = self.settings, norm.to(self.updates.device)
        finite, divisor = norm.isfinite(), self.clip_divisor(norm)
        if norm.is_cpu and not finite:
            return
        step = (self._forgotten + self.updates + 1)[0]
        rates = rates_at(step, lr, settings.betas, settings.spam)
        rates = Rates(**{name: torch.where(finite, rate, NO_CHANGE[name]) for name, rate in rates._asdict().items()})
        dropped = torch.where(finite & (step % settings.spam.period == 0), self.updates, 0)
        self._forgotten += dropped
        self.updates += finite.double() - dropped
        for each in on_weights_device(self.shard_tensors(grads)):
            decay = self.weight_decay(each.weight)
            chunks = chunks_of(each.weight, each.grad, each.state["exp_avg"], each.state["exp_avg_sq"])
            for weight, grad, exp_avg, exp_avg_sq in chunks:
                grad.div_(divisor)
                if not norm.is_cpu:  # A rate of zero would not stop a NaN.
                    grad.masked_fill_(~finite, 0)
                update(weight, grad, exp_avg, exp_avg_sq, rates, settings.eps, decay)
