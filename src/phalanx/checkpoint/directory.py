"""Finding a run's checkpoints, and reading their manifests and indexes."""

import fcntl
import itertools
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from pydantic import ValidationError

from phalanx.checkpoint.format import (
    FORMAT,
    MANIFEST,
    Index,
    Manifest,
    TensorGroup,
    badly_covered,
    data_name,
    index_name,
)
from phalanx.checkpoint.metadata import CheckpointMetadata
from phalanx.errors import InputError, RunError
from phalanx.storage.files import checksum, compact

REPLACED = ".replaced"
_FOLDER = re.compile(rf"step-([0-9]{{8,}})({re.escape(REPLACED)})?")
_MAX_JSON_BYTES = 1 << 30


class DamagedCheckpoint(RunError):
    """A file of one checkpoint is not what was written. The run's other checkpoints may be whole."""

    def __init__(self, file: Path, problem: str) -> None:
        super().__init__(file, problem)
        self.file, self.problem = file, problem

    def __str__(self) -> str:
        return f"The checkpoint file {self.file} is damaged: {self.problem}."


@dataclass(frozen=True)
class Checkpoint:
    """Nothing is read until it is asked for, so damage to one checkpoint never hides another."""

    step: int
    path: Path

    @classmethod
    def expected(cls, run_dir: Path | str, step: int) -> "Checkpoint":
        return cls(step, checkpoints_folder(run_dir) / folder_name(step))

    @cached_property
    def metadata(self) -> CheckpointMetadata:
        try:
            return CheckpointMetadata.model_validate(self.manifest.meta)
        except ValidationError as error:
            key = error.errors()[0]["loc"][0]
            raise DamagedCheckpoint(self.path / MANIFEST, f"its meta has no valid {key}") from None

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Every logical tensor, by name."""
        return {name: groups[0].shape for name, groups in self.groups.items()}

    @cached_property
    def groups(self) -> dict[str, list[TensorGroup]]:
        """For each tensor, the groups that list its boxes."""
        if (miscovered := badly_covered(self.manifest.groups)) is not None:
            raise DamagedCheckpoint(self.path / MANIFEST, f"its boxes do not cover {miscovered} exactly once")
        groups: dict[str, list[TensorGroup]] = {}
        for group in self.manifest.groups:
            for name in group.names:
                groups.setdefault(name, []).append(group)
        return groups

    @cached_property
    def manifest(self) -> Manifest:
        file = self.path / MANIFEST
        with reading(file):
            fields = json.loads(_small_file(file))
            if not isinstance(fields, dict):
                raise DamagedCheckpoint(file, "it is not a manifest")
            seal, version = fields.pop("checksum", None), fields.get("format")
            # A seal that fits this format shows that the number itself was damaged.
            if isinstance(version, int) and version > FORMAT and seal != checksum(compact(fields | {"format": FORMAT})):
                raise InputError(
                    f"{file}: format {version} comes from a newer Phalanx, and this one reads up to format {FORMAT}. "
                    "Upgrade Phalanx."
                )
            if seal != checksum(compact(fields)):
                raise DamagedCheckpoint(file, "its checksum does not match")
            manifest = Manifest.model_validate(fields)
        if manifest.step != self.step:
            raise DamagedCheckpoint(file, f"it describes step {manifest.step}, in the folder of step {self.step}")
        return manifest

    def index(self, rank: int) -> Index:
        file, written = self.path / index_name(rank), self.manifest.ranks[rank]
        with reading(file):
            text = _small_file(file)
            if checksum(text) != written.index_checksum:
                raise DamagedCheckpoint(file, "its checksum does not match")
            index = Index.model_validate_json(text)
        for name, entry in index.entries.items():
            if not index.header_bytes <= entry.start <= written.data_bytes - entry.size[0] * entry.row_bytes:
                raise DamagedCheckpoint(file, f"it puts {name} outside the rank's data")
        return index

    def data_file(self, rank: int) -> Path:
        """The rank's data file, once it is known to have the length that was written."""
        file, written = self.path / data_name(rank), self.manifest.ranks[rank].data_bytes
        with reading(file):
            if (found := file.stat().st_size) != written:
                raise DamagedCheckpoint(file, f"it has {found:,} bytes, and {written:,} were written")
        return file

    @contextmanager
    def pinned(self) -> Iterator["Checkpoint"]:
        """Keeps a live run's retention from deleting this checkpoint meanwhile."""
        with reading(self.path / MANIFEST):
            file = (self.path / MANIFEST).open("rb")
        with file:
            with suppress(OSError):  # No run can be live on a file system without locks.
                fcntl.flock(file, fcntl.LOCK_SH)
            yield self


def checkpoints_folder(run_dir: Path | str) -> Path:
    return Path(run_dir) / "checkpoints"


def folder_name(step: int) -> str:
    return f"step-{step:08}"


def list_checkpoints(run_dir: Path | str) -> list[Checkpoint]:
    """The run's checkpoints, newest first."""
    folder, found = checkpoints_folder(run_dir), {}
    try:
        # In reverse, so that a copy being replaced counts only while its successor is not yet in place.
        for path in sorted(folder.iterdir(), reverse=True):
            if (match := _FOLDER.fullmatch(path.name)) and (path / MANIFEST).exists():
                found[int(match[1])] = path
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise InputError(f"Cannot read {error.filename} ({error.strerror}). Check its permissions.") from None
    return [Checkpoint(step, found[step]) for step in sorted(found, reverse=True)]


def set_aside(checkpoint: Checkpoint) -> Path:
    """Renames a damaged checkpoint so that nothing lists, counts or deletes it. Returns where it went."""
    paths = (checkpoint.path.with_name(f"damaged-{checkpoint.step:08}-{n}") for n in itertools.count(1))
    return checkpoint.path.rename(next(path for path in paths if not path.exists()))


@contextmanager
def reading(file: Path) -> Iterator[None]:
    """Turns a failure to read or parse `file` into an error that names it."""
    try:
        yield
    except PermissionError as error:  # Not damage: falling back would throw good work away.
        raise InputError(f"Cannot read {file} ({error.strerror}). Check its permissions.") from None
    except OSError as error:
        raise DamagedCheckpoint(file, f"it cannot be read ({error.strerror})") from None
    except (ValueError, RecursionError) as error:
        raise DamagedCheckpoint(file, "its contents are not valid") from error


def _small_file(file: Path) -> bytes:
    if not 0 < (size := file.stat().st_size) <= _MAX_JSON_BYTES:
        raise DamagedCheckpoint(file, f"it has {size:,} bytes")
    return file.read_bytes()
