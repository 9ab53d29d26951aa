"""Implements AdaGC (Wang et al., arXiv 2502.11034): each tensor is clipped against a running mean of its own norm.

`ClipThresholds` is the arithmetic, which `phalanx.AdaGC` shares. `AdaptiveClipping` is `optimizer.clip: adagc`.
"""

import zlib
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from phalanx.distributed.logical_tensors import LogicalTensors
from phalanx.distributed.shards import ParameterShard
from phalanx.spec.config.run import AdaGCSettings
from phalanx.spec.job import Job


class ClipThresholds:
    """Turns the norms of whole tensors into the factors that clip them. The host never waits for the device."""

    def __init__(self, tensors: int, settings: AdaGCSettings, max_norm: float, device: torch.device) -> None:
        self.settings, self.max_norm = settings, max_norm
        self.gamma = torch.zeros(tensors, dtype=torch.float64, device=device)
        """Holds each tensor's usual norm, which is zero until it has had a gradient."""
        self.steps = torch.zeros(1, dtype=torch.float64, device=device)

    def clip(self, norms: Tensor, total: Tensor) -> Tensor:
        """Learns nothing, and returns ones, if `total`, the norm of all the tensors together, is not finite."""
        gamma, beta, finite = self.gamma, self.settings.beta, total.isfinite()
        in_warm_up, known = self.steps < self.settings.warmup_steps, gamma > 0
        thresholds = torch.where(known, self.settings.ratio * gamma, self.max_norm)
        factors = torch.where(in_warm_up, self.max_norm / total, thresholds / norms).clamp(max=1)
        clipped = factors * norms
        learnt = torch.where(in_warm_up, gamma.minimum(clipped), beta * gamma + (1 - beta) * clipped)
        # An idle expert's zero would become a threshold that it could never raise.
        gamma.copy_(torch.where(finite & (norms > 0), torch.where(known, learnt, clipped), gamma))
        self.steps += finite
        return torch.where(finite, factors, 1.0)

    def restart(self, when: Tensor | bool = True) -> None:
        """Runs the warm-up again, if `when` is true."""
        if isinstance(when, Tensor):
            self.gamma.masked_fill_(when, 0)
            self.steps.masked_fill_(when, 0)
        elif when:
            self.gamma.zero_()
            self.steps.zero_()


class AdaptiveClipping:
    """Clips the gradient of each logical tensor, under any layout.

    A threshold takes some 1,700 steps to double, so a change that may raise the norms for good, to the data or to a
    smaller batch, restarts the warm-up.
    """

    def __init__(self, job: Job, shards: Sequence[ParameterShard], device: torch.device) -> None:
        settings, data = job.run.optimizer, job.run.data
        self._find_tensors = partial(LogicalTensors, job.shape, shards, device, job.run.train.numerics == "exact")
        self._tensors = self._find_tensors()
        self._thresholds = ClipThresholds(self._tensors.count, settings.adagc, settings.max_grad_norm, device)
        # By file name alone, so that moving the data changes nothing.
        mix = sorted((Path(source.path).name, source.weight or 0) for source in data.train)
        self._data_now = zlib.crc32(ascii((data.seq_len, mix)).encode())
        self._data, self._sequences = (torch.zeros(1, dtype=torch.float64, device=device) for _ in range(2))

    def follow_experts(self) -> None:
        self._tensors = self._find_tensors()

    def state(self) -> dict[str, Tensor]:
        thresholds = self._thresholds
        return {"gamma": thresholds.gamma, "steps": thresholds.steps, "data": self._data, "sequences": self._sequences}

    def clip(self, grads: Sequence[Tensor], norm: Tensor, sequences: int) -> None:
        finite = norm.isfinite()
        self._thresholds.restart(finite & ((self._data != self._data_now) | (self._sequences > sequences)))
        self._data.masked_fill_(finite, self._data_now)
        self._sequences.masked_fill_(finite, sequences)
        self._tensors.scale(grads, self._thresholds.clip(self._tensors.squares(grads).sqrt(), norm))
