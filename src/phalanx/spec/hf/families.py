"""Hugging Face config keys, and each family's reading of them: the defaults are those of `transformers`."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BaseModel

from phalanx.spec.config.values import ANY_CASE, Count, CountOrZero, Positive, PositiveOrZero, Switch, real, whole

Width = Annotated[int, whole(1, 2**24)]


class Config(BaseModel):
    """The keys that Phalanx reads. A key that a family does not read keeps the value here."""

    vocab_size: Width
    hidden_size: Width = 4096
    intermediate_size: Width
    num_hidden_layers: Annotated[int, whole(1, 4096)] = 32
    num_attention_heads: Width = 32
    num_key_value_heads: Width | None = None
    head_dim: Width | None = None
    hidden_act: Annotated[str, ANY_CASE] = "silu"
    max_position_embeddings: Count
    initializer_range: PositiveOrZero = 0.02
    rms_norm_eps: PositiveOrZero = 1e-6
    tie_word_embeddings: Switch = False
    pad_token_id: Annotated[int, whole(-(2**24))] | None = None
    eos_token_id: list[CountOrZero] = []
    rope_theta: Positive = 10_000.0
    original_max_position_embeddings: Count | None = None

    attention_bias: Switch = False
    mlp_bias: Switch = False
    use_sliding_window: Switch = True
    sliding_window: CountOrZero | None = None
    max_window_layers: CountOrZero = 0
    layer_types: list[Annotated[Literal["full_attention", "sliding_attention"], ANY_CASE]] | None = None

    num_experts: Annotated[int, whole(0, 2**16)] = 0
    num_local_experts: Annotated[int, whole(0, 2**16)] = 0
    num_experts_per_tok: Count = 1
    moe_intermediate_size: Width = 0
    norm_topk_prob: Switch = True
    router_aux_loss_coef: PositiveOrZero = 0.0
    decoder_sparse_step: Count = 1
    mlp_only_layers: list[CountOrZero] | None = None

    n_routed_experts: Annotated[int, whole(0, 2**16)] = 0
    n_shared_experts: Annotated[int, whole(0, 2**16)] | None = None
    first_k_dense_replace: CountOrZero = 0
    n_group: Count = 1
    topk_group: Count = 1
    routed_scaling_factor: Positive = 1.0
    scoring_func: Annotated[Literal["sigmoid"], ANY_CASE] | None = None
    topk_method: Annotated[Literal["noaux_tc"], ANY_CASE] | None = None
    moe_layer_freq: Annotated[int, whole(1, 1)] = 1
    num_nextn_predict_layers: Annotated[int, whole(0, 4096)] | None = None
    quantization_config: dict[str, Any] | None = None

    use_qk_norm: Switch = False
    partial_rotary_factor: Positive | None = None
    rope_interleave: Switch | None = None
    q_lora_rank: Width | None = None
    kv_lora_rank: Width = 0
    qk_nope_head_dim: Annotated[int, whole(0, 2**24)] = 0
    qk_rope_head_dim: Width = 64
    v_head_dim: Width = 128


class RopeConfig(BaseModel):
    """The keys of `rope_parameters`, or of `rope_scaling` as it used to be called."""

    rope_type: Annotated[str, ANY_CASE] | None = None
    type: Annotated[str, ANY_CASE] | None = None
    rope_theta: Positive | None = None
    factor: Positive | None = None
    original_max_position_embeddings: Count | None = None
    low_freq_factor: Positive | None = None
    high_freq_factor: Positive | None = None
    attention_factor: Positive | None = None
    beta_fast: PositiveOrZero | None = None
    beta_slow: PositiveOrZero | None = None
    mscale: Annotated[float, real(below=1e6)] | None = None
    mscale_all_dim: Annotated[float, real(below=1e6)] | None = None
    truncate: Switch = True
    partial_rotary_factor: Positive | None = None


_KEYS = list(Config.model_fields)
COMMON_KEYS = frozenset(_KEYS[: _KEYS.index("attention_bias")])


@dataclass(frozen=True)
class Family:
    defaults: dict[str, Any]
    """Its own defaults. Beyond the common keys, a family reads only those listed here."""
    qkv_bias: bool = False
    out_bias: bool = True
    """Whether `attention_bias` reaches the output projection."""
    qk_norm: bool = False
    expert_keys: tuple[str, ...] = ()
    """The spellings of the number of experts. Where a config has both, the first wins."""


_MISTRAL = {
    "vocab_size": 32_000,
    "intermediate_size": 14_336,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131_072,
    "eos_token_id": 2,
}
_QWEN = {
    "vocab_size": 151_936,
    "intermediate_size": 22_016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32_768,
    "use_sliding_window": False,
    "sliding_window": 4096,
}
_DENSE_QWEN = {**_QWEN, "max_window_layers": 28, "layer_types": None}
LATENT_DEFAULTS = {
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "attention_bias": False,
}
_SIGMOID_ROUTED = {
    "attention_bias": False,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "moe_layer_freq": 1,
    "num_nextn_predict_layers": 0,
    "quantization_config": None,
}

FAMILIES = {
    "llama": Family(
        {
            "vocab_size": 32_000,
            "intermediate_size": 11_008,
            "max_position_embeddings": 2048,
            "eos_token_id": 2,
            "attention_bias": False,
            "mlp_bias": False,
        }
    ),
    "mistral": Family({**_MISTRAL, "sliding_window": 4096, "layer_types": None}),
    "qwen2": Family(_DENSE_QWEN, qkv_bias=True),
    "qwen3": Family({**_DENSE_QWEN, "head_dim": 128, "attention_bias": False}, qk_norm=True),
    "mixtral": Family(
        {
            **_MISTRAL,
            "rms_norm_eps": 1e-5,
            "rope_theta": 1e6,
            "sliding_window": None,
            "num_local_experts": 8,
            "num_experts": 8,
            "num_experts_per_tok": 2,
            "router_aux_loss_coef": 0.001,
        },
        expert_keys=("num_experts", "num_local_experts"),
    ),
    "qwen3_moe": Family(
        {
            **_QWEN,
            "hidden_size": 2048,
            "intermediate_size": 6144,
            "num_hidden_layers": 24,
            "num_key_value_heads": 4,
            "attention_bias": False,
            "num_local_experts": 128,
            "num_experts": 128,
            "num_experts_per_tok": 8,
            "moe_intermediate_size": 768,
            "norm_topk_prob": False,
            "router_aux_loss_coef": 0.001,
            "decoder_sparse_step": 1,
            "mlp_only_layers": None,
        },
        qk_norm=True,
        expert_keys=("num_local_experts", "num_experts"),
    ),
    "glm4_moe": Family(
        {
            **_SIGMOID_ROUTED,
            **dict.fromkeys(("n_routed_experts", "num_local_experts"), 128),
            "vocab_size": 151_552,
            "intermediate_size": 10_944,
            "num_hidden_layers": 46,
            "num_attention_heads": 96,
            "num_key_value_heads": 8,
            "max_position_embeddings": 131_072,
            "rms_norm_eps": 1e-5,
            "moe_intermediate_size": 1408,
            "first_k_dense_replace": 1,
            "n_group": 1,
            "topk_group": 1,
            "routed_scaling_factor": 1.0,
            "use_qk_norm": False,
            "partial_rotary_factor": 0.5,
        },
        out_bias=False,
        expert_keys=("num_local_experts", "n_routed_experts"),
    ),
    "deepseek_v3": Family(
        {
            **_SIGMOID_ROUTED,
            **dict.fromkeys(("n_routed_experts", "num_local_experts"), 256),
            **LATENT_DEFAULTS,
            "vocab_size": 129_280,
            "hidden_size": 7168,
            "intermediate_size": 18_432,
            "num_hidden_layers": 61,
            "num_attention_heads": 128,
            "max_position_embeddings": 4096,
            "eos_token_id": 1,
            "moe_intermediate_size": 2048,
            "first_k_dense_replace": 3,
            "n_group": 8,
            "topk_group": 4,
            "routed_scaling_factor": 2.5,
            "rope_interleave": True,
        },
        expert_keys=("num_local_experts", "n_routed_experts"),
    ),
}

# Keys that change the maths in ways that are not built: the value that changes nothing, and what any other asks for.
# A family that reads one of them has built it.
UNBUILT: dict[str, tuple[Any, str]] = {
    "attention_dropout": (0, "dropout"),
    "hidden_dropout": (0, "dropout"),
    "router_jitter_noise": (0, "router jitter"),
    "partial_rotary_factor": (1, "rotating part of each head"),
    "rope_interleaved": (False, "interleaved rotary pairs"),
    "rope_interleave": (False, "interleaved rotary pairs"),
    "quantization_config": (None, "quantized weights"),
    "attn_logit_softcapping": (None, "soft-capping"),
    "final_logit_softcapping": (None, "soft-capping"),
    "clip_qkv": (None, "clipping queries, keys and values"),
    "is_causal": (True, "attention to later tokens"),
    "attention_chunk_size": (None, "chunked attention"),
    "dual_chunk_attention_config": (None, "chunked attention"),
    "use_mrope": (False, "multimodal rotary angles"),
    "shared_expert_intermediate_size": (0, "shared experts"),
    "n_shared_experts": (0, "shared experts"),
    "per_layer_config": (None, "a different config for each layer"),
}

# Keys that say nothing about what a model computes, in any tool. Old releases of `transformers` saved all of their own.
_INERT = """
    model_type architectures dtype torch_dtype name_or_path use_cache pretraining_tp ep_size is_llama_config
    transformers.js_config attn_implementation gradient_checkpointing output_router_logits output_attentions
    output_hidden_states return_dict torchscript use_bfloat16 tf_legacy_loss pruned_heads chunk_size_feed_forward
    is_decoder is_encoder_decoder add_cross_attention cross_attention_hidden_size tie_encoder_decoder finetuning_task
    id2label label2id prefix problem_type task_specific_params max_sequence_length
    max_length min_length do_sample early_stopping num_beams num_beam_groups diversity_penalty temperature top_k top_p
    typical_p repetition_penalty length_penalty no_repeat_ngram_size encoder_no_repeat_ngram_size bad_words_ids
    num_return_sequences output_scores return_dict_in_generate remove_invalid_values exponential_decay_length_penalty
    suppress_tokens begin_suppress_tokens
"""
INERT_KEYS = frozenset(_INERT.split())
