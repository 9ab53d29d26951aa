"""The small JSON files in a run's folder that outlive its checkpoints. People may edit them, so they have no seal."""

from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from phalanx.errors import InputError
from phalanx.spec.config.messages import explain
from phalanx.storage.files import sync_folder, write_durably

_MOST_BYTES = 1 << 24


class Record(BaseModel, frozen=True, extra="forbid"):
    """A misspelt key must not pass for one that was left at its default."""


R = TypeVar("R", bound=Record)


def read_ledger(path: Path, kind: type[R], without_it: str) -> R | None:
    try:
        if (size := path.stat().st_size) and size <= _MOST_BYTES:
            return kind.model_validate_json(path.read_text("utf-8-sig"), strict=True)
        problem = f"it has {size:,} bytes."
    except (FileNotFoundError, NotADirectoryError):
        return None
    except ValidationError as error:
        problem = explain(error.errors()[0]).strip()
    except (OSError, UnicodeError) as error:
        problem = f"{getattr(error, 'strerror', 'it is not UTF-8')}."
    raise InputError(
        f"{path} cannot be read, or comes from a newer Phalanx: {problem} Restore it, or delete it to {without_it}."
    )


def write_ledger(path: Path, ledger: Record) -> None:
    partial = path.with_name(f".{path.name}.partial")
    write_durably(partial, [ledger.model_dump_json(indent=1).encode()])
    partial.replace(path)
    sync_folder(path.parent)
