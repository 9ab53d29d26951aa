"""Turns a hang into a failure that says where each rank is."""

import sys
import threading
import time
import traceback
from collections import defaultdict
from pathlib import Path
from typing import Any

from phalanx.errors import RunError
from phalanx.runtime.process.rank import RankContext

ROLL_CALL_SECONDS = 2
PACKAGE = Path(__file__).parents[2]


class Watchdog:
    """On a rank: reports where it is stuck unless it is reset in time."""

    def __init__(self, rank_context: RankContext, patience: float) -> None:
        self._progress = threading.Event()
        threading.Thread(target=self._watch, args=(rank_context, patience, threading.get_ident()), daemon=True).start()

    def reset(self) -> None:
        self._progress.set()

    def _watch(self, rank_context: RankContext, patience: float, thread: int) -> None:
        while self._progress.wait(patience):
            self._progress.clear()
        frames = traceback.extract_stack(sys._current_frames()[thread])
        ours = [frame for frame in frames if Path(frame.filename).is_relative_to(PACKAGE)][-1]
        where = f"{ours.name} ({Path(ours.filename).relative_to(PACKAGE)}:{ours.lineno})"
        rank_context.report("stuck", rank=rank_context.rank, where=where)
        time.sleep(ROLL_CALL_SECONDS)
        rank_context.report("hang", seconds=patience)


class RollCall:
    """In the launcher: hears the watchdogs, and ends the launch by raising."""

    def __init__(self, ranks: int) -> None:
        self._where = dict.fromkeys(range(ranks), "not reporting")

    def __call__(self, event: str, **fields: Any) -> None:
        if event == "stuck":
            self._where[fields["rank"]] = f"in {fields['where']}"
        elif event == "hang":
            ranks = defaultdict(list)
            for rank, where in self._where.items():
                ranks[where].append(str(rank))
            places = "; ".join(f"rank {', '.join(stuck)} {where}" for where, stuck in ranks.items())
            raise RunError(f"no progress for {fields['seconds']:g} s: {places}. On a slow machine, raise --timeout.")
