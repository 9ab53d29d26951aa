"""SPAM (Huang et al., arXiv 2501.06842): Adam that clips single elements, and forgets its moments on a fixed clock."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from phalanx.spec.config.run import OptimizerSettings, SpamSettings
from phalanx.train.optim.adamw import AdamW, beside_weights, runs_of


class Rates(NamedTuple):
    """The scalars of one update. As tensors, they can follow a count that only the device knows."""

    threshold: Tensor
    first_kept: Tensor
    first_added: Tensor
    second_kept: Tensor
    second_added: Tensor
    stride: Tensor
    lr: Tensor


STANDSTILL = (math.inf, 1.0, 0.0, 1.0, 0.0, 0.0, 0.0)
"""The rates that change nothing."""


def rates_at(step: Tensor, lr: float, betas: tuple[float, float], settings: SpamSettings) -> Rates:
    """`step` is an fp64 scalar, counted from 1. As published, a reset does not restart the bias correction."""
    (beta1, beta2), phase, one = betas, step % settings.period, torch.ones_like(step)
    kept = one * (phase != 0)
    ramp = 1 - 0.99 * (1 + torch.cos(math.pi * phase / (settings.warmup_steps + 1))) / 2
    ramp = torch.where((step < settings.period) | (phase >= settings.warmup_steps), one, ramp)
    threshold = torch.where(phase >= max(settings.grace_steps, 1), one * settings.threshold, math.inf)
    stride = lr * ramp * (1 - beta2**step).sqrt() / (1 - beta1**step)
    return Rates(threshold, beta1 * kept, (1 - beta1) * one, beta2 * kept, (1 - beta2) * one, stride, lr * one)


def update(weight: Tensor, grad: Tensor, first: Tensor, second: Tensor, rates: Rates, eps: float, decay: float) -> None:
    """No operation here fuses two roundings, so an element's bits do not depend on where a shard ends."""
    # Unlike the authors' code, this spares an element with no history, which would be frozen until the next reset.
    limit = (second * rates.threshold).sqrt_().masked_fill_(second == 0, math.inf)
    grad = grad.minimum(limit)
    torch.maximum(grad, limit.neg_(), out=grad)
    first.mul_(rates.first_kept).add_(torch.mul(grad, rates.first_added, out=limit))
    second.mul_(rates.second_kept).add_(grad.square_().mul_(rates.second_added))
    weight.sub_(torch.div(first, torch.sqrt(second, out=limit).add_(eps), out=limit).mul_(rates.stride))
    if decay:
        weight.mul_(1 - rates.lr * decay)


class Spam(AdamW):
    """The engine's SPAM. `updates` stays the age of the moments, so a resumed run may change to AdamW and back."""

    def __init__(self, weights: Sequence[Tensor], settings: OptimizerSettings, on_host: bool, exact: bool) -> None:
        super().__init__(weights, settings, on_host, exact)
        self.forgotten = torch.zeros_like(self.updates)
        """The updates before the last periodic reset."""

    def step(self, weights: Sequence[Tensor], grads: Sequence[Tensor], norm: Tensor, lr: float) -> None:
        settings, norm = self.settings, norm.to(self.updates.device)
        finite, shrink = norm.isfinite(), self.shrink(norm)
        if norm.is_cpu and not finite:
            return
        step = (self.forgotten + self.updates + 1)[0]
        rates = rates_at(step, lr, settings.betas, settings.spam)
        rates = Rates(*(torch.where(finite, rate, idle) for rate, idle in zip(rates, STANDSTILL, strict=True)))
        dropped = self.updates * (finite & (step % settings.spam.period == 0))
        self.forgotten += dropped
        self.updates += finite.double() - dropped
        for row in beside_weights(zip(weights, grads, self.exp_avg, self.exp_avg_sq, strict=True)):
            decay = self._decay(row[0])
            for values, slope, *moments in runs_of(*row):
                slope.div_(shrink)
                if not norm.is_cpu:  # A rate of zero would not stop a NaN.
                    slope.masked_fill_(~finite, 0)
                update(values, slope, moments[0], moments[1], rates, settings.eps, decay)

    def reset(self) -> None:
        super().reset()
        self.forgotten.zero_()
