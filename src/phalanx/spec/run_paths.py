"""Makes the paths in a run file absolute, while it is still known where each was written."""

import glob
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from phalanx.spec.hub import is_hub_name, is_tokenizer_name
from phalanx.spec.values import as_word, names_files


def anchor_paths(tree: dict[str, Any], starts: list[Path]) -> None:
    """A path begins at the first of `starts` where it exists, or else at the first. Values of a wrong type stay."""

    def path(value: Any) -> Any:
        if not isinstance(value, str) or not value.strip() or "\0" in value:
            return value
        places = [_join(start, value) for start in starts]
        return next(filter(_exists, places), places[0]) if len(places) > 1 else places[0]

    def path_or_name(value: Any, is_name: Callable[[str, Path], bool] = is_hub_name) -> Any:
        return value if isinstance(value, str) and all(is_name(value, start) for start in starts) else path(value)

    def tokenizer(value: Any) -> Any:
        return value if as_word(value) == "bytes" else path_or_name(value, is_tokenizer_name)

    def source(value: Any) -> Any:
        _change(value, "path", path)
        return path(value)

    def sources(value: Any) -> Any:
        return [source(entry) for entry in value] if isinstance(value, list) else source(value)

    _change(tree, "run_dir", path)
    _change(tree.get("model"), "source", path_or_name)
    _change(tree.get("cluster"), "hardware", lambda value: path(value) if Path(str(value)).suffix else value)
    data = tree.get("data")
    _change(data, "train", sources)
    _change(data, "validation", lambda value: sources(value) if names_files(value) else value)
    _change(data, "tokenizer", tokenizer)


def _change(section: Any, key: str, change: Callable[[Any], Any]) -> None:
    if isinstance(section, dict) and key in section:
        section[key] = change(section[key])


def _join(start: Path, value: str) -> str:
    value = os.path.expanduser(value)  # noqa: PTH111 - Path's raises for an unknown user
    literal = os.path.normpath(start / value)
    if glob.escape(value) == value or os.path.lexists(literal):
        return literal
    # A pattern: brackets in the folder's own name must not become part of it.
    return os.path.normpath(Path(glob.escape(str(start))) / value)


def _exists(path: str) -> bool:
    """As a file, a token-file prefix or a glob."""
    return any(os.path.lexists(path + end) for end in ("", ".idx", ".bin")) or any(glob.iglob(path))  # noqa: PTH207
