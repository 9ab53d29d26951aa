"""The branches that only a GPU takes, against the CPU's result. The rest of the suite holds that to `transformers`."""

import numpy as np
import pytest
from support.engines import assert_same_training, assert_tensors_close, make_job, take_steps
from support.gpu import grouped_products, need_gpus
from support.models import write_config
from support.ranks import run_ranks
from torch import bfloat16, float64

pytestmark = pytest.mark.gpu

DEVICE = "cuda"
# Sizes that the fused kernels take, with a sequence that ends in a ragged block of FlexAttention.
SIZES = {"hidden_size": 96, "head_dim": 32, "intermediate_size": 64, "initializer_range": 0.05}
DATA = {"seq_len": 300}


def on_gpus(model, layout=None, data=DATA, **train):
    job = make_job(model, layout, data=data, train=train)
    need_gpus(job.layout.ranks)
    return take_steps(job, device=DEVICE)


def on_a_cpu(model, data=DATA):
    return take_steps(make_job(model, data=data))


def test_grouped_matmul_with_idle_experts():
    need_gpus(1)
    counts = [0, 5, 131, 0, 0, 17, 0]
    (ours,) = run_ranks(1, grouped_products, counts, bfloat16, DEVICE, device=DEVICE)
    (expected,) = run_ranks(1, grouped_products, counts, float64, "cpu")
    assert_tensors_close(dict(enumerate(ours)), dict(enumerate(expected)), 0.01)
    assert [matrix.any() for matrix in np.split(ours[2], len(counts))] == [count > 0 for count in counts]


def test_fp32_with_grouped_queries(tmp_path):
    model = write_config(tmp_path, "llama", **SIZES)
    assert_same_training(on_gpus(model, precision="fp32"), on_a_cpu(model), 1e-3)


def test_flex_attention_under_a_window_and_document_masks(tmp_path):
    model, data = write_config(tmp_path, "mistral", sliding_window=270, **SIZES), DATA | {"document_mask": True}
    assert_same_training(on_gpus(model, data=data, precision="fp32"), on_a_cpu(model, data), 1e-3)


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_bf16_with_experts_follows_fp64_and_repeats_its_bits(tmp_path, compiled):
    # Every token takes every expert, so that rounding cannot send one elsewhere.
    model = write_config(tmp_path, "mixtral", num_local_experts=3, num_experts_per_tok=3, **SIZES)
    first, again = (on_gpus(model, precision="bf16", compile=compiled) for _ in range(2))
    expected = on_a_cpu(model)
    assert first.losses == pytest.approx(expected.losses, rel=0.01)
    assert_tensors_close(first.gradients[0], expected.gradients[0], 0.08)
    assert_same_training(again, first, 0)


@pytest.mark.parametrize(
    ("offload", "numerics"), [(["parameters", "activations"], "repeatable"), (["gradients", "optimizer"], "exact")]
)
def test_offload(tmp_path, offload, numerics):
    model = write_config(tmp_path, "mixtral", **SIZES)
    assert_same_training(
        on_gpus(model, {"offload": offload}, precision="fp32", numerics=numerics), on_a_cpu(model), 1e-3
    )


@pytest.mark.parametrize(
    "layout", [{"dp": 2}, {"tp": 2, "ep": 2}, {"cp": 2}, {"pp": 2}, {"pp": 2, "schedule": "dualpipe"}], ids=str
)
def test_each_axis_over_nccl(tmp_path, layout):
    model = write_config(tmp_path, "mixtral", tie_word_embeddings=True, **SIZES)
    assert_same_training(on_gpus(model, layout), on_a_cpu(model), 1e-9)
