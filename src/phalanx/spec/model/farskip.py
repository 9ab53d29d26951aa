"""Says which layers have FarSkip's wiring, which overlaps the experts' all-to-all with computing.

A run asks for it with `moe.farskip`, and an exported folder records it in its config.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from phalanx.errors import InputError
from phalanx.spec.config.messages import shown
from phalanx.spec.config.run import RunFile
from phalanx.spec.layout.stages import stage_layers
from phalanx.spec.model.parameters import parameter_count
from phalanx.spec.model.shape import ModelShape

PREFIX = "farskip_"
"""This precedes the family in `model_type`, or the weights would load into the ordinary wiring with no error."""
MODELING_FILE = "modeling_farskip.py"
_FORMAT = 1


def farskip_config(config: dict[str, Any], layers: int) -> dict[str, Any]:
    """Makes the config of a folder whose weights belong to the wiring in `MODELING_FILE`."""
    module = MODELING_FILE.removesuffix(".py")
    return config | {
        "model_type": PREFIX + config["model_type"],
        "architectures": ["FarSkipForCausalLM"],
        "auto_map": {"AutoConfig": f"{module}.FarSkipConfig", "AutoModelForCausalLM": f"{module}.FarSkipForCausalLM"},
        "farskip_layers": layers,
        "farskip_format": _FORMAT,
    }


def pop_farskip_layers(config: dict[str, Any]) -> int:
    """Removes FarSkip's keys from `config`, and returns how many layers they said were rewired."""
    name = str(config.get("model_type")).strip().lower()
    if not name.startswith(PREFIX) and "farskip_layers" not in config:
        return 0
    layers, version = config.pop("farskip_layers", None), config.pop("farskip_format", _FORMAT)
    if version != _FORMAT:
        raise InputError(f"farskip_format is {shown(version)}, and this release reads {_FORMAT}. Upgrade Phalanx.")
    if type(layers) is not int or layers < 1:
        raise InputError(f"farskip_layers is {shown(layers)}. Set it to how many layers, from the last, are rewired.")
    config["model_type"] = name.removeprefix(PREFIX)
    return layers


def farskip_fraction(layers: int, shape: ModelShape) -> str:
    """Spells the `moe.farskip` that rewires this many layers."""
    return f"{layers / shape.layers:.4g}"


def with_farskip(run: RunFile, shape: ModelShape, stored: int) -> ModelShape:
    """Applies `moe.farskip`. `stored` is the number of layers that the model's own config says are rewired."""
    moe = run.moe
    layers = max(1, round(moe.farskip * shape.layers)) if moe.farskip else 0
    if stored and moe.distill:
        raise InputError(
            f"{run.origin}: moe.distill needs a model with the ordinary wiring as its teacher, and model.source has "
            "been converted already. Name the original, or use `phalanx train` without moe.distill."
        )
    if stored and layers != stored and "farskip" in moe.model_fields_set:
        raise InputError(
            f"{run.origin}: moe.farskip is {moe.farskip:g}, but model.source has FarSkip's wiring in {stored} of its "
            f"{shape.layers} layers. Remove moe.farskip, or set moe.farskip={farskip_fraction(stored, shape)}."
        )
    lacking = []
    if run.model.init != "pretrained":
        lacking.append("model.init=pretrained")
    if not layers:
        lacking.append("moe.farskip=0.75")
    if moe.distill and lacking:
        raise InputError(
            f"{run.origin}: moe.distill teaches a pretrained model FarSkip's wiring, so it needs model.init: "
            f"pretrained and moe.farskip above 0. Set {' '.join(lacking)}, or train without moe.distill."
        )
    return replace(shape, farskip_layers=stored or layers)


def farskip_notices(run: RunFile, shape: ModelShape, stored: int) -> Iterator[str]:
    which = f"the last {shape.farskip_layers} of {shape.layers} layers"
    if stored:
        yield f"model.source has FarSkip's wiring in {which}, and keeps it."
    elif run.moe.distill:
        size = parameter_count(shape) * (8 if run.train.precision == "fp64" else 4)
        yield (
            f"Converting {which} to FarSkip's wiring (moe.farskip={run.moe.farskip:g}). Estimates of memory and time "
            f"leave out the teacher: {size / 1e9:,.2f} GB more of weights, sharded like the student's, its last hidden "
            "states for a step's tokens, and one more forward pass."
        )
        if run.data.validation is None:
            yield "Without data.validation, nothing will tell how near the student has come to its teacher."
    elif shape.farskip_layers and run.model.init == "pretrained":
        yield (
            f"moe.farskip rewires {which} of a model that was trained with the ordinary wiring, so its loss starts "
            "high. `phalanx convert` distils it from the original, which FarSkip's authors found far better."
        )


def residual_streams(shape: ModelShape, stages: int, seq_len: int) -> list[int]:
    """Counts the tensors that enter each pipeline stage, and then those that leave the last.

    There are 2 where FarSkip keeps the output of the experts before apart from the residual stream.
    """
    streams = []
    for layers in stage_layers(shape, stages, seq_len):
        kept_apart = len(layers) > 0 and shape.farskips(layers[0] - 1) and shape.has_experts(layers[0] - 1)
        streams.append(2 if kept_apart else 1)
    return [*streams, 1]
