import os
import struct
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from phalanx.checkpoint.resume import saved_position
from phalanx.data.corpus import open_corpus
from phalanx.errors import InputError

TOKENS = np.arange(300, 341)


def llmc(tokens, magic=20240520, version=1, dtype="<u2"):
    return struct.pack("<3i", magic, version, len(tokens)).ljust(1024, b"\0") + np.array(tokens, dtype).tobytes()


@pytest.fixture
def whole(held_out):
    """Every sample of a source, in order."""

    def read(name, **settings):
        held = held_out(name, **settings)
        return held.read(range(len(held)))

    return read


def joined(rows):
    assert np.array_equal(rows[1:, 0], rows[:-1, -1])
    return [*rows[:, :-1].flat, rows[-1, -1]]


@pytest.mark.parametrize(
    ("name", "content", "settings"),
    [
        ("nano.bin", TOKENS.astype("<u2").tobytes(), {}),
        ("wide.bin", TOKENS.astype("<u4").tobytes(), {"token_dtype": "uint32"}),
        ("dolma.npy", TOKENS.astype("<u4").tobytes(), {"vocab": 100_352}),
        ("gpt2.bin", llmc(TOKENS), {}),
        ("llama3.bin", llmc(TOKENS, 20240801, 7, "<u4"), {}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_flat_files(whole, tmp_path, name, content, settings):
    (tmp_path / name).write_bytes(content)
    assert joined(whole(name, **settings).tokens) == TOKENS.tolist()


@pytest.mark.parametrize("dtype", ["<u2", ">i4", "<i8", "<u8"])
def test_numpy_files(whole, tmp_path, dtype):
    np.save(tmp_path / "a.npy", np.arange(45).astype(dtype).reshape(5, 9))
    assert joined(whole("a.npy").tokens) == list(range(45))


@pytest.mark.parametrize("name", ["m.v1", "m.v1.bin", "m.v1.idx", "m.v*", "m.v?"])
def test_a_megatron_pair_by_any_name(whole, megatron, name):
    megatron("m.v1", [[TOKENS[:7]], [TOKENS[7:]]], "<i4", 4)
    assert joined(whole(name).tokens) == TOKENS.tolist()


def test_a_glob_is_one_stream_in_name_order(whole, tmp_path):
    folder = tmp_path / "run [1]"
    folder.mkdir()
    for number, part in enumerate(np.split(TOKENS, [3, 3, 4, 30])):
        part.astype("<u2").tofile(folder / f"part{number}.npy")
        (folder / f"part{number}.csv.gz").touch()
    assert joined(whole("part*", folder=folder).tokens) == TOKENS.tolist()


def test_text_is_its_own_bytes_read_in_place(whole, corpus, tmp_path):
    text = "naïve\r\n\r\n漢字\n".encode()
    (tmp_path / "a.txt").write_bytes(b"\xef\xbb\xbf" + text)
    assert joined(whole("a.txt").tokens) == list(text)
    assert corpus("a.txt").tokenizer.decode(text) == text.decode()
    assert not (tmp_path / "runs").exists()


def test_text_is_tokenised_once_and_again_when_it_changes(job, whole, words, tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "w5 w6 w7"}\n{"text": "w8 w9 w70000 w3"}\n')
    settings, finished = {"tokenizer": "words", "vocab": 70_001}, []
    run = job("a.jsonl", **settings)
    with ThreadPoolExecutor(3) as ranks:
        opened = list(
            ranks.map(
                lambda rank: open_corpus(run, saved_position(run.run.run_dir), lambda *_: finished.append(rank)),
                range(3),
            )
        )
    assert len(opened) == 3 and len(set(finished)) == 1
    assert joined(whole("a.jsonl", **settings).tokens) == [5, 6, 7, 0, 8, 9, 70_000, 3, 0]
    status = (tmp_path / "a.jsonl").stat()
    (tmp_path / "a.jsonl").write_text('{"text": "w4 w6 w7"}\n{"text": "w8 w9 w70000 w3"}\n')
    os.utime(tmp_path / "a.jsonl", ns=(status.st_atime_ns, status.st_mtime_ns))
    assert whole("a.jsonl", **settings).tokens[0, 0] == 4
    assert whole("a.jsonl").tokens[0].tolist() == list(b"w4 w6")
    with pytest.raises(InputError, match=r"a\.jsonl has token 70000 at position 6"):
        whole("a.jsonl", tokenizer="words")


def test_the_tokenizer_is_the_models_own_or_none(corpus, words, tmp_path):
    np.save(tmp_path / "a.npy", TOKENS)
    assert corpus("a.npy").tokenizer is None
    assert corpus("../a.npy", folder=words).tokenizer.encode("w9 w8 w7") == [9, 8, 7]
    (words / "tokenizer.json").unlink()
    (words / "a.txt").write_text("this must not be read as bytes")
    with pytest.raises(InputError, match=r"has no tokenizer\.json"):
        corpus("a.txt", folder=words)


def test_document_starts(whole, megatron, tmp_path):
    def starts(name, **settings):
        return np.flatnonzero(joined(whole(name, document_mask=True, **settings).document_starts)).tolist()

    tokens = [5, 9, 5, 9, 5, 5, 7, 5, 50256, 5, 5, 9, 5]
    np.save(tmp_path / "a.npy", tokens)
    assert whole("a.npy", eos=9).document_starts is None
    assert starts("a.npy", eos=9) == [0, 2, 4, 12]
    assert starts("a.npy", eos=[9, 7]) == [0, 2, 4, 7, 12]
    assert starts("a.npy", eos=9, separator=7) == [0, 7]
    with pytest.raises(InputError, match=r"data\.document_mask .*a\.npy.* data\.separator"):
        starts("a.npy")

    megatron("m", [[tokens[:1], tokens[1:3]], [], [tokens[3:8]], [tokens[8:9], [], tokens[9:]]])
    assert starts("m", eos=9) == [0, 3, 8]
    assert starts("m", separator=7) == [0, 7]
    megatron("one", [[tokens]])
    assert starts("one", eos=7) == [0, 7]

    (tmp_path / "c0.bin").write_bytes(llmc(tokens[:6]))
    (tmp_path / "c1.bin").write_bytes(llmc(tokens[6:]))
    assert starts("c?.bin", eos=9) == [0, 8]
    assert starts("c?.bin", separator=7) == [0, 6]

    (tmp_path / "a.jsonl").write_text('{"text": "abc"}\n{"text": "d"}\n{"text": "efghi"}')
    assert starts("a.jsonl") == [0, 3, 4]
    (tmp_path / "a.txt").write_text("abc")
    (tmp_path / "b.txt").write_text("defghi")
    assert starts("*.txt") == [0, 3]


@pytest.mark.parametrize(
    ("train", "settings", "message"),
    [
        ("nowhere*", {}, "matches no file"),
        (".", {}, "is a folder"),
        ("gpt2", {}, r"gpt2\.idx is missing"),
        ("a.*", {}, r"token files and also .*a\.txt"),
        ("a.npy", {"vocab": 340}, r"run\.yaml: data\.train: .*a\.npy has token 340 at position 40"),
        ("a.npy", {"validation": "minus.npy"}, r"data\.validation: .*minus\.npy has token -1 at position 2"),
        ("a.npy", {"seq_len": 41}, "gives 41 tokens, and one sample takes 42"),
        ("a.npy", {"batch": 11}, "gives 10 samples of 4 tokens, and one step takes 11"),
        ("a.npy", {"validation": 0.05}, r"data\.validation: too little data"),
        ("a.npy", {"tokenizer": "./nothing"}, r"data\.tokenizer: .*nothing"),
        ("empty.txt", {}, "gives 0 tokens"),
        ("a.txt", {}, r"a\.txt, byte 8: this is not UTF-8"),
        ("real.npy", {}, "holds float64"),
        ("columns.npy", {}, "column by column"),
        ("wide.bin", {}, r"looks like uint32; set data\.token_dtype"),
        ("quiz.bin", {}, "multiple-choice"),
    ],
)
def test_bad_data_is_named(corpus, tmp_path, train, settings, message):
    np.save(tmp_path / "a.npy", TOKENS)
    np.save(tmp_path / "minus.npy", [1, 2, -1, 4, 5])
    np.save(tmp_path / "real.npy", np.ones(9))
    np.save(tmp_path / "columns.npy", np.ones((4, 5), int).T)
    np.arange(100, dtype="<u4").tofile(tmp_path / "wide.bin")
    (tmp_path / "a.txt").write_bytes("Latin-1 é, saved so".encode("latin-1"))
    (tmp_path / "empty.txt").touch()
    (tmp_path / "gpt2.bin").write_bytes(llmc(TOKENS))
    (tmp_path / "quiz.bin").write_bytes(llmc(TOKENS, 20240522))
    with pytest.raises(InputError, match=message):
        corpus(train, **settings)


@pytest.mark.parametrize("name", ["m.bin", "m.idx", "a.npy", "c.bin", "bare.bin"])
@pytest.mark.parametrize("keep", [lambda size: size - 1, lambda size: 21], ids=["end", "header"])
def test_a_truncated_file_is_named(corpus, megatron, tmp_path, name, keep):
    megatron("m", [[TOKENS[:7]], [TOKENS[7:]]])
    np.save(tmp_path / "a.npy", TOKENS)
    (tmp_path / "c.bin").write_bytes(llmc(TOKENS))
    TOKENS.astype("<u2").tofile(tmp_path / "bare.bin")
    os.truncate(tmp_path / name, keep((tmp_path / name).stat().st_size))
    with pytest.raises(InputError, match=f"{name} (is damaged|has|ends)"):
        corpus(name)


def test_damage_after_the_start_is_found_when_it_is_read(held_out, tmp_path):
    TOKENS.astype("<u2").tofile(tmp_path / "a.bin")
    held = held_out("a.bin")
    np.array([1, 2, 65_000, 3, 4], "<u2").tofile(tmp_path / "a.bin")
    with pytest.raises(InputError, match=r"a\.bin has token 65000 at position 2"):
        held.read([0])
    with pytest.raises(InputError, match=r"a\.bin .* cut short"):
        held.read([1])


def test_a_scan_is_remembered_only_while_the_file_and_the_vocabulary_stay(corpus, tmp_path):
    tokens = np.zeros(5_000_000, "<u2")
    tokens[4_321_987] = 500
    tokens.tofile(tmp_path / "a.bin")
    corpus("a.bin")
    before = psutil.Process().io_counters().read_chars
    corpus("a.bin")
    assert psutil.Process().io_counters().read_chars - before < tokens.nbytes / 10
    with pytest.raises(InputError, match="token 500 at position 4321987"):
        corpus("a.bin", vocab=500)


def test_trillions_of_tokens_in_thousands_of_shards(job, tmp_path):
    for number in range(2000):
        with (tmp_path / f"{number:04}.bin").open("wb") as file:
            file.truncate(2**32)
    run, process = job("*.bin", seq_len=2048), psutil.Process()
    files, read = process.num_fds(), process.io_counters().read_chars
    tracemalloc.start()
    stream = open_corpus(run, saved_position(run.run.run_dir)).train
    samples = stream.read(stream.advance(stream.start(None), 10**9), range(200))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert stream.epoch_samples == (2000 * 2**31 - 1) // 2048
    assert samples.tokens.shape == (200, 2049)
    assert peak < 20e6 and process.io_counters().read_chars - read < 30e6 and process.num_fds() - files <= 64

    with (tmp_path / "1999.bin").open("r+b") as file:
        file.seek(-2, os.SEEK_END)
        file.write(b"\xff\xff")
    os.utime(tmp_path / "1999.bin", (1, 1))
    with pytest.raises(InputError, match=rf"1999\.bin has token 65535 at position {2**31 - 1}"):
        open_corpus(run, saved_position(run.run.run_dir))
    with (tmp_path / "1234.bin").open("r+b") as file:
        file.write(b"\xff\xff")
    os.truncate(tmp_path / "1999.bin", 0)
    with pytest.raises(InputError, match=r"1234\.bin has token 65535 at position 0"):
        open_corpus(run, saved_position(run.run.run_dir))
