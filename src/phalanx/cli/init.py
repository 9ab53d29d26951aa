"""Defines `phalanx init`, which writes a run that trains at once, offline."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from phalanx.cli.arguments import AsJson
from phalanx.cli.text import print_json, say


def init(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The folder to write into.")],
    as_json: AsJson = False,
) -> None:
    """Write a small run that trains at once, offline."""
    from phalanx.tools.init.starter import FILES, write_starter

    paths = write_starter(folder)
    if as_json:
        print_json({"run_file": str(paths[0]), "files": list(map(str, paths))})
    else:
        say(f"Wrote {', '.join(FILES)} in {folder}. Next:\n  phalanx train {shlex.quote(str(paths[0]))}")
