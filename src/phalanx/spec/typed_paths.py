"""A path as someone typed it, in a run file or on a command line that no shell has read."""

import glob
import os
import re
from collections.abc import Sequence
from pathlib import Path

from phalanx.errors import InputError

_VARIABLE = re.compile(r"\$(?:([A-Za-z_]\w*)|\{([A-Za-z_]\w*)\})", re.ASCII)
_SHELL_ONLY = re.compile(r"\$(?:\{[^}]*\}|\(\w+\))")
"""These are surely meant as variables, `$(NAME)` being Kubernetes' form. Any other dollar sign stays text."""
# One slash is enough, because pathlib has often dropped the other already.
_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+):/")


def expand_path(text: str, what: str, starts: Sequence[Path] = (Path(),)) -> str:
    """Fills in `$NAME` and `${NAME}`, and refuses a URL. A path that exists as it is written is taken as written."""

    def value_of(variable: re.Match[str]) -> str:
        name = variable[1] or variable[2]
        if value := os.environ.get(name):
            return value
        up_to_its_folder = text[: variable.end()] + text[variable.end() :].partition("/")[0]
        if any(os.path.lexists(start / up_to_its_folder) for start in starts):
            return variable[0]
        raise InputError(
            f"{what} is {text}, and the variable {name} is empty or not set. Set it, or write the path out."
        )

    expanded = text
    if "$" in text and not any(exists(str(start / text)) for start in starts):
        if shell := _SHELL_ONLY.search(_VARIABLE.sub("", text)):
            raise InputError(
                f"{what} is {text}, and only a shell can fill in {shell[0]}. Use $NAME, or write the path out."
            )
        expanded = _VARIABLE.sub(value_of, text)
    if url := _URL.match(expanded):
        raise InputError(
            f"{what} is a URL ({url[1]}://...), and Phalanx reads and writes only local and mounted folders. "
            "Give a path on a file system."
        )
    return expanded


def exists(path: str) -> bool:
    """Whether it names a file, a token-file prefix or a glob that matches."""
    return any(os.path.lexists(path + end) for end in ("", ".idx", ".bin")) or any(glob.iglob(path))  # noqa: PTH207
