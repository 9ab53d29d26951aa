"""Chooses a dispatch algorithm for `moe.dispatch: auto`, from measured links and routing.

It is TerraceMoE's cost model (arXiv 2608.27874), applied to Phalanx's own algorithms. Its predictions are used only if
they pass a gate: they must be close to the times of some real calls.
"""

import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from statistics import fmean, median, quantiles
from typing import Any, NamedTuple

from phalanx.plan.output.units import duration, rate

MAX_MEDIAN_ERROR, MAX_ERROR = 0.20, 0.35
"""These limits are the authors' first tier, which covers single calls. Their gate for whole steps failed."""
DRAWS = 400
CLEAR_GAIN = 1.1
"""Each dispatcher has bits of its own, so one replaces a simpler one only if it gains this much in 95% of the draws."""
LOOPBACK_RATIO = 10
"""On loopback, two bandwidths count as different only from this ratio on. Noise can make one loopback look like two
kinds of link, though not this far apart."""
LARGEST_RATIO = 1000


@dataclass(frozen=True)
class Machine:
    """The constants of a cluster's links, in seconds and bytes, for one rank while all send."""

    alpha: Mapping[Any, float]
    """Holds the fixed cost of each kind of call."""
    fast: float
    slow: float
    """`fast` and `slow` are the bandwidths within a node and between nodes."""
    chain: float
    """Holds the index and gather work for one row."""
    sync: float = 0.0
    half: float = 0.0
    """Holds the size of a message that reaches half the bandwidth."""
    on_rail: float = 1.0
    """Says how much faster a rank sends to other nodes if it keeps to its own rail."""
    alone: float = 1.0
    """Says how much faster again it sends if its neighbours are silent. This is 1 unless they share a link."""

    @property
    def ratio(self) -> float:
        return self.fast / self.slow

    def at_ratio(self, ratio: float) -> "Machine":
        return replace(self, slow=self.fast / ratio)


Gain = Callable[[Machine], float]
"""Returns one method's time over another's. Above 1 the second wins."""


def breakeven(gain: Gain, machine: Machine, most: float = 32) -> float | None:
    """Returns the least ratio of the bandwidths, from 1 to `most`, at which the gain reaches 1."""
    low, high = 1.0, most
    if gain(machine.at_ratio(high)) < 1:
        return None
    for _ in range(40):
        middle = (low * high) ** 0.5
        low, high = (middle, high) if gain(machine.at_ratio(middle)) < 1 else (low, middle)
    return high


def likely_range(gain: Gain, machine: Machine) -> tuple[float, float]:
    """Returns the 5th and 95th percentiles when the constants are as uncertain as the authors found theirs."""
    between = random.Random(0).uniform

    def draw() -> Machine:
        alpha = between(0.8, 1.2)
        return replace(
            machine,
            alpha={kind: seconds * alpha for kind, seconds in machine.alpha.items()},
            fast=machine.fast * between(0.995, 1.005),
            slow=machine.slow * between(0.9, 1.1),
            chain=machine.chain * between(0.9, 1.1),
            sync=machine.sync * between(0.95, 1.05),
            half=machine.half * between(30, 87) / 54,
        )

    cuts = quantiles((gain(draw()) for _ in range(DRAWS)), n=20)
    return cuts[0], cuts[-1]


class GateResult(NamedTuple):
    """How far the predictions are from the timed calls, and whether that is near enough."""

    median_error: float
    worst_error: float
    passed: bool


def gate(predicted_and_timed: Iterable[tuple[float, float]]) -> GateResult:
    errors = [abs(predicted / timed - 1) for predicted, timed in predicted_and_timed]
    return GateResult(median(errors), max(errors), median(errors) <= MAX_MEDIAN_ERROR and max(errors) <= MAX_ERROR)


class HopCost(NamedTuple):
    """One hop's bytes there and back, for whichever rank or node has most."""

    near: float
    far: float
    far_by_node: float
    """Holds the mean over that node's ranks."""
    on_rail: bool

    def seconds(self, machine: Machine) -> float:
        """Returns the hop's time, which is that of the slower tier, since the two work at once."""
        far = max(self.far / machine.alone, self.far_by_node)
        if self.far:
            far += machine.half
        return max(self.near / machine.fast, far / (machine.slow * (machine.on_rail if self.on_rail else 1)))


