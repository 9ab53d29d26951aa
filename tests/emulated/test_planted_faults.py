"""Each kind of mistake, planted in a real `phalanx train`, fails a test. Only the first would also fail the run."""

import pytest
import torch
from support.emulated_cuda.training import train

from phalanx.train.engine import Engine


def mixes_devices(engine, device_metrics):
    device_metrics.loss[None] * torch.ones(1)


def reads_on_a_side_stream(engine, device_metrics):
    with torch.cuda.stream(torch.cuda.Stream()):
        engine.shards[0].grad.square().sum()


def reads_a_copy_at_once(engine, device_metrics):
    device_metrics.grad_norm.to("cpu", non_blocking=True).isfinite()


def fetches_a_figure(engine, device_metrics):
    device_metrics.grad_norm.item()


def train_with(mistake, folder):
    apply = Engine.apply

    def careless_apply(engine, device_metrics, lr):
        mistake(engine, device_metrics)
        apply(engine, device_metrics, lr)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Engine, "apply", careless_apply)
        train(folder, "train.device=cuda", "train.steps=3", "train.micro_batch=8", "guard.admission=false")


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (mixes_devices, "device mismatch: aten::mul got other on cpu, at train/loop.py"),
        (reads_on_a_side_stream, "stream race: .* writes on stream 0 what aten::pow reads on stream"),
        (reads_a_copy_at_once, "early read: .* reads the target of a copy on stream 0"),
        (fetches_a_figure, r"(?s)2 host waits, over its budget of 1:.*_local_scalar_dense, at train/loop.py"),
    ],
)
def test_a_planted_mistake_is_caught(emulated, tmp_path, mistake, message):
    with pytest.raises(AssertionError, match=message):
        emulated(train_with, mistake, tmp_path, devices=1, waits=1)
