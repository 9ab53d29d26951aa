"""`phalanx report`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from phalanx.cli.arguments import check_page_path
from phalanx.cli.text import say


def report(
    run_dir: Annotated[Path, typer.Argument(metavar="RUN_DIR", help="The run's folder.")],
    out: Annotated[
        Path | None, typer.Option(metavar="FILE.html", help="Default: report.html in RUN_DIR.", show_default=False)
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the run's status, and the page's path.")] = False,
) -> None:
    """Write one page about a run, which needs no network."""
    from phalanx.tools.report.page import write_page

    check_page_path(out)
    status = write_page(run_dir, out)
    if as_json:
        print(json.dumps(status))
    else:
        say(f"Wrote {status['out']}")
