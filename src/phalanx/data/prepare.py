"""Tokenises documents into a Megatron pair, on every core and in bounded memory."""

import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from phalanx.data.documents import read_documents
from phalanx.data.files import holds_tokens, unreadable
from phalanx.data.megatron import token_type, write_pair
from phalanx.data.tokenizer import ByteTokenizer, Tokenizer
from phalanx.errors import InputError

Progress = Callable[[int, int], None]
"""Hears the bytes of input read so far, and their total."""

LONGEST_UNCUT = 2**24
_BATCH_CHARACTERS = 2**21
_BATCH_PIECES = 2**13
_CONTEXT = 128
_WORD_END = re.compile(r"(?<=\S)\s|(?<=\w)[^\w\s]")


@dataclass(frozen=True)
class Prepared:
    documents: int
    tokens: int
    dtype: str
    eos: int | None
    """The token put after each document, if any."""


class _Piece(NamedTuple):
    text: str
    skip: int
    """How many tokens at the front belong to the piece before."""
    ends_document: bool


def prepare_tokens(
    files: Sequence[Path],
    tokenizer: Tokenizer,
    prefix: Path,
    *,
    text_key: str = "text",
    append_eos: bool = True,
    on_progress: Progress | None = None,
) -> Prepared:
    """Writes PREFIX.bin and PREFIX.idx. On any failure, what was there before is left as it was."""
    if tokenised := next(filter(holds_tokens, files), None):
        raise InputError(f"{tokenised} already holds tokens; name it in data.train as it is")
    eos = tokenizer.eos if append_eos else None
    dtype = token_type(tokenizer.vocab_size)
    pieces = _pieces(files, tokenizer, text_key, on_progress or (lambda done, total: None))
    try:
        prefix.parent.mkdir(parents=True, exist_ok=True)
        documents, tokens = write_pair(prefix, dtype, _tokens(pieces, tokenizer, eos))
    except OSError as error:
        raise InputError(
            f"{prefix}.bin cannot be written ({error.strerror}); choose a folder that is writable and has room"
        ) from None
    return Prepared(documents, tokens, dtype.name, eos)


def _pieces(files: Sequence[Path], tokenizer: Tokenizer, text_key: str, on_progress: Progress) -> Iterator[_Piece]:
    try:
        sizes = [path.stat().st_size for path in files]
    except OSError as error:
        raise unreadable(error.filename, error) from None
    done, total, empty = 0, sum(sizes), True

    def on_read(offset: int) -> None:
        on_progress(done + offset, total)

    for path, size in zip(files, sizes, strict=True):
        for blocks in read_documents(path, text_key, on_read):
            for piece in _cut(path, blocks, tokenizer):
                empty = False
                yield piece
        done += size
        on_read(0)
    if empty:
        others = " or the files after it" if len(files) > 1 else ""
        raise InputError(f"there is no text in {files[0]}{others}; give files that hold some")


def _cut(path: Path, blocks: Iterable[str], tokenizer: Tokenizer) -> Iterator[_Piece]:
    """Cuts a document into pieces whose tokens, joined, are those of the whole.

    A piece starts with the end of the one before, since many tokenizers treat the start of a text specially.
    """
    held: list[str] = []
    skip = length = 0
    for block in blocks:
        if held and (cut := _find_cut(block, tokenizer)):
            context, end, context_tokens = cut
            yield _Piece("".join(held) + block[:end], skip, False)
            held, skip, length, block = [], context_tokens, 0, block[context:]
        held.append(block)
        length += len(block)
        if length > LONGEST_UNCUT:
            raise InputError(
                f"{path} has over {LONGEST_UNCUT:,} characters in a row with no space or punctuation at which this "
                "tokenizer ends a token; split it into documents"
            )
    if held:
        yield _Piece("".join(held), skip, True)


def _find_cut(block: str, tokenizer: Tokenizer) -> tuple[int, int, int] | None:
    """A word end past which text changes no earlier token, as (start of its context, the end, tokens between)."""
    if isinstance(tokenizer, ByteTokenizer):
        return 0, 0, 0
    for match in islice(_WORD_END.finditer(block, _CONTEXT, len(block) - _CONTEXT), 32):
        start, end = match.start() - _CONTEXT, match.start()
        before = tokenizer.encode(block[start:end])
        if before and tokenizer.encode(block[start : end + _CONTEXT])[: len(before)] == before:
            return start, end, len(before)
    return None


def _tokens(pieces: Iterable[_Piece], tokenizer: Tokenizer, eos: int | None) -> Iterator[tuple[np.ndarray, bool]]:
    ending = np.array([eos] if eos is not None else [], np.int32)

    def encode(batch: list[_Piece]) -> list[tuple[np.ndarray, bool]]:
        encoded = tokenizer.encode_batch([piece.text for piece in batch])
        return [
            (np.concatenate([tokens[skip:], ending]) if last else tokens[skip:], last)
            for tokens, (_, skip, last) in zip(encoded, batch, strict=True)
        ]

    # `tokenizers` spreads a batch over the cores without holding the GIL; meanwhile this thread reads and writes.
    with ThreadPoolExecutor(1) as pool:
        pending: deque[Future[list[tuple[np.ndarray, bool]]]] = deque()
        for batch in _batches(pieces):
            pending.append(pool.submit(encode, batch))
            if len(pending) > 1:
                yield from pending.popleft().result()
        for future in pending:
            yield from future.result()


def _batches(pieces: Iterable[_Piece]) -> Iterator[list[_Piece]]:
    batch: list[_Piece] = []
    characters = 0
    for piece in pieces:
        batch.append(piece)
        characters += len(piece.text)
        if characters >= _BATCH_CHARACTERS or len(batch) >= _BATCH_PIECES:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch
