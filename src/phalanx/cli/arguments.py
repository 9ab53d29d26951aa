"""The arguments that several commands take."""

from pathlib import Path
from typing import Annotated

import typer

from phalanx.errors import InputError

RunPath = Annotated[Path, typer.Argument(metavar="RUN.yaml", help="The run file.")]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Settings to override, such as layout.dp=4.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
AsJsonWithProgress = Annotated[bool, typer.Option("--json", help="Print one JSON object; progress goes to stderr.")]
ShareGpu = Annotated[
    bool, typer.Option("--share-gpu", help="Let several ranks run on one GPU, to try a layout on a workstation.")
]


def check_page_path(out: Path | None) -> None:
    if out and out.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--out writes a web page, and {out} does not end in .html. For JSON, use --json.")
