"""The shape of a decoder: all that decides its maths, and nothing else."""

from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class Rope:
    """Rotary position angles, with every default already filled in."""

    theta: float = 10_000.0
    kind: Literal["default", "linear", "llama3", "yarn"] = "default"
    factor: float = 1.0
    original_positions: int = 0
    # llama3
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    # yarn
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    truncate: bool = True
    attention_factor: float = 1.0


@dataclass(frozen=True)
class Experts:
    """The mixture of experts that replaces the MLP in `layers`."""

    count: int
    top_k: int
    width: int
    layers: tuple[int, ...]
    normalize: bool = True
    """Whether the chosen experts' weights are rescaled to sum to one."""
    balance_weight: float = 0.0


@dataclass(frozen=True)
class ModelShape:
    family: str
    vocab: int
    hidden: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    mlp_width: int
    norm_eps: float = 1e-6
    rope: Rope = field(default_factory=Rope)
    window: int | None = None
    """How many keys a query sees, itself included, in the layers of `windowed_layers`."""
    windowed_layers: tuple[int, ...] = ()
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    tied: bool = False
    experts: Experts | None = None
    init_std: float = 0.02
    pad_token: int | None = None
    """As in `transformers`, looking this token up sends no gradient to its embedding."""
    eos_tokens: tuple[int, ...] = ()

    def window_of(self, layer: int) -> int | None:
        return self.window if layer in self.windowed_layers else None

    def has_experts(self, layer: int) -> bool:
        return self.experts is not None and layer in self.experts.layers
