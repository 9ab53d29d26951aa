"""Times each rank's steps, and has rank 0 judge them a window at a time."""

import time
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from phalanx.distributed.collectives import all_gather_into
from phalanx.distributed.mesh import all_ranks
from phalanx.distributed.monitoring.step_timings import DeviceTimer, HostTimer, WaitTimingHook, instant, seconds_between
from phalanx.health.step_timings import COLUMNS, TimingComparison, TimingWindow
from phalanx.health.stragglers import StragglerJudge
from phalanx.model.moe.experts import ExpertParallelExperts
from phalanx.runtime.process.rank import RankContext
from phalanx.train.batch import to_device
from phalanx.train.engine import Engine

WINDOW_SECONDS, CLOSE_WINDOW_SECONDS = 2.5, 1.25
SECONDS_FOR_EACH_RANK = 0.002
"""Windows lengthen with the job, so that judging them stays a small part of rank 0's time."""
LEAST_WINDOW_STEPS = 2
STRIDE = 12
"""One step in this many is timed, since timing a tiny model's step costs a few percent of it."""
CLOSE_WINDOWS = 4
"""After a window that needs a closer look, every step of this many is timed."""
CPU_PROBE_SIDE, GPU_PROBE_SIDE = 96, 2048
PROBE_TRIALS = 5


class StragglerWatch:
    """Every rank makes the same calls at the same steps."""

    def __init__(self, engine: Engine, rank_context: RankContext) -> None:
        job, self._device, self._ranks = engine.job, engine.mesh.device, engine.job.layout.ranks
        self._on_cpu = self._device.type == "cpu"
        self._timer = HostTimer() if self._on_cpu else DeviceTimer(self._device)
        self._tap, self._probe = (
            WaitTimingHook(engine.mesh, self._timer),
            _Probe(self._device, engine.precision.compute),
        )
        self._judge = None
        if rank_context.rank == 0:
            comparison = TimingComparison(job.layout, job.shape, self._on_cpu)
            self._judge = StragglerJudge(comparison, job.timeline.total_steps, rank_context.report)
        self._length, self._steps, self._since = LEAST_WINDOW_STEPS, 0, time.monotonic()
        self._windows = self._close_windows = self._rows = self._step_rows = 0
        self._timing = False
        self._coming: tuple[Tensor, Any, int, int] | None = None
        for unit in (unit for stage in engine.stages for unit in stage.units()):
            if isinstance(unit, ExpertParallelExperts):  # Without ep every rank computes the same number of rows.
                unit.register_forward_pre_hook(self._count_rows)

    def begin_step(self, data_seconds: float) -> None:
        """`data_seconds` is how long this rank waited for the step's batch."""
        # The stride grows from one, so that a short run is well sampled too.
        self._timing = bool(self._close_windows) or self._steps % min(self._windows or 1, STRIDE) == 0
        # Reading the events of a window's last step would leave the device idle.
        self._timing &= self._on_cpu or self._steps + 1 < self._length
        if self._timing:
            self._step_rows = 0
            self._tap.attach()
            self._timer.begin(data_seconds)

    def end_step(self, step: int, rounds: int) -> None:
        """May run a collective."""
        if self._timing:
            self._timer.end(rounds)
            self._rows += self._step_rows
        self.discard_step()
        self._steps += 1
        self._receive()
        if self._steps >= self._length:
            self._send(step)

    def discard_step(self) -> None:
        """In place of `end_step`, for a step that was recomputed or rolled back."""
        self._tap.detach()
        self._timer.end_step()

    def finish(self, step: int) -> None:
        """Reports the steps since the last report. May run a collective."""
        self._receive()
        if self._steps:
            self._send(step)
            self._receive()
        if self._judge:
            self._judge.finish()

    def _send(self, step: int) -> None:
        now = time.monotonic()
        own = self._timer.take() | {"span": now - self._since, "rows": self._rows, "probe": self._probe.seconds()}
        row = to_device(torch.tensor([own.get(name, 0) for name in COLUMNS], dtype=torch.float64), self._device)
        table = row.new_empty(self._ranks, len(row))
        all_gather_into(table.view(-1), row, all_ranks())
        table = table.to("cpu", non_blocking=True)
        arrived = torch.get_device_module(self._device).Event()
        arrived.record()
        self._coming, self._steps, self._rows, self._since = (table, arrived, step, self._steps), 0, 0, now

    def _receive(self) -> None:
        """A step after `_send`, when an accelerator has the next one to get on with. All ranks plan alike from it."""
        if self._coming is None:
            return
        (table, arrived, step, steps), self._coming = self._coming, None
        arrived.synchronize()
        window = TimingWindow.of(table.numpy())
        self._close_windows = CLOSE_WINDOWS if window.needs_a_closer_look() else max(self._close_windows - 1, 0)
        seconds = CLOSE_WINDOW_SECONDS if self._close_windows else WINDOW_SECONDS
        fitting = round((seconds + SECONDS_FOR_EACH_RANK * self._ranks) * steps / window.span)
        self._length, self._windows = max(min(fitting, 4 * steps), LEAST_WINDOW_STEPS), self._windows + 1
        if self._judge:
            self._judge.add(window, step, steps)

    def _count_rows(self, _: torch.nn.Module, inputs: tuple[Tensor, ...]) -> None:
        self._step_rows += len(inputs[0])


class _Probe:
    """The same matmuls on every rank, by which ranks with unlike work are compared."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self._device, self._dtype = device, dtype
        self._marks: list[Any] = []

    def seconds(self) -> float:
        """The quickest trial. An accelerator gives that of the window before, so that the host need not wait."""
        on_cpu = self._device.type == "cpu"
        size = CPU_PROBE_SIDE if on_cpu else GPU_PROBE_SIDE
        matrix, product = torch.ones(2, size, size, device=self._device, dtype=torch.float32 if on_cpu else self._dtype)
        earlier, self._marks = self._marks, []
        for _ in range(PROBE_TRIALS + 1):
            torch.mm(matrix, matrix, out=product)
            self._marks.append(instant(self._device))
        marks = self._marks if on_cpu else earlier
        if marks and not on_cpu:
            marks[-1].synchronize()
        return min((seconds_between(began, end) for began, end in pairwise(marks)), default=0.0)
