"""Brings a step's figures and the ranks' votes to the host: the step's one wait for the device."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
import torch.distributed as dist

from phalanx.train.batch import to_device
from phalanx.train.guards.corruption import CheckedPass


class Votes(NamedTuple):
    """What to do after a step. Any rank's vote carries."""

    stop: bool = False
    save: bool = False
    no_snapshot: bool = True
    profile: bool = False
    no_batch: bool = False
    """This rank could not read its batch, and has computed on placeholders. The step does not count."""


@dataclass(frozen=True)
class HostMetrics:
    loss: float
    balance_loss: float
    z_loss: float
    grad_norm: float
    checksum: str | None
    """Of every layer's outputs and gradients on every rank."""
    votes: Votes
    enormous: bool = False
    """Some hidden state was."""
    extra: dict[str, float] = field(default_factory=dict)
    """The objective's own metrics, by the names under which they are logged."""


def read_metrics(computed: CheckedPass, votes: Votes) -> HostMetrics:
    device_metrics, checksum_recorder = computed.device_metrics, computed.checksum_recorder
    sums = to_device(torch.tensor([0, 0, *votes], dtype=torch.float64), device_metrics.loss.device)
    if checksum_recorder:
        sums[0], sums[1] = checksum_recorder.total(), checksum_recorder.saw_enormous
    dist.all_reduce(sums)
    figures = {
        "loss": device_metrics.loss,
        "balance_loss": device_metrics.balance_loss,
        "z_loss": device_metrics.z_loss,
        "grad_norm": device_metrics.grad_norm,
        **device_metrics.extra,
    }
    fetched = torch.cat([sums, torch.stack(list(figures.values()))]).tolist()
    bits, enormous, *counts = fetched[: len(sums)]
    values = dict(zip(figures, fetched[len(sums) :], strict=True))
    extra = {name: values.pop(name) for name in device_metrics.extra}
    checksum = f"{int(bits) % 2**32:08x}" if checksum_recorder else None
    return HostMetrics(
        **values, checksum=checksum, votes=Votes(*map(bool, counts)), enormous=bool(enormous), extra=extra
    )
