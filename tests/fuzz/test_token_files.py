"""A changed token file gives the tokens that were written, or what the change made of it, or an InputError."""

import io
import os
import struct
import warnings
import zipfile
from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
from fuzz.mutations import EDGES, SCALE, changed_bytes, changed_tree, seeds, within_memory, written

from phalanx.data.files import FileReader, find_files
from phalanx.data.position import Cursor, Position, resume
from phalanx.data.tokens.token_file import open_token_file
from phalanx.errors import InputError

VOCAB = 60_000
TOKENS = np.arange(300, 400, dtype="<u2")


def tokens_of(path, content):
    """None if the file is refused."""
    written(path, content)
    try:
        shard = open_token_file(FileReader(), path, VOCAB, None)
        return shard.read(0, len(shard.tokens)).tolist() if len(shard.tokens) else []
    except InputError as error:
        assert str(path) in str(error)
        return None


def npy(header, version=1):
    length = struct.pack("<H" if version == 1 else "<I", len(header))
    return b"\x93NUMPY" + bytes([version, 0]) + length + header.encode() + TOKENS.tobytes()


def npy_header(descr="'<u2'", shape="(10, 10)"):
    return f"{{'descr': {descr}, 'fortran_order': False, 'shape': {shape}, }}".ljust(117) + "\n"


HEADED = {
    "one.npy": npy(npy_header()),
    "two.npy": npy(npy_header(), 2),
    "llmc.bin": struct.pack("<3i", 20240520, 1, len(TOKENS)).ljust(1024, b"\0") + TOKENS.tobytes(),
}


@pytest.mark.parametrize("name", HEADED)
def test_a_changed_header(tmp_path, name):
    whole, outcomes = HEADED[name], Counter()
    assert tokens_of(tmp_path / name, whole) == TOKENS.tolist()
    with within_memory(), warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        for random in seeds(80):
            content = changed_bytes(whole, random, random.choice((14, 80)))
            found = tokens_of(tmp_path / name, content)
            outcomes[found is None] += 1
            # With llm.c's magic number and more changed, or hardly a byte left, it is a file that has no header.
            bare = len(content) < 6 or (
                name == "llmc.bin" and content[:4] != whole[:4] and content[4:12] != whole[4:12]
            )
            if found is not None and not bare:
                assert found == (TOKENS.byteswap() if b"'>" in content else TOKENS).tolist(), content[:80]
    assert outcomes[True] and not warned


@pytest.mark.parametrize(
    "header",
    [
        *(npy_header(descr=descr) for descr in ("()", "'O'", "[[]]", "('<u2', -1)", "{[]: 1}", "'u2,'", "'(,)u2'")),
        *(npy_header(shape=shape) for shape in ("(-10, -10)", f"({'9' * 3000},) * 2", f"({('9' * 3000 + ',') * 2})")),
        "-" * 9000 + "1",
        "1" + "+1" * 4000,
        "{1: 1, 'a': 1}",
    ],
    ids=lambda header: header[:60],
)
def test_a_numpy_header_that_parses_to_nonsense(tmp_path, header):
    assert tokens_of(tmp_path / "a.npy", npy(header)) is None


def test_a_changed_file_with_no_header(tmp_path):
    for random in seeds(100):
        content = changed_bytes(TOKENS.tobytes(), random)
        held = None if len(content) % 2 else np.frombuffer(content, "<u2").tolist()
        assert tokens_of(tmp_path / "a.bin", content) == (held if max(held or [0]) < VOCAB else None)


