"""Implements power smoothing: filler work that holds the job's power to `power.max_ramp` at a start and a stop.

It also keeps the power level through a save. Ranks that wait for each other idle together, so real steps cannot be
staggered, but filler can. It runs in a thread and on a stream of its own, and shares no tensor and no random state with
training.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

import torch
import torch.distributed as dist

from phalanx.distributed.collectives import broadcast_json
from phalanx.errors import InputError
from phalanx.plan.cluster.power import device_draw, duty_cycle
from phalanx.plan.cluster.this_machine import guess_hardware
from phalanx.plan.output.units import duration, watts
from phalanx.runtime.process.flight_recorder import FlightRecorder
from phalanx.runtime.process.rank import RankContext
from phalanx.spec.config.run import RunFile

TICK_SECONDS = 0.1


class PowerSmoother:
    """Runs the filler. Every rank makes the same calls, which do nothing without `power.max_ramp`."""

    def __init__(self, run: RunFile, rank_context: RankContext, device: torch.device, recorder: FlightRecorder) -> None:
        self._settings, self._rank_context, self._device, self._recorder = run.power, rank_context, device, recorder
        self._thread: threading.Thread | None = None
        self._ended = threading.Event()
        self._swing = self._seconds = 0.0
        if run.power.max_ramp:
            self._swing = _swing(run, device) * rank_context.world_size
            self._seconds = self._swing / run.power.max_ramp
            # Zeros and ones would switch few transistors, and draw far less than real work.
            size, dtype = (256, torch.float32) if device.type == "cpu" else (4096, torch.bfloat16)
            self._matrices = torch.randn(2, size, size, generator=torch.Generator().manual_seed(0)).to(device, dtype)

    def ramp_up(self) -> None:
        """Ramps up, and then holds full power until `stop_filler`, since the first step may compile for minutes."""
        if self._seconds:
            self._wait(0.0, heeds_signals=False)  # This makes all ranks begin together.
            began = time.monotonic()
            self._fill(lambda: (time.monotonic() - began) / self._seconds)
            self._wait(began + self._seconds, heeds_signals=True)
            self._report("up", began, self._seconds)

    @contextmanager
    def hold_level(self) -> Iterator[None]:
        if not self._seconds or self._thread:
            yield
            return
        self._fill(lambda: 1.0)
        try:
            yield
        finally:
            self.stop_filler()

    @contextmanager
    def ramping_down(self, asked_to_stop: bool) -> Iterator[None]:
        """Ramps the power down. The block, which is the last save, runs during the ramp and never waits for it."""
        if not self._seconds:
            yield
            return
        seconds = min(self._seconds, self._settings.stop_seconds) if asked_to_stop else self._seconds
        if seconds < self._seconds:
            text = (
                f"Shedding {watts(self._swing)} within power.max_ramp takes {duration(self._seconds)}, but "
                f"power.stop_seconds allows {seconds:g} s. This stop is steeper than the limit."
            )
            self._rank_context.report("notice", text=text)
        began = time.monotonic()
        self._fill(lambda: 1 - (time.monotonic() - began) / seconds if seconds else 0.0)
        try:
            yield
            self._wait(began + seconds, heeds_signals=not asked_to_stop)
        finally:
            self.stop_filler()
        self._report("down", began, seconds)

    def stop_filler(self) -> None:
        if self._thread:
            self._ended.set()
            self._thread.join()
            self._thread = None

    def _wait(self, until: float, heeds_signals: bool) -> None:
        """Waits in short votes, so that no rank stays long in a collective and a hang is still noticed."""
        with self._recorder.during("ramping power", max(self._recorder.timeout, 30.0)):
            while True:
                own = [time.monotonic() >= until, heeds_signals and self._rank_context.stop_requested()]
                votes = torch.tensor(own, dtype=torch.int32, device=self._device)
                dist.all_reduce(votes)
                over, signalled = votes.tolist()
                if signalled and not over:
                    self._rank_context.report(
                        "notice", text="A signal cut the ramp short, so this stop breaks power.max_ramp."
                    )
                if over or signalled:
                    return
                time.sleep(TICK_SECONDS)

    def _report(self, direction: str, began: float, meant: float) -> None:
        seconds = min(time.monotonic() - began, meant)
        self._rank_context.report("ramp", direction=direction, swing_watts=self._swing, seconds=seconds)

    def _fill(self, level: Callable[[], float]) -> None:
        self.stop_filler()
        self._ended.clear()
        self._thread = threading.Thread(target=self._work, args=(level,), name="power_smoothing", daemon=True)
        self._thread.start()

    def _work(self, level: Callable[[], float]) -> None:
        rank_context = self._rank_context
        matrix, product = self._matrices
        stream = None
        if self._device.type != "cpu":
            module = torch.get_device_module(self._device)
            module.set_device(self._device)
            stream = module.Stream(self._device)
        with module.stream(stream) if stream else nullcontext():
            while not self._ended.is_set():
                began = time.monotonic()
                share = duty_cycle(level(), rank_context.rank, rank_context.world_size, rank_context.local_world_size)
                while time.monotonic() - began < share * TICK_SECONDS and not self._ended.is_set():
                    for _ in range(16 if stream else 1):
                        torch.mm(matrix, matrix, out=product)
                    if stream:
                        stream.synchronize()
                self._ended.wait(began + TICK_SECONDS - time.monotonic())


def _swing(run: RunFile, device: torch.device) -> float:
    """Returns the watts between one idle and one busy device, as rank 0 knows them."""
    name = None if device.type == "cpu" else torch.get_device_module(device).get_device_name(device)
    draw = device_draw(run.power, guess_hardware(device.type, 1, name, 1))
    swing = broadcast_json(draw and draw.swing, device)
    if swing is None:
        raise InputError(
            f"{run.origin}: power.max_ramp needs the watts of a busy {name or 'CPU rank'}. Set power.device_watts."
        )
    return float(swing)
