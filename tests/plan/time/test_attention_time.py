"""The planner prices the attention kernel that the run's numerics allow."""

from dataclasses import replace

import pytest
from support.engines import make_job
from support.models import write_config

from phalanx.plan.cluster.hardware import AttentionRate, load_hardware, write_hardware
from phalanx.plan.request import search_space
from phalanx.plan.time.step_time import step_time

H100 = load_hardware("h100-sxm")
HEADS, LENGTH, LAYERS = 32, 32_768, 2


@pytest.fixture
def seconds(tmp_path):
    """Attention's time in a step of one sequence."""

    def of(hardware=H100, document_mask=False, **train):
        model = write_config(tmp_path, "llama", hidden_size=4096, head_dim=128, num_attention_heads=HEADS)
        train = {"precision": "bf16", "global_batch": 1, "micro_batch": 1, **train}
        job = make_job(model, data={"seq_len": LENGTH, "document_mask": document_mask}, train=train)
        return step_time(search_space(job, hardware, {}).workload, job.layout, 1, hardware).parts["attention"]

    return of


def test_without_measurements_kernels_are_as_far_apart_as_published(seconds):
    cudnn, flash = seconds(numerics="fast"), seconds(attention="sdpa")
    # The milliseconds that were published, forward and backward.
    assert flash / cudnn == pytest.approx((1.796 + 8.279) / (0.972 + 2.925), rel=0.03)
    assert seconds(attention="fa3") / cudnn == pytest.approx((0.833 + 2.900) / (0.972 + 2.925), rel=0.03)
    assert cudnn < seconds() == seconds(attention="flex") == seconds(document_mask=True) < flash
    assert seconds(numerics="exact") == flash


def test_measured_rates_are_taken_by_kernel_and_mode(seconds, tmp_path):
    rates = {("sdpa", True): 150e12, ("flex", True): 250e12, ("fa3", True): 400e12, ("cudnn", False): 500e12}
    measured = tuple(AttentionRate("bf16", 8192, 128, rate, *key) for key, rate in rates.items())
    write_hardware(replace(H100, attention=measured), tmp_path / "node.yaml")
    node, flops = load_hardware(tmp_path / "node.yaml"), 6 * LAYERS * HEADS * LENGTH**2 * 128

    assert seconds(node) == pytest.approx(flops / 400e12, rel=0.01)
    assert seconds(node, numerics="fast") == pytest.approx(flops / 500e12, rel=0.01)
    assert seconds(node, attention="sdpa") == pytest.approx(flops / 150e12, rel=0.01)
    assert seconds(node, document_mask=True) == pytest.approx(flops / 250e12, rel=0.01)


def test_rates_that_name_no_mode_serve_only_fast_numerics(seconds, tmp_path):
    rate = "{precision: bf16, seq_len: 8192, head_dim: 128, flops: 5.0e+14}"
    (tmp_path / "node.yaml").write_text(f"version: 1\nlike: h100-sxm\nattention: [{rate}]")
    node = load_hardware(tmp_path / "node.yaml")

    assert seconds(node, numerics="fast") == pytest.approx(6 * LAYERS * HEADS * LENGTH**2 * 128 / 5e14, rel=0.01)
    assert seconds(node) == seconds()
