"""Plan, verify and train language models that are too big for one device."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from phalanx.distributed.shard_api.api import full_state_dict, shard
    from phalanx.health.spike_score import spike_score
    from phalanx.train.optim.standalone import SPAM, AdaGC

__all__ = ["SPAM", "AdaGC", "full_state_dict", "shard", "spike_score"]
_HOMES = {
    "SPAM": "train.optim.standalone",
    "AdaGC": "train.optim.standalone",
    "full_state_dict": "distributed.shard_api.api",
    "shard": "distributed.shard_api.api",
    "spike_score": "health.spike_score",
}


def __getattr__(name: str) -> Any:
    """Imports a public name on first use, because the commands that run on a login node do without PyTorch."""
    if name in _HOMES:
        return getattr(import_module(f"phalanx.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'phalanx' has no attribute {name!r}")
