"""A notice names what a config asks for and its family does not do, and nothing else."""

import json

import pytest
from support.models import write_config
from support.outside import shared_file

from phalanx.spec.hf.explicit_config import explicit_config, ignored_keys
from phalanx.spec.hf.families import FAMILIES
from phalanx.spec.hf.source import read_model

PLAIN = {"rope_type": "default"}


@pytest.mark.parametrize(
    ("family", "keys", "ignored"),
    [
        ("llama", {"use_qk_norm": True, "residual_multiplier": 0.2}, ["residual_multiplier", "use_qk_norm"]),
        ("llama", {"sliding_window": 8, "qk_layernorm": False}, ["qk_layernorm", "sliding_window"]),
        ("llama", {"num_local_experts": 4, "scale_emb": 12}, ["num_local_experts", "scale_emb"]),
        ("qwen2", {"attention_bias": False}, ["attention_bias"]),
        ("mixtral", {"norm_topk_prob": False, "num_experts": 4}, ["norm_topk_prob", "num_local_experts"]),
        ("qwen3_moe", {"use_sliding_window": True, "max_window_layers": 1}, ["max_window_layers"]),
        ("qwen2", {"rope_theta": 5e5, "rope_parameters": PLAIN | {"rope_theta": 1e4}}, ["rope_theta"]),
        ("qwen2", {"rope_scaling": {"type": "yarn", "factor": 2, "attn_factor": 0.8}}, ["rope_scaling.attn_factor"]),
        ("qwen2", {"rope_scaling": PLAIN | {"low_freq_factor": 2}}, ["rope_scaling.low_freq_factor"]),
        ("qwen2", {"rope_scaling": PLAIN | {"factor": 2}}, ["rope_scaling.factor"]),
        ("mistral", {"rope_parameters": {"rope_theta": 5e5}}, ["rope_parameters.rope_theta"]),
        ("mistral", {"attention_bias": False, "use_qk_norm": False, "logits_scaling": None, "top_k": 50}, []),
        ("qwen3", {"use_qk_norm": True, "_name_or_path": "x", "unsloth_fixed": True}, []),
    ],
)
def test_ignored_keys_are_named(tmp_path, family, keys, ignored):
    model = read_model(write_config(tmp_path, family, **keys))
    assert ignored_keys(model.config, model.shape) == ignored
    assert [", ".join(ignored) in notice for notice in model.notices()] == ([True] if ignored else [])
    assert ignored_keys(explicit_config(model.config), model.shape) == []


def test_published_configs_have_no_ignored_keys_and_mean_the_same_when_written_out(tmp_path):
    files = sorted(shared_file("data/configs").rglob("*.json"))
    models = [read_model(file) for file in files if json.loads(file.read_text())["model_type"] in FAMILIES]
    assert {model.shape.family for model in models} == FAMILIES.keys()
    for model in models:
        assert ignored_keys(model.config, model.shape) == [], model.location
        (tmp_path / "config.json").write_text(json.dumps(explicit_config(model.config)))
        assert read_model(tmp_path).shape == model.shape
