"""`phalanx.AdaGC`, `phalanx.SPAM` and `phalanx.spike_score`, as a user of PyTorch meets them."""

import copy
import math
import subprocess
import sys

import numpy as np
import pytest
import torch
from support import published
from support.ranks import run_ranks
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import phalanx
from phalanx.errors import InputError

SPAM = {"lr": 0.01, "betas": (0.9, 0.999), "eps": 1e-6, "weight_decay": 0.1}
SPAM |= {"period": 10, "warmup_steps": 4, "threshold": 500.0, "grace_steps": 2}


def test_adagc_holds_a_spike_to_its_ceiling_and_a_starved_tensor_still_learns():
    busy, starved = (nn.Parameter(torch.zeros(1, dtype=torch.float64)) for _ in range(2))
    clip = phalanx.AdaGC([busy, starved])

    def step(*grads):
        busy.grad, starved.grad = (torch.tensor([grad], dtype=torch.float64) for grad in grads)
        return [float(each) for each in (clip.step(), busy.grad, starved.grad)]

    for _ in range(100):
        step(1.0, 0.0)
    assert step(math.inf, 5.0) == [math.inf, math.inf, 5.0]
    assert step(100.0, 0.0) == pytest.approx([100, 1.04, 0], rel=1e-12)
    assert clip.state_dict()["gamma"].tolist() == pytest.approx([1.0004, 0], rel=1e-12)
    assert step(0.0, 0.5) == [0.5, 0, 0.5]
    clip.restart()
    assert step(3.0, 4.0) == pytest.approx([5, 0.6, 0.8])


def test_both_follow_the_published_rules_through_spikes_resets_and_a_resume():
    generator, gamma = np.random.default_rng(0), {}
    expected = {name: [generator.normal(size=size), 0, np.zeros(size)] for name, size in (("a", (4, 3)), ("b", (5,)))}
    weights = {name: nn.Parameter(torch.tensor(w)) for name, (w, _, _) in expected.items()}

    def new():
        return phalanx.AdaGC(weights.values(), warmup_steps=3), phalanx.SPAM(weights.values(), **SPAM)

    clip, optimizer = new()
    for step in range(1, 26):
        grads = {name: generator.standard_cauchy(weight.shape) for name, weight in weights.items()}
        grads["a"][0] *= step % 10 > 5  # Like a rare token's row, it has no history when the grace ends.
        for name, weight in weights.items():
            weight.grad = torch.tensor(grads[name])
        clip.step()
        optimizer.step()
        for name, grad in published.adagc(grads, gamma, step, warmup_steps=3).items():
            w, m, v = expected[name]
            expected[name] = published.spam(w, grad, m, v, step, **SPAM)
            np.testing.assert_allclose(weights[name].detach(), expected[name][0], rtol=1e-12)
        if step == 12:
            states = copy.deepcopy([clip.state_dict(), optimizer.state_dict()])
            clip, optimizer = new()
            clip.load_state_dict(states[0])
            optimizer.load_state_dict(states[1])


def trained(model, give_gradients):
    clip, optimizer = phalanx.AdaGC(model.parameters(), 0.1, warmup_steps=2), phalanx.SPAM(model.parameters(), **SPAM)
    for step in range(5):
        torch.manual_seed(step)
        give_gradients(model)
        clip.step()
        optimizer.step()
        optimizer.zero_grad()
    whole = [each.full_tensor() if isinstance(each, DTensor) else each for each in model.parameters()]
    return torch.cat([each.detach().flatten() for each in (*whole, clip.state_dict()["gamma"])])


def test_sharded_and_copied_parameters_train_as_plain_ones():
    def network():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 1)).double()

    def backward(model):
        model(torch.randn(3, 4, dtype=torch.float64)).square().sum().backward()

    def work(rank):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("copies", "shards"))
        plain = trained(network(), backward)
        for wrap in (nn.parallel.DistributedDataParallel, phalanx.shard, lambda model: fully_shard(model, mesh=mesh)):
            torch.testing.assert_close(trained(wrap(network()), backward), plain, rtol=1e-12, atol=0)

        def partial_sums(model):
            for weight in model.parameters():
                grad = torch.randn(weight.shape, dtype=weight.dtype)
                cut = isinstance(weight, DTensor)
                weight.grad = DTensor.from_local(grad / 2, mesh, [Replicate(), Partial()]) if cut else grad

        placements = [
            [Shard(0), Shard(1)],
            [Replicate(), Replicate()],
            [Shard(1), Replicate()],
            [Replicate(), Shard(0)],
        ]
        pairs = zip(network().parameters(), placements, strict=True)
        mixed = nn.ParameterList(distribute_tensor(weight, mesh, places) for weight, places in pairs)
        torch.testing.assert_close(trained(mixed, partial_sums), trained(network(), partial_sums), rtol=1e-12, atol=0)

    run_ranks(4, work)


@pytest.mark.parametrize(
    ("name", "options", "words"),
    [
        ("SPAM", {"period": 100}, r"warmup_steps \(150\) is not below period \(100\)"),
        ("SPAM", {"lr": -1}, "lr must be"),
        ("AdaGC", {"ratio": 0.5}, "ratio must be at least 1"),
    ],
)
def test_a_bad_constant_is_named(name, options, words):
    with pytest.raises(InputError, match=words):
        getattr(phalanx, name)([nn.Parameter(torch.zeros(1))], **options)


@pytest.mark.parametrize("window", [2, 50, 333])
def test_the_spike_score_is_its_definition_even_after_a_vast_spike_on_a_large_offset(window):
    series = 1e9 + np.random.default_rng(0).standard_t(2, 2000)
    series[400] = 1e30
    before = np.lib.stride_tricks.sliding_window_view(series[:-1] - 1e9, window)
    spikes = (np.abs(series[window:] - 1e9 - before.mean(1)) >= 4 * before.std(1)).sum()
    assert spikes > 5
    assert phalanx.spike_score(series, window, 4) == pytest.approx(100 * spikes / 2000)
    assert phalanx.spike_score([*series[:9], math.nan, None, *series[9:]], window, 4) == pytest.approx(
        100 * (spikes + 2) / 2002
    )


def test_short_and_flat_series_score_zero_and_need_no_pytorch():
    code = "import phalanx, sys; print([phalanx.spike_score([0.1] * n) for n in (0, 9, 3000)], 'torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[0.0, 0.0, 0.0] False\n"
