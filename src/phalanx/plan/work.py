"""What is to be trained, apart from where and in what layout."""

from dataclasses import dataclass
from typing import Literal

from phalanx.spec.attention import AttentionKernel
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
    dispatch: str = "plain"
    placement: str = "fixed"
    slots: int = 0
    """Under `balanced`, the experts that a rank gathers. 0 takes the usual number."""
    node_ranks: int = 0
    """How many consecutive ranks share fast links. 0 if all do."""
    clustering: float = 0.0
    """The share of tokens whose experts lie on as few devices as can hold them. Only a run can learn it."""
    deterministic: bool = False
    """Whether kernels must repeat their bits, as they must unless `train.numerics` is `fast`."""
    attention: Literal["auto", AttentionKernel] | None = None
    """As `train.attention`. None is for another trainer's run, whose kernel is a fact about that trainer."""

    @property
    def step_tokens(self) -> int:
        return self.global_batch * self.seq_len
