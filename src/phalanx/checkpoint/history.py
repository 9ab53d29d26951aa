"""What a saved state was trained with, and where that changed. It travels in each checkpoint's and snapshot's meta."""

from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, ValidationError

from phalanx.events.reader import read_events
from phalanx.spec.config.changes import Change, dotted
from phalanx.spec.config.run import RampStage
from phalanx.storage.files import Count
from phalanx.storage.ledger import Record


class Curve(Record, frozen=True):
    """What keeps the learning rate continuous when a resume changes the batch or the length."""

    global_batch: Count | tuple[RampStage, ...]
    seq_len: Count
    """With a length in tokens, the warm-up and the end stay where this batch and length of sequence put them."""
    rewarm_step: Count | None = None
    rewarm_rate: float = 0.0
    """The rate warms up from this value, which it had at `rewarm_step`."""


class TrainingHistory(Record, frozen=True):
    version: Literal[1] = 1
    settings: dict[str, Any]
    """By dotted key."""
    curve: Curve
    data: dict[str, str] = Field(default_factory=dict)
    """A digest of each source's tokens, by the number of its shuffle, which stays with a source when it moves."""
    weights: str | None = None
    """A digest of the pretrained weights that the run began from."""
    changed_at: tuple[Count, ...] = ()
    """The steps after which a resume changed what the run learns. No rollback crosses one, and each stays saved."""
    changes: tuple[Change, ...] = ()
    """What changed at the last of them."""

    @property
    def last_change(self) -> int:
        return max(self.changed_at, default=0)


def history_from_log(run_dir: Path, step: int) -> TrainingHistory | None:
    """For a checkpoint that holds no history. The settings are those of the last start that led up to `step`."""
    starts = [record for record in read_events(run_dir) if record["event"] == "start"]
    with suppress(ValidationError, LookupError, TypeError, AttributeError):  # The log may be gone, or edited.
        start = [record for record in starts if record["step"] < step][-1]
        settings = dotted(start["settings"]) | {"train.precision": start["precision"]}
        curve = Curve(global_batch=settings["train.global_batch"], seq_len=settings["data.seq_len"])
        return TrainingHistory(settings=settings, curve=curve)
    return None
