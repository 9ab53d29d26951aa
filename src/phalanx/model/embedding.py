"""Defines the token embedding, split over the vocabulary between tensor ranks."""

from torch import Tensor

from phalanx.distributed.mesh import Axis
from phalanx.distributed.tensor_parallel import own_vocabulary, vocab_parallel_embedding
from phalanx.model.module import ModuleOptions, UnitModule
from phalanx.spec.layout.sharding import FsdpUnit
from phalanx.spec.model.shape import ModelShape


class Embedding(UnitModule):
    """Takes all of a micro-batch's tokens, and returns the hidden states of this tensor rank's share of them."""

    embedding: Tensor

    def __init__(self, unit: FsdpUnit, options: ModuleOptions, shape: ModelShape, tp: Axis) -> None:
        super().__init__(unit, options)
        self.tp, self.pad_token = tp, shape.pad_token
        self.vocabulary = own_vocabulary(shape.vocab, tp)

    def forward(self, tokens: Tensor) -> Tensor:
        return vocab_parallel_embedding(tokens, self.embedding, self.vocabulary, self.pad_token, self.tp)
