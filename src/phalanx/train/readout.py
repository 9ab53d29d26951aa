"""Brings a step's figures to the host without making the host wait for the device."""

from typing import NamedTuple

import torch
import torch.distributed as dist

from phalanx.train.batch import to_device
from phalanx.train.engine import Measures
from phalanx.train.progress import Progress


class Votes(NamedTuple):
    """What to do after a step. Any rank's vote carries."""

    stop: bool = False
    save: bool = False
    no_snapshot: bool = True


class Readout:
    """A step's figures, and the ranks' votes, on their way."""

    def __init__(self, measures: Measures, progress: Progress, lr: float, votes: Votes) -> None:
        self.progress, self.lr = progress, lr
        device = measures.loss.device
        counts = to_device(torch.tensor(votes, dtype=torch.float64), device)
        dist.all_reduce(counts)
        figures = torch.cat([torch.stack([measures.loss, measures.balance_loss, measures.grad_norm]), counts])
        self._figures = figures.to("cpu", non_blocking=True)
        self._arrived = torch.get_device_module(device).Event()
        self._arrived.record()

    def wait(self) -> Votes:
        self._arrived.synchronize()
        self.loss, self.balance_loss, self.grad_norm, *counts = self._figures.tolist()
        return Votes(*map(bool, counts))
