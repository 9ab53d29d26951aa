"""The choice of an attention kernel on the emulated device, with a stand-in for FlashAttention-3."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import emulated_cuda, flash_attn_3
from support.command import TINY_MODEL, events, phalanx, write_tiny_run

pytestmark = pytest.mark.usefixtures("no_device_faults")

ON_CUDA = ("train.device=cuda", "train.precision=bf16")


def environment(*folders):
    variables = emulated_cuda.environment(devices=2)
    variables["PYTHONPATH"] = os.pathsep.join([variables["PYTHONPATH"], *map(str, folders)])
    return variables


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    command = [sys.executable, "-m", "support.attention_cases", tmp_path_factory.mktemp("attention")]
    ended = subprocess.run(
        command, env=environment(Path(__file__).parents[1]), capture_output=True, text=True, timeout=240
    )
    assert ended.returncode == 0, ended.stderr
    first, second = json.loads(ended.stdout.splitlines()[-1])
    for name, found in first.items():
        for key in ("kernel", "refused"):
            assert found.get(key) == second[name].get(key), f"the ranks disagree on {name}"
    return first


@pytest.fixture
def with_fa3(tmp_path):
    (tmp_path / "site").mkdir()
    shutil.copy(flash_attn_3.__file__, tmp_path / "site" / "flash_attn_interface.py")
    return environment(tmp_path / "site")


def test_a_run_keeps_its_kernel_on_any_layout_without_a_trial(cases):
    assert (cases["new"]["kernel"], cases["new"]["kept"]) == ("fa3", False) and cases["new"]["calls"] > 0
    assert cases["new"]["passed_over"] == {"cudnn": "it needs train.numerics: fast"}
    assert (cases["resumed"]["kernel"], cases["resumed"]["kept"], cases["resumed"]["calls"]) == ("fa3", True, 0)
    assert (cases["older"]["kernel"], cases["older"]["calls"]) == ("sdpa", 0)


def test_a_stored_kernel_that_one_rank_lacks_is_refused_until_another_is_named(cases):
    assert "with fa3, which cannot run here: on rank 1, FlashAttention-3 cannot be imported" in cases["lost"]["refused"]
    assert cases["renamed"]["kernel"] == cases["after renaming"]["kernel"] == "sdpa"


def test_a_kernel_that_is_missing_faulty_or_slow_on_one_rank_is_not_taken(cases):
    assert {cases[name]["kernel"] for name in ("not everywhere", "unrepeatable", "slow")} == {"sdpa"}
    assert cases["unrepeatable"]["passed_over"]["fa3"] == "on rank 1, it does not repeat its bits"
    assert set(cases["slow"]["kernel_seconds"]) == {"fa3", "sdpa"}


def test_fast_numerics_also_try_cudnn_and_each_kernel_compiles_whole(cases):
    assert set(cases["fast"]["kernel_seconds"]) == {"fa3", "cudnn", "sdpa"}, cases["fast"]["passed_over"]


def test_a_named_kernel_is_used_or_refused_by_name(cases):
    assert cases["named flex"]["kernel"] == cases["masked"]["kernel"] == "flex"
    reasons = {"named and wrong": "key gradient", "named in fp32": "bf16", "named under a mask": "data.document_mask"}
    for name, reason in reasons.items():
        assert "train.attention: fa3 cannot be used" in cases[name]["refused"] and reason in cases[name]["refused"]


def test_latent_attention_has_the_same_gradient_on_kernels_that_take_unpadded_values(cases):
    assert cases["gradient on flex"]["error"] < 0.03 and cases["gradient on fa3"]["error"] < 0.03
    # Compiled and recomputed, each of two micro-batches takes two forward passes and one backward pass.
    assert cases["gradient on fa3"]["calls"] == [4, 2]


def test_doctor_times_each_kernel_in_the_modes_that_may_take_it(cases):
    repeats = cases["doctor"]["repeats"]
    assert set(repeats) == {"fa3 True", "sdpa True", "flex True", "fa3 False", "cudnn False", "sdpa False"}
    assert repeats["fa3 True"] and not repeats["fa3 False"] and cases["doctor"]["notes"] == []


def test_a_replay_takes_the_kernel_that_the_step_had(tmp_path, with_fa3):
    run_file = write_tiny_run(tmp_path)
    phalanx("train", run_file, *ON_CUDA, "train.steps=2", "train.numerics=exact", env=with_fa3)
    assert [event["kernel"] for event in events(tmp_path / "run", "attention")] == ["fa3"]

    assert "identical in every bit" in phalanx("replay", tmp_path / "run", "--step", 2, env=with_fa3).stdout


def test_verify_fails_a_kernel_that_fp64_never_takes(tmp_path, with_fa3):
    run_file = write_tiny_run(tmp_path)
    (tmp_path / "model.json").write_text(json.dumps(TINY_MODEL | {"num_hidden_layers": 1, "head_dim": 32}))
    # The run chose its kernel before that went wrong.
    key = {"device": "sm_90", "precision": "bf16", "deterministic": True, "seq_len": 8192, "masked": False}
    (tmp_path / "run").mkdir()
    stored = {"version": 1, "choices": [{"key": key, "kernel": "fa3", "text": ""}]}
    (tmp_path / "run" / "attention.json").write_text(json.dumps(stored))

    words = ("verify", run_file, *ON_CUDA, "layout.dp=1", "data.seq_len=8192", "train.global_batch=4096", "--json")
    answer = json.loads(phalanx(*words, status=1, env=with_fa3 | {"FA3_FAULT": "mask"}).stdout)

    assert (answer["fp64"]["status"], answer["status"], answer["attention"]) == ("passed", "failed", "fa3")
    assert answer["twin"]["shrunk"]["seq_len"]["twin"] == 256
