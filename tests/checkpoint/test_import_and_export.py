"""`transformers` writes the models that go in, and judges the ones that come out."""

import json
import os
import shutil

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from support.exports import export, import_tensor_shards, save_run
from support.oracle import router_biases
from support.ranks import run_ranks
from transformers import AutoConfig, AutoModelForCausalLM

from phalanx.checkpoint.hf import export as exporting
from phalanx.data.tokenizer import load_tokenizer
from phalanx.errors import InputError, RunError
from phalanx.spec.hf.source import read_model
from phalanx.spec.hf.weights import find_weights

SIZES = {"vocab_size": 37, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 4}
ROUTED = {
    "n_routed_experts": 4,
    "n_group": 2,
    "topk_group": 1,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 8,
    "first_k_dense_replace": 1,
}
LATENT = {"q_lora_rank": 8, "kv_lora_rank": 8, "qk_nope_head_dim": 4, "qk_rope_head_dim": 4, "v_head_dim": 6}
FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "mistral": {"sliding_window": 4},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {},
    "mixtral": {"num_local_experts": 3},
    "qwen3_moe": {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "mlp_only_layers": [0]},
    "glm4_moe": {**ROUTED, "attention_bias": True},
    "deepseek_v3": {**ROUTED, **LATENT, "num_key_value_heads": 4},
}
TOKENS = torch.arange(1, 13)[None]
EMBEDDING = "model.embed_tokens.weight"


def save_reference(folder, family, **options):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **SIZES | HEADS | FAMILIES[family]))
    for parameter in (*model.parameters(), *router_biases(model).values()):  # Norms and biases too, which start alike.
        torch.nn.init.normal_(parameter, std=0.3)
    model.save_pretrained(folder, **options)
    return model.eval()


def load_exported(folder):
    model, info = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(info.values()), info
    return model


