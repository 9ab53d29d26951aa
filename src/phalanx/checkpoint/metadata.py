"""The training state besides the tensors, which every checkpoint and in-memory snapshot carries."""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Strict, ValidationError, ValidatorFunctionWrapHandler, field_validator

from phalanx.checkpoint.history import TrainingHistory, history_from_log
from phalanx.data.position import LEGACY_READING, Position
from phalanx.health.spikes import SpikeDetectorState
from phalanx.storage.files import Count

_StrictCount = Annotated[Count, Strict()]


class CheckpointMetadata(BaseModel, frozen=True, ser_json_inf_nan="constants"):
    """The `meta` object of a checkpoint's manifest. The names of the fields are its keys on disk."""

    tokens: _StrictCount
    """How many tokens the run has trained on."""
    data: dict[str, Any]
    """The data loader's state, from `Position.to_json`. It has a version of its own."""
    skipped: _StrictCount = 0
    """How many tokens rollbacks have passed over."""
    trend: SpikeDetectorState = SpikeDetectorState()
    rollbacks: _StrictCount = 0
    """How many entries the rollback ledger had. Only a later entry can make this state void."""
    sound_step: _StrictCount | None = None
    """The last step after which the checks for silent data corruption passed."""
    history: TrainingHistory | None = None
    """The first release saved none, so use `history_at`."""
    eval_pending: bool = False
    """Whether the run was stopped before this step's evaluation had ended."""
    config: dict[str, Any]
    """The model's Hugging Face config."""
    shape: dict[str, Any]
    """The model's architecture, from `shape_to_json`."""
    spared: bool = False
    """Whether this is one of an anneal's checkpoints, which retention never deletes."""

    @field_validator("history", mode="wrap")
    @classmethod
    def _ignore_unreadable_history(cls, value: Any, validate: ValidatorFunctionWrapHandler) -> TrainingHistory | None:
        """The tensors are usable without it, and the event log can stand in for it."""
        with suppress(ValidationError):
            return validate(value)
        return None

    @property
    def position(self) -> Position:
        return Position.from_json(self.data)

    @property
    def has_legacy_reading(self) -> bool:
        """Whether the run turns its files into tokens by the first release's rules."""
        return self.data.get("reading", LEGACY_READING) == LEGACY_READING

    @property
    def farskip_layers(self) -> int:
        return self.shape.get("farskip_layers", 0)

    @property
    def routing_limit(self) -> dict[str, Any] | None:
        """The model's `moe.limit`, as JSON."""
        experts = self.shape.get("experts") or {}
        return experts.get("limit")

    def history_at(self, step: int, run_dir: Path) -> TrainingHistory | None:
        """Returns the saved history, or else what the run's event log says of the start that led up to `step`."""
        return self.history or history_from_log(run_dir, step)

    def to_json(self) -> dict[str, Any]:
        return self.model_dump(mode="json")


@dataclass(frozen=True)
class SnapshotExtras:
    """What the ranks had measured. A snapshot passes it on to the ranks that follow a restart."""

    unsaved_seconds: float = 0.0
    """The time since the last checkpoint, so that frequent restarts cannot put off saving for ever."""
    stall_seconds: float | None = None
    """How long the last checkpoint held up training."""
    longest_micro_batch_seconds: float | None = None
    """The hang timeout is derived from it."""
    recent_events: str = ""
    """The latest events, as JSON lines. Those just before a failure may never have reached the log."""

    def events(self) -> list[dict[str, Any]]:
        return [json.loads(line) for line in self.recent_events.splitlines()]


class SnapshotMetadata(BaseModel, frozen=True, ser_json_inf_nan="constants"):
    """All that an in-memory snapshot holds besides its tensors."""

    checkpoint: CheckpointMetadata
    """What a checkpoint of the same step would hold."""
    extras: SnapshotExtras = SnapshotExtras()
