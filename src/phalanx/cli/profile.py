"""`phalanx profile`."""

import json
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from phalanx.cli.arguments import AsJson
from phalanx.cli.text import say
from phalanx.errors import InputError, RunError
from phalanx.runtime.process.signals import exit_on_sigterm

if TYPE_CHECKING:
    from phalanx.events.profile_request import ProfileRequest
    from phalanx.tools.report.history import RunHistory


def profile(
    run_dir: Annotated[Path, typer.Argument(metavar="RUN_DIR", help="The folder of a live run.")],
    steps: Annotated[int, typer.Option(min=1, max=100, metavar="N", help="How many steps to trace.")] = 3,
    ranks: Annotated[
        list[int] | None, typer.Option("--rank", min=0, metavar="R", help="A rank to trace; repeat it. Default: 0.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Trace the next steps of a live run, for Perfetto or chrome://tracing."""
    from phalanx.events.profile_request import ProfileRequest
    from phalanx.tools.report.fields import tables
    from phalanx.tools.report.history import RunHistory
    from phalanx.tools.report.status import state_of

    history = RunHistory(run_dir)
    run_dir = history.run_dir
    if (state := state_of(history)) != "running":
        raise InputError(f"{run_dir}: the run is not live, but {state}. Start it with phalanx train, and ask again.")
    request = ProfileRequest(steps=steps, ranks=sorted(set(ranks or [0])))
    if 0 < (count := len(tables(history.start, "workers"))) <= request.ranks[-1]:
        raise InputError(f"--rank is {request.ranks[-1]}, but the run has ranks 0 to {count - 1}. Choose one of them.")
    exit_on_sigterm()
    print("Waiting for the run. Ctrl-C leaves it training.", file=sys.stderr)
    try:
        found = _ask(request, history)
    except OSError as error:
        raise InputError(f"{error.filename}: {error.strerror}. Ask as a user who can write to the run.") from None
    finally:
        with suppress(OSError):
            request.path(run_dir).unlink()
    if as_json:
        print(json.dumps({key: found[key] for key in ("first_step", "steps", "paths", "errors")}))
    elif found["paths"]:
        say("\n".join(found["paths"]))
    if found["errors"] or len(found["paths"]) < len(request.ranks):
        raise RunError(" ".join(found["errors"]) or "The run no longer has all of those ranks.")


def _ask(request: "ProfileRequest", history: "RunHistory") -> dict[str, Any]:
    from phalanx.events.profile_request import POLL_SECONDS
    from phalanx.events.reader import LogReader
    from phalanx.tools.report.status import state_of

    run_dir, state, taken = history.run_dir, "running", False
    log = LogReader(run_dir)
    log.offset = log.path.stat().st_size
    request.post(run_dir)
    while state == "running":
        time.sleep(POLL_SECONDS)
        history.catch_up()
        state = state_of(history)
        for record in log.new_records():
            if record["event"] == "profile" and record.get("id") == request.id:
                return record
            if record["event"] == "start" and taken:
                raise RunError(f"The ranks of {run_dir} restarted before they wrote the trace. Ask again.")
            taken |= record["event"] == "step" and not request.path(run_dir).exists()
    raise RunError(f"The run in {run_dir} is {state}, and wrote no trace.")
