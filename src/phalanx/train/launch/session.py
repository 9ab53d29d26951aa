"""One `phalanx train` and its run's folder: it holds that and, as its writer, keeps the log and shows progress.

Telling a copy of a run's folder from the run itself, or from the run after a move.
"""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from phalanx.checkpoint.directory import list_checkpoints
from phalanx.cli.progress import Display
from phalanx.errors import InputError, RunError
from phalanx.events.alerts import Alerts
from phalanx.events.log import ENDED_THE_JOB, EventLog, Record, fence_previous_writer
from phalanx.events.reader import LogState, read_events
from phalanx.events.sinks import Sinks, refuse_missing_packages
from phalanx.runtime.process.signals import StopRequest
from phalanx.spec.config.resolved import RESOLVED
from phalanx.spec.job import Job
from phalanx.storage.claim import Claim, FolderLost
from phalanx.storage.lock import RunLock
from phalanx.train.launch import preflight
from phalanx.train.launch.disk_room import check_disk_room
from phalanx.train.launch.first_start import record_model
from phalanx.train.launch.folder_watch import FolderWatch, describe_loss
from phalanx.train.launch.resume_checks import finished_earlier

_FOLLOW_CHANGES = ("start", "notice", "incident", "rollback", "checkpoint")
"""One of these events follows each change that the ranks make to a ledger."""