class DispatchCall(NamedTuple):
    """One layer's forward pass under a dispatcher: planning the route, the way out and the way back."""

    dispatch: str
    hops: Sequence[HopCost]
    copied: float
    """Counts the rows that the busiest rank gathers by index."""

    def seconds(self, machine: Machine) -> float:
        """Returns the call's predicted time. `alpha` covers the exchanges of counts, and the latency of every hop."""
        wire = sum(hop.seconds(machine) for hop in self.hops)
        return machine.alpha[self.dispatch] + wire + machine.chain * self.copied


class DispatchTrial(NamedTuple):
    """A real call, to which no constant was fitted."""

    call: DispatchCall
    tokens: int
    seconds: float


@dataclass(frozen=True)
class Survey:
    """What was measured of an ep group's links and of the run's routing."""

    machine: Machine
    calls: Mapping[str, Sequence[DispatchCall]]
    """Holds, for each dispatcher, simplest first, a whole micro-batch in each of some layers."""
    trials: Sequence[DispatchTrial]
    routing: Mapping[str, float]
    on_loopback: bool

    def seconds(self, dispatch: str, machine: Machine) -> float:
        return fmean(call.seconds(machine) for call in self.calls[dispatch])

    def gain(self, old: str, new: str) -> Gain:
        return lambda machine: self.seconds(old, machine) / self.seconds(new, machine)

    def correction(self, dispatch: str) -> float:
        """Returns its timed calls over their predictions. Errors that pass the gate can still reverse a ranking."""
        own = [trial for trial in self.trials if trial.call.dispatch == dispatch]
        return sum(trial.seconds for trial in own) / sum(trial.call.seconds(self.machine) for trial in own)

    def corrected_gain(self, old: str, new: str) -> Gain:
        factor = self.correction(old) / self.correction(new)
        return lambda machine: factor * self.gain(old, new)(machine)


def choose(survey: Survey) -> dict[str, Any]:
    """Returns the fields of the `dispatch` event. A model that has failed its gate predicts nothing."""
    machine, rivals = survey.machine, list(survey.calls)[1:]
    trials = [
        {"dispatch": call.dispatch, "tokens": tokens, "predicted": call.seconds(machine), "timed": seconds}
        for call, tokens, seconds in survey.trials
    ]
    result = gate((call.seconds(machine), seconds) for call, _, seconds in survey.trials)
    links = {key: value for key, value in asdict(machine).items() if key != "sync"}
    found: dict[str, Any] = {
        "links": links | {"ratio": machine.ratio},
        "routing": dict(survey.routing),
        "gate": result._asdict() | {"trials": trials},
        "predictions": None,
        "breakeven": None,
    }
    errors = f"is off by {result.median_error:.0%} at the median of {len(trials)} timed calls"
    errors += f" and by {result.worst_error:.0%} at worst"
    if not result.passed:
        limits = f"{MAX_MEDIAN_ERROR:.0%} and {MAX_ERROR:.0%}"
        return {"choice": "plain", "text": f"The cost model {errors}, and its gate allows {limits}.", **found}

    seconds = {name: survey.seconds(name, machine) * survey.correction(name) for name in survey.calls}
    found["predictions"] = {
        name: {"seconds": seconds[name], "gain": likely_range(survey.corrected_gain("plain", name), machine)}
        for name in survey.calls
    }
    found["breakeven"] = {name: breakeven(survey.gain("plain", name), machine, LARGEST_RATIO) for name in rivals}
    choice, reason = "plain", "Nothing is clearly faster than plain."
    if survey.on_loopback and machine.ratio < LOOPBACK_RATIO:
        reason = "The nodes share one machine's loopback, where a gain cannot be told from noise."
    else:
        for name in rivals:
            if likely_range(survey.corrected_gain(choice, name), machine)[0] >= CLEAR_GAIN:
                choice, reason = name, f"That makes {name} {seconds['plain'] / seconds[name]:.2f}x as fast as plain."
    times = ", ".join(f"{name} {duration(seconds[name])}" for name in survey.calls)
    within = f" and {rate(machine.fast, 'B')} within one" if "two-hop" in rivals else ""
    text = (
        f"A rank sends {rate(machine.slow, 'B')} between nodes{within}. A token's {survey.routing['experts']:.0f} "
        f"experts lie on {survey.routing['devices']:.2f} devices and {survey.routing['nodes']:.2f} nodes. "
        f"The cost model, which {errors}, gives for a layer's dispatch and combine: {times}. {reason}"
    )
    return {"choice": choice, "text": text, **found}
