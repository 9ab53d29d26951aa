"""Injects the run file's `faults`, with which drills and tests exercise the guards."""

import json
import os
import random
import signal
import threading
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from phalanx.data.stream import Samples
from phalanx.distributed.monitoring.checksums import INTEGERS
from phalanx.runtime.process.rank import RankContext
from phalanx.spec.config.faults import DATA_FAULTS, fired_marker
from phalanx.spec.config.run import FaultSettings
from phalanx.spec.job import Job
from phalanx.spec.layout.sharding import FsdpUnit
from phalanx.train.engine import Engine
from phalanx.train.guards.layer_hooks import Tamper, Where
from phalanx.train.progress import Progress

SLOWDOWN = 2.0
GRADIENT_FACTOR = 1e4


def inject_bad_batches(samples: Samples, rows: Sequence[int], before: Progress, job: Job) -> Samples:
    """Puts random tokens in those of a step's samples that a `bad_batch` covers."""
    for fault in job.run.faults:
        if fault.kind == "bad_batch" and _covers(fault, before, job):
            for at, row in enumerate(rows):
                data_rank = row // job.micro_batch % job.layout.dp
                if fault.rank is None or job.layout.coordinates(fault.rank).dp == data_rank:
                    noise = np.random.default_rng([before.offset, row])
                    samples.tokens[at] = noise.integers(job.shape.vocab, size=samples.tokens.shape[1])
    return samples


def _covers(fault: FaultSettings, before: Progress, job: Job) -> bool:
    """Returns whether a data fault applies to this step. It belongs to a range of tokens, which a rollback can skip."""
    first = job.timeline.tokens_after(fault.step - 1)
    last = job.timeline.tokens_after(fault.step - 1 + (fault.steps or 1))
    return first <= before.offset < last


