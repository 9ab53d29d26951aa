"""From a Hugging Face config to a `ModelShape`. Messages here leave naming the file to the caller."""

import json
import math
from dataclasses import replace
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from phalanx.errors import InputError
from phalanx.spec.config.messages import explain, nearest, shown
from phalanx.spec.config.values import TRUTHS, as_number, as_word
from phalanx.spec.hf.families import COMMON_KEYS, FAMILIES, UNBUILT, Config, Family, RopeConfig
from phalanx.spec.model.shape import MlaShape, ModelShape, MoeShape, Rope

Keys = TypeVar("Keys", bound=BaseModel)
MOST_KEYS = 1000
ROPE_KEYS = ("rope_scaling", "rope_parameters")  # where a config has both, the old spelling wins
_KNOWN = {"model_type", *Config.model_fields, *ROPE_KEYS, *UNBUILT}


def shape_of(config: dict[str, Any]) -> ModelShape:
    """Also tidies `config` in place ("Llama", 64.0, "1e-5"), so that `transformers` reads it as it is read here."""
    tidy_keys(config, _KNOWN)
    name = config["model_type"] = _family_name(config)
    family = FAMILIES[name]
    _refuse_unbuilt(config, family)
    keys = read_keys(config, family)
    heads = keys.num_attention_heads
    kv_heads, head_dim = keys.num_key_value_heads or heads, keys.head_dim or keys.hidden_size // heads
    if keys.kv_lora_rank:
        kv_heads, head_dim = heads, keys.qk_nope_head_dim + keys.qk_rope_head_dim
        # Neither key means anything to latent attention, and `transformers` fails on any other value.
        config["num_key_value_heads"] = heads
        config.pop("head_dim", None)
    if keys.hidden_act not in ("silu", "swish"):
        raise InputError(f'hidden_act {shown(keys.hidden_act)} is not built. Only "silu" is.')
    if heads % kv_heads:
        why = "" if "num_key_value_heads" in config else f", the default for {name}"
        raise InputError(f"num_key_value_heads ({kv_heads}{why}) must divide num_attention_heads ({heads}).")
    if name == "llama" and keys.hidden_size % heads:
        raise InputError(f"num_attention_heads ({heads}) must divide hidden_size ({keys.hidden_size}) in a llama.")
    if (head_dim % 2 or head_dim == 0) and not keys.kv_lora_rank:
        raise InputError(f"head_dim ({head_dim}, by default hidden_size / num_attention_heads) must be even, not 0.")
    pad = keys.pad_token_id
    if pad is not None and not -keys.vocab_size <= pad < keys.vocab_size:
        raise InputError(f"pad_token_id ({pad}) is past vocab_size ({keys.vocab_size}). Lower it, or set it to null.")
    windowed = _windowed_layers(config, keys)
    shape = ModelShape(
        family=name,
        vocab=keys.vocab_size,
        hidden=keys.hidden_size,
        layers=keys.num_hidden_layers,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        mlp_width=keys.intermediate_size,
        norm_eps=keys.rms_norm_eps,
        rope=replace(_rope(config, keys, family), interleaved=bool(keys.rope_interleave)),
        window=keys.sliding_window if windowed else None,
        windowed_layers=windowed,
        qkv_bias=family.qkv_bias or keys.attention_bias,
        out_bias=family.out_bias and keys.attention_bias,
        mlp_bias=keys.mlp_bias,
        qk_norm=family.qk_norm or keys.use_qk_norm,
        tied=keys.tie_word_embeddings,
        experts=_experts(config, keys, family),
        init_std=keys.initializer_range,
        pad_token=None if pad is None else pad % keys.vocab_size,
        eos_tokens=tuple(keys.eos_token_id),
    )
    if keys.kv_lora_rank:
        return replace(shape, latent=_latent(config, keys, shape.rope))
    return _partly_rotated(shape, config, keys) if "partial_rotary_factor" in family.defaults else shape


def tidy_keys(config: dict[str, Any], known: set[str]) -> None:
    """Configs carry many keys that nothing reads, so only a near miss of an absent key counts as a mistake."""
    if len(config) > MOST_KEYS:
        raise InputError(f"it has more than {MOST_KEYS:,} keys. Give a Hugging Face config.json.")
    for key in [key for key in config if key not in known]:
        if (plain := key.strip().lower()) in known:
            if plain in config:
                raise InputError(f"{plain} is set twice, once as {shown(key)}. Keep one.")
            config[plain] = config.pop(key)
    absent = known - config.keys()
    for key in sorted(config.keys() - known):
        if not key.endswith("_token_id") and (meant := nearest(key, absent, cutoff=0.9)):
            raise InputError(f"{shown(key)} is not a config key, and {meant} is not set. Did you mean {meant}?")


