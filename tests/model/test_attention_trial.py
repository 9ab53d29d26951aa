"""The trial that a kernel must pass, on a stand-in for FlashAttention-3 with planted faults."""

import sys

import pytest
import torch
from support import flash_attn_3

from phalanx.model import attention_trial
from phalanx.model.attention_trial import AttentionSizes, try_kernels
from phalanx.train.autotune.attention import fastest

CPU = torch.device("cpu")
LATENT_SIZES = AttentionSizes(2, 70, 6, 2, 24, 16, torch.bfloat16)


@pytest.fixture(autouse=True)
def deterministic_with_fa3(monkeypatch):
    monkeypatch.setitem(sys.modules, "flash_attn_interface", flash_attn_3)
    monkeypatch.setattr(attention_trial, "REFERENCE_SCORES", 3 * 70 * 32)  # Three runs of queries, the last one short.
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize(
    ("fault", "problem"),
    [
        ("none", None),
        ("mask", "its output is off"),
        ("gradient", "its key gradient is off"),
        ("unrepeatable", "it does not repeat its bits"),
        ("raises", "it raised RuntimeError: This flash attention build"),
    ],
)
def test_a_faulty_kernel_is_passed_over_and_the_next_is_tried(monkeypatch, fault, problem):
    monkeypatch.setenv("FA3_FAULT", fault)
    outcomes = try_kernels(["fa3", "sdpa"], LATENT_SIZES, CPU, compiled=False)

    assert outcomes["sdpa"].problem is None and outcomes["sdpa"].seconds > 0
    if problem:
        assert outcomes["fa3"].problem.startswith(problem) and outcomes["fa3"].seconds is None
    else:
        assert outcomes["fa3"].problem is None


def test_fast_numerics_ask_for_no_equal_bits(monkeypatch):
    monkeypatch.setenv("FA3_FAULT", "unrepeatable")
    torch.use_deterministic_algorithms(False)
    assert try_kernels(["fa3"], LATENT_SIZES, CPU, compiled=False)["fa3"].problem is None


@pytest.mark.parametrize(
    ("seconds", "chosen"),
    [
        ({"sdpa": 10e-3, "flex": 6e-3}, "flex"),
        ({"sdpa": 10e-3, "flex": 9.5e-3}, "sdpa"),
        ({"sdpa": 9e-5, "flex": 3e-5}, "sdpa"),
        ({"flex": 6e-3, "cudnn": 3.9e-3, "fa3": 4e-3}, "fa3"),
        ({"fa3": 5e-3, "cudnn": 3.9e-3, "sdpa": 3.8e-3}, "cudnn"),
    ],
)
def test_only_a_clear_saving_displaces_a_preferred_kernel(seconds, chosen):
    assert fastest(seconds) == chosen
