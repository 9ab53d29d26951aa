"""Families that the planner can size but the engine cannot train. Only the keys that decide sizes are read."""

from dataclasses import replace
from typing import Annotated, Any

from pydantic import BaseModel

from phalanx.errors import InputError
from phalanx.spec.config.messages import shown
from phalanx.spec.config.values import Count, CountOrZero, PositiveOrZero, Switch, whole
from phalanx.spec.hf.config import shape_of, tidy_keys, validate_keys
from phalanx.spec.hf.families import FAMILIES, LATENT_DEFAULTS, Width
from phalanx.spec.model.shape import MlaShape, ModelShape, MoeShape


class Sizes(BaseModel):
    vocab_size: Width
    hidden_size: Width
    intermediate_size: Width | None
    num_hidden_layers: Annotated[int, whole(1, 4096)]
    num_attention_heads: Width
    max_position_embeddings: Count
    num_key_value_heads: Width | None = None
    head_dim: Width | None = None
    tie_word_embeddings: Switch = False
    attention_bias: Switch = False
    mlp_bias: Switch = False
    sliding_window: Count | None = None

    n_routed_experts: Annotated[int, whole(0, 2**16)] | None = None
    n_shared_experts: CountOrZero | None = None
    num_experts_per_tok: Count = 1
    moe_intermediate_size: Width | None = None
    first_k_dense_replace: CountOrZero = 0
    router_aux_loss_coef: PositiveOrZero = 0.0

    q_lora_rank: Width | None = None
    kv_lora_rank: Width | None = None
    qk_nope_head_dim: Width = 128
    qk_rope_head_dim: Width = 64
    v_head_dim: Width = 128


def _sizes(vocab: int, hidden: int, mlp: int | None, layers: int, heads: int, positions: int, **rest: Any) -> dict:
    return {**dict(zip(Sizes.model_fields, (vocab, hidden, mlp, layers, heads, positions), strict=False)), **rest}


def _routed(count: int, shared: int, top_k: int | None, width: int | None, dense_layers: int) -> dict[str, Any]:
    return {
        "n_routed_experts": count,
        "n_shared_experts": shared,
        "num_experts_per_tok": top_k,
        "moe_intermediate_size": width,
        "first_k_dense_replace": dense_layers,
    }


_GROUPED = {"num_key_value_heads": None, "head_dim": None, "attention_bias": False}

# The defaults of `transformers`. A family reads these keys, and whether its embeddings are tied.
PLANNED_FAMILIES: dict[str, dict[str, Any]] = {
    "gpt2": _sizes(50_257, 768, None, 12, 12, 1024, tie_word_embeddings=True),
    "gemma2": _sizes(256_000, 2304, 9216, 26, 8, 8192, tie_word_embeddings=True, sliding_window=4096)
    | {**_GROUPED, "num_key_value_heads": 4, "head_dim": 256},
    "olmo2": _sizes(50_304, 4096, 11_008, 32, 32, 2048, **_GROUPED),
    "olmoe": _sizes(50_304, 2048, 2048, 16, 16, 4096, router_aux_loss_coef=0.01, **_GROUPED)
    | {"n_routed_experts": 64, "num_experts_per_tok": 8},
    "deepseek_v2": _sizes(32_000, 4096, 11_008, 32, 32, 2048, mlp_bias=False, **LATENT_DEFAULTS)
    | _routed(64, 2, None, 1407, 0),
}
_OTHER_SPELLINGS = {
    "n_embd": "hidden_size",
    "n_inner": "intermediate_size",
    "n_layer": "num_hidden_layers",
    "n_head": "num_attention_heads",
    "n_positions": "max_position_embeddings",
    "num_experts": "n_routed_experts",
    "num_local_experts": "n_routed_experts",
}


def planned_shape_of(config: dict[str, Any]) -> ModelShape:
    """The shape of any family that can be planned, those that can be trained among them."""
    tidy_keys(config, {"model_type"})
    name = str(config.get("model_type")).strip().lower()
    if name in FAMILIES:
        return shape_of(config)
    if name not in PLANNED_FAMILIES:
        what = f"{shown(config['model_type'])} cannot be planned" if "model_type" in config else "is missing"
        raise InputError(f"model_type {what}. Use one of {', '.join([*FAMILIES, *PLANNED_FAMILIES])}.")
    keys = _read_keys(config, PLANNED_FAMILIES[name])
    shape = _usual_shape(name, keys)
    if name == "gpt2":
        biased = replace(shape, qkv_bias=True, out_bias=True, mlp_bias=True, norm_bias=True)
        return replace(biased, gated_mlp=False, learned_positions=keys.max_position_embeddings)
    if name == "gemma2":
        windowed = tuple(range(0, shape.layers, 2)) if keys.sliding_window else ()
        return replace(shape, output_norms=True, window=keys.sliding_window, windowed_layers=windowed)
    if name in ("olmo2", "olmoe"):
        return replace(shape, qk_norm=True, wide_qk_norm=True)
    if keys.kv_lora_rank is None:
        raise InputError(f"kv_lora_rank is null, but a {name} needs one. Set it, or remove it to have the default.")
    latent = MlaShape(keys.q_lora_rank or 0, keys.kv_lora_rank, keys.qk_rope_head_dim, keys.v_head_dim)
    return replace(shape, head_dim=keys.qk_nope_head_dim + keys.qk_rope_head_dim, latent=latent)


def _read_keys(config: dict[str, Any], defaults: dict[str, Any]) -> Sizes:
    read = {*defaults, "tie_word_embeddings"}
    tidy_keys(config, {*Sizes.model_fields, *_OTHER_SPELLINGS})
    given = {key: config[spelling] for spelling, key in _OTHER_SPELLINGS.items() if spelling in config} | config
    keys = validate_keys(Sizes, defaults | {key: value for key, value in given.items() if key in read}, "")
    config.update(keys.model_dump(include=read & config.keys()))
    return keys


def _usual_shape(name: str, keys: Sizes) -> ModelShape:
    heads, width = keys.num_attention_heads, keys.intermediate_size or 4 * keys.hidden_size
    kv_heads, head_dim = keys.num_key_value_heads or heads, keys.head_dim or keys.hidden_size // heads
    if heads % kv_heads:
        raise InputError(f"num_key_value_heads ({kv_heads}) must divide num_attention_heads ({heads}).")
    if head_dim == 0:
        raise InputError(f"num_attention_heads ({heads}) must be at most hidden_size ({keys.hidden_size}).")
    return ModelShape(
        family=name,
        vocab=keys.vocab_size,
        hidden=keys.hidden_size,
        layers=keys.num_hidden_layers,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        mlp_width=width,
        qkv_bias=keys.attention_bias,
        out_bias=keys.attention_bias,
        mlp_bias=keys.mlp_bias,
        tied=keys.tie_word_embeddings,
        experts=_experts(keys, keys.moe_intermediate_size or width),
    )


def _experts(keys: Sizes, width: int) -> MoeShape | None:
    count, layers = keys.n_routed_experts, tuple(range(keys.first_k_dense_replace, keys.num_hidden_layers))
    if not count or not layers:
        return None
    if keys.num_experts_per_tok > count:
        raise InputError(f"num_experts_per_tok ({keys.num_experts_per_tok}) must be at most the experts ({count}).")
    shared = width * (keys.n_shared_experts or 0)
    return MoeShape(count, keys.num_experts_per_tok, width, layers, True, keys.router_aux_loss_coef, shared)
