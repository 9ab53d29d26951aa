"""Documents get the tokens that `transformers` gives with the same files, and an older run keeps its own."""

import json

import numpy as np
import pytest
import tokenizers

from phalanx.data.text import documents
from phalanx.data.text.prepare import prepare_tokens
from phalanx.data.tokenizer import load_tokenizer

TEXTS = ["plain words " * 90, "a <end> b<s>c <tool>  <pad> [X] </s>"]
LISTED = {"content": "<end>", "special": True, "normalized": False, "lstrip": True}
CASES = {
    "a template with BOS": ("<s> $A", {"bos_token": "<s>", "eos_token": "</s>"}, {}),
    "a template with both": ("<s> $A </s>", {"eos_token": "</s>"}, {}),
    "a template that ends otherwise": ("$A <s>", {"eos_token": "</s>"}, {}),
    "a key that the template contradicts": (None, {"bos_token": "<s>", "add_bos_token": True}, {}),
    "an EOS that only the config names": (None, {"eos_token": "<end>", "pad_token": "<pad>"}, {}),
    "listed tokens": (
        None,
        {"eos_token": "<end>", "added_tokens_decoder": {"259": LISTED, "258": {"content": "[X]"}}},
        {"special_tokens_map.json": {"eos_token": "</s>", "pad_token": "<pad>"}},
    ),
    "additional tokens": (None, {"additional_special_tokens": ["<tool>", "[X]"], "image_token": "<pad>"}, {}),
    "extra tokens": (None, {"extra_special_tokens": {"tool_token": "<tool>"}, "eos_token": "<end>"}, {}),
    "the map": (
        None,
        {"eos_token": "</s>"},
        {"special_tokens_map.json": {"eos_token": LISTED, "additional_special_tokens": ["<tool>"]}},
    ),
    "added_tokens.json": (None, {"eos_token": "<end>"}, {"added_tokens.json": {"<end>": 259, "[X]": 258}}),
    "split special tokens": ("<s> $A", {"eos_token": "</s>", "split_special_tokens": True}, {}),
}


def write_tokenizer(folder, template, config, others):
    load_tokenizer("bytes").save(folder)
    pipeline = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    pipeline.add_special_tokens(["<s>", "</s>"])
    if template:
        framing = tokenizers.processors.TemplateProcessing(template, special_tokens=[("<s>", 256), ("</s>", 257)])
        pipeline.post_processor = tokenizers.processors.Sequence([tokenizers.processors.ByteLevel(), framing])
    pipeline.save(str(folder / "tokenizer.json"))
    for name, fields in {
        "tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast"} | config,
        **others,
    }.items():
        (folder / name).write_text(json.dumps(fields))
    return folder


@pytest.mark.parametrize("case", CASES)
def test_documents_have_the_tokens_that_transformers_gives(tmp_path, monkeypatch, case):
    from transformers import AutoTokenizer

    monkeypatch.setattr(documents, "BLOCK", 300)
    folder = write_tokenizer(tmp_path / "source", *CASES[case])
    (tmp_path / "a.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in TEXTS))
    ours = load_tokenizer(folder)
    ours.save(tmp_path / "run/tokenizer")
    prepare_tokens([tmp_path / "a.jsonl"], ours, tmp_path / "out")
    for oracle in map(AutoTokenizer.from_pretrained, (folder, tmp_path / "run/tokenizer")):
        eos, expected = oracle.eos_token_id, []
        for text in TEXTS:
            has_eos = eos is None or oracle("a").input_ids[-1] == eos
            expected += oracle(text).input_ids + ([] if has_eos else [eos])
        assert np.fromfile(tmp_path / "out.bin", "<u2").tolist() == expected
        assert (ours.eos, ours.vocab_size) == (eos, len(oracle))
    kept = load_tokenizer(tmp_path / "run/tokenizer")
    assert (kept.fingerprint, kept.bos, kept.eos) == (ours.fingerprint, ours.bos, ours.eos)


def test_a_key_that_the_template_contradicts_gets_a_notice(corpus, tmp_path):
    write_tokenizer(tmp_path / "source", *CASES["a key that the template contradicts"])
    (tmp_path / "a.txt").write_text("some text")
    assert "add_bos_token" in corpus("a.txt", tokenizer="source").notices[0]


def test_no_eos_also_leaves_out_the_templates(tmp_path):
    (tmp_path / "a.txt").write_text("ab")
    tokenizer = load_tokenizer(write_tokenizer(tmp_path / "source", *CASES["a template with both"]))
    assert prepare_tokens([tmp_path / "a.txt"], tokenizer, tmp_path / "out", append_eos=False).bos == 256
    assert np.fromfile(tmp_path / "out.bin", "<u2").tolist() == [256, *b"ab"]


def test_a_run_of_the_first_release_goes_on_as_it_began(corpus, save_position, tmp_path):
    """It has no BOS, spells out its EOS, reads records as text and int64 as uint16, and trains on validation data."""
    write_tokenizer(tmp_path / "runs/run/tokenizer", "<s> $A", {"eos_token": "<end>"}, {})
    (tmp_path / "a.jsonl.00").write_text('{"text": "one <end> two"}\n{"text": "three"}\n')
    np.arange(300, 310).tofile(tmp_path / "s0.bin")
    np.arange(400, 420, dtype="<u2").tofile(tmp_path / "s1.bin")
    cursors = [
        {"path": name, "relative_path": f"../../{name}", "fingerprint": "", "tokens": tokens}
        | {"weight": weight, "shuffle": number, "taken": 0}
        for number, (name, tokens, weight) in enumerate([("a.jsonl.00", 44, 5), ("s?.bin", 60, 7)])
    ]
    saved = {"version": 1, "seq_len": 4, "cursors": cursors, "blended": 2, "drawn": 3}
    for _ in range(2):
        save_position(saved)
        opened = corpus(["a.jsonl.00", "s?.bin"], validation="s1.bin", tokenizer="runs/run/tokenizer")
        position = opened.train.start(saved)
        # As that release reads them.
        assert opened.train.read(position, range(6)).tokens.tolist() == [
            [110, 100, 62, 32, 116],
            [305, 0, 0, 0, 306],
            [125, 10, 123, 34, 116],
            [309, 0, 0, 0, 400],
            [400, 401, 402, 403, 404],
            [123, 34, 116, 101, 120],
        ]
        saved = position.to_json()
    assert len(opened.notices) == 3 and all("began" in notice for notice in opened.notices)
    assert (opened.tokenizer.bos, opened.tokenizer.eos) == (None, None)
