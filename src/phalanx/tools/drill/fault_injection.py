"""Takes one run to its end. It deals the faults that come from outside, and starts again the nodes that they end."""

import json
import math
import signal
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from phalanx.checkpoint.directory import Checkpoint
from phalanx.errors import InputError, RunError
from phalanx.events.reader import LogReader
from phalanx.runtime.process.fork_server import describe_exit
from phalanx.spec.config.faults import FIRED_FOLDER
from phalanx.tools.drill.nodes import Nodes
from phalanx.tools.drill.script import KINDS, ScriptedFault

POLL_SECONDS = 0.02
LOG_LAG_SECONDS = 0.5
STOPPED, REFUSED = 75, 2


class ExternalFaultInjector:
    def __init__(
        self, run_dir: Path, nodes: Nodes, script: Sequence[ScriptedFault], say: Callable[[str], None]
    ) -> None:
        self._run_dir, self._nodes, self._script, self._say = run_dir, nodes, script, say
        self._log, self._step = LogReader(run_dir), 0
        self._pids: dict[int, int] = {}
        self._killed: set[str] = set()
        self._silent: set[str] = set()
        self._heard_at, self._done = time.monotonic(), False

    def run(self, hang_timeout: float = math.inf) -> None:
        """Raises RunError if a node gives up, or if the log stands still for `hang_timeout` seconds."""
        for scripted in self._script:
            if scripted.kind == "storage":  # No folder can be renamed over a link, so the system refuses that save.
                (place := self._place_of_save(scripted.step)).parent.mkdir(parents=True, exist_ok=True)
                place.symlink_to("nowhere")
        while not self._done:
            time.sleep(POLL_SECONDS)
            exits = self._nodes.exits()
            for record in self._news():
                self._hear(record)
            self._take_cues()
            for name, status in () if self._done else exits.items():
                self._requeue(name, status)
            if time.monotonic() - self._heard_at > hang_timeout:
                raise RunError(f"The run stood still after step {self._step}, for {hang_timeout:.0f} s.")

    def _news(self) -> list[dict[str, Any]]:
        with suppress(FileNotFoundError):
            return list(self._log.new_records())
        return []

    def _hear(self, record: dict[str, Any]) -> None:
        self._heard_at, event = time.monotonic(), record["event"]
        self._done |= event == "done"
        if event in ("start", "step"):
            self._step = record["step"]
        if event == "start":
            self._pids = {worker["rank"]: worker["pid"] for worker in record["workers"]}
        elif event == "incident" and record["cause"] == "node_lost" and record.get("node") in self._silent:
            self._silent.remove(record["node"])
            self._nodes.signal_all_of(record["node"], signal.SIGCONT)  # It wakes, and believes itself a member.
        elif record.get("cause") == "storage" and (place := self._place_of_save(record.get("step", 0))).is_symlink():
            place.unlink()

    def _take_cues(self) -> None:
        for cue in self._run_dir.glob(f"{FIRED_FOLDER}/*"):
            scripted = self._script[number := int(cue.name.partition("-")[0])]
            if scripted.time is not None or not (device := cue.read_text()):
                continue
            fired = cue.stat().st_mtime
            # The log says where the rank is, and may lag behind it.
            if scripted.kind != "preempt" and self._step < scripted.step - 1 and time.time() < fired + LOG_LAG_SECONDS:
                continue
            scripted.time, scripted.node = fired, json.loads(device)[0]
            self._strike(scripted)
            self._say(
                f"Fault {number + 1} of {len(self._script)}, at step {scripted.step}: {KINDS[scripted.kind].words}."
            )

    def _strike(self, scripted: ScriptedFault) -> None:
        assert scripted.node is not None
        self._nodes.family(scripted.node)  # Any of them that is left at the end is a leak.
        if scripted.kind == "freeze":
            self._nodes.signal_rank(scripted.node, self._pids.get(scripted.rank), signal.SIGSTOP)
        elif scripted.kind == "preempt":
            self._nodes.signal_agent(scripted.node, signal.SIGTERM)
        elif scripted.kind == "node_lost":
            self._killed.add(scripted.node)
            self._nodes.signal_agent(scripted.node, signal.SIGKILL)
        elif scripted.kind == "node_silent":
            self._silent.add(scripted.node)
            self._nodes.signal_all_of(scripted.node, signal.SIGSTOP)

    def _requeue(self, name: str, status: int) -> None:
        """As a scheduler would."""
        preempted = [scripted for scripted in self._script if scripted.kind == "preempt" and scripted.node]
        if status == STOPPED and preempted:
            for scripted in preempted:
                scripted.obeyed |= scripted.node == name
        elif name in self._killed:
            self._killed.remove(name)
        else:
            output = self._nodes.output_of(name)
            _, said, message = output.read_text(errors="replace").rpartition("error: ")
            if status == REFUSED and said:
                raise InputError(message.strip())
            raise RunError(f"Node {name} {describe_exit(status)}. {message.strip() if said else f'See {output}.'}")
        self._nodes.start(name)

    def _place_of_save(self, step: int) -> Path:
        return Checkpoint.expected(self._run_dir, step).path
