"""The advice after a run has run out of memory is pasted, as a user would, and the result is planned again."""

import json
import shlex
from dataclasses import replace

import pytest
import torch

from phalanx.plan.cluster.hardware import load_hardware
from phalanx.plan.memory.estimate import SAFE_SHARE, estimate_memory
from phalanx.plan.request import DEFAULT_HARDWARE, search_space
from phalanx.plan.search.auto_layout import settle_job
from phalanx.plan.search.out_of_memory import advise
from phalanx.runtime.process.failures import failure_of
from phalanx.spec.config.load import load_run

LLAMA_8B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
}
RUN = """\
run_dir: run
model: {source: model.json}
data: {train: corpus.txt, tokenizer: bytes, seq_len: 8192}
train: {steps: 10, global_batch: 64}
layout: auto
"""


@pytest.fixture
def planned(tmp_path):
    (tmp_path / "model.json").write_text(json.dumps(LLAMA_8B))
    (tmp_path / "run.yaml").write_text(RUN)
    return lambda hardware, *overrides: settle_job(load_run(tmp_path / "run.yaml", overrides), 8, 8, hardware)


def gpus(gigabytes):
    return replace(load_hardware(DEFAULT_HARDWARE), memory_bytes=gigabytes * 10**9)


def needs(job, hardware):
    return estimate_memory(search_space(job, hardware, {}).workload, job.layout, job.micro_batch)


@pytest.mark.parametrize(
    ("gigabytes", "overrides", "changed"),
    [
        (80, ["layout={dp: 8, recompute: selective}", "train.micro_batch=8"], lambda job: job.layout.dp == 8),
        (80, ["layout={dp: 8, zero: 0}", "train.micro_batch=1"], lambda job: job.layout.zero > 0),
        (80, ["layout={dp: 8}", "train.micro_batch=1", "data.seq_len=131072"], lambda job: True),
        (20, ["layout={dp: 8}", "train.micro_batch=1"], lambda job: job.layout.offload),
        (80, [], lambda job: True),
    ],
)
def test_the_pasted_overrides_give_a_leaner_layout_that_is_safe(planned, gigabytes, overrides, changed):
    hardware = gpus(gigabytes)
    failed = planned(hardware, *overrides)
    advice = advise(failed, hardware, 8, on_host=False)
    mended = planned(hardware, *overrides, *shlex.split(advice.splitlines()[-1]))
    assert needs(mended, hardware).total <= min(
        SAFE_SHARE * hardware.memory_bytes, 0.85 * needs(failed, hardware).total
    )
    assert changed(mended) and mended.layout.describe() in advice
    assert ("should have fitted" in advice) == (not overrides)


def test_it_says_so_when_no_layout_fits(planned):
    advice = advise(planned(gpus(1), "layout={dp: 8}"), gpus(1), 8, on_host=False)
    assert "No leaner layout fits on 8 ranks" in advice and "Add this" not in advice


def test_a_full_host_is_relieved_of_snapshots_and_offloads(planned):
    overrides = ["layout={dp: 8, offload: [optimizer]}"]
    advice = advise(planned(gpus(80), *overrides), gpus(80), 8, on_host=True)
    mended = planned(gpus(80), *overrides, *shlex.split(advice.splitlines()[-1]))
    assert not mended.layout.offload and not mended.run.checkpoint.snapshots


def raised(work):
    try:
        try:
            work()
        except Exception as error:
            raise RuntimeError("Stage 1 failed to run forward") from error
    except RuntimeError as error:
        return failure_of(3, error)
    raise AssertionError("nothing was raised")


def throw(error):
    raise error


def test_failed_allocations_are_recognised_inside_whatever_wraps_them():
    assert raised(lambda: torch.empty(2**60, dtype=torch.uint8)).kind == "host memory"
    assert raised(lambda: bytearray(2**60)).kind == "host memory"
    for error in (
        torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB."),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
        torch.distributed.DistBackendError("NCCL error, ncclUnhandledCudaError\nCuda failure 2 'out of memory'"),
    ):
        failure = raised(lambda error=error: throw(error))
        assert failure.kind == "device memory" and failure.message.startswith("Rank 3 ran out of device memory: ")
    assert raised(lambda: throw(RuntimeError("CUDA error: an illegal memory access was encountered"))).kind == "error"
