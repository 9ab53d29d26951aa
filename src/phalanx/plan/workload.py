"""What is to be trained, apart from where and in what layout.

Stated facts about how a trainer works, so that runs published by others can test the planner. Nothing is fitted.
"""

from dataclasses import dataclass, replace
from typing import Literal

from phalanx.spec.model.attention import AttentionKernel
from phalanx.spec.model.shape import ModelShape
from phalanx.spec.optimizer_state import ADAM_STATE


@dataclass(frozen=True)
class Trainer:
    name: str
    sharding: Literal["fsdp", "flat"] = "fsdp"
    """FSDP gathers weights unit by unit from fp32 shards. `flat` keeps lasting buffers, as the ZeRO paper does."""
    half_gradients: bool = False
    """Whether gradients are summed in the compute precision."""
    loss: Literal["chunked", "fused", "plain"] = "chunked"
    """Logits a chunk at a time; all at once and overwritten by their gradient; or all at once and copied to fp32."""
    sequence_parallel: bool = True
    keeps_gathered_tokens: bool = True
    """Whether a tensor rank saves the tokens that it gathered for a matmul. If not, it gathers them again."""
    flash_attention: bool = True
    attention_kernel: Literal["triton", "pytorch", "tuned"] = "pytorch"
    """The Triton kernel of 2023, PyTorch's, or the device maker's own."""
    fused_kernels: bool = False
    """Whether norms, activations and rotations are fused by hand, and so even without a compiler."""
    dropout: bool = False
    context: Literal["gather", "all-to-all"] = "gather"
    even_stages: bool = False
    """Whether pipeline stages get equal numbers of layers, whatever the head costs."""
    torch_pipelining: bool = True
    """Whether a pipeline keeps a receive buffer for every micro-batch of the step."""
    routing_pass: bool = True
    """Whether a global balance loss routes the batch once before it trains on it."""
    placeholder_gradients: bool = False
    """Transformer Engine adds weight gradients in place, and keeps a stand-in for autograd of each matrix's shape."""
    overlaps_data: bool = True
    """Whether gathers and gradient sums between data ranks run beside the compute."""
    selective: Literal["elementwise", "attention"] = "elementwise"
    """What selective recomputation runs again."""
    even_routing: bool = False
    """Whether every expert is given the same number of tokens."""
    gates_inside: bool = True
    """Whether gate weights scale the rows within an expert, so that its results need not be saved."""


PHALANX = Trainer("phalanx")
MEGATRON = Trainer(
    "megatron",
    sharding="flat",
    loss="fused",
    keeps_gathered_tokens=False,
    attention_kernel="tuned",
    fused_kernels=True,
    context="all-to-all",
    even_stages=True,
    torch_pipelining=False,
    routing_pass=False,
    placeholder_gradients=True,
    overlaps_data=False,
    selective="attention",
    even_routing=True,
    gates_inside=False,
)
MEGATRON_DEEPSPEED = replace(
    MEGATRON,
    name="megatron-deepspeed",
    half_gradients=True,
    loss="plain",
    sequence_parallel=False,
    flash_attention=False,
    dropout=True,
    placeholder_gradients=False,
)
LLM_FOUNDRY = Trainer("llm-foundry", half_gradients=True, loss="fused", attention_kernel="triton", routing_pass=False)
TORCHTITAN = Trainer("torchtitan", loss="plain", routing_pass=False)


@dataclass(frozen=True)
class Workload:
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
    optimizer_states: float = len(ADAM_STATE.names)
    """How many values the optimizer keeps for each weight, as a mean over the model."""

    @property
    def step_tokens(self) -> int:
        return self.global_batch * self.seq_len
