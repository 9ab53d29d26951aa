"""Random initial weights that depend on the seed, the parameter's name and the position, never on the layout."""

from collections.abc import Iterable

import numpy as np
import torch
import xxhash

from phalanx.model.piece import Piece
from phalanx.spec.parameters import stored_table
from phalanx.spec.shape import ModelShape
from phalanx.spec.weights import EMBEDDING

BLOCK_ELEMENTS = 2**16


def initialise(shape: ModelShape, seed: int, pieces: Iterable[Piece], zero_row: int | None = None) -> None:
    """`zero_row` is the padding token's row of the embedding."""
    inits = {parameter.name: parameter.init for parameter in stored_table(shape)}
    for piece in pieces:
        if inits[piece.name] == "normal":
            _fill_normal(piece, seed, shape.init_std)
        else:
            piece.data.fill_(inits[piece.name] == "ones")
        if piece.name == EMBEDDING and zero_row is not None and piece.box[0].start <= zero_row < piece.box[0].stop:
            piece.data[zero_row - piece.box[0].start] = 0


def _fill_normal(piece: Piece, seed: int, std: float) -> None:
    """Each block of rows has a generator of its own, so a rank draws only the blocks that it overlaps."""
    rows, columns = piece.box
    height = max(BLOCK_ELEMENTS // piece.shape[1], 1)
    for top in range(rows.start - rows.start % height, rows.stop, height):
        # NumPy's generator gives the same values on every processor; PyTorch's depends on the instruction set.
        generator = np.random.default_rng(xxhash.xxh128_intdigest(f"{seed}/{piece.name}/{top}".encode()))
        start, stop = max(top, rows.start), min(top + height, rows.stop)
        block = generator.standard_normal((stop - top, piece.shape[1]), dtype=np.float32) * np.float32(std)
        piece.data[start - rows.start : stop - rows.start] = torch.from_numpy(block[start - top :, columns])
