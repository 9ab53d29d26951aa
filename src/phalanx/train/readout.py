"""Brings a step's figures and the ranks' votes to the host: the step's one wait for the device."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.distributed as dist

from phalanx.train.audit import Pass
from phalanx.train.batch import to_device


class Votes(NamedTuple):
    """What to do after a step. Any rank's vote carries."""

    stop: bool = False
    save: bool = False
    no_snapshot: bool = True
    profile: bool = False
    no_batch: bool = False
    """This rank could not read its batch, and has computed on placeholders. The step does not count."""


@dataclass(frozen=True)
class Readout:
    loss: float
    balance_loss: float
    z_loss: float
    grad_norm: float
    checksum: str | None
    """Of every layer's outputs and gradients on every rank."""
    votes: Votes
    enormous: bool = False
    """Some hidden state was."""
    kl: float | None = None


def read_out(computed: Pass, votes: Votes) -> Readout:
    measures, witness = computed.measures, computed.witness
    sums = to_device(torch.tensor([0, 0, *votes], dtype=torch.float64), measures.loss.device)
    if witness:
        sums[0], sums[1] = witness.total(), witness.saw_enormous
    dist.all_reduce(sums)
    distilled = [] if measures.kl is None else [measures.kl]
    figures = torch.stack([measures.loss, measures.balance_loss, measures.z_loss, measures.grad_norm, *distilled])
    fetched = torch.cat([sums, figures]).tolist()
    (bits, enormous, *counts), (loss, balance_loss, z_loss, norm, *kl) = fetched[: len(sums)], fetched[len(sums) :]
    checksum = f"{int(bits) % 2**32:08x}" if witness else None
    return Readout(loss, balance_loss, z_loss, norm, checksum, Votes(*map(bool, counts)), bool(enormous), *kl)