class Session:
    def __init__(self, display: Display) -> None:
        self.display = display
        self.summary: dict[str, Any] = dict.fromkeys(["run_dir", "step", "tokens", "loss", "eval_loss", "checkpoint"])
        self.past = LogState()
        self.trained = False
        self.parting_words = ""
        """For a node that stops apart from the others."""
        self.folder_lost = False
        """The log has moved to the rescue folder, and the ranks should save there and stop."""
        self._lock: RunLock | None = None
        self._log: EventLog | None = None
        self._held = ExitStack()
        self._reporting = threading.RLock()
        self._alerts: Alerts | None = None
        self._sinks = Sinks(self._warn)

    def claim(self, job: Job, stop: StopRequest, shared: bool = False) -> None:
        """`shared`: with the other nodes of this job."""
        self.job, self._stop = job, stop
        self.summary["run_dir"] = str(job.run.run_dir)
        refuse_missing_packages(job.run.log.sinks, job.run.origin)  # Any node may become the writer.
        self._lock = self._held.enter_context(preflight.claim(job.run, shared))
        self._held.callback(self._sinks.close)

    @property
    def folder(self) -> Claim:
        assert self._lock is not None
        return self._lock.claim

    def open(self, job: Job, stop: StopRequest) -> bool:
        """Claims the folder and becomes its writer for good. Returns whether there is anything left to do."""
        self.claim(job, stop)
        return self._held.enter_context(self.writing()) is not None

    @contextmanager
    def writing(self, last_writer_may_live: bool = False, taking_over: bool = False) -> Iterator["Session | None"]:
        """Checks all that can be checked before a rank starts. Gives None if there is nothing left to do.

        `taking_over` from a writer of this same job repeats none of its work, and so needs no room on the disk.
        """
        assert self._lock is not None
        self._check_folder()
        with ExitStack() as stack:
            stack.callback(self._close_log)
            self._watch = FolderWatch(self._lock, self._sinks, self._leave_folder)
            stack.callback(self._watch.close)
            if last_writer_may_live:
                fence_previous_writer(self.job.run.run_dir)
            yield self if self._begin_writing(taking_over) else None

    def _begin_writing(self, taking_over: bool) -> bool:
        job, run_dir = self.job, self.job.run.run_dir
        self.past = LogState()
        for record in read_events(run_dir):
            self.past.add(record)
        if newest := preflight.newest_checkpoint(job):
            self.past.saved_step = newest.step
            for event in ("step", "eval"):
                if self.past.step_of(event) == newest.step:
                    self._summarise(self.past.latest[event])
            self.summary.update(step=newest.step, checkpoint=str(newest.path))
            # Without `done` the job died after its last save, and the ranks still have a sample to give.
            if preflight.ends_the_run(newest, job) and (
                self.past.step_of("done") == newest.step or finished_earlier(job)
            ):
                return False
        if not taking_over:
            self.corpus = preflight.check_inputs(job, newest, self.display, self._check_folder)
        about_room = None if taking_over else check_disk_room(job, newest)
        original = None if taking_over else original_of(run_dir, self.past.latest.get("start"))
        with self._reporting:
            self._check_folder()
            self._log = EventLog(run_dir, self._warn, self._alert, self.folder.in_place)
            if job.run.guard.on_incident:
                self._alerts = Alerts(job.run.guard.on_incident, run_dir, self._warn)
            if not taking_over:
                replaced = preflight.save_tokenizer(job, self.corpus.tokenizer, resuming=newest is not None)
                about_the_model = record_model(job, self.corpus.tokenizer)
                self.report("launch", **({"copied_from": str(original)} if original else {}))
                if original:
                    self.report("notice", text=f"This is a copy of {original}, and goes on as a run of its own.")
                if replaced:
                    text = f"The tokenizer gives the same tokens, and exports now get its new {', '.join(replaced)}."
                    self.report("notice", text=text)
                for notice in filter(None, [*job.notices, *about_the_model, about_room]):
                    self.report("notice", text=notice)
            # After the launch is in the log, since that says whether this is a copy, which needs charts of its own.
            self._sinks.start(job.run.log.sinks, run_dir)
            self._watch.remember_files()
        return True

    def _check_folder(self) -> None:
        if self.folder_lost or self.folder.lost():
            raise FolderLost

    def _close_log(self) -> None:
        with self._reporting:
            log, alerts, self._log, self._alerts = self._log, self._alerts, None, None
            if log:
                log.close()
        if alerts:
            alerts.close()
        self._sinks.dismiss()

    def _leave_folder(self) -> None:
        """Makes the rescue folder a run that can be resumed, but for the checkpoint that the ranks will add."""
        with self._reporting:
            if self._log:
                try:
                    rescue = self.folder.give_up()
                    self._watch.restore_files(rescue)
                    preflight.save_settings(self.job, rescue)
                    self._log.move_to(rescue)
                except (OSError, FolderLost) as error:
                    self._warn(f"The run's files could not all be rescued: {error}.")
                evidence = f"{self.folder.path} is no longer this job's folder."
                fields = {"evidence": evidence, "action": ENDED_THE_JOB, "rescued_to": self.folder.rescue_folder()}
                self.report("incident", cause="storage", **fields)
            self.folder_lost = True

    def report(self, event: str, **fields: Any) -> None:
        with self._reporting:
            if self._log is None:  # A save may end after the job has.
                return
            if event in _FOLLOW_CHANGES and not self.folder_lost:
                self._watch.remember_files()
            when = {"time": fields["time"]} if "time" in fields else {}
            for record in fields.pop("earlier", ()):
                if record["step"] > self.past.step_of(record["event"]):
                    self.report(**record, **when)
            if event == "start":
                self.trained = True
                self._save_settings()
            if event == "stopped" and not self.folder_lost:
                evidence = fields.pop("signal", None) or self._stop.signal_name or "a signal to a rank"
                self._log.write("incident", cause="preempted", evidence=evidence, action="saved and stopped", **when)
            record = self._log.write(event, **fields)
            self.past.add(record)
            self._summarise(record)
            self.display.show(record)

    def catch_up(self) -> None:
        """For a node that was out of touch when the job ended."""
        for record in read_events(self.job.run.run_dir) if self.folder.in_place() else ():
            self._summarise(record)

    def closing_words(self, status: str) -> str:
        step, run_dir = self.summary["step"], self.summary["run_dir"]
        if status == "killed":
            return "Killed without saving. The same command resumes from the last checkpoint."
        if self.parting_words:
            return self.parting_words
        if status == "stopped" and self.trained and step is not None:
            return f"Stopped at step {step}. The same command resumes from the newest checkpoint."
        if status == "stopped":
            return "Stopped. The same command resumes."
        if self.trained:
            return f"Finished at step {step}. The run is in {run_dir}"
        return f"The run in {run_dir} already finished at step {step}. Raise train.steps or train.tokens to go on."

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: Any, error: BaseException | None, trace: Any) -> None:
        """Whatever else ended a job that has lost its folder, the user is told of that, and where to go on."""
        self.display.end_bar()
        try:
            lost = kind is not KeyboardInterrupt and self._lock is not None and self.folder.lost()
        finally:
            self._held.__exit__(kind, error, trace)
        if lost or self.folder_lost:
            if (rescue := self.folder.rescue_folder()) and (saved := list_checkpoints(rescue)):
                self.summary.update(run_dir=str(rescue), step=saved[0].step, checkpoint=str(saved[0].path))
            trouble = str(error) if error and not isinstance(error, FolderLost) else None
            raise RunError(describe_loss(self.folder, self.job.run.cluster.nodes > 1, trouble)) from None

    def _warn(self, text: str) -> None:
        self.display.say(f"warning: {text}")

    def _alert(self, incident: dict[str, Any]) -> None:
        if self._alerts:
            self._alerts.send(incident)

    def _save_settings(self) -> None:
        """Not until the ranks have started, so that settings which they refuse never replace the run's."""
        try:
            if not self.folder.lost():
                preflight.save_settings(self.job)
        except OSError as error:
            self.report("notice", text=f"{RESOLVED} could not be written: {error.strerror}.")

    def _summarise(self, record: dict[str, Any]) -> None:
        match record["event"]:
            case "start" | "done" | "stopped" | "rollback":
                self.summary["step"] = record.get("step")
            case "step":
                self.summary.update({key: record.get(key) for key in ("step", "tokens", "loss")})
            case "eval":
                self.summary["eval_loss"] = record.get("loss")
            case "checkpoint":
                self.summary["checkpoint"] = record.get("path")


def original_of(run_dir: Path, last_start: Record | None) -> Path | None:
    """Where this run last trained, if that is another folder which still holds it."""
    with suppress(OSError, InputError, LookupError, TypeError, StopIteration):
        earlier = Path(last_start["settings"]["run_dir"]) if last_start else run_dir
        if not earlier.samefile(run_dir) and next(read_events(earlier)) == next(read_events(run_dir)):
            return earlier
    return None
