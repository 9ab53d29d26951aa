"""Provides real `phalanx train` jobs for the benchmarks that inject faults."""

import json
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
import yaml

TIMEOUT_SECONDS = 300


def write_run(folder: Path, model: dict[str, Any], settings: dict[str, Any]) -> Path:
    folder.mkdir(exist_ok=True)
    (folder / "model.json").write_text(json.dumps(model))
    (folder / "corpus.txt").write_bytes(Path(subprocess.__file__).read_bytes())
    common = {
        "run_dir": "run",
        "model": {"source": "model.json"},
        # The rate then does not depend on the run's length, which is not known until the faults are injected.
        "optimizer": {"lr": 1e-3, "schedule": "constant", "warmup_steps": 2},
    }
    (folder / "run.yaml").write_text(yaml.safe_dump(common | settings))
    return folder / "run.yaml"


@contextmanager
def job(run_file: Path, *overrides: str, launcher: Sequence[str] = ()) -> Iterator[psutil.Popen]:
    command = [sys.executable, *launcher, "-m", "phalanx", "train", str(run_file), *overrides]
    with run_file.with_name("output.txt").open("ab") as output:
        process = psutil.Popen(command, stdout=output, stderr=output, start_new_session=True)
    try:
        yield process
    finally:
        if process.poll() is None:
            for each in [process, *process.children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    each.kill()
        process.wait()


class Log:
    """Follows a run's event log, reading each line once."""

    def __init__(self, run_file: Path) -> None:
        self.records: list[dict[str, Any]] = []
        self._folder, self._read = run_file.parent, 0

    def of(self, event: str) -> list[dict[str, Any]]:
        with suppress(FileNotFoundError), (self._folder / "run" / "events.jsonl").open("rb") as file:
            file.seek(self._read)
            text = file.read()
            text = text[: text.rfind(b"\n") + 1]
            self._read += len(text)
            self.records += map(json.loads, text.splitlines())
        return [record for record in self.records if record["event"] == event]

    def steps_since_a_start_after(self, moment: float) -> list[dict[str, Any]]:
        starts = self.of("start")
        began = starts[-1]["time"] if starts and starts[-1]["time"] > moment else float("inf")
        return [step for step in self.of("step")[-1000:] if step["time"] > began]

    def wait_until(self, condition: Callable[[], Any]) -> Any:
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while not (value := condition()):
            if time.monotonic() > deadline:
                raise TimeoutError(f"The run has stalled:\n{(self._folder / 'output.txt').read_text()[-4000:]}")
            time.sleep(0.05)
        return value
