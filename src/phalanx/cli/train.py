"""`phalanx train`."""

import json
import sys
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from phalanx.errors import RunError
from phalanx.fleet.signals import StoppedEarly, StopRequest

EXIT_STATUS = {"finished": 0, "stopped": 75, "killed": 130}


def train(
    run_file: Annotated[Path, typer.Argument(metavar="RUN.yaml", help="The run file.")],
    overrides: Annotated[
        list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Settings to override, such as layout.dp=4.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object; progress goes to stderr.")] = False,
) -> None:
    """Start the run, or resume it if run_dir holds one."""
    # Before the slow imports, since SIGUSR1 kills a process that has no handler.
    stop = StopRequest()
    stop.listen()
    from phalanx.cli import torchrun
    from phalanx.cli.node import train_as_one_node
    from phalanx.cli.progress import Display
    from phalanx.cli.session import Session
    from phalanx.spec.unbuilt import under_torchrun

    speaks = not under_torchrun() or torchrun.read_world().rank == 0
    session = Session(Display(sys.stderr if as_json else sys.stdout))
    start = torchrun.train_as_one_rank if under_torchrun() else train_as_one_node
    try:
        with closing(session), stop.at_once():
            status = "finished" if start(run_file, overrides or [], session, stop) else "stopped"
    except StoppedEarly:
        status = "stopped"
    except KeyboardInterrupt:
        status = "killed"
    except RunError as error:
        if as_json and speaks:
            print(json.dumps({"status": "failed", **session.summary, "error": str(error)}))
        raise
    if speaks:
        session.display.say(session.closing_words(status))
        if as_json:
            print(json.dumps({"status": status, **session.summary}))
    raise typer.Exit(EXIT_STATUS[status])
