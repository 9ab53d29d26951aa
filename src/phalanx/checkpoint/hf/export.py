"""Exports a checkpoint, or the average of several, as a folder that `transformers` loads. It streams the weights."""

import math
import os
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import torch

from phalanx.checkpoint.directory import CHECKPOINTS, Checkpoint, is_folder_name
from phalanx.checkpoint.format import safetensors_header
from phalanx.checkpoint.hf.export_files import as_json, small_files
from phalanx.checkpoint.hf.model_folder import RECORD, model_folder
from phalanx.checkpoint.load import CheckpointReader
from phalanx.checkpoint.save import DTYPE_NAMES, bytes_of
from phalanx.distributed.shards import TensorShard
from phalanx.errors import InputError, RunError
from phalanx.spec.hf.families import FAMILIES
from phalanx.spec.hf.weights import SHARD_INDEX, SINGLE_FILE, mixtral_name
from phalanx.spec.model.parameters import ROUTER_BIAS
from phalanx.storage.files import write_durably

WEIGHTS = "weights/"
SHARD_BYTES = 5_000_000_000
SLAB_VALUES = 1 << 22
"""An export keeps this many values in memory at a time."""

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class Exported:
    """What an export wrote. The fields are those of `phalanx export --json`."""

    parameters: int
    bytes: int
    files: list[str]
    farskip_layers: int = 0
    limit: str | None = None
    """Holds the kind of `moe.limit`, which `transformers` does not apply."""
    warnings: tuple[str, ...] = ()


def export_model(checkpoints: list[Checkpoint], run_dir: Path, out: Path, dtype_name: str = "fp32") -> Exported:
    """Writes the mean of the checkpoints' weights to `out`, with the run's config and tokenizer."""
    _refuse_a_checkpoints_folder(out, run_dir)
    dtype = _DTYPES[dtype_name]
    with ExitStack() as stack:
        loaders = [CheckpointReader(stack.enter_context(checkpoint.pinned())) for checkpoint in checkpoints]
        metadata = checkpoints[0].metadata
        shapes = {name: shape for name, shape in sorted(checkpoints[0].shapes.items()) if name.startswith(WEIGHTS)}
        keys = {name: name.removeprefix(WEIGHTS) for name in shapes}
        if FAMILIES[metadata.config["model_type"]].mixtral_weight_names:
            keys = {name: mixtral_name(key) for name, key in keys.items()}
        # The widest types go first, which keeps every tensor in a file aligned.
        shapes = dict(sorted(shapes.items(), key=lambda item: -_stored_as(item[0], dtype).itemsize))
        parameters = sum(math.prod(shape) for name, shape in shapes.items() if not name.endswith(ROUTER_BIAS))
        size = sum(math.prod(shape) * _stored_as(name, dtype).itemsize for name, shape in shapes.items())
        shards = _split_into_files(shapes, dtype)
        small = small_files(run_dir, metadata, str(dtype).removeprefix("torch."))
        reserved = {SINGLE_FILE, SHARD_INDEX, RECORD, *shards}
        contents = {name: content for name, content in small.contents.items() if name not in reserved}
        if len(shards) > 1:
            weight_map = {keys[name]: file for file, shard in shards.items() for name in shard}
            contents[SHARD_INDEX] = as_json({"metadata": {"total_size": size}, "weight_map": weight_map})
        files = [*shards, *contents]
        try:
            with model_folder(out, files, [checkpoint.step for checkpoint in checkpoints]) as folder:
                for file, shard in shards.items():
                    header = safetensors_header(
                        (keys[name], DTYPE_NAMES[_stored_as(name, dtype)], shard[name]) for name in shard
                    )
                    write_durably(folder / file, chain([header], _values(loaders, shard, dtype)))
                for file, content in contents.items():
                    write_durably(folder / file, [content])
        except PermissionError as error:
            raise InputError(f"Cannot use {error.filename} ({error.strerror}). Check its permissions.") from None
        except OSError as error:
            raise RunError(f"Could not export {size:,} bytes to {out}: {error}.") from None
    return Exported(parameters, size, files, small.farskip_layers, small.limit, tuple(small.warnings))


def _refuse_a_checkpoints_folder(out: Path, run_dir: Path) -> None:
    target, checkpoints = (Path(os.path.realpath(path)) for path in (out, run_dir / CHECKPOINTS))
    for folder in (target, *target.parents):
        if folder.parent == checkpoints and is_folder_name(folder.name):
            raise InputError(
                f"--out: {out} would be deleted with the checkpoint {folder.name}. Name a folder outside that one."
            )


def _stored_as(name: str, dtype: torch.dtype) -> torch.dtype:
    """Returns `dtype`, or fp32 for a router's bias. Those may differ by far less than bf16 can tell, and `transformers`
    keeps them in fp32.
    """
    return torch.float32 if name.endswith(ROUTER_BIAS) else dtype


def _split_into_files(shapes: Shapes, dtype: torch.dtype) -> dict[str, Shapes]:
    """Returns the tensors of each safetensors file, by the file's name."""
    shards: list[Shapes] = []
    room = 0
    for name, shape in shapes.items():
        size = math.prod(shape) * dtype.itemsize
        if size > room:
            shards.append({})
            room = SHARD_BYTES
        shards[-1][name] = shape
        room -= size
    if len(shards) == 1:
        return {SINGLE_FILE: shards[0]}
    return {f"model-{number:05}-of-{len(shards):05}.safetensors": shard for number, shard in enumerate(shards, 1)}


def _values(loaders: list[CheckpointReader], shapes: Shapes, dtype: torch.dtype) -> Iterator[memoryview]:
    for name, shape in shapes.items():
        rows = max(1, SLAB_VALUES // math.prod(shape[1:]))
        for top in range(0, shape[0], rows):
            data = torch.empty((min(rows, shape[0] - top), *shape[1:]), dtype=torch.float64)
            mean = _mean(loaders, TensorShard(name, shape, (top, *[0] * len(shape[1:])), data))
            values = mean.to(_stored_as(name, dtype))
            if values.isinf().any() and not mean.isinf().any():
                raise InputError(
                    f"--dtype: {name.removeprefix(WEIGHTS)} reaches {mean.abs().max():.3g}, which is too large for "
                    f"{dtype}. Use bf16 or fp32."
                )
            yield bytes_of(values)


def _mean(loaders: list[CheckpointReader], slab: TensorShard) -> torch.Tensor:
    loaders[0].fill([slab])
    if len(loaders) == 1:
        return slab.data
    total = slab.data.clone()
    for loader in loaders[1:]:
        loader.fill([slab])
        total += slab.data
    return total.div_(len(loaders))
