"""The kernels that can compute causal attention, and which layers have the choice."""

from typing import Literal, get_args

from phalanx.spec.model.shape import ModelShape

AttentionKernel = Literal["fa3", "cudnn", "sdpa", "flex"]
"""FlashAttention-3, cuDNN, whatever `scaled_dot_product_attention` takes, and FlexAttention. In order of preference."""
KERNELS: tuple[AttentionKernel, ...] = get_args(AttentionKernel)
FLEX_SHORTEST = 512
"""On shorter sequences attention is too little of a step to repay the time that FlexAttention takes to compile."""


def candidates(length: int, exact: bool) -> list[AttentionKernel]:
    """What `train.attention: auto` considers. FlexAttention wins only by its time, which exact numerics ignore."""
    return [kernel for kernel in KERNELS if kernel != "flex" or (length >= FLEX_SHORTEST and not exact)]


def mask_reason(shape: ModelShape, length: int, cp: int, document_mask: bool) -> str | None:
    """What gives every layer a mask. None if some layer has plain causal attention, and so a choice of kernels."""
    if document_mask:
        return "data.document_mask"
    if cp > 1:
        return f"layout.cp={cp}"
    if all((shape.window_of(layer) or length) < length for layer in range(shape.layers)):
        return "the model's sliding window"
    return None
