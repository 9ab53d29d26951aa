"""`numerics: exact` gives one hash on any number of data ranks."""

import hashlib
import json
import os

import numpy as np
import pytest
import torch
from support import warm
from support.command import TINY_MODEL, events, phalanx, write_tiny_run
from support.engines import assert_tensors_close, make_job, take_steps
from support.models import write_config
from support.ranks import run_ranks

from phalanx.distributed.fixed_point import exact_norm

EXACT = {"numerics": "exact", "precision": "fp32", "steps": 3, "global_batch": 13, "micro_batch": 2}


def hash_of(model, layout, **train):
    outcome = take_steps(make_job(model, layout, train=EXACT | train))
    digest = hashlib.sha256(np.array([outcome.losses, outcome.norms]).tobytes())
    for name in sorted(outcome.state):
        digest.update(outcome.state[name].tobytes())
    return digest.hexdigest()


@pytest.mark.parametrize(("family", "precision"), [("llama", "fp32"), ("qwen2", "bf16"), ("qwen3_moe", "fp32")])
def test_one_hash_on_1_2_3_4_and_6_ranks(tmp_path, family, precision):
    model = write_config(tmp_path, family)
    layouts = [
        {"dp": 1},
        {"dp": 2, "zero": 0},
        {"dp": 2, "zero": 2},
        {"dp": 3, "zero": 1},
        {"dp": 4, "zero": 3},
        {"dp": 6, "zero": 3, "replicas": 2},
    ]
    assert len({hash_of(model, layout, precision=precision) for layout in layouts}) == 1


def test_the_command_keeps_the_bits_from_a_lone_rank_to_a_job_that_shrinks(tmp_path):
    """A lone rank has every core to itself, and these sizes are enough for PyTorch to use them."""
    run_file = write_tiny_run(tmp_path)
    (tmp_path / "model.json").write_text(json.dumps(TINY_MODEL | {"hidden_size": 128, "intermediate_size": 192}))
    environment = {name: value for name, value in os.environ.items() if not name.endswith("_NUM_THREADS")}

    def train(name, dp, steps):
        settings = ["train.numerics=exact", "optimizer.schedule=constant", "data.seq_len=128", "train.global_batch=8"]
        settings += [f"run_dir={tmp_path / name}", f"layout.dp={dp}", f"train.steps={steps}"]
        (phalanx if dp == 1 else warm.phalanx)("train", run_file, *settings, env=environment)
        return [(step["loss"], step["grad_norm"]) for step in events(tmp_path / name, "step")]

    train("shrinking", 3, 2)
    assert train("shrinking", 2, 4) == train("alone", 1, 4)


def test_without_it_the_bits_differ(tmp_path):
    model = write_config(tmp_path, "llama")
    assert hash_of(model, {"dp": 1}, numerics="repeatable") != hash_of(model, {"dp": 3}, numerics="repeatable")


@pytest.mark.parametrize(
    ("family", "others", "sizes"),
    [
        ("qwen2", {"tp": 3}, (1, 2)),
        ("qwen2", {"cp": 2}, (1, 3)),
        ("qwen2", {"pp": 2, "schedule": "1f1b"}, (1, 3)),
        ("qwen2", {"pp": 2, "schedule": "dualpipe"}, (1, 2)),
        ("mixtral", {"ep": 2}, (2, 6)),
        ("qwen3_moe", {"ep": 2, "tp": 2, "pp": 2, "schedule": "zero-bubble"}, (1, 2)),
    ],
    ids=str,
)
def test_one_hash_with_the_other_axes_held_fixed(tmp_path, family, others, sizes):
    model = write_config(tmp_path, family)
    assert hash_of(model, others | {"dp": sizes[0], "zero": 1}) == hash_of(model, others | {"dp": sizes[1], "zero": 3})


def test_4096_micro_batches_keep_the_bits_and_the_precision(tmp_path):
    model = write_config(tmp_path, "mistral", num_hidden_layers=1)
    train, data = EXACT | {"steps": 1, "global_batch": 4096, "micro_batch": 1}, {"seq_len": 5}
    two, three = (take_steps(make_job(model, {"dp": dp, "zero": 1}, train=train, data=data)) for dp in (2, 3))
    assert all(values.tobytes() == three.gradients[0][name].tobytes() for name, values in two.gradients[0].items())
    whole = take_steps(make_job(model, train={"steps": 1, "global_batch": 4096, "micro_batch": 4096}, data=data))
    assert_tensors_close(two.gradients[0], whole.gradients[0], 1e-4)


def test_a_gradient_too_large_to_sum_exactly_is_not_applied(tmp_path):
    def inflate(engine):
        def scale(module, inputs, output):
            output.register_hook(lambda grad: grad * 1e6)

        engine.stages[0].embedding.register_forward_hook(scale)

    outcome = take_steps(make_job(write_config(tmp_path, "llama"), {"dp": 2}, train=EXACT), tamper=inflate)
    assert outcome.norms == [np.inf] * 3
    assert outcome.state["optimizer/updates"] == 0


def test_the_norm_is_true_over_a_wide_range_of_values():
    values = torch.randn(10**6, generator=torch.Generator().manual_seed(0)) * 1e-4
    values[0] = 0.3
    norms = run_ranks(3, lambda rank: float(exact_norm([values.chunk(3)[rank]], values.device)))
    assert norms == [pytest.approx(float(values.double().norm()), rel=1e-6)] * 3
