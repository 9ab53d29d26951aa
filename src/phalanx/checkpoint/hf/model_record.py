"""What a run took from its model and tokenizer and keeps in case they move or change."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from phalanx.errors import InputError
from phalanx.storage.files import write_durably

FILE_NAME = "model-record.json"
_FORMAT = 1


@dataclass(frozen=True)
class ModelRecord:
    generation_config: dict[str, Any] = field(default_factory=dict)
    chat_templates: dict[str, str] = field(default_factory=dict)
    """Those beyond the default one, by name."""
    zero_row: int | None = None
    """The row of the embedding that random initialisation sets to zero."""


def read_model_record(run_dir: Path) -> ModelRecord | None:
    """None for a run that began before these records were kept."""
    file = run_dir / FILE_NAME
    try:
        stored = json.loads(file.read_bytes())
        if stored["format"] > _FORMAT:
            raise InputError(f"{file} has format {stored['format']}, from a newer Phalanx. Upgrade Phalanx.")
        return TypeAdapter(ModelRecord).validate_python(stored)
    except FileNotFoundError:
        return None
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        raise InputError(f"{file} is damaged or cannot be read. Restore it, or delete it.") from None


def write_model_record(run_dir: Path, record: ModelRecord) -> None:
    partial = run_dir / f".{FILE_NAME}.partial"
    try:
        write_durably(partial, [json.dumps({"format": _FORMAT, **asdict(record)}, indent=2).encode()])
        partial.replace(run_dir / FILE_NAME)
    except OSError as error:
        partial.unlink(missing_ok=True)
        raise InputError(
            f"run_dir: cannot write {run_dir / FILE_NAME} ({error.strerror}). Free space, or choose another."
        ) from None
