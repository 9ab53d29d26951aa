"""The base of the decoder's modules, and the two small functions that they share."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from phalanx.model.linear import DeferredWgrad
from phalanx.spec.layout.sharding import FsdpUnit


class UnitModule(nn.Module):
    """A module whose parameters come from the parameter table. They start on the meta device, holding no memory."""

    def __init__(self, unit: FsdpUnit, dtype: torch.dtype) -> None:
        super().__init__()
        self.unit = unit
        self.later: DeferredWgrad | None = None
        self.selective = False
        for fused_parameter in unit.fused_parameters:
            self.register_parameter(
                fused_parameter.name, nn.Parameter(torch.empty(fused_parameter.shape, dtype=dtype, device="meta"))
            )

    def optional(self, name: str) -> Tensor | None:
        return getattr(self, name, None)

    def cheap_to_redo(self, region: Callable[..., Any], *inputs: Tensor) -> Any:
        """Runs elementwise work that ends in a matmul. Selective recomputation keeps only its inputs.

        The matmul is not run again: recomputation stops once the matmul's own inputs are back.
        """
        if self.selective and torch.is_grad_enabled():
            return checkpoint(region, *inputs, use_reentrant=False, preserve_rng_state=False)
        return region(*inputs)


def rms_norm(hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
    return F.rms_norm(hidden, weight.shape, weight, eps)


def swiglu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    # Spelt out, the compiled backward pass takes one exponential where `silu`'s takes two.
    return (gate * gate.sigmoid() if torch.compiler.is_compiling() else F.silu(gate)) * up