def test_other_files_are_not_taken_for_tokens(tmp_path):
    with zipfile.ZipFile(archive := io.BytesIO(), "w") as writer:
        writer.writestr(zipfile.ZipInfo("tokens"), b"")
    pointer = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 123\n"
    assert tokens_of(tmp_path / "a.npy", archive.getvalue()) is None
    assert tokens_of(tmp_path / "a.bin", pointer) is None
    written(tmp_path / "a.bin", TOKENS.tobytes())
    (tmp_path / "a.idx").symlink_to("not downloaded")
    with pytest.raises(InputError, match=r"a\.idx cannot be read"):
        open_token_file(FileReader(), tmp_path / "a.bin", VOCAB, None)
    os.mkfifo(tmp_path / "b.bin")
    with pytest.raises(InputError, match=r"b\.bin is not a regular file"):
        find_files(str(tmp_path / "*.bin"))


def index_bytes(lengths, offsets, boundaries):
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, len(lengths), len(boundaries))
    return header + lengths.astype("<i4").tobytes() + offsets.tobytes() + boundaries.tobytes()


def test_a_changed_megatron_index(tmp_path):
    """Longer than the part that is checked on opening, with empty sequences and an empty document."""
    lengths = np.resize([3, 0, 1, 4], 1100)
    offsets, boundaries = 2 * (np.cumsum(lengths) - lengths), np.array([0, 5, 5, 500, 1030, 1031, 1060, 1090, 1100])
    tokens, refused = np.arange(lengths.sum(), dtype="<u2"), Counter()
    tokens.tofile(tmp_path / "a.bin")
    with within_memory():
        for random in seeds(50):
            arrays = [lengths.copy(), offsets.copy(), marks := boundaries.copy()]
            array = random.choice(arrays)
            at = random.choice((random.randrange(len(array)), len(array) // 2, -random.randint(1, min(len(array), 70))))
            array[at] = random.choice((random.choice(EDGES), array[at] + random.randint(-9, 9), np.roll(array, 1)[at]))
            content = index_bytes(*arrays)
            if random.random() < 0.3:
                content, marks = changed_bytes(index_bytes(lengths, offsets, boundaries), random, 60), boundaries
            written(tmp_path / "a.idx", content)
            # Nothing tells a boundary that moved, and stayed in order, from one that was written so.
            true = marks if marks[0] == 0 and marks[-1] <= 1100 and list(marks) == sorted(marks) else boundaries
            starts = set(offsets[true[true < 1100]] // 2)
            for low, high in pairwise((0, 900, 2070, 2130, len(tokens))):
                try:
                    shard = open_token_file(FileReader(), tmp_path / "a.bin", VOCAB, None)
                    found = set(shard.index.document_starts(low, high) + low)
                    assert np.array_equal(shard.read(low, high), tokens[low:high])
                    assert found == starts & set(range(low, high))
                    refused[False] += 1
                except InputError as error:
                    assert "a.idx" in str(error)
                    refused[True] += 1
                    break
            else:
                assert set(shard.index.document_starts(0, len(tokens))) == starts
    assert refused[True] and refused[False]


@pytest.mark.parametrize("array", [1, 2], ids=["offsets", "boundaries"])
def test_a_search_that_damage_misleads_reads_little_and_says_so(tmp_path, array):
    count = 2**18
    arrays = [np.ones(count), 2 * np.arange(count), np.arange(count + 1)]
    arrays[array][count // 2 - 9 : count // 2 + 2000] = 0
    written(tmp_path / "a.idx", index_bytes(*arrays))
    written(tmp_path / "a.bin", bytes(2 * count))
    index = open_token_file(FileReader(), tmp_path / "a.bin", VOCAB, None).index
    with within_memory(2**18), pytest.raises(InputError, match=r"a\.idx is damaged"):
        index.document_starts(2000, 2004)


def test_a_changed_data_position():
    cursors = tuple(Cursor(name, name, name, 1000, 1, number) for number, name in enumerate("ab"))
    fresh, refused = Position(8, cursors[:1], 1), 0
    for random in seeds(60):
        try:
            position = resume(Position.from_json(changed_tree(Position(4, cursors, 2, 9).to_json(), random)), fresh)
        except InputError:
            refused += 1
        else:
            assert all(type(each.taken) is int and each.taken >= 0 for each in position.cursors)
    assert 0 < refused < 60 * SCALE
