"""A file is read as what it holds, or is refused by cause."""

import bz2
import gzip
import io
import json
import lzma
import random
import tarfile
import tracemalloc

import numpy as np
import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest

from phalanx.data.text import json_lines
from phalanx.data.text.prepare import prepare_tokens
from phalanx.data.tokenizer import load_tokenizer
from phalanx.errors import InputError

BYTES = load_tokenizer("bytes")
TEXTS = ["first café", None, "second\n", None, "third one."]
LINES = "".join(json.dumps({"id": 1, "text": text}) + "\n" for text in TEXTS).encode()
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 123\n"
TOKENS = np.random.default_rng(0).integers(0, 50_000, 2001)


def table_as(write):
    write(pyarrow.table({"id": range(5), "text": TEXTS}), file := io.BytesIO())
    return file.getvalue()


def write_stream(table, file):
    with pyarrow.ipc.new_stream(file, table.schema) as writer:
        writer.write_table(table, max_chunksize=2)


def tar_of(content):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as archive:
        member = tarfile.TarInfo("a.txt")
        member.size = len(content)
        archive.addfile(member, io.BytesIO(content))
    return file.getvalue()


def tokens_of(validation):
    rows = validation.read(range(len(validation))).tokens
    return [*rows[:, :-1].flat, rows[-1, -1]]


RECORDS = {
    "train.jsonl.00": LINES,
    "train.jsonlines": b"\xef\xbb\xbf\r\n" + LINES.replace(b"\n", b"\r\n"),
    "train.txt": LINES.replace(b'{"id": 1, "text": null}', b"null"),
    "part-00000": LINES.replace(b"null", b"NaN"),
    "part-0.gz": gzip.compress(LINES),
    "part-0.bz2": bz2.compress(LINES),
    "a.jsonl.xz": lzma.compress(LINES[:9]) + lzma.compress(LINES[9:]),
    "data-00000-of-00001.arrow": table_as(write_stream),
    "a.arrow": table_as(pyarrow.feather.write_feather),
    "a.arrow.xz": lzma.compress(table_as(write_stream)),
    "a.parquet": table_as(pyarrow.parquet.write_table),
    "a.pq": table_as(pyarrow.parquet.write_table),
}


@pytest.mark.parametrize("name", RECORDS)
def test_records_are_read_under_any_name_and_null_rows_are_counted(corpus, held_out, tmp_path, name):
    (tmp_path / name).write_bytes(RECORDS[name])
    assert bytes(tokens_of(held_out(name))) == "".join(filter(None, TEXTS)).encode()[:25]
    assert corpus(name).notices == (f"Rows of {tmp_path / name} that are skipped because their text is null: 2.",)


@pytest.mark.parametrize("text", ['{"a": 1} is JSON.\nThis\nis not.', "{\\rtf1 braces}", '{\n  "a": 1\n}\n', "[1] See"])
def test_text_with_braces_stays_text(held_out, tmp_path, text):
    (tmp_path / "a.txt").write_text(text)
    assert bytes(tokens_of(held_out("a.txt", seq_len=1))) == text.encode()