def _family_name(config: dict[str, Any]) -> str:
    name = str(config.get("model_type")).strip().lower()
    if name not in FAMILIES:
        what = f"{shown(config['model_type'])} is not built" if "model_type" in config else "is missing"
        raise InputError(f"model_type {what}. Use one of {', '.join(FAMILIES)}.")
    return name


def _refuse_unbuilt(config: dict[str, Any], family: Family) -> None:
    for key, (neutral, feature) in UNBUILT.items():
        if key in family.defaults:
            continue
        value = config.get(key)
        if neutral is not None and isinstance(value, str) and TRUTHS.get(as_word(value), as_number(value)) == neutral:
            config[key] = neutral
        if config.get(key) not in (None, neutral, {}):
            raise InputError(
                f"{key} is {shown(config[key])}, but Phalanx has not built {feature}. "
                f"To train without it, set {key} to {json.dumps(neutral)}."
            )


def read_keys(config: dict[str, Any], family: Family) -> Config:
    given = {key: value for key, value in config.items() if key in COMMON_KEYS or key in family.defaults}
    values = {**family.defaults, **given}
    if values.get("head_dim") is None:
        values["head_dim"] = family.defaults.get("head_dim")
    eos = values.get("eos_token_id")
    values["eos_token_id"] = eos if isinstance(eos, list) else [] if eos is None else [eos]
    keys = validate_keys(Config, values, "")
    config.update(keys.model_dump(include={key for key, value in given.items() if value is not None}))
    if given.get("eos_token_id") is not None and not isinstance(eos, list):
        config["eos_token_id"] = keys.eos_token_id[0]
    return keys


def validate_keys(model: type[Keys], values: dict[str, Any], prefix: str) -> Keys:
    try:
        return model.model_validate(values)
    except ValidationError as error:
        raise InputError(prefix + explain(error.errors()[0])) from None


def _windowed_layers(config: dict[str, Any], keys: Config) -> tuple[int, ...]:
    layers = range(keys.num_hidden_layers)
    window = keys.sliding_window if keys.use_sliding_window else None
    if keys.layer_types is None:
        windowed = tuple(layers[keys.max_window_layers :]) if window is not None else ()
        implied = ["sliding_attention" if layer in windowed else "full_attention" for layer in layers]
        if config.get("layer_types") not in (None, implied):
            raise InputError(f"a {config['model_type']} cannot follow these layer_types. Remove the key.")
    elif len(keys.layer_types) != len(layers):
        raise InputError(f"layer_types must list {len(layers)} layers, as num_hidden_layers says. Fix or remove it.")
    else:
        windowed = tuple(layer for layer in layers if keys.layer_types[layer] == "sliding_attention")
    if windowed and not window:
        fix = "Set sliding_window to 1 or more" if keys.use_sliding_window else "Set use_sliding_window to true"
        raise InputError(f"layer {windowed[0]} has sliding attention but no window. {fix}.")
    return windowed


def expert_key(config: dict[str, Any], family: Family) -> str:
    """The key that gives the number of experts."""
    usual = "n_routed_experts" if "scoring_func" in family.defaults else "num_local_experts"
    return next((key for key in family.expert_keys if key in config), usual)


def _experts(config: dict[str, Any], keys: Config, family: Family) -> MoeShape | None:
    sigmoid, key = "scoring_func" in family.defaults, expert_key(config, family)
    count, dense = (
        getattr(keys, key),
        {*(keys.mlp_only_layers or ()), *range(keys.num_hidden_layers)[: keys.first_k_dense_replace]},
    )
    step = keys.decoder_sparse_step
    layers = tuple(layer for layer in range(step - 1, keys.num_hidden_layers, step) if layer not in dense)
    if not layers or (count == 0 and config["model_type"] != "mixtral"):
        return None
    if keys.num_experts_per_tok > count:
        raise InputError(f"num_experts_per_tok ({keys.num_experts_per_tok}) must be at most {key} ({count}).")
    width = keys.moe_intermediate_size or keys.intermediate_size
    experts = MoeShape(count, keys.num_experts_per_tok, width, layers, keys.norm_topk_prob, keys.router_aux_loss_coef)
    if not sigmoid:
        return experts
    groups, top_groups = keys.n_group, keys.topk_group
    if count % groups or count < 2 * groups:
        raise InputError(f"n_group ({groups}) must divide {key} ({count}) into groups of two or more.")
    if top_groups > groups or top_groups * count // groups < experts.top_k:
        raise InputError(
            f"topk_group ({top_groups}) must be at most n_group ({groups}), and that many groups of {count // groups} "
            f"must hold num_experts_per_tok ({experts.top_k})."
        )
    shared = width * (keys.n_shared_experts or 0)
    return replace(
        experts,
        shared_width=shared,
        sigmoid=True,
        groups=groups,
        top_groups=top_groups,
        scale=keys.routed_scaling_factor,
    )


