"""Asks a live run for a profiler trace, and waits until its log says that the trace is written."""

import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from phalanx.errors import InputError, RunError
from phalanx.events.log import Record
from phalanx.events.profile_request import POLL_SECONDS, ProfileRequest
from phalanx.events.reader import LogReader
from phalanx.tools.report.fields import mappings
from phalanx.tools.report.history import RunHistory
from phalanx.tools.report.status import state_of


def trace_live_run(run_dir: Path, steps: int, ranks: list[int], say: Callable[[str], None]) -> dict[str, Any]:
    """Returns the trace's `first_step` and `steps`, its files' `paths`, and the `errors` of ranks that wrote none."""
    history = RunHistory(run_dir)
    run_dir, state = history.run_dir, state_of(history)
    if state != "running":
        raise InputError(f"{run_dir}: the run is not live, but {state}. Start it with phalanx train, and ask again.")
    count = len(mappings(history.start, "workers"))
    if 0 < count <= max(ranks):
        raise InputError(f"--rank is {max(ranks)}, but the run has ranks 0 to {count - 1}. Choose one of them.")
    request = ProfileRequest(steps=steps, ranks=ranks)
    say("Waiting for the run. Ctrl-C leaves it training.")
    try:
        found = _ask(request, history)
    except OSError as error:
        raise InputError(f"{error.filename}: {error.strerror}. Ask as a user who can write to the run.") from None
    finally:
        with suppress(OSError):
            request.path(run_dir).unlink()
    return {key: found[key] for key in ("first_step", "steps", "paths", "errors")}


def _ask(request: ProfileRequest, history: RunHistory) -> Record:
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
            if record["event"] == "step" and not request.path(run_dir).exists():
                taken = True
    raise RunError(f"The run in {run_dir} is {state}, and wrote no trace.")
