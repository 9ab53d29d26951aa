"""`phalanx status`."""

import json
import sys
import time
from pathlib import Path
from typing import Annotated

import typer

from phalanx.cli.text import say

WATCH_SECONDS = 2
_CLEAR_SCREEN = "\x1b[H\x1b[2J"


def status(
    run_dir: Annotated[Path, typer.Argument(metavar="RUN_DIR", help="The run's folder.")],
    watch: Annotated[bool, typer.Option("--watch", help="Keep showing it until the job ends.")] = False,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print one JSON object; with --watch, one a line as the log grows.")
    ] = False,
) -> None:
    """Show a run's progress, goodput and incidents."""
    from phalanx.tools.report.history import RunHistory
    from phalanx.tools.report.status import status_of
    from phalanx.tools.report.wording import status_text

    history, shown = RunHistory(run_dir), None
    redraws = watch and not as_json and sys.stdout.isatty()
    while True:
        found = status_of(history)
        if redraws or shown != (history.now, found["state"]):
            print(_CLEAR_SCREEN * redraws, end="")
            say(json.dumps(found) if as_json else status_text(found) + "\n" * watch)
        if not watch or found["state"] != "running":
            return
        shown = history.now, found["state"]
        time.sleep(WATCH_SECONDS)
        history.catch_up()
