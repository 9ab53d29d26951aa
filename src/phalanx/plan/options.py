"""The options of `phalanx plan`, checked. Each takes a Python value, or the text that a person would type."""

import re
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import ValidationError

from phalanx.errors import InputError
from phalanx.plan.hardware import Precision
from phalanx.spec.messages import explain, nearest, shown
from phalanx.spec.moe import Dispatch, ExpertPlacement, LayerShare
from phalanx.spec.run import Degree, LayoutSettings, Name, Size
from phalanx.spec.values import Amount, Settings, Switch, real, whole

_ELSEWHERE_CALLED = {"vpp": "chunks", "zero_stage": "zero", "fsdp": "zero", "mbs": "micro_batch"}


class Options(Settings):
    hardware: Name | None = None
    gpus: Degree | None = None
    seq_len: Size | None = None
    global_batch: Size | None = None
    micro_batch: Size | None = None
    layout: Any = None
    fix: Any = None
    tokens: Amount | None = None
    precision: Precision | None = None
    compile: Switch | None = None
    gpus_per_node: Degree | None = None
    network_gbps: Annotated[float, real(positive=True, below=1e9)] | None = None
    price: Annotated[float, real(below=1e9)] | None = None
    dispatch: Dispatch | None = None
    placement: ExpertPlacement | None = None
    farskip: LayerShare | None = None
    top: Annotated[int, whole(1, 100)] = 5


def read_options(given: Mapping[str, Any]) -> Options:
    try:
        return Options.model_validate({key: value for key, value in given.items() if value is not None})
    except ValidationError as problems:
        error = problems.errors()[0]
        key = str(error["loc"][0])
        if error["type"] == "extra_forbidden":
            raise InputError(f"{shown(key)} is not an option. Use {', '.join(Options.model_fields)}.") from None
        raise InputError(explain(error).replace(key, f"--{key.replace('_', '-')}", 1)) from None


def read_layout(given: Any, option: str) -> LayoutSettings:
    """From a mapping, or from text such as `tp=2,pp=4,offload=optimizer+activations`."""
    settings = dict(given) if isinstance(given, Mapping) else _pairs(str(given), option)
    for key in settings:
        if key not in (known := list(LayoutSettings.model_fields)):
            guess = _ELSEWHERE_CALLED.get(key) or nearest(str(key), [*known, "micro_batch"])
            fix = f"Did you mean {guess}?" if guess else f"The settings are {', '.join(known)}."
            raise InputError(
                f"{option}: {shown(key)} is not a layout setting. "
                + ("Use --micro-batch." if guess == "micro_batch" else fix)
            )
    try:
        return LayoutSettings.model_validate(settings)
    except ValidationError as problems:
        raise InputError(f"{option}: {explain(problems.errors()[0])}") from None


def _pairs(text: str, option: str) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    key = ""
    for word in re.findall(r"[^\s,]+", re.sub(r"\s*=\s*", "=", re.sub(r"[\[\]'\"]", "", text.lower()))):
        if key == "offload" and "=" not in word:  # the rest of a list
            settings[key] = f"{settings[key]}+{word}"
            continue
        key, equals, value = word.removeprefix("layout.").partition("=")
        if not equals:
            raise InputError(f"{option}: {shown(word)} must be key=value, as in tp=2,pp=4,zero=1,recompute=full.")
        if key in settings:
            raise InputError(f"{option}: {shown(key)} is set twice. Keep one.")
        settings[key] = value or None
    if not settings:
        raise InputError(f"{option} is empty. Give settings such as tp=2,pp=4, or leave it out.")
    return settings
