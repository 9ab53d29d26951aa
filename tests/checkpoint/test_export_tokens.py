"""An export's tokenizer gives training's tokens in `transformers` 4.57 and 5, and generation stops where it should."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
import tokenizers
import yaml
from support.exports import export, save_run
from support.models import write_config
from support.oracle import save_random_model
from support.transformers_4 import run_under_transformers_4
from tokenizers import normalizers, pre_tokenizers, processors
from transformers import AutoTokenizer, GenerationConfig
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

from phalanx.data.position import READING
from phalanx.data.tokenizer import load_tokenizer
from phalanx.errors import InputError

TEXTS = [" 2024", "def f(x):\n    return 1234 +  x", "café <|endoftext|> it's<|im_end|> done<s>x"]
END = {"eos_token": "<|endoftext|>"}
# The family, the pipeline, tokenizer_config.json, and whether the run followed tokenizer.json alone.
CASES = {
    "another's tokenizer in a qwen2": ("qwen2", "gpt2", {"tokenizer_class": "GPT2Tokenizer"}, False),
    "bytes in a qwen2": ("qwen2", "bytes", {}, False),
    "qwen2's own": ("qwen2", "qwen", END | {"tokenizer_class": "Qwen2Tokenizer"}, False),
    "a class with other rules": ("qwen3", "gpt2", END | {"tokenizer_class": "Qwen2Tokenizer"}, False),
    "a prefix space": ("mixtral", "spaced", END, False),
    "llama's class": ("llama", "llama", END | {"tokenizer_class": "LlamaTokenizer", "add_prefix_space": True}, False),
    "saved by release 5": (
        "mistral",
        "gpt2",
        END | {"tokenizer_class": "TokenizersBackend", "backend": "tokenizers", "extra_special_tokens": ["<|im_end|>"]},
        False,
    ),
    "an end token that the settings add": ("llama", "llama", {"eos_token": "<|im_end|>"}, False),
    "a run that saw neither it nor the template": ("llama", "llama", {"eos_token": "<|im_end|>"}, True),
}
SCRIPT = """
import json, pathlib, sys
loaded = {out.parent.name: transformers.AutoTokenizer.from_pretrained(out) for out in map(pathlib.Path, sys.argv[2:])}
print(json.dumps({case: dict(tokenizer(json.loads(sys.argv[1]))) for case, tokenizer in loaded.items()}))
"""


def write_tokenizer(folder, kind, settings):
    """Token 0 is <|endoftext|>, and 1 is <s>."""
    pipeline = tokenizers.Tokenizer(tokenizers.models.BPE())
    pipeline.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=kind == "spaced")
    if kind == "qwen":
        split = pre_tokenizers.Split(tokenizers.Regex(PRETOKENIZE_REGEX), "isolated")
        pipeline.normalizer = normalizers.NFC()
        pipeline.pre_tokenizer = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False, use_regex=False)])
    if kind == "llama":
        pipeline.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        pipeline.pre_tokenizer = None
        pipeline.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    options = {"special_tokens": ["<|endoftext|>", "<s>"], "initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
    lines = [*Path(subprocess.__file__).read_text().splitlines()[:200], *[" 2024 1234"] * 200]
    pipeline.train_from_iterator(lines, tokenizers.trainers.BpeTrainer(vocab_size=400, show_progress=False, **options))
    pipeline.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def make_run(folder, family, kind, settings, legacy, **keys):
    """A run with no model record. Returns the tokenizer as training had it."""
    source, run = save_random_model(write_config(folder / "source", family, vocab_size=416, **keys)), folder / "run"
    if kind != "bytes":
        write_tokenizer(source, kind, settings)
    tokenizer = load_tokenizer("bytes" if kind == "bytes" else source, legacy)
    tokenizer.save(run / "tokenizer")
    (run / "data").mkdir()
    (run / "data" / "text.bin").touch()
    (run / "resolved.yaml").write_text(yaml.safe_dump({"model": {"source": str(source)}, "data": {}}))
    save_run(run, source, data={} if legacy else {"reading": READING})
    return tokenizer


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    """For each case, the folder, training's tokens and the warnings."""
    made = {}
    for case, arguments in CASES.items():
        folder = tmp_path_factory.mktemp("case") / case
        tokenizer = make_run(folder, *arguments)
        tokens = [[*tokenizer.before, *tokenizer.encode(text)] for text in TEXTS]
        made[case] = folder / "out", tokens, export(folder / "run", folder / "out")["warnings"]
    return made


