"""The parameter table: every logical tensor of a model, and the dimension that each axis splits.

The engine builds its tensors from this table and checkpoints are keyed by it. Names are those of `transformers`.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from phalanx.spec.shape import ModelShape

Init = Literal["normal", "ones", "zeros"]
Split = Literal["heads", "kv_heads", "mlp_width", "vocab"]


@dataclass(frozen=True)
class Parameter:
    name: str
    shape: tuple[int, ...]
    fused_into: str
    """The engine stacks the parameters of a unit that agree here by rows, and keeps them as one tensor."""
    init: Init = "normal"
    split: Split | None = None
    """What tensor parallelism divides along `split_dim`. None leaves the parameter whole on every tensor rank."""
    split_dim: int = 0
    expert: int | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def embedding_parameters(shape: ModelShape) -> list[Parameter]:
    return [Parameter("model.embed_tokens.weight", (shape.vocab, shape.hidden), "embedding", split="vocab")]


def head_parameters(shape: ModelShape) -> list[Parameter]:
    """The final norm and the output matrix, which a tied model knows by the embedding's name."""
    output = replace(embedding_parameters(shape)[0], fused_into="output")
    return [
        Parameter("model.norm.weight", (shape.hidden,), "norm", "ones"),
        output if shape.tied else replace(output, name="lm_head.weight"),
    ]


def layer_parameters(shape: ModelShape, layer: int) -> list[Parameter]:
    """A layer's parameters, apart from its routed experts."""
    at = f"model.layers.{layer}."
    hidden, queries, keys = shape.hidden, shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
    table = [Parameter(f"{at}input_layernorm.weight", (hidden,), "attention_norm", "ones")]
    table += _linear(f"{at}self_attn.q_proj", (queries, hidden), "qkv", "heads", 0, shape.qkv_bias)
    table += _linear(f"{at}self_attn.k_proj", (keys, hidden), "qkv", "kv_heads", 0, shape.qkv_bias)
    table += _linear(f"{at}self_attn.v_proj", (keys, hidden), "qkv", "kv_heads", 0, shape.qkv_bias)
    table += _linear(f"{at}self_attn.o_proj", (hidden, queries), "out", "heads", 1, shape.out_bias)
    if shape.qk_norm:
        table += [Parameter(f"{at}self_attn.{n}.weight", (shape.head_dim,), n, "ones") for n in ("q_norm", "k_norm")]
    table.append(Parameter(f"{at}post_attention_layernorm.weight", (hidden,), "mlp_norm", "ones"))
    if shape.experts and shape.has_experts(layer):
        return [*table, Parameter(f"{at}mlp.gate.weight", (shape.experts.count, hidden), "router")]
    table += _linear(f"{at}mlp.gate_proj", (shape.mlp_width, hidden), "gate_up", "mlp_width", 0, shape.mlp_bias)
    table += _linear(f"{at}mlp.up_proj", (shape.mlp_width, hidden), "gate_up", "mlp_width", 0, shape.mlp_bias)
    table += _linear(f"{at}mlp.down_proj", (hidden, shape.mlp_width), "down", "mlp_width", 1, shape.mlp_bias)
    return table


def expert_parameters(shape: ModelShape, layer: int, expert: int) -> list[Parameter]:
    assert shape.experts is not None
    at, width = f"model.layers.{layer}.mlp.experts.{expert}.", shape.experts.width
    return [
        Parameter(f"{at}gate_proj.weight", (width, shape.hidden), "gate_up", expert=expert),
        Parameter(f"{at}up_proj.weight", (width, shape.hidden), "gate_up", expert=expert),
        Parameter(f"{at}down_proj.weight", (shape.hidden, width), "down", expert=expert),
    ]


def parameter_table(shape: ModelShape) -> Iterator[Parameter]:
    """Every logical parameter once, from input to output."""
    yield from embedding_parameters(shape)
    for layer in range(shape.layers):
        yield from layer_parameters(shape, layer)
        if shape.experts and shape.has_experts(layer):
            for expert in range(shape.experts.count):
                yield from expert_parameters(shape, layer, expert)
    norm, output = head_parameters(shape)
    yield norm
    if not shape.tied:
        yield output


def parameter_count(shape: ModelShape) -> int:
    return sum(parameter.size for parameter in parameter_table(shape))


def _linear(name: str, size: tuple[int, int], fused: str, split: Split, dim: int, bias: bool) -> list[Parameter]:
    weight = Parameter(f"{name}.weight", size, fused, split=split, split_dim=dim)
    if not bias:
        return [weight]
    return [weight, Parameter(f"{name}.bias", size[:1], f"{fused}_bias", "zeros", split if dim == 0 else None)]
