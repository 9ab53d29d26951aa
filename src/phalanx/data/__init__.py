"""Text and token files as one stream of samples."""

from phalanx.data.corpus import Corpus, open_corpus, trained_tokenizer
from phalanx.data.position import Position
from phalanx.data.prepare import Prepared, prepare_tokens
from phalanx.data.stream import Samples, Stream, Validation
from phalanx.data.tokenizer import Tokenizer, load_tokenizer

__all__ = [
    "Corpus",
    "Position",
    "Prepared",
    "Samples",
    "Stream",
    "Tokenizer",
    "Validation",
    "load_tokenizer",
    "open_corpus",
    "prepare_tokens",
    "trained_tokenizer",
]
