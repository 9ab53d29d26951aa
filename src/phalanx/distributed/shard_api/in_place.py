"""Changes to a shard that `DTensor` would drop in silence. Each is made to work, or is refused.

Assigning to a `DTensor`'s `.data` leaves its local tensor as it was. Indexing its rows gathers them, so that what would
be a view on one device is a copy.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor

from phalanx.distributed import torch_private
from phalanx.distributed.shard_api.arguments import refusal

_IN_PLACE = ("zero_", "fill_", "copy_", "add_", "sub_", "mul_", "div_", "clamp_", "masked_fill_", "normal_", "uniform_")
"""Operators such as `*=` are left out, because `p[0] *= 2` changes the copy and then assigns it, which works."""


def patch_dtensor() -> None:
    DTensor.data = property(Tensor.data.__get__, _set_data)  # type: ignore[assignment, attr-defined]
    DTensor.__setitem__ = _refusing_copied_rows(_set_item)  # type: ignore[method-assign]
    for name in _IN_PLACE:
        setattr(DTensor, name, _refusing_copied_rows(getattr(DTensor, name)))


def is_on_our_mesh(tensor: DTensor) -> bool:
    return "shards" in (tensor.device_mesh.mesh_dim_names or ())


def _set_data(tensor: DTensor, value: Tensor) -> None:
    if not is_on_our_mesh(tensor):
        Tensor.data.__set__(tensor, value)  # type: ignore[attr-defined]
    # `p.data -= step` changes the shard in place, and then assigns it to itself.
    elif not (isinstance(value, DTensor) and value.to_local().is_set_to(tensor.to_local())):
        raise refusal("assigning to .data cannot change a shard. Write into it instead, as in p.data.copy_(value)")


def _refusing_copied_rows(change: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(change)
    def checked(tensor: DTensor, *args: Any, **kwargs: Any) -> Any:
        if _is_copied_rows(tensor):
            raise refusal(
                "indexed rows of a sharded tensor are only a copy, so changing them in place would have no effect. "
                "Assign to them, as in p[0] = 0"
            )
        return change(tensor, *args, **kwargs)

    return checked


def _is_copied_rows(view: DTensor) -> bool:
    base = torch_private.base_of(view)
    if not (isinstance(base, DTensor) and is_on_our_mesh(base) and base.device_mesh.shape[-1] > 1):
        return False
    return base.placements[-1].is_shard() and view.placements[-1].is_replicate()


def _set_item(tensor: DTensor, index: Any, value: Any) -> None:
    """Assigns within the whole tensor, and keeps this rank's part of that. Every rank must do so together."""
    if not is_on_our_mesh(tensor) or isinstance(index, DTensor) or (tensor.requires_grad and torch.is_grad_enabled()):
        Tensor.__setitem__(tensor, index, value)
        return
    whole = _whole(tensor)
    whole[tuple(map(_whole, index)) if isinstance(index, tuple) else index] = _whole(value)
    tensor.copy_(distribute_tensor(whole, tensor.device_mesh, tensor.placements, src_data_rank=None))


def _whole(value: Any) -> Any:
    return value.full_tensor().detach() if isinstance(value, DTensor) else value