class FaultInjector:
    """Injects one rank's faults.

    A device's fault leaves a file in the run's folder as it fires, so that it fires once and stays with that device.
    """

    def __init__(self, engine: Engine, rank_context: RankContext) -> None:
        self._engine, self._job, self._rank_context = engine, engine.job, rank_context
        self._device = [rank_context.node, rank_context.local_rank]
        faults = enumerate(self._job.run.faults)
        self._files = {
            number: fired_marker(self._job, number) for number, fault in faults if fault.kind not in DATA_FAULTS
        }
        self._fired = {number: file.read_text() for number, file in self._files.items() if file.exists()}
        self._active: list[FaultSettings] = []
        self._cpu_time = 0.0

    def begin_step(self, before: Progress) -> None:
        step, here = before.step + 1, json.dumps(self._device)
        self._active = []
        for number, fault in enumerate(self._job.run.faults):
            if fault.kind in DATA_FAULTS:
                if fault.kind == "bad_gradient" and _covers(fault, before, self._job):
                    self._active.append(fault)
                continue
            fires = fault.step == step and (fault.rank or 0) == self._rank_context.rank and number not in self._fired
            if fires:
                self._rank_context.check_folder()
                self._files[number].parent.mkdir(exist_ok=True)
                self._files[number].write_text(here)
                self._fired[number] = here
                self._fire(fault)
            lasts = fault.persistent or (fault.kind == "slow" and (not fault.steps or step < fault.step + fault.steps))
            if fires or (lasts and self._fired.get(number) == here):
                self._active.append(fault)

    def for_pass(self, shift: int) -> Tamper | None:
        """Returns what alters the results of the next pass, in which this rank has data rank `dp + shift`'s batch."""
        faults = [fault for fault in self._active if fault.kind != "bad_gradient" or self._has_its_data(fault, shift)]
        self._active = [fault for fault in self._active if fault.kind != "bitflip" or fault.persistent]
        self._cpu_time = time.thread_time()
        return partial(self._tamper, faults) if faults else None

    def in_any_result(self, values: Tensor) -> Tensor:
        """Applies the persistent bit flips to any other result, since a broken device gets all work wrong."""
        for fault in self._active:
            if fault.persistent:
                values = _flipped(values, _index(fault), fault.bit)
        return values

    def _fire(self, fault: FaultSettings) -> None:
        if fault.kind == "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        elif fault.kind == "hang":
            threading.Event().wait()
        elif fault.kind == "bitflip" and fault.where == "weight":
            in_layer = [fused for unit in self._units(fault) for fused in unit.fused_parameters]
            weights = [shard.weight for shard in self._engine.shards if shard.fused_parameter in in_layer]
            weight = max(weights, key=Tensor.numel)
            self._engine.state.wait_for_copies()
            weight.copy_(_flipped(weight, _index(fault), 0 if fault.bit is None else fault.bit))

    def _tamper(self, faults: list[FaultSettings], values: Tensor, where: Where, unit: FsdpUnit, name: str) -> Tensor:
        for fault in list(faults):
            if fault.kind == "slow":
                self._slow_down(fault.factor or SLOWDOWN)
            elif fault.kind == "bad_gradient":
                if name == "out" and self._has_the_bad_gradient(fault, unit):
                    values = values * (fault.factor or GRADIENT_FACTOR)
            elif fault.kind == "bitflip" and fault.where == where and self._hits(fault, unit, name):
                faults.remove(fault)
                values = _flipped(values, _index(fault), fault.bit)
        return values

    def _has_the_bad_gradient(self, fault: FaultSettings, unit: FsdpUnit) -> bool:
        """Returns whether the fault is in this unit. By default it is in the first layer of the model, or
        of its rank.
        """
        if fault.layer is not None:
            return unit.layer == fault.layer
        if fault.rank is None:
            return unit.layer == 0
        return unit is self._units(fault)[0]

    def _slow_down(self, factor: float) -> None:
        """Sleeps in proportion to the work since the last call. Waiting for an accelerator spins, and so counts."""
        if self._engine.mesh.device.type != "cpu":
            torch.accelerator.synchronize()
        time.sleep(max(0.0, min(time.thread_time() - self._cpu_time, 1.0)) * (factor - 1))
        self._cpu_time = time.thread_time()

    def _hits(self, fault: FaultSettings, unit: FsdpUnit, name: str) -> bool:
        units = self._units(fault)
        if not name:
            return unit is units[0]
        weights = [(each, fused_parameter.name) for each in units for fused_parameter in each.fused_parameters]
        target, weight = weights[_index(fault) % len(weights)]
        return unit is target and name == weight

    def _units(self, fault: FaultSettings) -> list[FsdpUnit]:
        """Returns the units of the fault's layer or, if this rank does not hold that, of its own first layer."""
        units = [module.unit for stage in self._engine.stages for module in stage.units()]
        layers = [unit.layer for unit in units if unit.layer >= 0]
        layer = fault.layer if fault.layer in layers else next(iter(layers), None)
        return [unit for unit in units if unit.layer == layer] or units[:1]

    def _has_its_data(self, fault: FaultSettings, shift: int) -> bool:
        if fault.rank is None:
            return True
        layout, own = self._job.layout, self._engine.mesh.coordinates
        own, target = replace(own, dp=(own.dp + shift) % layout.dp), layout.coordinates(fault.rank)
        return all(getattr(own, axis) == getattr(target, axis) for axis in ("dp", "cp", "tp", "pp"))


def _index(fault: FaultSettings) -> int:
    return random.Random(fault.step).getrandbits(40) if fault.index is None else fault.index


def _flipped(values: Tensor, index: int, bit: int | None) -> Tensor:
    """Flips one bit. The default is the exponent's highest clear bit, which makes the value enormous."""
    values = values.clone(memory_format=torch.contiguous_format)
    width, words = 8 * values.itemsize, values.view(-1).view(INTEGERS[values.itemsize])
    if len(words):
        index %= len(words)
        if bit is None:
            if not values.view(-1)[index]:  # No one bit makes much of a zero, such as an idle expert's gradient.
                index = int(values.abs().argmax())
            bit = next((each for each in range(width - 2, 0, -1) if not int(words[index]) >> each & 1), 0)
        bit %= width
        is_sign = bit == width - 1  # The words are signed, so that bit's mask is negative.
        words[index] ^= -(1 << bit) if is_sign else 1 << bit
    return values
