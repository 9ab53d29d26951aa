"""Shows a run's events and progress: a live bar on a terminal, and occasional plain lines anywhere else."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

from phalanx.events.log import ENDED_THE_JOB, Record
from phalanx.events.terminal import harmless, printable

LINE_SECONDS = 10
QUICK_SECONDS = 1
"""Tokenising that takes less than this shows no progress."""


class Display:
    """Progress on one stream. A reader that goes away, as `head` or a closed terminal does, does not end the run."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._console = _Console(file=stream, markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._bar: Progress | None = None
        self._total_steps: int | None = None
        self._next_line = 0.0
        self._tokenising_since: float | None = None

    def say(self, text: str) -> None:
        with self._surviving_a_closed_stream():
            self._console.print(printable(text, self._console.encoding))

    def warn(self, text: str) -> None:
        self.say(f"warning: {text}")

    def show(self, record: Record) -> None:
        step = record.get("step", 0)
        match record["event"]:
            case "start":
                self.end_bar()
                self._total_steps = record.get("total_steps")
                self.say(_start_line(record))
            case "step":
                position = f"{step}/{self._total_steps}" if self._total_steps else step
                loss, rate = _number(record.get("loss"), ".4f"), _number(record.get("tokens_per_s"), ",.0f")
                kl = f"  KL {_number(record['kl'], '.4f')}" if "kl" in record else ""
                self._advance(f"step {position}  loss {loss}{kl}  {rate} tokens/s", step, self._total_steps)
            case "eval":
                teacher = f" (teacher {_number(record['teacher_loss'], '.4f')})" if "teacher_loss" in record else ""
                self.say(f"step {step}: validation loss {_number(record.get('loss'), '.4f')}{teacher}")
            case "checkpoint":
                self.say(f"step {step}: saved {record.get('path')}")
            case "notice":
                self.say(f"note: {record.get('text')}")
            case "sample":
                self.end_bar()
                self.say(f"\nA sample from the model:\n{record.get('prompt', '')}{record.get('text', '')}\n")
            # What ends the job is told once, by the command's error.
            case "incident" if record.get("action") != ENDED_THE_JOB:
                self.say(f"incident ({record.get('cause')}; {record.get('action')}): {record.get('evidence')}")

    def show_tokenising(self, done_bytes: int, total_bytes: int) -> None:
        self._tokenising_since = self._tokenising_since or time.monotonic()
        if time.monotonic() - self._tokenising_since >= QUICK_SECONDS:
            text = f"Tokenising: {done_bytes / 1e6:,.0f} of {total_bytes / 1e6:,.0f} MB"
            self._advance(text, done_bytes, total_bytes)

    def end_bar(self) -> None:
        bar, self._bar = self._bar, None
        self._next_line, self._tokenising_since = 0.0, None
        if bar:
            with self._surviving_a_closed_stream():
                bar.stop()

    def _advance(self, text: str, done: int, total: int | None) -> None:
        """Moves the bar on, or prints `text` if a line is due."""
        if not self._console.is_interactive:
            if time.monotonic() >= self._next_line or done == total:
                self._next_line = time.monotonic() + LINE_SECONDS
                self.say(text)
            return
        with self._surviving_a_closed_stream():
            if not self._bar:
                columns = TextColumn("{task.description}", markup=False), BarColumn(None), TimeRemainingColumn()
                self._bar = Progress(*columns, console=self._console, refresh_per_second=4, redirect_stdout=False)
                self._bar.add_task(harmless(text), completed=done, total=total)
                self._bar.start()
            self._bar.update(self._bar.task_ids[0], description=harmless(text), completed=done, total=total)

    @contextmanager
    def _surviving_a_closed_stream(self) -> Iterator[None]:
        try:
            yield
        except OSError:
            # Otherwise the flush at exit fails too, and changes the exit status.
            nowhere = os.open(os.devnull, os.O_WRONLY)
            os.dup2(nowhere, self._stream.fileno())
            os.close(nowhere)


class _Console(Console):
    def on_broken_pipe(self) -> None:
        raise BrokenPipeError  # Rich would exit.


def _start_line(start: Record) -> str:
    ranks = len(start.get("workers", ()))
    source = {"memory": " in memory", "peer": " in other nodes' memory"}.get(start.get("restored_from") or "", "")
    verb = f"Resuming from step {start['step']}{source}:" if start.get("step") else "Training"
    noun = "rank" if ranks == 1 else "ranks"
    mode = "compiled" if start.get("compiled") else "eager"
    return (
        f"{verb} {_number(start.get('parameters'), ',')} parameters on {ranks} {start.get('device')} {noun}, "
        f"{start.get('precision')}, {mode}"
    )


def _number(value: float | None, form: str) -> str:
    return "nan" if value is None else format(value, form)
