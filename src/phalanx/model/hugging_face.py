"""Filling pieces from a Hugging Face model's weights."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from phalanx.errors import InputError
from phalanx.model.piece import Piece
from phalanx.spec.model_source import ModelSource
from phalanx.spec.weights import Stored, find_weights

# What has been read from a mapped file stays resident until it is closed, so a file is reopened after this much.
_BYTES_PER_OPENING = 256 << 20


@torch.no_grad()
def load_pretrained(model: ModelSource, pieces: Iterable[Piece]) -> None:
    """Reads only each piece's box, and casts it to the piece's dtype. Pieces go by bare parameter names."""
    weights = find_weights(model)
    by_file: dict[Path, list[Piece]] = defaultdict(list)
    for piece in pieces:
        by_file[weights.parameters[piece.name].file].append(piece)
    for file, waiting in by_file.items():
        while waiting:
            with safe_open(file, framework="pt") as tensors:
                read = 0
                while waiting and read < _BYTES_PER_OPENING:
                    piece = waiting.pop()
                    stored = weights.parameters[piece.name]
                    piece.data.copy_(_read_box(tensors, stored, piece))
                    read += piece.data.nbytes
                    if twin := weights.twins.get(piece.name):
                        _check_twin(stored, twin, piece)


def _read_box(tensors: Any, stored: Stored, piece: Piece) -> torch.Tensor:
    rows, *columns = piece.box
    box = (slice(stored.row + rows.start, stored.row + rows.stop), *columns)
    if stored.expert is None:
        return tensors.get_slice(stored.key)[box]
    return tensors.get_slice(stored.key)[(slice(stored.expert, stored.expert + 1), *box)][0]


def _check_twin(stored: Stored, twin: Stored, piece: Piece) -> None:
    with safe_open(twin.file, framework="pt") as tensors:
        if not torch.equal(_read_box(tensors, twin, piece).to(piece.data), piece.data):
            raise InputError(
                f"model.source: {twin.key} in {twin.file} differs from {stored.key}, and the config makes them one "
                "parameter. If the output matrix is separate, set tie_word_embeddings to false in the config."
            )
