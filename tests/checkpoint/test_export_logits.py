"""An export computes the same in `transformers` 4.57 and 5, whichever of them wrote the config that was trained."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file
from support.exports import export, save_run
from support.models import FAMILIES, LLAMA3, write_config
from support.oracle import save_random_model
from support.transformers_4 import run_under_transformers_4
from transformers import AutoModelForCausalLM

from phalanx.spec.hf.source import read_model

TOKENS = torch.arange(4, 44)[None]
ROPES = {
    "default": None,
    "linear": {"type": "linear", "factor": 3},
    "llama3": {**LLAMA3, "original_max_position_embeddings": 16},
    "yarn": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16, "truncate": False, "beta_fast": 2},
}
WINDOWS = ["full_attention", "sliding_attention"]
# These configs are trained as typed, and the others as release 5 saves them.
TYPED = {
    "outer original length": ("llama", {"rope_scaling": LLAMA3, "original_max_position_embeddings": 16}),
    "keys of other families": ("llama", {"sliding_window": 3, "use_qk_norm": True, "hidden_act": "swish"}),
    "no head size": ("mixtral", {"head_dim": None, "num_experts": 4}),
    "a window in some layers": ("mistral", {"layer_types": WINDOWS}),
    "a window in qwen3_moe": ("qwen3_moe", {"use_sliding_window": True, "sliding_window": 4}),
    "yarn with no factor": ("qwen2", {"rope_scaling": ROPES["yarn"] | {"factor": None}}),
    "inner rotary share": ("glm4_moe", {"rope_parameters": {"rope_type": "default", "partial_rotary_factor": 1.0}}),
    "scaled scores": ("deepseek_v3", {}),
    "halves and direct queries": ("deepseek_v3", {"rope_interleave": False, "q_lora_rank": None}),
}
SAVED = {
    f"{family} {kind}": (family, {"rope_theta": 300.0, "rope_scaling": rope})
    for family in FAMILIES
    for kind, rope in ROPES.items()
}
REWIRED = {f"farskip {family}": (family, {}) for family in ("mixtral", "deepseek_v3")}
CASES = SAVED | TYPED | REWIRED
SCRIPT = """
import pathlib, sys, torch
from safetensors.torch import save_file

logits = {}
for out in pathlib.Path(sys.argv[1]).glob("*/out"):
    model, info = transformers.AutoModelForCausalLM.from_pretrained(
        out, output_loading_info=True, trust_remote_code="farskip" in out.parent.name
    )
    assert not any(info.values()), (out, info)
    logits[out.parent.name] = model(torch.arange(4, 44)[None]).logits.detach()
save_file(logits, sys.argv[1] + "/logits")
"""


def logits_of(folder, **options):
    # The grouped product of release 5 takes only widths that are multiples of 16 bytes.
    model = AutoModelForCausalLM.from_pretrained(folder, experts_implementation="eager", **options)
    return model(TOKENS).logits.detach()


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    root = tmp_path_factory.mktemp("exports")
    for case, (family, changes) in CASES.items():
        source = write_config(root / case / "source", family, **changes)
        typed = shutil.copy(source / "config.json", root / case)
        save_random_model(source)
        if case in TYPED:
            shutil.copy(typed, source)
        save_run(root / case / "run", source, shape={"farskip_layers": 2 if case in REWIRED else 0})
        export(root / case / "run", root / case / "out")
    return root


@pytest.fixture(scope="module")
def older_logits(exports):
    run_under_transformers_4(SCRIPT, exports)
    return load_file(exports / "logits")


@pytest.mark.parametrize("case", SAVED | TYPED)
def test_release_5_and_phalanx_read_the_model_that_was_trained(exports, case):
    source, out = exports / case / "source", exports / case / "out"
    assert torch.equal(logits_of(out), logits_of(source, use_cache=False))
    trained, exported = read_model(source), read_model(out)
    assert exported.shape == replace(trained.shape, eos_tokens=(2,))
    assert not list(exported.notices())


@pytest.mark.parametrize("case", CASES)
def test_release_4_gives_the_same_logits(exports, older_logits, case):
    expected = logits_of(exports / case / "out", trust_remote_code=case in REWIRED)
    torch.testing.assert_close(older_logits[case], expected, rtol=0, atol=2e-5)


def test_defaults_are_written_out_and_ignored_keys_are_not(exports):
    def config_of(case):
        return json.loads((exports / case / "out" / "config.json").read_text())

    relied_on = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "norm_topk_prob": True, "moe_layer_freq": 1}
    relied_on |= {"routed_scaling_factor": 2.5, "n_shared_experts": 1, "rope_theta": 10_000, "rope_interleave": True}
    relied_on |= {"hidden_act": "silu", "tie_word_embeddings": False, "num_nextn_predict_layers": 0}
    assert relied_on.items() <= config_of("scaled scores").items()
    assert {"head_dim": 4, "num_local_experts": 4, "rope_theta": 1e6}.items() <= config_of("no head size").items()
    assert not {"sliding_window", "use_qk_norm"} & config_of("keys of other families").keys()
