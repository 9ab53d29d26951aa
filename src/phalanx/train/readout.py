"""Brings a step's figures to the host without making the host wait for the device."""

import torch
import torch.distributed as dist

from phalanx.train.batch import to_device
from phalanx.train.engine import Measures
from phalanx.train.progress import Progress


class Readout:
    """A step's figures, and the ranks' votes on what to do next, on their way. Any rank's vote carries."""

    def __init__(self, measures: Measures, progress: Progress, lr: float, stop: bool, save: bool) -> None:
        self.progress, self.lr = progress, lr
        device = measures.loss.device
        votes = to_device(torch.tensor([stop, save], dtype=torch.float64), device)
        dist.all_reduce(votes)
        figures = torch.cat([torch.stack([measures.loss, measures.balance_loss, measures.grad_norm]), votes])
        self._figures = figures.to("cpu", non_blocking=True)
        self._arrived = torch.get_device_module(device).Event()
        self._arrived.record()

    def wait(self) -> None:
        self._arrived.synchronize()
        self.loss, self.balance_loss, self.grad_norm, stop, save = self._figures.tolist()
        self.stop, self.save = stop > 0, save > 0
