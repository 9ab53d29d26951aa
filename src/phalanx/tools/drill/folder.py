"""Sets up the folder in which a drill works. It is never the run's own, and never one that holds anything."""

from itertools import count
from os.path import lexists
from pathlib import Path

from phalanx.errors import InputError
from phalanx.spec.config.run import RunFile


def new_folder(run: RunFile, asked: Path | None, word: str) -> Path:
    """Makes the folder that was `asked` for, or else a numbered one beside the run's, with `word` in its name."""
    own = run.run_dir.resolve()
    beside = (own.parent / f"{own.name}-{word}-{number}" for number in count(1))
    folder = (asked or next(each for each in beside if not lexists(each))).resolve()
    try:
        if asked and (folder.is_relative_to(own) or own.is_relative_to(folder)):
            raise InputError(f"--out: {folder} overlaps run_dir, which a drill leaves alone. Name another folder.")
        folder.mkdir(parents=True, exist_ok=True)
        if any(folder.iterdir()):
            raise InputError(f"--out: {folder} is not empty. Name a new folder.")
    except OSError as error:
        raise InputError(f"--out: cannot make {folder} ({error.strerror}). Name a folder that you can write.") from None
    return folder
