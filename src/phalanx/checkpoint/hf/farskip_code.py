"""Holds the source of the file that gives `transformers` the wiring of a FarSkip export. It never runs here."""

MODELING_CODE = '''\
"""FarSkip's wiring (arXiv 2511.11505) for `transformers`, written by `phalanx export`.

In the last `farskip_layers` layers, attention reads the residual without the routed experts of the layer before, and
the MLP reads it without this layer's attention. This file gives the function, and overlaps no traffic.
"""

import importlib
import threading

import transformers

FAMILY = "$family"
Ordinary = transformers.$architecture


class FarSkipConfig(Ordinary.config_class):
    model_type = "farskip_" + FAMILY


class FarSkipForCausalLM(Ordinary):
    config_class = FarSkipConfig
    supports_gradient_checkpointing = False  # A layer that ran again would find another layer's streams.

    def __init__(self, config):
        super().__init__(config)
        streams, late = threading.local(), False
        for layer in self.model.layers[-config.farskip_layers :]:
            rewire(layer, streams, late)
            late = hasattr(mlp_of(layer), "experts")


def mlp_of(layer):
    return layer.mlp if hasattr(layer, "mlp") else layer.block_sparse_moe


def rewire(layer, streams, late):
    def attention_input(_, inputs):
        streams.whole = inputs[0]
        return streams.partial.to(inputs[0].device) if late else None

    def mlp_input(_, inputs):
        streams.partial = inputs[0]
        return streams.whole

    def add_shared(_, inputs, output):
        streams.partial = streams.partial + output.view_as(streams.partial)

    layer.input_layernorm.register_forward_pre_hook(attention_input)
    layer.post_attention_layernorm.register_forward_pre_hook(mlp_input)
    if hasattr(mlp_of(layer), "shared_experts"):
        layer.mlp.shared_experts.register_forward_hook(add_shared)


# Experts are stored one by one, and release 5 stacks them on loading by rules that go by the model's type.
if not transformers.__version__.startswith("4."):
    mapping = importlib.import_module("transformers.conversion_mapping")
    if rules := mapping.get_checkpoint_conversion_mapping(FAMILY):
        mapping.register_checkpoint_conversion_mapping(FarSkipConfig.model_type, rules, overwrite=True)
'''
