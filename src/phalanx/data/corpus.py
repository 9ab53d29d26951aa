"""A run's data settings, turned into streams. All that can be wrong with the data at the start is found here."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property
from pathlib import Path

from filelock import FileLock
from xxhash import xxh3_128

from phalanx.data.documents import is_plain_text
from phalanx.data.files import Reader, find_files, holds_tokens, unreadable
from phalanx.data.prepare import Progress, prepare_tokens
from phalanx.data.shard import Shard, open_shard
from phalanx.data.source import Separators, TokenSource
from phalanx.data.stream import Part, Stream, Validation
from phalanx.data.tokenizer import EXTRA_FILES, MAIN_FILES, ByteTokenizer, Tokenizer, load_tokenizer
from phalanx.errors import InputError
from phalanx.spec.job import Job
from phalanx.spec.run import Source

FULL_SCAN_TOKENS = 2**26
# Below this, checking again on every rank costs about as much as remembering the verdict.
_QUICK_SCAN_TOKENS = 2**22
_CACHE_VERSION = 1


@dataclass(frozen=True)
class Corpus:
    train: Stream
    validation: Validation | None
    tokenizer: Tokenizer | None
    """None where all the data is token files, and neither the run nor the model has a tokenizer."""


def open_corpus(job: Job, on_progress: Progress | None = None) -> Corpus:
    """Opens and checks the job's data. Text is tokenised on the first call, while other processes wait."""
    data, opener = job.run.data, _Opener(job, on_progress)
    with _setting(job, "data.tokenizer"):
        tokenizer = _named_tokenizer(job)
    with _setting(job, "data.train"):
        train = opener.parts(data.train, tokenizer)
    with _setting(job, "data.validation"):
        if isinstance(data.validation, float):
            train, held = _hold_back(train, data.validation)
        else:
            held = opener.parts(data.validation or (), tokenizer)
        _require_a_sample(held, data.seq_len)
        validation = Validation(held, data.seq_len, data.document_mask) if held else None
    with _setting(job, "data.train"):
        _require_a_sample(train, data.seq_len)
        stream = Stream(train, data.seq_len, data.document_mask, job.run.seed, Path(job.run.run_dir))
        if stream.epoch_samples < (batch := job.timeline.batch_at(0)):
            raise InputError(
                f"too little data: {_names(train)} gives {stream.epoch_samples} samples of {data.seq_len} tokens, and "
                f"one step takes {batch}; add data, or lower data.seq_len or train.global_batch"
            )
    return Corpus(stream, validation, tokenizer or (ByteTokenizer() if opener.read_text else None))