def edit_weights(folder, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("made")
    save_reference(folder / "model", "qwen2")
    save_run(folder / "run", folder / "model", steps=(1, 2, 4))
    load_tokenizer("bytes").save(folder / "run" / "tokenizer")
    return folder


@pytest.fixture
def model(made, tmp_path):
    return shutil.copytree(made / "model", tmp_path / "model")


@pytest.fixture
def run(made, tmp_path):
    return shutil.copytree(made / "run", tmp_path / "run")


@pytest.mark.parametrize("family", FAMILIES)
def test_a_model_comes_back_with_the_same_logits(tmp_path, monkeypatch, family):
    monkeypatch.setattr(exporting, "SHARD_BYTES", 9000)
    monkeypatch.setattr(exporting, "SLAB_VALUES", 200)
    source, run, out = tmp_path / "source", tmp_path / "run", tmp_path / "out"
    reference = save_reference(source, family, max_shard_size="9KB")
    run_ranks(3, lambda rank: save_run(run, source, (1,), rank, 3, dist.distributed_c10d._get_default_store()))
    assert export(run, out)["parameters"] == reference.num_parameters()
    assert torch.equal(load_exported(out)(TOKENS).logits, reference(TOKENS).logits)
    theirs, ours = (json.loads((f / "model.safetensors.index.json").read_text())["weight_map"] for f in (source, out))
    assert ours.keys() == theirs.keys()
    assert len(set(ours.values())) > 1


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
def test_stacked_experts_load_as_separate_ones_do(tmp_path, family):
    save_reference(tmp_path / "separate", family)
    save_reference(tmp_path / "stacked", family, save_original_format=False)
    assert "model.layers.1.mlp.experts.gate_up_proj" in load_file(tmp_path / "stacked" / "model.safetensors")
    pairs = zip(
        import_tensor_shards(tmp_path / "separate", 1, 3), import_tensor_shards(tmp_path / "stacked", 1, 3), strict=True
    )
    assert all(torch.equal(separate.data, stacked.data) for separate, stacked in pairs)


@pytest.mark.parametrize(
    "change",
    [
        lambda tensors: tensors.update({"lm_head.weight": tensors.pop(EMBEDDING)}),
        lambda tensors: tensors.update({"lm_head.weight": tensors[EMBEDDING].clone()}),
        lambda tensors: tensors.update({"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(2)}),
        lambda tensors: tensors.update({name.removeprefix("model."): tensors.pop(name) for name in list(tensors)}),
    ],
    ids=["tied under the output's name", "tied under both", "saved rotary angles", "saved without a head"],
)
def test_other_spellings_of_bf16_weights_load(model, change):
    edit_weights(model, lambda tensors: tensors.update({name: tensor.bfloat16() for name, tensor in tensors.items()}))
    expected = {name: tensor.float() for name, tensor in load_file(model / "model.safetensors").items()}
    edit_weights(model, change)
    assert all(
        torch.equal(tensor_shard.data, expected[tensor_shard.name][tensor_shard.box])
        for tensor_shard in import_tensor_shards(model, 1, 3)
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.pop("model.norm.weight"), r"lack model\.norm\.weight"),
        (lambda tensors: tensors.update({"model.norm.weight": torch.ones(17)}), r"\[17\].*calls for \[16\]"),
        (lambda tensors: tensors.update({EMBEDDING: tensors[EMBEDDING].to(torch.int8)}), "is I8"),
        (lambda tensors: tensors.update({EMBEDDING: tensors[EMBEDDING].to(torch.float8_e4m3fn)}), "is F8_E4M3"),
        (lambda tensors: tensors.update({"lm_head.bias": torch.ones(37)}), r"holds lm_head\.bias"),
        (lambda tensors: tensors.update({"lm_head.weight": tensors[EMBEDDING] + 1}), "tie_word_embeddings"),
    ],
)
def test_weights_that_are_not_the_configs_are_refused(model, change, message):
    edit_weights(model, change)
    with pytest.raises(InputError, match=message):
        import_tensor_shards(model)


def test_files_that_cannot_be_used_are_refused(model):
    def assert_refused(message):
        with pytest.raises(InputError, match=message):
            find_weights(read_model(model))

    file, index = model / "model.safetensors", model / "model.safetensors.index.json"
    shutil.copy(file, model.parent / "outside.safetensors")
    os.truncate(file, file.stat().st_size - 1)
    assert_refused("cut short")
    file.unlink()
    assert_refused(r"has no model\.safetensors")
    (model / "pytorch_model.bin").touch()
    assert_refused("is a pickle")
    for shard, message in [
        ("../outside.safetensors", "beside its index"),
        ("gone", "gone is missing"),
        (3, "weight_map"),
    ]:
        index.write_text(json.dumps({"weight_map": {EMBEDDING: shard}}))
        assert_refused(message)


def test_step_average_and_dtype(run, model, tmp_path):
    out, weights = tmp_path / "out", load_file(model / "model.safetensors")[EMBEDDING].double()
    for options, steps, dtype in [
        ([], [4], torch.float32),
        (["--step", 2, "--dtype", "bf16"], [2], torch.bfloat16),
        (["--average", 3], [4, 2, 1], torch.float32),
        (["--average", 2, "--step", 2, "--dtype", "FP16"], [2, 1], torch.float16),
    ]:
        assert export(run, out, *options)["steps"] == steps
        exported = load_exported(out).get_output_embeddings().weight
        assert exported.dtype == dtype
        assert torch.equal(exported, (weights * sum(steps) / len(steps)).to(dtype))
    assert json.loads((out / "config.json").read_text())["torch_dtype"] == "float16"
    assert (out / "tokenizer.json").read_bytes() == (run / "tokenizer" / "tokenizer.json").read_bytes()


def test_a_published_deepseek_folder_exports_without_what_was_not_trained(tmp_path):
    source, run, out = tmp_path / "source", tmp_path / "run", tmp_path / "out"
    ((name, bias),) = router_biases(save_reference(source, "deepseek_v3")).items()
    edit_weights(source, lambda tensors: tensors.update({"model.layers.2.eh_proj.weight": torch.ones(16, 32)}))
    config = json.loads((source / "config.json").read_text())
    config |= {"num_nextn_predict_layers": 1, "quantization_config": {"quant_method": "fp8"}, "aux_loss_alpha": 1e-3}
    (source / "config.json").write_text(json.dumps(config))
    notices = " ".join(read_model(source).notices())
    assert all(key in notices for key in ("num_nextn_predict_layers", "quantization_config", "aux_loss_alpha"))
    save_run(run, source, steps=(1, 2))
    export(run, out, "--average", 2, "--dtype", "bf16")
    exported = load_exported(out)
    assert exported.config.num_nextn_predict_layers == 0
    assert torch.equal(router_biases(exported)[name], 1.5 * bias)

    (source / "config.json").write_text(json.dumps(config | {"num_nextn_predict_layers": 0}))
    with pytest.raises(InputError, match=r"holds model\.layers\.2\.eh_proj"):
        import_tensor_shards(source)
    edit_weights(source, lambda tensors: tensors.update({EMBEDDING: tensors[EMBEDDING].to(torch.float8_e4m3fn)}))
    with pytest.raises(InputError, match=r"F8_E4M3.*not quantised"):
        import_tensor_shards(source)


def test_a_config_typed_by_hand_exports_as_transformers_needs_it(model, tmp_path):
    reference, config = load_exported(model), json.loads((model / "config.json").read_text())
    typed = {"model_type": "Qwen2", "rms_norm_eps": "1e-6", "hidden_size": 16.0, "architectures": None}
    (model / "config.json").write_text(json.dumps({**config, **typed}))
    save_run(tmp_path / "run", model)
    export(tmp_path / "run", tmp_path / "out")
    assert torch.equal(load_exported(tmp_path / "out")(TOKENS).logits, reference(TOKENS).logits)


def test_a_request_that_cannot_be_met_says_what_there_is(run, model, tmp_path):
    out = tmp_path / "out"
    with pytest.raises(InputError, match=r"no checkpoint of step 3\. The saved steps are 1, 2, 4"):
        export(run, out, "--step", 3)
    with pytest.raises(InputError, match="has 2 of the 3 checkpoints needed up to step 2"):
        export(run, out, "--step", 2, "--average", 3)
    with pytest.raises(InputError, match="holds no checkpoint"):
        export(model, out)
    with pytest.raises(InputError, match="--out: cannot write"):
        export(run, model / "config.json" / "out")
    save_run(run, model, steps=(10**6,))
    with pytest.raises(InputError, match=r"too large for torch\.float16"):
        export(run, out, "--dtype", "fp16")
    assert set(tmp_path.iterdir()) == {model, run}


def test_an_export_replaces_only_an_earlier_export(run, model, tmp_path, monkeypatch):
    before = contents(model)
    with pytest.raises(InputError, match=r"config\.json was not written by phalanx export"):
        export(run, model)
    assert contents(model) == before

    out = tmp_path / "out"
    out.mkdir()
    (out / "notes.txt").write_text("mine")
    export(run, out)
    monkeypatch.setattr(exporting, "SHARD_BYTES", 9000)
    files = export(run, out, "--step", 1)["files"]
    assert "model.safetensors" not in files
    assert contents(out).keys() == {*files, "notes.txt", "phalanx-export.json"}

    before = contents(out)
    os.truncate(run / "checkpoints" / "step-00000004" / "rank-00000.safetensors", 100)
    with pytest.raises(RunError, match=r"rank-00000\.safetensors is damaged.*--step"):
        export(run, out)
    assert contents(out) == before
