"""Writes the config of an export, which leaves nothing to a reader's defaults and claims nothing that training ignores.

`transformers` 4 and 5, vLLM and others each have their own defaults and spellings, and some act on keys that the
family ignores. They all read this config as the same model.
"""

from copy import deepcopy
from typing import Any

from phalanx.spec.hf.config import expert_key, read_keys, shape_of
from phalanx.spec.hf.families import FAMILIES
from phalanx.spec.hf.keys import INERT_KEYS, ROPE_KEYS, UNBUILT
from phalanx.spec.hf.rope import rope_section
from phalanx.spec.model.shape import ModelShape

# Whether or not these are set, they are no part of an export. `ModelSource.notices` tells of those that matter.
_LEFT_OUT = frozenset(
    ("quantization_config", "auto_map", "tokenizer_class", "num_mtp_layers", "aux_loss_alpha", "seq_aux", "qk_head_dim")
)


def explicit_config(config: dict[str, Any]) -> dict[str, Any]:
    """Returns the config with every key that its family reads spelt out, and with no key that it ignores."""
    config = deepcopy(config)
    shape = shape_of(config)
    family = FAMILIES[shape.family]
    explicit = {key: value for key, value in config.items() if _is_inert(key) or key in UNBUILT}
    keys = read_keys(config, family)
    explicit |= keys.model_dump(include=family.keys)
    explicit |= {"hidden_act": "silu", "num_key_value_heads": shape.kv_heads, "head_dim": shape.head_dim}
    explicit |= {"pad_token_id": shape.pad_token, "eos_token_id": one_or_many(list(shape.eos_tokens))}
    explicit |= _rope_keys(config, shape) | _window_keys(explicit, shape)
    if family.expert_keys:
        explicit |= dict.fromkeys(family.expert_keys, getattr(keys, expert_key(config, family)))
    if family.sigmoid_router:
        explicit |= {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "num_nextn_predict_layers": 0}
        explicit["n_shared_experts"] = keys.n_shared_experts or 0
    if shape.latent:
        explicit |= {"head_dim": None, "rope_interleave": shape.rope.interleaved}
    # Some readers take the presence of these as their meaning, even with a null.
    optional = {"head_dim", "layer_types", "original_max_position_embeddings", *UNBUILT}
    absent = _LEFT_OUT | {key for key in optional if explicit.get(key) is None}
    return {key: explicit[key] for key in sorted(explicit.keys() - absent)}


def one_or_many(tokens: list[int]) -> int | list[int] | None:
    """Spells end tokens as `eos_token_id` does: null, one token or a list."""
    if not tokens:
        return None
    return tokens[0] if len(tokens) == 1 else tokens


def ignored_keys(config: dict[str, Any], shape: ModelShape) -> list[str]:
    """Lists the keys that ask for something which the model does not do."""
    explicit = explicit_config(config)
    # Many configs spell out what their family does anyway.
    implied = {
        "attention_bias": shape.qkv_bias,
        "qkv_bias": shape.qkv_bias,
        "mlp_bias": shape.mlp_bias,
        "use_qk_norm": shape.qk_norm,
        "use_sliding_window": bool(shape.window),
        "layer_types": _layer_types(shape),
    }
    if not shape.window:
        implied["max_window_layers"] = config.get("max_window_layers")
    if "scoring_func" in explicit:
        implied["router_aux_loss_coef"] = config.get("router_aux_loss_coef")  # It has a notice of its own.
    unread = config.keys() - explicit.keys() - _LEFT_OUT
    ignored = {key for key in unread if config[key] not in (None, implied.get(key))}
    # Of two spellings that disagree, one loses.
    spelt_twice = ("rope_theta", "partial_rotary_factor", *FAMILIES[shape.family].expert_keys)
    ignored |= {key for key in spelt_twice if config.get(key) not in (None, explicit.get(key))}
    used = explicit["rope_parameters"] | {"type": shape.rope.kind}
    if shape.rope.kind == "default":
        used["factor"] = 1
    for outer in ROPE_KEYS:
        if not isinstance(config.get(outer), dict):
            continue
        for key, value in config[outer].items():
            if value not in (None, used.get(key)) and key not in UNBUILT:
                ignored.add(f"{outer}.{key}")
    return sorted(ignored)


def _is_inert(key: str) -> bool:
    return key in INERT_KEYS or key.endswith(("_token_id", "_version")) or key.startswith(("_", "phalanx_", "unsloth"))


def _rope_keys(config: dict[str, Any], shape: ModelShape) -> dict[str, Any]:
    """Returns the config's RoPE keys in both spellings. `transformers` 5 reads `rope_parameters`, and earlier releases
    read `rope_theta` and `rope_scaling`.
    """
    rope, given = shape.rope, rope_section(config)
    scaling: dict[str, Any] = {"rope_type": rope.kind}
    if rope.kind != "default":
        scaling["factor"] = float(rope.factor)
    if rope.kind in ("llama3", "yarn"):
        scaling["original_max_position_embeddings"] = rope.original_positions
    if rope.kind == "llama3":
        scaling |= {"low_freq_factor": rope.low_freq_factor, "high_freq_factor": rope.high_freq_factor}
    if rope.kind == "yarn":
        scaling |= {key: getattr(rope, key) for key in ("beta_fast", "beta_slow", "truncate", "attention_factor")}
    if rope.kind == "yarn" or (shape.latent and rope.kind != "default"):
        scaling |= {key: given[key] for key in ("mscale", "mscale_all_dim") if given.get(key) is not None}
    shared = {"rope_theta": rope.theta}
    if FAMILIES[shape.family].partial_rotary:
        shared["partial_rotary_factor"] = rope.share
    older = None if rope.kind == "default" else scaling | {"type": rope.kind}
    return {**shared, "rope_scaling": older, "rope_parameters": scaling | shared}


def _window_keys(explicit: dict[str, Any], shape: ModelShape) -> dict[str, Any]:
    if "layer_types" not in explicit:
        return {}
    layers_are_alike = len(shape.windowed_layers) in (0, shape.layers)
    if FAMILIES[shape.family].layer_types_change_class and layers_are_alike:
        return {"layer_types": None, "sliding_window": shape.window}
    return {"layer_types": _layer_types(shape)}


def _layer_types(shape: ModelShape) -> list[str]:
    return ["sliding_attention" if shape.window_of(layer) else "full_attention" for layer in range(shape.layers)]
