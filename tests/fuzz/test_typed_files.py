"""Run files, configs and corpora as people type them."""

import json

import pytest
from fuzz.mutations import changed_tree, seeds

from phalanx.data.text.prepare import prepare_tokens
from phalanx.data.tokenizer import load_tokenizer
from phalanx.errors import InputError
from phalanx.spec.config.load import load_run
from phalanx.spec.hf.source import read_model

RUN = "model: {source: ./model.json}\ndata: {train: a.txt}\ntrain: {steps: 1}\n"
DEEPSEEK = {
    "model_type": "deepseek_v3",
    "num_hidden_layers": 4,
    "n_routed_experts": 16,
    "moe_intermediate_size": 64,
    "qk_rope_head_dim": 16,
    "rope_scaling": {"type": "yarn", "factor": 40, "mscale": 1.0, "mscale_all_dim": 1.0},
}


def written(path, text):
    path.write_text(text)
    return path


@pytest.mark.parametrize(
    "unset",
    [
        "optimizer:\n  adagc:\n    # ratio: 1.1\n  spam:\nmoe:\n  rail:\n    anchors:\n",
        "log: {wandb: false}\nguard: {on_incident: None}\nmoe: {limit: off, rail: }\n",
    ],
    ids=["empty headings", "switched off"],
)
def test_what_is_left_empty_or_switched_off_takes_its_default(tmp_path, unset):
    plain = load_run(written(tmp_path / "run.yaml", RUN))
    assert load_run(written(tmp_path / "run.yaml", RUN + unset)) == plain


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("run.yaml", RUN + "log: {wandb: true}", "log.wandb must name a project"),
        ("run.yaml", f"```yaml\n{RUN}```", "line 1 is not valid YAML .*character '`'"),
        ("config.json", f"```json\n{json.dumps(DEEPSEEK)}\n```", "line 1 is not valid JSON .*near '```json"),
        ("config.json", json.dumps(DEEPSEEK | {"moe_intermediate_size": None}), "moe_intermediate_size must be"),
        ("config.json", json.dumps(DEEPSEEK).replace("1.0", "1e300"), "rope_scaling.mscale must be"),
        ("a.json", '[\n  {"text": "a"}\n]', "line 1: .*converts a list"),
        ("a.jsonl", '{"text": "a"}\r{"text": "b"}\r', r"line 1: .*\}\\r\{"),
    ],
    ids=range(7),
)
def test_the_message_names_the_cause(tmp_path, name, text, message):
    def prepare(path):
        prepare_tokens([path], load_tokenizer("bytes"), tmp_path / "out")

    with pytest.raises(InputError, match=message):
        {"run.yaml": load_run, "config.json": read_model}.get(name, prepare)(written(tmp_path / name, text))


def test_a_changed_config_gives_the_width_that_it_states_or_is_refused(tmp_path):
    widths = set()
    for random in seeds(60):
        config = changed_tree(DEEPSEEK, random)
        try:
            experts = read_model(written(tmp_path / "config.json", json.dumps(config))).shape.experts
        except InputError as error:
            assert "config.json" in str(error)
            continue
        if experts:
            assert experts.width == int(config.get("moe_intermediate_size", 2048))
            widths.add(experts.width)
    assert len(widths) > 1
