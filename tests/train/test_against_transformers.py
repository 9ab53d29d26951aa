"""Each tensor's gradient and update, against `transformers` on one device."""

import pytest
from support.engines import make_job, take_steps
from support.models import FAMILIES, write_config
from support.oracle import assert_matches_oracle, oracle_steps, save_random_model

PRETRAINED = {"init": "pretrained"}


@pytest.fixture(scope="module", params=FAMILIES)
def model(request, tmp_path_factory):
    return save_random_model(write_config(tmp_path_factory.mktemp(request.param), request.param))


@pytest.fixture(scope="module")
def oracle(model):
    return oracle_steps(make_job(model, weights=PRETRAINED))


@pytest.mark.parametrize("ranks", [1, 2, 3])
@pytest.mark.parametrize("zero", [0, 1, 2, 3])
def test_every_zero_stage(model, oracle, zero, ranks):
    job = make_job(model, {"dp": ranks, "zero": zero}, weights=PRETRAINED)
    assert_matches_oracle(take_steps(job), oracle)


@pytest.mark.parametrize(
    "layout",
    [
        {"dp": 4, "replicas": 2, "recompute": "full"},
        {"dp": 2, "recompute": "selective", "offload": ["parameters", "activations"]},
        {"dp": 2, "zero": 2, "offload": ["gradients", "optimizer"]},
    ],
    ids=["hybrid-full", "selective-parameters", "gradients-optimizer"],
)
def test_hybrid_sharding_recomputation_and_offload_in_fp32(model, oracle, layout):
    job = make_job(model, layout, weights=PRETRAINED, train={"precision": "fp32"})
    assert_matches_oracle(take_steps(job), oracle, 1e-3)


@pytest.mark.parametrize("layout", [{"dp": 2}, {"cp": 2, "tp": 2}], ids=["dp", "cp-tp"])
def test_document_masks(model, oracle, layout):
    job = make_job(model, layout, weights=PRETRAINED, data={"document_mask": True})
    masked = oracle_steps(job)
    assert abs(masked.losses[0] - oracle.losses[0]) > 1e-3
    assert_matches_oracle(take_steps(job), masked)


@pytest.mark.parametrize(
    ("family", "changes", "layout", "masked"),
    [("llama", {}, {}, False), ("qwen2", {"sliding_window": 70}, {"cp": 2}, True)],
    ids=["causal", "window-documents-cp"],
)
def test_sequences_of_several_attention_tiles(tmp_path, family, changes, layout, masked):
    model = save_random_model(write_config(tmp_path, family, **changes))
    job = make_job(model, layout, weights=PRETRAINED, data={"seq_len": 301, "document_mask": masked})
    assert_matches_oracle(take_steps(job), oracle_steps(job))
