"""A chain of operations, and the bytes that are alive as a forward and then a backward pass run along it."""

from collections.abc import Sequence
from typing import NamedTuple


class Op(NamedTuple):
    """Sizes are bytes."""

    output: int
    saved: int = 0
    """What the backward pass needs, if no earlier operation saves it already."""
    scratch: int = 0
    """What the backward pass makes on the way to the input's gradient."""
    weight: int = 0
    """The gradient of the matrix, for a matmul."""
    input: int | None = None
    """The input's size, where it is not the output of the operation before."""
    redone: int = 0
    """Of what this and earlier operations save, the part that is dropped, and computed again just before this."""
    lingering: int = 0
    """What the forward pass still holds as this runs, though it is neither saved nor this operation's input."""


class ActivationTrace(NamedTuple):
    """Peaks count from the level at which the tape's forward pass began."""

    saved: int
    forward: int
    backward: int
    """The peak when weight gradients pile up."""
    backward_adding: int
    """The peak when each is added to an earlier one and freed."""
    backward_late: int
    """The peak when they are put off."""
    waiting: int
    """What the put-off weight gradients keep alive: each matmul's input, and the gradient of its output."""


def play(ops: Sequence[Op], residual: int) -> ActivationTrace:
    """`residual` is the size of the hidden states, which or whose gradient is alive throughout."""
    inputs = [
        before if op.input is None else op.input
        for op, before in zip(ops, [residual, *(op.output for op in ops)], strict=False)
    ]
    level = forward = 0
    for op, size in zip(ops, inputs, strict=True):
        forward = max(forward, residual + level + max(op.saved, size) + op.output + op.lingering)
        level += op.saved - op.redone
    saved, weights, waiting, piling, adding, late = level, 0, 0, 0, 0, 0
    for op, size in zip(reversed(ops), reversed(inputs), strict=True):
        level += op.redone
        alive = residual + level + op.output + size + op.scratch
        weights += op.weight
        piling, adding = max(piling, alive + weights), max(adding, alive + op.weight)
        late = max(late, alive + waiting + (op.output if op.weight else 0))
        waiting += size + op.output if op.weight else 0
        level -= op.saved
    return ActivationTrace(saved, forward, piling, adding, late, waiting)
