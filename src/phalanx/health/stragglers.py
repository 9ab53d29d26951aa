"""Turns windows of timings into `pace` events and, when the same suspect stays slow, into one incident."""

from collections import deque
from collections.abc import Callable
from typing import Any

from phalanx.health.step_timings import MOST_SUSPECTS, Suspect, TimingComparison, TimingWindow

PACE_VERSION = 1
PACE_SECONDS = 10.0
BLOCK_SECONDS, BLOCK_STEPS = 3.5, 4
SLOW, RECOVERED = 1.15, 1.07
BLOCKS_KEPT, BLOCKS_TO_ACCUSE = 5, 4
BLATANT, BLATANT_WINDOWS = 1.35, 4
"""A rank that stands still this much, window after window, is accused without waiting for the blocks."""
USUAL_STEPS = 8
"""Few, since a fault that begins within them becomes part of what is usual."""


class StragglerDetector:
    def __init__(self, comparison: TimingComparison, total_steps: int, report: Callable[..., None]) -> None:
        self._comparison, self._total_steps, self._report = comparison, total_steps, report
        self._warm_up: TimingWindow | None = None
        self._usual: TimingWindow | None = None
        self._block: TimingWindow | None = None
        self._unreported: TimingWindow | None = None
        self._reported: TimingWindow | None = None
        self._blocks: deque[list[Suspect]] = deque(maxlen=BLOCKS_KEPT)
        self._blatant: deque[list[Suspect]] = deque(maxlen=BLATANT_WINDOWS)
        self._accused: set[tuple[str, int | None]] = set()
        self._step = 0

    def add(self, window: TimingWindow, step: int, steps: int) -> None:
        """The window samples the `steps` up to `step`. The first one holds the compilation, and is not judged."""
        self._step = step
        if self._warm_up is None:
            self._warm_up = window
            return
        seconds_left = max(self._total_steps - step, 0) * window.span / steps
        blatant = window.stoppage() >= BLATANT
        found = self._suspects(window) if blatant.any() else []
        self._blatant.append([each for each in found if each.kind == "device" and blatant[each.rank]])
        self._accuse(self._blatant, BLATANT_WINDOWS, seconds_left)

        self._block = block = window + self._block
        if block.span >= BLOCK_SECONDS and block.steps >= BLOCK_STEPS:
            self._block = None
            self._blocks.append(self._suspects(block))
            recent = (each for found in (*self._blocks, *self._blatant) for each in found)
            self._accused &= {_episode(each) for each in recent if each.proven >= RECOVERED}
            self._accuse(self._blocks, BLOCKS_TO_ACCUSE, seconds_left)
        if not (self._usual and _same_rounds(window, self._usual)):
            self._usual = window
        elif self._usual.steps < USUAL_STEPS:
            self._usual += window

        self._unreported = window + self._unreported
        if self._unreported.span >= PACE_SECONDS:
            self._report_pace(self._unreported, self._suspects(self._unreported))

    def finish(self) -> None:
        """The last few steps alone would be a poor sample, so their suspects go back one report further."""
        if self._unreported:
            self._report_pace(self._unreported, self._suspects(self._unreported + self._reported))
        elif self._warm_up and not self._reported:
            self._report_pace(self._warm_up, [])

    def _suspects(self, window: TimingWindow) -> list[Suspect]:
        known = self._usual and self._usual.steps >= USUAL_STEPS and _same_rounds(window, self._usual)
        return self._comparison.suspects(window, self._usual if known else None)

    def _accuse(self, history: deque[list[Suspect]], times: int, seconds_left: float) -> None:
        for episode in dict.fromkeys(_episode(each) for each in history[-1] if each.proven >= SLOW):
            seen = [each for found in history for each in found if _episode(each) == episode and each.proven >= SLOW]
            if len(seen) < times or episode in self._accused:
                continue
            self._accused.add(episode)
            typical = sorted(seen, key=lambda each: each.slowdown)[len(seen) // 2]
            self._report(
                "incident",
                cause="straggler",
                step=self._step,
                **_identity(typical),
                lost_share=round(typical.lost_share, 3),
                seconds_left=round(seconds_left, 1),
                evidence=typical.evidence,
                action="went on",
            )

    def _report_pace(self, window: TimingWindow, suspects: list[Suspect]) -> None:
        self._reported, self._unreported = window, None
        self._report(
            "pace",
            version=PACE_VERSION,
            step=self._step,
            seconds=round(window.span, 2),
            suspects=[_identity(each) | {"lateness": round(each.lateness, 3)} for each in suspects[:MOST_SUSPECTS]],
            **window.lanes(),
        )


def _identity(suspect: Suspect) -> dict[str, Any]:
    rank = {} if suspect.rank is None else {"rank": suspect.rank}
    return rank | {"kind": suspect.kind, "slowdown": round(float(suspect.slowdown), 2)}


def _episode(suspect: Suspect) -> tuple[str, int | None]:
    """A link is one episode, whether or not a block could tell its rank."""
    return suspect.kind, None if suspect.kind == "link" else suspect.rank


def _same_rounds(one: TimingWindow, other: TimingWindow) -> bool:
    return bool(one["micro_batches"][0] * other.steps == other["micro_batches"][0] * one.steps)
