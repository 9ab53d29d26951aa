import gzip
import json
import random
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import tokenizers
from support.outside import hub_folder

from phalanx.data.text import documents, prepare
from phalanx.data.text.prepare import prepare_tokens
from phalanx.data.tokenizer import load_tokenizer
from phalanx.errors import InputError

BYTES = load_tokenizer("bytes")
LINES = b'{"text": "caf\xc3\xa9\\n"}\n{"id": 1, "text": ""}\n{"text": "a\xe2\x80\xa8b"}\n'
TEXTS = ["café\n", "", "a\u2028b"]


def awkward_text():
    parts = [
        *Path(json.decoder.__file__).read_text().split(" "),
        " " * 300,
        "\r\n",
        "1234567" * 40,
        "漢字。",
        "e\u0301",
    ]
    parts += ["🙂", "<|endoftext|>", "it's", "\n\n\n"] * 20
    choose = random.Random(0).choice
    return "".join(choose(parts) + choose(["", " "]) for _ in range(12_000))


def pair(prefix):
    return Path(f"{prefix}.bin").read_bytes(), Path(f"{prefix}.idx").read_bytes()


def command(*arguments, cwd):
    line = [Path(sys.executable).with_name("phalanx"), "prepare", *arguments]
    return subprocess.run(line, cwd=cwd, capture_output=True, text=True, timeout=60)


def test_the_command_writes_megatrons_bytes_and_keeps_token_70000(words, megatron, tmp_path):
    (tmp_path / "a.jsonl").write_text('{"body": "w10 w11 w70000"}\n{"body": "w300"}\n')
    arguments = ["a.jsonl", "--tokenizer", "words", "--out", "new/a.v1", "--json"]
    done = command(*arguments, "--text-key", "body", cwd=tmp_path)
    assert json.loads(done.stdout).items() >= {"documents": 2, "tokens": 6, "dtype": "int32", "eos": 0}.items()
    megatron("expected", [[[10, 11, 70_000, 0]], [[300, 0]]], "<i4", 4)
    assert pair(tmp_path / "new/a.v1") == pair(tmp_path / "expected")

    arguments.append("--overwrite")
    refused = command(*arguments, cwd=tmp_path)
    assert (refused.returncode, refused.stdout) == (2, "")
    assert "a.jsonl, line 1" in refused.stderr and "--text-key" in refused.stderr
    assert pair(tmp_path / "new/a.v1") == pair(tmp_path / "expected")
    assert len(list((tmp_path / "new").iterdir())) == 2

    command(*arguments, "--text-key", "body", "--no-eos", cwd=tmp_path)
    assert np.fromfile(tmp_path / "new/a.v1.bin", "<i4").tolist() == [10, 11, 70_000, 300]


@pytest.mark.parametrize("name", ["a.jsonl", "WINDOWS.JSONL", "a.json.gz", "a.jsonl.zst", "a.parquet"])
def test_every_container_gives_the_same_pair(megatron, tmp_path, name):
    (tmp_path / "a.jsonl").write_bytes(LINES)
    (tmp_path / "WINDOWS.JSONL").write_bytes(b"\xef\xbb\xbf" + LINES.replace(b"\n", b"\r\n \r\n"))
    (tmp_path / "a.json.gz").write_bytes(gzip.compress(LINES[:9]) + gzip.compress(LINES[9:]))
    (tmp_path / "a.jsonl.zst").write_bytes(pyarrow.compress(LINES, "zstd", asbytes=True))
    pyarrow.parquet.write_table(pyarrow.table({"id": [1, 2, 3], "text": TEXTS}), tmp_path / "a.parquet", 2)
    progress = []
    prepare_tokens([tmp_path / name], BYTES, tmp_path / "out", on_progress=lambda *state: progress.append(state))
    megatron("expected", [[list(text.encode())] for text in TEXTS if text])
    assert pair(tmp_path / "out") == pair(tmp_path / "expected")
    assert progress[-1] == ((tmp_path / name).stat().st_size,) * 2