@pytest.mark.parametrize("case", CASES)
def test_release_5_gives_the_tokens_of_training(exports, case):
    out, tokens, warnings = exports[case]
    assert AutoTokenizer.from_pretrained(out)(TEXTS).input_ids == tokens
    assert AutoTokenizer.from_pretrained(out, trust_remote_code=True)(TEXTS).input_ids == tokens
    assert len(warnings) == (1 if case.endswith("in a qwen2") else 2 if CASES[case][3] else 0)


def test_release_4_gives_the_tokens_of_training(exports):
    printed = run_under_transformers_4(SCRIPT, json.dumps(TEXTS), *(out for out, _, _ in exports.values()))
    for case, inputs in json.loads(printed).items():
        assert inputs.keys() == {"input_ids", "attention_mask"}  # `generate` takes no others.
        assert inputs["input_ids"] == exports[case][1], case


@pytest.mark.parametrize(
    ("configured", "generating", "ends"),
    [(0, [0, 9], [0, 9]), (1, [1, 9], [1, 9, 0]), (None, None, 0), (77, 77, 0), ([0, 77], None, [0, 77])],
    ids=["a list", "a list without training's", "none", "another tokenizer's", "the config's list"],
)
def test_generation_stops_at_the_end_tokens(tmp_path, configured, generating, ends):
    make_run(tmp_path, "llama", "gpt2", END, legacy=True, eos_token_id=configured)
    source = {"eos_token_id": generating, "do_sample": True, "temperature": 0.6, "_from_model_config": True}
    (tmp_path / "source" / "generation_config.json").write_text(json.dumps(source))
    export(tmp_path / "run", tmp_path / "out")
    loaded = GenerationConfig.from_pretrained(tmp_path / "out")
    assert (loaded.eos_token_id, loaded.temperature) == (ends, 0.6)


def test_a_run_with_no_record_reads_its_sources_while_they_are_the_same(tmp_path):
    make_run(tmp_path, "llama", "gpt2", END | {"chat_template": "plain"}, legacy=True)
    source, run, out = tmp_path / "source", tmp_path / "run", tmp_path / "out"
    (source / "additional_chat_templates").mkdir()
    (source / "additional_chat_templates" / "tools.jinja").write_text("with tools")
    assert export(run, out)["warnings"] == []
    assert AutoTokenizer.from_pretrained(out).chat_template == {"default": "plain", "tools": "with tools"}

    write_config(source, "qwen2")
    write_tokenizer(source, "llama", END)
    assert ["It holds another" in warning for warning in export(run, out)["warnings"]] == [True, True]
    shutil.rmtree(source)
    assert len(export(run, out)["warnings"]) == 2
    assert AutoTokenizer.from_pretrained(out).chat_template == "plain"


def test_an_export_says_that_it_has_no_tokenizer_and_stays_out_of_a_checkpoint(tmp_path):
    make_run(tmp_path, "llama", "gpt2", END, legacy=False)
    run = tmp_path / "run"
    with pytest.raises(InputError, match="deleted with the checkpoint"):
        export(run, run / "checkpoints" / "step-00000001" / "hf")
    shutil.rmtree(run / "tokenizer")
    [warning] = export(run, run / "checkpoints" / "hf")["warnings"]
    assert "no tokenizer" in warning
