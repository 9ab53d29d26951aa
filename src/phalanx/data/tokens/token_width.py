"""Looks for signs that a file with no header holds another type than it is being read as.

A range check misses these mistakes: wide tokens read as narrow ones stay inside the vocabulary, with zeros between.
"""

import codecs

import numpy as np

from phalanx.data.files import DiskArray

UTF8_TAIL = bytes(range(0x80, 0xC0))
_WINDOW_BYTES = 1024
_MIN_EVIDENCE = 8
_LARGEST_VOCAB = 2**21
_TYPES = {
    "int64": "<i8",
    "big-endian int64": ">i8",
    "float64": "<f8",
    "uint32": "<u4",
    "big-endian uint32": ">u4",
    "float32": "<f4",
}


def other_type(tokens: DiskArray, vocab: int) -> str | None:
    """Names the type that the start, the middle or the end of the file looks like, unless it is that of `tokens`."""
    size = len(tokens) * tokens.dtype.itemsize
    last = max(0, size - _WINDOW_BYTES)
    for start in sorted({0, last // 16 * 8, last // 8 * 8}):
        data = tokens.reader.read(tokens.path, start, min(size, _WINDOW_BYTES))
        if data.count(0) == len(data):
            continue
        for name, code in _TYPES.items():
            dtype = np.dtype(code)
            is_candidate = dtype.kind == "f" or dtype.itemsize > tokens.dtype.itemsize
            if is_candidate and size % dtype.itemsize == 0 and _are_tokens(np.frombuffer(data, dtype), vocab):
                return name
        if tokens.dtype.itemsize > 1 and _are_characters(data):
            return "uint8"
    return None


def _are_tokens(values: np.ndarray, vocab: int) -> bool:
    # Nearly every file fails on a few values, and a corpus may have thousands of files.
    if not all(0 <= value < _LARGEST_VOCAB and value % 1 == 0 for value in values[:4].tolist()):
        return False
    if np.count_nonzero(values.view(f"u{values.itemsize}")) < _MIN_EVIDENCE:
        return False
    if values.dtype.kind == "f":
        are_whole = all(0 <= value < vocab and value % 1 == 0 for value in values.tolist())
        return are_whole and len(np.unique(values)) >= _MIN_EVIDENCE
    if values.itemsize == 8:
        return bool(values.min() >= 0 and values.max() < _LARGEST_VOCAB)
    # They may come from a larger vocabulary than the model's. Pairs of tiny 16-bit tokens would look the same.
    mostly_narrow = np.mean((values > 3) & (values < 2**16)) > 0.5
    return bool(values.max() < (2**18 if mostly_narrow else min(vocab, 2**16)))


def _are_characters(data: bytes) -> bool:
    """Returns whether the data is varied and still valid UTF-8. Among many different wide tokens, some would have a
    byte that UTF-8 does not allow there.
    """
    pairs = np.frombuffer(data, "<u2")
    try:
        codecs.getincrementaldecoder("utf-8")().decode(data.lstrip(UTF8_TAIL))
    except UnicodeDecodeError:
        return False
    return len(np.unique(pairs)) >= 32 and len(np.unique(pairs >> 8)) >= _MIN_EVIDENCE
