"""The choice of an attention kernel on the emulated device, with a stand-in for FlashAttention-3."""

import json

import pytest
from support.attention_cases import phalanx_with_fa3, results_by_rank
from support.command import TINY_MODEL, events, write_tiny_run
from support.emulated_cuda import faults, read_findings

ON_CUDA = ("train.device=cuda", "train.precision=bf16")


@pytest.fixture(scope="module")
def cases(emulated_worker, tmp_path_factory):
    folder = tmp_path_factory.mktemp("attention")
    device = {"EMULATED_CUDA_DEVICES": "2", "EMULATED_CUDA_REPORT": str(folder / "findings.jsonl")}
    first, second = emulated_worker.call(device, results_by_rank, folder)
    assert not faults(read_findings(folder / "findings.jsonl"))
    for name, found in first.items():
        for key in ("kernel", "refused"):
            assert found.get(key) == second[name].get(key), f"the ranks disagree on {name}"
    return first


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


def test_a_replay_takes_the_kernel_that_the_step_had(emulated, tmp_path):
    run_file = write_tiny_run(tmp_path)
    emulated(phalanx_with_fa3, "train", run_file, *ON_CUDA, "train.steps=2", "train.numerics=exact", devices=2)
    assert [event["kernel"] for event in events(tmp_path / "run", "attention")] == ["fa3"]

    replayed = emulated(phalanx_with_fa3, "replay", tmp_path / "run", "--step", 2, devices=2)
    assert "identical in every bit" in replayed.stdout


def test_verify_fails_a_kernel_that_fp64_never_takes(emulated, tmp_path):
    run_file = write_tiny_run(tmp_path)
    (tmp_path / "model.json").write_text(json.dumps(TINY_MODEL | {"num_hidden_layers": 1, "head_dim": 32}))
    # The run chose its kernel before that went wrong.
    key = {"device": "sm_90", "precision": "bf16", "deterministic": True, "seq_len": 8192, "masked": False}
    (tmp_path / "run").mkdir()
    stored = {"version": 1, "choices": [{"key": key, "kernel": "fa3", "text": ""}]}
    (tmp_path / "run" / "attention.json").write_text(json.dumps(stored))

    words = ("verify", run_file, *ON_CUDA, "layout.dp=1", "data.seq_len=8192", "train.global_batch=4096", "--json")
    answer = json.loads(emulated(phalanx_with_fa3, *words, status=1, devices=2, variables={"FA3_FAULT": "mask"}).stdout)

    assert (answer["fp64"]["status"], answer["status"], answer["attention"]) == ("passed", "failed", "fa3")
    assert answer["twin"]["shrunk"]["seq_len"]["twin"] == 256
