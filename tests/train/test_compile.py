"""Compiled blocks compute what eager ones do, and a run without a compiler says so."""

import os
from pathlib import Path

import pytest
import torch
from support.command import events, phalanx, refusal, write_tiny_run
from support.engines import assert_same_training, make_job, take_steps
from support.models import write_config
from torch._inductor import config as inductor_config

from phalanx.spec.config.run import TrainSettings
from phalanx.train.autotune.device import choose_compilation


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    if notice := choose_compilation(TrainSettings(), torch.device("cpu"))[1]:
        pytest.skip(notice)
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "cache"))


@pytest.fixture
def scalar_kernels():
    """One test compiles as users do. The others are about the axes, and need not probe for vector instructions."""
    with inductor_config.patch({"cpp.vec_isa_ok": False}):
        yield


def test_compiled_blocks_match_one_eager_device_and_the_cache_keeps_the_bits(tmp_path, empty_cache):
    # A dense layer, and one with a shared MLP and experts, whose collectives and grouped matmuls are operators inside
    # the compiled code.
    model = write_config(tmp_path, "glm4_moe", num_hidden_layers=2, first_k_dense_replace=1, vocab_size=100)
    train = {"precision": "fp32", "global_batch": 2, "steps": 3}
    job = make_job(model, {"tp": 2}, train=train | {"compile": True})

    def libraries():
        return {path: path.stat().st_mtime_ns for path in Path(tmp_path / "cache").rglob("*.so")}

    cold, built = take_steps(job), libraries()
    assert_same_training(cold, take_steps(make_job(model, train=train)), 1e-3)
    assert_same_training(take_steps(job), cold, 0)
    assert built and libraries() == built


@pytest.mark.parametrize(
    ("family", "layout", "sections"),
    [
        ("llama", {"pp": 2, "schedule": "1f1b"}, {}),
        ("llama", {"pp": 2, "schedule": "zero-bubble"}, {}),
        ("qwen3", {"cp": 2}, {"data": {"document_mask": True, "seq_len": 12}}),
        ("qwen3_moe", {"dp": 2, "ep": 2}, {}),
    ],
    ids=["pp", "pp with a split backward pass", "cp", "ep"],
)
@pytest.mark.usefixtures("scalar_kernels")
def test_compiled_blocks_match_one_eager_device_on_every_axis(family, layout, sections, tmp_path, empty_cache):
    model = write_config(tmp_path, family, num_hidden_layers=4 if "pp" in layout else 2, vocab_size=100)
    # In fp64, so that rounding cannot hide a small error.
    train = {"global_batch": 4, "micro_batch": 1}
    compiled = take_steps(make_job(model, layout, train=train | {"compile": True}, **sections))
    assert list((tmp_path / "cache").rglob("*.so"))
    assert_same_training(compiled, take_steps(make_job(model, train=train, **sections)), 1e-9)


def test_without_a_compiler_auto_says_so_and_true_is_refused(tmp_path):
    run_file, environment = write_tiny_run(tmp_path), os.environ | {"CXX": str(tmp_path / "no-such-compiler")}
    assert "needs a C++ compiler" in refusal("train", run_file, "train.compile=true", env=environment)
    assert not (tmp_path / "run").exists()
    ended = phalanx("train", run_file, "train.compile=auto", "train.steps=2", env=environment)
    assert (ended.stdout + ended.stderr).count("Running eagerly") == 1
    assert events(tmp_path / "run", "start")[0]["compiled"] is False
    assert len(events(tmp_path / "run", "step")) == 2
