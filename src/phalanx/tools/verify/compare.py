"""Judges the ranks' readings, tensor by tensor."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import combinations

from phalanx.spec.job import Job
from phalanx.spec.layout.layout import Layout
from phalanx.spec.model.parameters import parameter_count
from phalanx.spec.optimizer_state import state_names
from phalanx.tools.verify.trial import Finding, Reading, TrialReadings

# The most that a tensor may miss by, as a share of its norm.
TOLERANCE = {"fp64": 1e-10, "fp32": 1e-4, "bf16": 0.1}
FIGURE_TOLERANCE = {"fp64": 1e-10, "fp32": 1e-4, "bf16": 0.02}
STATE_TOLERANCE = {"fp64": 1e-10, "fp32": 1e-5, "bf16": 1e-5}
REROUTED_TOLERANCE = 0.35
"""Below fp64, rounding settles a router's near ties otherwise, and some tokens meet another expert."""
FLOOR = {"fp64": 1e-3, "fp32": 1e-2, "bf16": 0.1}
"""A gradient near zero is all rounding, so it is held to this share of the model's typical gradient."""
EXACT_ROUNDING = 2.0**-44
EXACT_SQUARES = 2.0**-41
"""`numerics: exact` also cuts each square in the gradient norm to 40 bits of the largest."""
CAUSES_FIRST = (
    "gradient",
    "loss",
    "KL",
    "z-loss",
    "expert load",
    "balance loss",
    "gradient norm",
)
"""The training state follows these, with the weights last."""


@dataclass
class Comparison:
    findings: list[Finding] = field(default_factory=list)
    tensors: int = 0
    copies: int = 0
    worst: dict[str, float] = field(default_factory=dict)
    """The largest relative error of each quantity."""
    tolerance: float = 0.0
    """The widest that a gradient was held to."""

    @property
    def may_be_rerouting(self) -> bool:
        """Whether tokens that met other experts could explain every finding.

        A few of them can be most of a router's gradient, and two unrelated gradients differ by the root of two.
        The experts' own gradients are pooled, and move far less.
        """
        explained = [
            (finding.error or math.inf) < (2 * REROUTED_TOLERANCE if "experts" in finding.tensor else math.sqrt(2))
            for finding in self.findings
        ]
        return self.tolerance == REROUTED_TOLERANCE and bool(explained) and all(explained)


def compare(job: Job, reference: TrialReadings, by_rank: list[TrialReadings]) -> Comparison:
    result, precision = Comparison(), by_rank[0].precision
    tensor_shards = defaultdict(list)
    for rank, readings in enumerate(by_rank):
        for reading in readings.tensor_shards:
            tensor_shards[reading.step, reading.name].append((rank, reading))
    steps: dict[int, dict[str, list[Reading]]] = defaultdict(dict)
    for (step, name), shape in reference.shapes.items():
        primaries = steps[step][name] = [reading for _, reading in tensor_shards[step, name] if reading.primary]
        result.tensors += 1
        result.copies += len(tensor_shards[step, name]) - len(primaries)
        if (covered := _size(primaries)) != math.prod(shape):
            text = f"the pieces that count cover {covered} values, and it has {math.prod(shape)}"
            result.findings.append(Finding(*_split(name), text, step=step))
        result.findings += _unequal_copies(job.layout, tensor_shards[step, name])
    for step, tensors in steps.items():
        _judge_step(job, precision, step, {name: found for name, found in tensors.items() if found}, result)
    order = [*CAUSES_FIRST, "optimizer", "routing", *state_names(job.run.optimizer, job.shape), "weights"]
    result.findings.sort(key=lambda finding: _most_telling_first(finding, order))
    return result


def _most_telling_first(finding: Finding, order: list[str]) -> tuple[object, ...]:
    """Causes come before their effects, then the largest errors, rounded so that like errors go by name."""
    turn = order.index(finding.check) if finding.check in order else len(order)
    return finding.step, turn, -float(f"{finding.error or math.inf:.1e}"), finding.tensor