REFUSED = {
    **dict.fromkeys(
        ["p.txt", "p.jsonl", "p.jsonl.gz", "p.parquet", "p.arrow", "p.npy", "p.ds", "p.bin"], (POINTER, "git lfs pull")
    ),
    "train.jsonl.01": (LINES[9:20], "line 1: not valid JSON"),
    "xab": (LINES[9:], "line 1: not valid JSON"),
    "printed.txt": (b"{'text': 'a'}\n", "line 1: not valid JSON"),
    "other.txt": (LINES.replace(b"text", b"body"), "no field 'text'"),
    "list.txt": (json.dumps([{"text": "a"}], indent=1).encode(), "converts a list"),
    "a.tar.gz": (gzip.compress(tar_of(b"some text")), "tar archive"),
    "a.jsonl": (gzip.compress(LINES), r"end its name in \.gz"),
    "a.csv": (b"id,text\n1,some text\n", "is a table"),
    "cut.jsonl.xz": (lzma.compress(LINES)[:-20], "cannot be read"),
    "cut.txt.xz": (lzma.compress(b"words " * 50_000)[:-20], "cannot be read"),
    "cut.arrow": (table_as(write_stream)[:-20], "cannot be read"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_read_is_refused_by_cause(corpus, tmp_path, name):
    content, cause = REFUSED[name]
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=f"{name}.*{cause}"):
        corpus(name)


@pytest.mark.parametrize("name", ["m.bin", "m.idx", "words/tokenizer.json"])
def test_a_git_lfs_pointer_in_place_of_one_file_of_several(corpus, megatron, words, tmp_path, name):
    megatron("m", [[TOKENS]])
    (tmp_path / name).write_bytes(POINTER)
    with pytest.raises(InputError, match=f"{name} is a Git LFS pointer"):
        corpus("m", tokenizer="words")


@pytest.mark.parametrize(
    ("dtype", "vocab", "tokens"),
    [
        ("int64", 50_257, TOKENS),
        ("int64", 128_256, TOKENS),
        ("int64", 50_257, np.full(13, 33_000)),
        ("int64", 256, TOKENS % 3),
        ("int64", 50_257, np.concatenate([np.zeros(5000, int), TOKENS])),
        ("uint32", 50_257, TOKENS),
        ("uint32", 256, TOKENS % 2),
        ("uint8", 50_257, np.frombuffer(json.__doc__.encode()[:2000], "u1")),
    ],
)
def test_a_bare_file_of_another_width_is_refused_until_its_type_is_stated(held_out, tmp_path, dtype, vocab, tokens):
    tokens.astype(dtype).tofile(tmp_path / "a.bin")
    with pytest.raises(InputError, match=rf"a\.bin .* looks like {dtype}; set data\.token_dtype to {dtype}"):
        held_out("a.bin", vocab=vocab)
    assert tokens_of(held_out("a.bin", vocab=vocab, token_dtype=dtype, seq_len=1)) == tokens.tolist()


@pytest.mark.parametrize("dtype", ["<f4", "<f8", ">i4", ">i8"])
def test_a_bare_file_of_a_type_that_is_not_read(corpus, tmp_path, dtype):
    (TOKENS % 200).astype(dtype).tofile(tmp_path / "a.bin")
    with pytest.raises(InputError, match=r"looks like (float|big-endian).*token_dtype"):
        corpus("a.bin", vocab=2**16)


def test_a_stated_type_is_obeyed_with_a_notice_if_it_looks_wrong(corpus, tmp_path):
    TOKENS.astype("<i8").tofile(tmp_path / "a.bin")
    assert "looks like int64, but is read as uint32" in corpus("a.bin", token_dtype="uint32").notices[0]


@pytest.mark.parametrize("vocab", [4, 65, 256, 4096, 50_257, 2**16, 128_256])
def test_real_tokens_are_not_taken_for_another_type(corpus, tmp_path, vocab):
    for seed in range(20):
        tokens = np.random.default_rng(seed).zipf(1.2, 4096) % vocab
        tokens[np.arange(4096) % 512 > 100 * (1 + seed % 6)] = 0
        tokens.astype("<u2" if vocab <= 2**16 else "<u4").tofile(tmp_path / f"{seed}.bin")
    assert not corpus("*.bin", vocab=vocab).notices


@pytest.mark.parametrize(("dtype", "first_line"), [("<u2", "gpt2|2"), ("<u4", "a/b|4"), ("<u4", None), ("<u2", "gpt2")])
def test_datatroves_files(held_out, tmp_path, dtype, first_line):
    (tmp_path / "d").mkdir()
    for name, tokens, ends in (("0.ds", TOKENS[:20], [3, 3, 9, 20]), ("1.ds", TOKENS[20:41], [8, 21])):
        tokens.astype(dtype).tofile(tmp_path / "d" / name)
        np.array(ends, "<u8").tofile(tmp_path / "d" / f"{name}.index")
        if first_line:
            (tmp_path / "d" / f"{name}.metadata").write_text(f"{first_line}\n{len(tokens)}\n{len(tokens)} T")
    held = held_out("d/*", document_mask=True)
    assert tokens_of(held) == TOKENS[:41].tolist()
    assert np.flatnonzero(held.read(range(10)).document_starts[:, :-1]).tolist() == [0, 3, 9, 20, 28]
    TOKENS[:18].astype(dtype).tofile(tmp_path / "d/0.ds")
    with pytest.raises(InputError, match=r"0\.ds is damaged or cut short"):
        held_out("d/*.ds")
    (tmp_path / "d/1.ds.index").unlink()
    if first_line:
        assert tokens_of(held_out("d/1.ds")) == TOKENS[20:41].tolist()


def test_a_long_line_gives_the_text_that_json_gives(tmp_path, monkeypatch):
    monkeypatch.setattr(json_lines, "LONG_LINE", 512)
    choose = random.Random(0).choices
    texts = ["".join(choose('ab é漢🙂\ufeff"\\\n{[]}u', k=size)) for size in (0, 5, 40, 300, 3000, 90_000)]
    texts += ["é" * 70_000, "🙂" * 70_000]
    records = [{"meta": {"text": [[text], 1]}, "text": text, "raw": text[::-1], "n": [1] * 300} for text in texts]
    lines = [json.dumps(record, ensure_ascii=escaped) for escaped in (True, False) for record in records]
    (tmp_path / "a.jsonl").write_text("\ufeff" + "\r\n".join(lines), newline="")
    assert prepare_tokens([tmp_path / "a.jsonl"], BYTES, tmp_path / "out").documents == 14
    assert np.fromfile(tmp_path / "out.bin", "<u2").astype("u1").tobytes() == "".join(texts * 2).encode()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"text": "TEXT', "not valid JSON"),
        (b'{"text": "TEXT"', "not valid JSON"),
        (b'{"text": "TEXT", "a": [1}', "not valid JSON"),
        (b'{"text": "TEXT"}{"text": "b"}', "not valid JSON"),
        (b'{"text": "TEXT\\x"}', "not valid JSON"),
        (b'{"text": "TEXT\xe9"}', "not UTF-8"),
        (b'{"text": "TEXT\\ud800"}', "surrogate"),
        (b'{"text": ["TEXT"]}', "'text' is list"),
        (b'[{"text": "TEXT"}]', "converts a list"),
    ],
)
def test_a_bad_long_line_is_named(tmp_path, line, message):
    (tmp_path / "a.jsonl").write_bytes(b'{"text": "a"}\n' + line.replace(b"TEXT", b"a" * 2**20) + b"\n")
    with pytest.raises(InputError, match=f"line 2: .*{message}"):
        prepare_tokens([tmp_path / "a.jsonl"], BYTES, tmp_path / "out")


def test_a_long_line_is_in_memory_once(tmp_path):
    line = '{"text": "🙂'.encode() + b"word " * 8_000_000 + b'"}\n'
    (tmp_path / "a.jsonl").write_bytes(line * 2)
    tracemalloc.start()
    done = prepare_tokens([tmp_path / "a.jsonl"], BYTES, tmp_path / "out")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    for name in ("a.jsonl", "out.bin"):
        (tmp_path / name).unlink()
    assert done.tokens == 2 * 40_000_004 and peak < 1.6 * len(line)
