"""Implements causal attention, by SDPA, FlexAttention, cuDNN or FlashAttention-3, with grouped-query heads (GQA).

Each query sees one unbroken run of keys that ends at itself. Causality, sliding windows, document masks and context
parallelism all reduce to where that run starts and ends.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from phalanx.spec.model.attention import AttentionKernel, attention_tiles, gains_from_cpu_tiles

FLEX_BLOCK = 128
FLEX_SMALLEST_HEAD = 16
FLEX_OPTIONS = {"BACKEND": "TRITON"}
"""These options select FlexAttention's Triton kernel. Below 128 queries the compiler would take its decoding kernel,
which has no tile for many shapes of grouped heads."""


class Tile(NamedTuple):
    """A run of queries, the keys that any of them can see, and the additive mask between the two."""

    queries: int
    first_key: int
    mask: Tensor


Visibility = tuple[Tile, ...] | BlockMask | Literal["fa3", "cudnn"] | None
"""Plain causal attention needs no mask. It is given by its kernel's name, or by None for PyTorch's own choice."""


def visibility(
    spans: tuple[range, ...],
    positions: Tensor,
    document_start: Tensor | None,
    window: int | None,
    like: Tensor,
    kernel: AttentionKernel = "sdpa",
) -> Visibility:
    """Builds the mask for queries at the positions of `spans`, in the form that the device's kernels take.

    `like` gives the device, the dtype and the size of a head. `kernel` is the one for plain causal attention.
    """
    keys = spans[-1].stop + spans[0].start
    if window is not None and window >= keys:
        window = None
    is_plain_causal = len(spans) == 1 and window is None and document_start is None
    gains_from_tiles = like.is_cpu and gains_from_cpu_tiles(keys)
    if is_plain_causal and not gains_from_tiles and kernel != "flex":
        return None if kernel == "sdpa" else kernel
    first = (positions - ((window or keys) - 1)).clamp(min=0)[None]
    if document_start is not None:
        first = torch.maximum(first, document_start)
    if suits_flex(like):
        return block_mask(first, positions, keys)
    runs = attention_tiles(spans, window)
    tiles, sizes = [], [len(span) for span, _ in runs]
    for (span, seen), starts, ends in zip(runs, first.split(sizes, dim=1), positions.split(sizes), strict=True):
        key = torch.arange(seen.start, seen.stop, device=like.device)
        hidden = (key < starts[:, None, :, None]) | (key > ends[:, None])
        tiles.append(Tile(len(span), seen.start, like.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)))
    return tuple(tiles)


def suits_flex(like: Tensor) -> bool:
    """Tells whether FlexAttention takes heads of this device, dtype and size."""
    return not like.is_cpu and like.dtype != torch.float64 and like.shape[-1] >= FLEX_SMALLEST_HEAD


def block_mask(first: Tensor, last: Tensor, keys: int) -> BlockMask:
    """Builds FlexAttention's block-sparse mask from the first and the last key that each query sees.

    It looks at each block's extreme queries, and never makes a matrix of queries by keys.
    """
    queries = len(last)
    padded = torch.arange(-(-queries // FLEX_BLOCK) * FLEX_BLOCK, device=last.device).clamp(max=queries - 1)
    # The kernel may ask about queries past the end of a ragged last block.
    first, last = first[:, padded], last[padded]
    rows = len(first)
    earliest_first, latest_first = first.view(rows, 1, -1, FLEX_BLOCK).aminmax(dim=-1, keepdim=True)
    earliest_last, latest_last = last.view(1, 1, -1, FLEX_BLOCK).aminmax(dim=-1, keepdim=True)
    block_start = torch.arange(0, keys, FLEX_BLOCK, device=last.device)
    block_end = block_start + FLEX_BLOCK - 1
    touched = (block_end >= earliest_first) & (block_start <= latest_last)
    whole = (block_start >= latest_first) & (block_end <= earliest_last)

    def listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
        return blocks.sum(-1).int(), blocks.int().argsort(dim=-1, descending=True, stable=True).int()

    def sees(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key >= first[row % rows, query]) & (key <= last[query])

    return BlockMask.from_kv_blocks(
        *listed(touched & ~whole), *listed(whole), BLOCK_SIZE=FLEX_BLOCK, mask_mod=sees, seq_lengths=(queries, keys)
    )


def attend(query: Tensor, key: Tensor, value: Tensor, visible: Visibility, scale: float | None = None) -> Tensor:
    """Takes and returns [rows, positions, heads, size]. Values may have a size of their own."""
    if isinstance(visible, str) and visible == "fa3":
        return _flash_attention_3(query, key, value, scale)
    size, value_size = query.shape[-1], value.shape[-1]
    if size != value_size and not isinstance(visible, (BlockMask, str)):
        # PyTorch's flash kernels take one size, and its fallback holds every score. Zeros change no result.
        widest = max(size, value_size)
        query, key, value = (
            each if each.shape[-1] == widest else F.pad(each, (0, widest - each.shape[-1]))
            for each in (query, key, value)
        )
        return attend(query, key, value, visible, scale or size**-0.5)[..., :value_size]
    query, key, value = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    grouped = query.shape[1] != key.shape[1]
    options: dict[str, Any] = {"enable_gqa": grouped, "scale": scale}
    if visible is None:
        if grouped and not query.is_cpu and query.dtype == torch.float32:
            # A GPU's fused kernel for fp32 takes no grouped heads, and the fallback holds every score.
            key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], dim=1) for each in (key, value))
            options["enable_gqa"] = False
        return F.scaled_dot_product_attention(query, key, value, is_causal=True, **options).transpose(1, 2)
    if isinstance(visible, str):
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return F.scaled_dot_product_attention(query, key, value, is_causal=True, **options).transpose(1, 2)
    if isinstance(visible, BlockMask):
        flex: Callable[..., Any] = flex_attention
        if not torch.compiler.is_compiling():
            flex = _fused_flex()
        return flex(query, key, value, block_mask=visible, kernel_options=FLEX_OPTIONS, **options).transpose(1, 2)
    outputs = []
    for tile, queries in zip(visible, query.split([tile.queries for tile in visible], dim=2), strict=True):
        keys, values = (each.narrow(2, tile.first_key, tile.mask.shape[-1]) for each in (key, value))
        outputs.append(F.scaled_dot_product_attention(queries, keys, values, tile.mask, **options))
    return torch.cat([output.transpose(1, 2) for output in outputs], dim=1)


def _flash_attention_3(query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
    """Calls FlashAttention-3 directly, since PyTorch's switch for it is a prototype and replaces the whole process's
    kernel.
    """
    from flash_attn_interface import flash_attn_func  # type: ignore[import-not-found]

    deterministic = torch.are_deterministic_algorithms_enabled()
    output: Tensor = flash_attn_func(query, key, value, softmax_scale=scale, causal=True, deterministic=deterministic)
    return output


@cache
def _fused_flex() -> Callable[..., Tensor]:
    """Returns compiled FlexAttention. Uncompiled, FlexAttention builds the whole score matrix, so it is compiled even
    where the blocks are not.
    """
    return torch.compile(flex_attention, dynamic=False)
