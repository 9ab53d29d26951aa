"""One `phalanx train`, as its run's only writer: it holds the folder, keeps the event log and shows progress."""

import threading
from contextlib import ExitStack
from typing import Any

from phalanx.cli import preflight
from phalanx.cli.progress import Display
from phalanx.events import EventLog, read_events
from phalanx.fleet.signals import StopRequest
from phalanx.spec.job import Job


class Session:
    def __init__(self, display: Display) -> None:
        self.display = display
        self.summary: dict[str, Any] = dict.fromkeys(["run_dir", "step", "tokens", "loss", "eval_loss", "checkpoint"])
        self._held = ExitStack()
        self._reporting = threading.RLock()
        self._trained = False

    def open(self, job: Job, stop: StopRequest) -> bool:
        """Checks all that can be checked before a rank starts. Returns whether there is anything left to do."""
        self._job, self._stop = job, stop
        run_dir = job.run.run_dir
        self.summary["run_dir"] = str(run_dir)
        self._held.enter_context(preflight.claim(run_dir))
        newest = preflight.newest_checkpoint(job)
        if newest:
            self.summary.update(step=newest.step, checkpoint=str(newest.path))
            if preflight.ends_the_run(newest, job) and self._recall_the_end(newest.step):
                return False
        tokenizer = preflight.check_inputs(job, newest, self.display)
        self._log = EventLog(run_dir, lambda text: self.display.say(f"warning: {text}"))
        self._held.callback(self._log.close)
        preflight.save_tokenizer(job, tokenizer, resuming=newest is not None)
        for notice in job.notices:
            self.report("notice", text=notice)
        return True

    def report(self, event: str, **fields: Any) -> None:
        with self._reporting:
            if event == "start":
                self._trained = True
                self._save_settings()
            if event == "stopped":
                evidence = self._stop.signal_name or "a signal to a rank"
                self._log.write("incident", cause="preempted", evidence=evidence, action="saved and stopped")
            record = self._log.write(event, **fields)
            self._summarise(record)
            self.display.show(record)

    def closing_words(self, status: str) -> str:
        step, run_dir = self.summary["step"], self.summary["run_dir"]
        if status == "killed":
            return "Killed without saving. The same command resumes from the last checkpoint."
        if status == "stopped":
            when = f"at step {step}, and saved" if self._trained else "before training began"
            return f"Stopped {when}. The same command resumes."
        if self._trained:
            return f"Finished at step {step}. The run is in {run_dir}"
        return f"The run in {run_dir} already finished at step {step}. Raise train.steps or train.tokens to go on."

    def close(self) -> None:
        self.display.end_bar()
        self._held.close()

    def _save_settings(self) -> None:
        """Not until the ranks have started, so that settings which they refuse never replace the run's."""
        try:
            preflight.save_settings(self._job)
        except OSError as error:
            self.report("notice", text=f"{preflight.SETTINGS} could not be written: {error.strerror}.")

    def _recall_the_end(self, step: int) -> bool:
        """False if the job died between its last save and `done`; the ranks then evaluate and sample."""
        done = False
        for record in read_events(self._job.run.run_dir):
            if record.get("step") == step and record["event"] != "checkpoint":
                done = done or record["event"] == "done"
                self._summarise(record)
        return done

    def _summarise(self, record: dict[str, Any]) -> None:
        match record["event"]:
            case "start" | "done" | "stopped":
                self.summary["step"] = record.get("step")
            case "step":
                self.summary.update({key: record.get(key) for key in ("step", "tokens", "loss")})
            case "eval":
                self.summary["eval_loss"] = record.get("loss")
            case "checkpoint":
                self.summary["checkpoint"] = record.get("path")
