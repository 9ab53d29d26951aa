"""Defines what every contestant trains: the models, the batches and the optimizer's settings."""

from dataclasses import dataclass, replace
from typing import Any

LR = 3e-4
BETAS = (0.9, 0.95)
EPS = 1e-8
WEIGHT_DECAY = 0.1
MAX_GRAD_NORM = 1.0


@dataclass(frozen=True)
class Work:
    config: dict[str, Any]
    """Holds a Hugging Face config.json."""
    seq_len: int = 256
    global_batch: int = 16
    micro_batch: int = 8
    ranks: int = 2
    device: str = "cpu"
    precision: str = "fp32"

    @property
    def step_tokens(self) -> int:
        return self.global_batch * self.seq_len

    @property
    def has_experts(self) -> bool:
        return "num_experts" in self.config

    @property
    def flops_per_token(self) -> int:
        """Counts six FLOPs for each weight that a token is multiplied by, and the causal half of attention."""
        config = self.config
        hidden = config["hidden_size"]
        queries = config["num_attention_heads"] * config["head_dim"]
        keys = config["num_key_value_heads"] * config["head_dim"]
        if self.has_experts:
            mlp = 3 * config["moe_intermediate_size"] * config["num_experts_per_tok"] + config["num_experts"]
        else:
            mlp = 3 * config["intermediate_size"]
        layer = hidden * (2 * queries + 2 * keys + mlp) + queries * self.seq_len
        return 6 * (config["num_hidden_layers"] * layer + hidden * config["vocab_size"])

    def shrunk(self) -> "Work":
        """Returns a tiny work of the same kind, to see that a contestant runs."""
        sizes = {"num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 128, "vocab_size": 512}
        sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
        if self.has_experts:
            sizes["moe_intermediate_size"] = 64
        return replace(self, config=self.config | sizes, seq_len=32)


_DENSE = {
    "model_type": "llama",
    "hidden_size": 384,
    "num_hidden_layers": 6,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "intermediate_size": 1024,
    "vocab_size": 8192,
    "max_position_embeddings": 256,
    "tie_word_embeddings": False,
}
_MOE = _DENSE | {
    "model_type": "qwen3_moe",
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 512,
    "norm_topk_prob": True,
    "router_aux_loss_coef": 0.01,
}
# The dimensions of Llama 3.2 1B.
_LLAMA_1B = _DENSE | {
    "hidden_size": 2048,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "intermediate_size": 8192,
    "vocab_size": 128_256,
    "max_position_embeddings": 4096,
    "tie_word_embeddings": True,
}

WORKS = {
    "dense": Work(_DENSE),
    "moe": Work(_MOE),
    # These train as real jobs do, with gradient accumulation over four micro-batches a rank.
    "dense-accumulated": Work(_DENSE, micro_batch=2),
    "moe-accumulated": Work(_MOE | {"router_aux_loss_coef": 0.001}, micro_batch=2),
    "1b": Work(_LLAMA_1B, seq_len=4096, micro_batch=4, ranks=1, device="cuda", precision="bf16"),
}
