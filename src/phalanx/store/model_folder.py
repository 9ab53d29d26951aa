"""Putting an exported model in place whole, without harming anything else in its folder."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from phalanx.errors import InputError
from phalanx.store.format import sync_folder, write_durably
from phalanx.store.lock import claim

CONFIG = "config.json"
RECORD = "phalanx-export.json"
"""Lists the files of an export, which are the only ones that a later export may replace."""
_RECORD_FORMAT = 1


@contextmanager
def model_folder(out: Path, names: list[str], steps: list[int]) -> Iterator[Path]:
    """Gives an empty folder in which to write the files `names`. They reach `out` only if the block succeeds."""
    existed = out.exists()
    ours = _earlier_export(out, names) if existed else []
    # An existing folder may be a mount point or someone's working directory, so it is filled and never swapped.
    work = out / ".phalanx-partial" if existed else out.with_name(f".{out.name}.phalanx-partial")
    with claim(work, "--out"):
        try:
            files = work / "files"
            shutil.rmtree(files, ignore_errors=True)
            files.mkdir()
            yield files
            _write_record(files / RECORD, names, steps)
            sync_folder(files)
            if existed:
                _write_record(work / RECORD, [*ours, *names], steps)
                (work / RECORD).replace(out / RECORD)
                # The config goes first and comes last: in between nothing loads, so nobody gets a mix of two models.
                for name in [CONFIG, *ours]:
                    (out / name).unlink(missing_ok=True)
                for name in [*sorted(names, key=lambda name: name == CONFIG), RECORD]:
                    (files / name).replace(out / name)
            else:
                files.rename(out)
            sync_folder(out if existed else out.parent)
        finally:
            shutil.rmtree(work, ignore_errors=True)


def _earlier_export(out: Path, names: list[str]) -> list[str]:
    """The files in `out` that we wrote. Refuses if someone else's would be overwritten or mistaken for ours."""
    if not out.is_dir():
        raise InputError(f"--out: {out} is a file. Name a new folder.")
    present = {path.name for path in out.iterdir()}
    ours = present & _read_record(out / RECORD) if RECORD in present else set()
    rivals = {*names, "model.safetensors", "model.safetensors.index.json"}
    if in_the_way := sorted(present & rivals - ours):
        raise InputError(
            f"--out: {out / in_the_way[0]} was not written by phalanx export, and is in the way. "
            "Move it, or name a new folder."
        )
    return sorted(ours)


def _read_record(file: Path) -> set[str]:
    try:
        record = json.loads(file.read_bytes())
        if record["format"] > _RECORD_FORMAT:
            raise InputError(f"--out: {file} has format {record['format']}, from a newer Phalanx. Name a new folder.")
        return set(record["files"])
    except (ValueError, LookupError, TypeError, RecursionError):
        raise InputError(
            f"--out: {file} is damaged, so the files beside it may not be ours. Name a new folder."
        ) from None


def _write_record(file: Path, names: list[str], steps: list[int]) -> None:
    record = {"format": _RECORD_FORMAT, "steps": steps, "files": sorted(set(names))}
    write_durably(file, [json.dumps(record, indent=2).encode()])