@contextlib.contextmanager
def _setting(job: Job, key: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{job.run.origin}: {key}: {error}") from None


def _named_tokenizer(job: Job) -> Tokenizer | None:
    if job.run.data.tokenizer is not None:
        return load_tokenizer(job.run.data.tokenizer)
    folder = job.model.folder(MAIN_FILES, EXTRA_FILES)
    return load_tokenizer(folder) if (folder / "tokenizer.json").is_file() else None


def _hold_back(parts: Sequence[Part], fraction: float) -> tuple[list[Part], list[Part]]:
    cuts = [(part, int(part.stop * (1 - Fraction(str(fraction))))) for part in parts]
    train = [replace(part, stop=cut) for part, cut in cuts]
    # A blend's weights do not apply, so that every held-back sample counts and reweighting leaves the loss comparable.
    return train, [replace(part, start=cut, weight=None) for part, cut in cuts]


def _require_a_sample(parts: Sequence[Part], seq_len: int) -> None:
    for part in parts:
        if part.stop - part.start <= seq_len:
            split = part.stop - part.start < len(part.source)
            raise InputError(
                f"too little data: {part.source.name} gives {part.stop - part.start} tokens, and one sample takes "
                f"{seq_len + 1}; add data{', change data.validation' if split else ''} or lower data.seq_len"
            )


def _names(parts: Sequence[Part]) -> str:
    return parts[0].source.name + (f" with {len(parts) - 1} more" if len(parts) > 1 else "")


class _Opener:
    def __init__(self, job: Job, on_progress: Progress | None) -> None:
        self._job = job
        self._on_progress = on_progress
        self._reader = Reader()
        self.read_text = False

    def parts(self, entries: Sequence[Source], tokenizer: Tokenizer | None) -> list[Part]:
        data = self._job.run.data
        separators = Separators(data.separator, self._eos(tokenizer)) if data.document_mask else None
        sources = [TokenSource(entry.path, self._shards(entry.path, tokenizer), separators) for entry in entries]
        self._check(sources)
        return [Part(source, 0, len(source), entry.weight) for source, entry in zip(sources, entries, strict=True)]

    def _eos(self, tokenizer: Tokenizer | None) -> tuple[int, ...]:
        """The model's end tokens, unless the tokenizer contradicts them, as it does a config left at its defaults."""
        ends = self._job.shape.eos_tokens
        return ends if tokenizer is None or tokenizer.eos is None or tokenizer.eos in ends else (tokenizer.eos,)

    def _shards(self, name: str, tokenizer: Tokenizer | None) -> list[Shard]:
        files, vocab = find_files(name), self._job.shape.vocab
        if texts := [file for file in files if not holds_tokens(file)]:
            if len(texts) < len(files):
                raise InputError(
                    f"{name} matches token files and also {texts[0]}; narrow the glob, or list the two kinds apart"
                )
            self.read_text = True
            tokenizer = tokenizer or self._fallback_tokenizer
            if not (isinstance(tokenizer, ByteTokenizer) and all(map(is_plain_text, files))):
                shard = open_shard(self._reader, self._tokenised(files, tokenizer), vocab, None)
                return [replace(shard, origin=name)]
        return [open_shard(self._reader, file, vocab, self._job.run.data.token_dtype) for file in files]

    @cached_property
    def _fallback_tokenizer(self) -> Tokenizer:
        folder = self._job.model.folder()
        # A model with a tokenizer in an older format gets the advice to convert it, rather than bytes.
        return load_tokenizer(folder if (folder / "tokenizer_config.json").is_file() else "bytes")

    def _tokenised(self, files: Sequence[Path], tokenizer: Tokenizer) -> Path:
        tokens = self._cache_path(files, tokenizer.fingerprint).with_suffix(".bin")
        if not tokens.exists():
            with self._writing(tokens), FileLock(tokens.with_suffix(".lock")):
                if not tokens.exists():
                    prepare_tokens(files, tokenizer, tokens.with_suffix(""), on_progress=self._on_progress)
        return tokens

    def _check(self, sources: Sequence[TokenSource]) -> None:
        total = sum(map(len, sources))
        verdict = None
        if total > _QUICK_SCAN_TOKENS:
            files = [shard.tokens.path for source in sources for shard in source.shards]
            settings = f"{self._job.shape.vocab} {self._job.run.data.token_dtype}"
            verdict = self._cache_path(files, settings).with_suffix(".checked")
            if verdict.exists():
                return
        # The smallest sources are scanned whole while the budget lasts, and the others are probed.
        left = FULL_SCAN_TOKENS
        for source in sorted(sources, key=len):
            source.check(left if len(source) <= left else _QUICK_SCAN_TOKENS // len(sources))
            left = max(0, left - len(source))
        if verdict:
            with self._writing(verdict):
                verdict.touch()

    def _cache_path(self, files: Iterable[Path], settings: str) -> Path:
        """Named for the files as they are now, but not for their folder, so that it survives a move."""
        digest = xxh3_128(f"{_CACHE_VERSION} {settings}".encode())
        for file in files:
            try:
                status = file.stat()
            except OSError as error:
                raise unreadable(file, error) from None
            digest.update(ascii((file.name, status.st_size, status.st_mtime_ns)).encode())
            if not holds_tokens(file):
                # Archives and object stores give different files one time stamp.
                window = min(status.st_size, 2**16)
                for offset in (0, status.st_size - window):
                    digest.update(self._reader.read(file, offset, window))
        return Path(self._job.run.run_dir, "data", digest.hexdigest())

    @contextlib.contextmanager
    def _writing(self, path: Path) -> Iterator[None]:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            yield
        except OSError as error:
            raise InputError(
                f"{path.parent} cannot be written ({error.strerror}); set run_dir to a writable folder with room"
            ) from None