def _latent(config: dict[str, Any], keys: Config, rope: Rope) -> MlaShape:
    if keys.qk_rope_head_dim % 2:
        raise InputError(f"qk_rope_head_dim ({keys.qk_rope_head_dim}) must be even.")
    factor = _magnitude(rope.factor, config.get(rope_key(config) or "", {}).get("mscale_all_dim") or 0) ** 2
    return MlaShape(keys.q_lora_rank or 0, keys.kv_lora_rank, keys.qk_rope_head_dim, keys.v_head_dim, factor)


def _partly_rotated(shape: ModelShape, config: dict[str, Any], keys: Config) -> ModelShape:
    inner = config.get(rope_key(config) or "", {}).get("partial_rotary_factor")
    share = inner or keys.partial_rotary_factor or 1.0
    if not 1 <= share * shape.head_dim <= shape.head_dim:
        raise InputError(f"partial_rotary_factor ({share}) must be from 1 / head_dim ({shape.head_dim}) to 1.")
    return replace(shape, rope=replace(shape.rope, share=share))


def rope_key(config: dict[str, Any]) -> str | None:
    return next((key for key in ROPE_KEYS if config.get(key)), None)


def _rope(config: dict[str, Any], keys: Config, family: Family) -> Rope:
    key = rope_key(config)
    if key is None:
        return Rope(keys.rope_theta)
    given = config[key]
    if not isinstance(given, dict) or any(isinstance(value, dict) for value in given.values()):
        raise InputError(f"{key} must be one set of keys and values for all layers, but is {shown(given)}.")
    tidy_keys(given, set(RopeConfig.model_fields))
    _refuse_unbuilt(given, family)
    rope = validate_keys(RopeConfig, given, f"{key}.")
    given.update(rope.model_dump(exclude_unset=True))

    def needed(name: str) -> float:
        if (value := getattr(rope, name)) is None:
            raise InputError(f"{key}.{name} is missing, and {kind} scaling needs it. Add it.")
        return value

    kind, theta = rope.rope_type or rope.type or "default", rope.rope_theta or keys.rope_theta
    original = (
        keys.original_max_position_embeddings or rope.original_max_position_embeddings or keys.max_position_embeddings
    )
    if kind == "default":
        if rope.factor not in (None, 1) and not (rope.rope_type or rope.type):
            raise InputError(f"{key} has a factor but no rope_type. Add one of linear, llama3, yarn.")
        return Rope(theta)
    if kind == "linear":
        return Rope(theta, "linear", needed("factor"))
    if kind == "llama3":
        low, high = needed("low_freq_factor"), needed("high_freq_factor")
        return Rope(theta, "llama3", needed("factor"), original, low, high)
    if kind == "yarn":
        return _yarn(rope, theta, rope.factor or keys.max_position_embeddings / original, original)
    raise InputError(f"{key}.rope_type {shown(kind)} is not built. Use one of default, linear, llama3, yarn.")


def _magnitude(factor: float, mscale: float) -> float:
    return 1 + 0.1 * mscale * math.log(max(factor, 1))


def _yarn(rope: RopeConfig, theta: float, factor: float, original: int) -> Rope:
    usual = _magnitude(factor, 1)
    if rope.mscale and rope.mscale_all_dim:
        usual = _magnitude(factor, rope.mscale) / _magnitude(factor, rope.mscale_all_dim)
    return Rope(
        theta,
        "yarn",
        factor,
        original,
        beta_fast=rope.beta_fast or 32.0,
        beta_slow=rope.beta_slow or 1.0,
        truncate=rope.truncate,
        attention_factor=rope.attention_factor or usual,
    )