def test_compressed_text(tmp_path):
    text = awkward_text().encode()
    (tmp_path / "a.txt.gz").write_bytes(gzip.compress(b"\xef\xbb\xbf" + text))
    assert prepare_tokens([tmp_path / "a.txt.gz"], BYTES, tmp_path / "out").documents == 1
    assert np.fromfile(tmp_path / "out.bin", "<u2").tolist() == list(text)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'\n{"text": "a"}\n{"text": "b', "line 3: not valid JSON"),
        ("a.jsonl", b"[" * 100_000, "line 1: not valid JSON"),
        ("a.jsonl", b'["a"]', "line 1: not a JSON object"),
        ("a.jsonl", b'{"text": 1}', "line 1: 'text' is int"),
        ("a.jsonl", b'{"text": "\\ud800"}', "line 1: .*surrogate"),
        ("a.jsonl", b'\n{"text": "\xe9"}', "line 2: this is not UTF-8"),
        ("a.jsonl.gz", gzip.compress(LINES)[:-12], "cannot be read"),
        ("a.txt.gz", gzip.compress(LINES)[:-12], "cannot be read"),
        ("a.txt", b"fine\n" * 20_000 + b"caf\xe9\n", "line 20001: this is not UTF-8"),
        ("a.txt", b"", "give files that hold some"),
        ("a.parquet", b"PAR1 and no more", "cannot be read"),
        ("a.bin", b"ab", "already holds tokens"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_named_and_leaves_nothing(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        prepare_tokens([tmp_path / name], BYTES, tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == [name]


def trained_tokenizer(kind, folder):
    """The families whose tokens depend most on where a text starts."""
    pipeline = tokenizers.Tokenizer(tokenizers.models.BPE())
    if kind == "prepended":
        steps = [tokenizers.normalizers.Prepend("▁"), tokenizers.normalizers.Replace(" ", "▁")]
        pipeline.normalizer = tokenizers.normalizers.Sequence(steps)
    elif kind == "metaspace":
        pipeline.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    else:
        pipeline.normalizer = tokenizers.normalizers.NFC()
        pattern = tokenizers.Regex(r" ?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+")
        pipeline.pre_tokenizer = tokenizers.pre_tokenizers.Split(pattern, "isolated")
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=600, special_tokens=["<|endoftext|>"], show_progress=False)
    pipeline.train_from_iterator(awkward_text().splitlines(keepends=True), trainer)
    pipeline.save(str(folder / "tokenizer.json"))
    return folder


@pytest.mark.parametrize("kind", ["prepended", "metaspace", "split", "SmolLM2"])
def test_a_text_read_in_chunks_gets_the_tokens_of_the_whole(tmp_path, monkeypatch, kind):
    folder = hub_folder() if kind == "SmolLM2" else trained_tokenizer(kind, tmp_path)
    monkeypatch.setattr(documents, "BLOCK", 300)
    monkeypatch.setattr(prepare, "LONGEST_UNCUT", 6000)
    monkeypatch.setattr(prepare, "_BATCH_CHUNKS", 50)
    text = awkward_text()
    (tmp_path / "a.txt").write_bytes(text.encode())
    prepare_tokens([tmp_path / "a.txt"], load_tokenizer(folder), tmp_path / "out", append_eos=False)
    expected = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids
    assert np.fromfile(tmp_path / "out.bin", "<u2").tolist() == expected

    (tmp_path / "a.txt").write_text("a" * 7000)
    with pytest.raises(InputError, match="6,000 characters in a row"):
        prepare_tokens([tmp_path / "a.txt"], load_tokenizer(folder), tmp_path / "other")


def test_memory_does_not_grow_with_a_text(tmp_path):
    with (tmp_path / "a.txt").open("wb") as file:
        file.truncate(50_000_000)
    tracemalloc.start()
    done = prepare_tokens([tmp_path / "a.txt"], BYTES, tmp_path / "out")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    (tmp_path / "out.bin").unlink()
    assert done.tokens == 50_000_000 and peak < 20e6


def test_a_document_too_long_for_one_sequence_becomes_several(megatron, tmp_path, monkeypatch):
    monkeypatch.setattr("phalanx.data.tokens.megatron.LONGEST_SEQUENCE", 3)
    (tmp_path / "a.jsonl").write_text('{"text": "abcdefg"}\n{"text": "hij"}')
    prepare_tokens([tmp_path / "a.jsonl"], BYTES, tmp_path / "out")
    megatron("expected", [[list(b"abc"), list(b"def"), list(b"g")], [list(b"hij")]])
    assert pair(tmp_path / "out") == pair(tmp_path / "expected")


@pytest.mark.parametrize("name", ["bytes", "SmolLM2"])
def test_transformers_loads_a_saved_tokenizer(tmp_path, name):
    from transformers import AutoTokenizer

    ours = BYTES if name == "bytes" else load_tokenizer(hub_folder())
    ours.save(tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    theirs = AutoTokenizer.from_pretrained(tmp_path)
    text = " It 's 12345 naïve 漢字 🙂 .\r\n" + ("".join(map(chr, range(2048))) if name == "bytes" else "")
    assert theirs(text).input_ids == ours.encode(text)
    assert theirs.decode(ours.encode(text)) == ours.decode(ours.encode(text)) == text
    assert theirs.eos_token_id == ours.eos
    assert ours.decode([-1, *ours.encode("a"), ours.vocab_size, 2**70]) == "a"


@pytest.mark.parametrize(("settings", "eos"), [('{"model_max_length": 1024}', 1), ('{"eos_token": null}', None)])
def test_gpt2s_end_token_is_known_though_its_settings_leave_it_out(tmp_path, settings, eos):
    pipeline = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0, "<|endoftext|>": 1}, []))
    pipeline.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text(settings)
    load_tokenizer(tmp_path).save(tmp_path / "kept")
    assert load_tokenizer(tmp_path).eos == load_tokenizer(tmp_path / "kept").eos == eos
