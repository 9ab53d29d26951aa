"""What is to be trained, apart from where and in what layout."""

from dataclasses import dataclass
from typing import Literal

from phalanx.spec.shape import ModelShape


@dataclass(frozen=True)
class Work:
    shape: ModelShape
    seq_len: int
    global_batch: int
    precision: Literal["bf16", "fp32", "fp64"] = "bf16"
    compiled: bool = True
    exact: bool = False
    document_mask: bool = False
    balance: Literal["global", "previous-step"] = "global"

    @property
    def step_tokens(self) -> int:
        return self.global_batch * self.seq_len
