"""Plan, verify and train language models that are too big for one device."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from phalanx.parallel.own_loop import full_state_dict, shard

__all__ = ["full_state_dict", "shard"]


def __getattr__(name: str) -> Any:
    """PyTorch is imported on first use, because the commands that run on a login node do without it."""
    if name in __all__:
        return getattr(import_module("phalanx.parallel.own_loop"), name)
    raise AttributeError(f"module 'phalanx' has no attribute {name!r}")