def _judge_step(job: Job, precision: str, step: int, tensors: dict[str, list[Reading]], result: Comparison) -> None:
    load_differs = any(reading.missed for reading in tensors.get("expert load", []))
    rerouted = job.shape.experts is not None and (precision == "bf16" or (precision == "fp32" and load_differs))
    gradients = [reading for name in tensors if name.startswith("gradient/") for reading in tensors[name]]
    typical = math.sqrt(sum(reading.expected for reading in gradients) / max(_size(gradients), 1))
    exact, layout = job.run.train.numerics == "exact", job.layout
    terms = 2 * -(-job.timeline.batches[-1] // job.micro_batch) * layout.cp * layout.tp
    pooled: dict[str, list[Reading]] = defaultdict(list)
    for name, readings in tensors.items():
        # One token is much of one expert's gradient, and little of a layer's.
        pooled[re.sub(r"(?<=^gradient/)(.*experts)\.\d+", r"\1.*", name) if rerouted else name] += readings
    for name, readings in pooled.items():
        quantity, tensor = _split(name)
        scale, tolerance = math.sqrt(sum(reading.expected for reading in readings)), STATE_TOLERANCE[precision]
        root_size, allowance = math.sqrt(_size(readings)), 0.0
        if quantity == "gradient":
            scale = max(scale, FLOOR[precision] * typical * root_size)
            tolerance = REROUTED_TOLERANCE if rerouted else TOLERANCE[precision]
            result.tolerance = max(result.tolerance, tolerance)
        elif quantity == tensor:
            tolerance = TOLERANCE["bf16"] if rerouted else FIGURE_TOLERANCE[precision]
        if exact and quantity == "gradient norm":
            parameters = parameter_count(job.shape)
            allowance = scale * parameters * EXACT_SQUARES + terms * EXACT_ROUNDING * math.sqrt(parameters)
        elif exact and quantity in ("gradient", "loss", "KL", "z-loss", "validation loss"):
            allowance = terms * EXACT_ROUNDING * root_size
        missed = math.sqrt(sum(reading.missed for reading in readings))
        error = missed / (scale or 1.0)
        if math.isfinite(error):
            result.worst[quantity] = max(result.worst.get(quantity, 0.0), error)
        if not missed <= tolerance * scale + allowance:
            result.findings.append(_mismatch(step, name, readings, error, tolerance))


def _mismatch(step: int, name: str, readings: list[Reading], error: float, tolerance: float) -> Finding:
    if not math.isfinite(error):
        return Finding(*_split(name), "not finite", step=step)
    most = max(reading.missed for reading in readings)
    wrong = [reading for reading in readings if reading.missed > 1e-12 * most]
    first, last = min(reading.rows[0] for reading in wrong), max(reading.rows[1] for reading in wrong)
    rows = max(reading.offset[0] + reading.shape[0] for reading in readings)
    where = f" in rows {first} to {last} of {rows}" if last + 1 - first < rows else ""
    missed, product, expected = (sum(getattr(each, key) for each in wrong) for key in ("missed", "product", "expected"))
    ratio = product / expected if expected else 1.0
    # The part of the difference that the best factor does not explain.
    unexplained = missed - (ratio - 1) ** 2 * expected
    if unexplained > max(1e-6, tolerance / 2) * missed:
        return Finding(*_split(name), f"off by {error:.1e} of its norm{where}", step=step, error=error)
    return Finding(*_split(name), _factor(ratio) + where, step=step, error=error, ratio=ratio)


def _factor(ratio: float) -> str:
    if abs(ratio) < 1e-6:
        return "zero"
    if ratio < 0:
        return f"{ratio:.3g} times the right value"
    times, side = (ratio, "large") if ratio > 1 else (1 / ratio, "small")
    return f"{times:.1f}x too {side}" if times >= 1.1 else f"too {side} by {times - 1:.1e} of itself"


def _unequal_copies(layout: Layout, tensor_shards: list[tuple[int, Reading]]) -> Iterator[Finding]:
    boxes = defaultdict(list)
    for rank, reading in tensor_shards:
        boxes[reading.offset, reading.shape].append((rank, reading))
    for copies in boxes.values():
        reading = copies[0][1]
        if not any(copy.primary for _, copy in copies):
            yield Finding(
                *_split(reading.name), f"rank {copies[0][0]} holds rows that no copy counts", step=reading.step
            )
            return
        if len({copy.digest for _, copy in copies}) > 1:
            pairs = [(one, other) for (one, a), (other, b) in combinations(copies, 2) if a.digest != b.digest]
            apart = {pair: _axes_between(layout, *pair) for pair in pairs}
            one, other = min(pairs, key=lambda pair: len(apart[pair]))
            # Ranks that are neighbours on one axis, and differ, show that axis to be at fault.
            axes = {axes[0] for axes in apart.values() if len(axes) == 1}
            text = f"the copies on ranks {one} and {other} differ"
            yield Finding(*_split(reading.name), text, axes.pop() if len(axes) == 1 else None, reading.step)
            return


def _axes_between(layout: Layout, *ranks: int) -> list[str]:
    one, other = map(layout.coordinates, ranks)
    axes = [axis for axis in ("dp", "cp", "tp", "pp") if getattr(one, axis) != getattr(other, axis)]
    only_replica = layout.replicas > 1 and one.dense.shard == other.dense.shard
    return ["replicas" if axis == "dp" and only_replica else axis for axis in axes]


def _size(readings: list[Reading]) -> int:
    return sum(math.prod(reading.shape) for reading in readings)


def _split(name: str) -> tuple[str, str]:
    quantity, _, tensor = name.partition("/")
    return quantity, tensor or quantity
