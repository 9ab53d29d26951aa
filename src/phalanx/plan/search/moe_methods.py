"""One layout under each way to move tokens to their experts. All of it is modelled: no gate covers these steps."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import get_args

from phalanx.plan.costing import Plan
from phalanx.plan.search.advice import WORTH_SAYING
from phalanx.plan.time.expert_routes import node_ranks
from phalanx.plan.time.step_time import step_time
from phalanx.plan.time.traffic import expert_traffic
from phalanx.plan.workload import Workload
from phalanx.spec.config.moe import DispatcherName

DISPATCHERS = get_args(DispatcherName)
FARSKIP = ", FarSkip"


@dataclass(frozen=True)
class Method:
    name: str
    bytes_in_node: int
    bytes_between_nodes: int
    exposed_seconds: float
    imbalance_seconds: float
    step_seconds: float
    modelled: bool = True


def methods(plan: Plan) -> list[Method]:
    """Plain dispatch first. Each placement goes with the dispatcher that suits it best."""
    asked, layout = plan.space.workload, plan.layout
    if layout.ep == 1:
        return []
    usual = replace(asked, shape=replace(asked.shape, farskip_layers=0), placement="fixed")
    rewired = replace(asked.shape, farskip_layers=asked.shape.farskip_layers or asked.shape.layers)
    dispatchers = DISPATCHERS if 1 < node_ranks(asked, layout.ep) < layout.ep else DISPATCHERS[:2]

    def costed(name: str, workload: Workload) -> Method:
        time = step_time(workload, layout, plan.micro_batch, plan.space.hardware)
        near, far = map(round, expert_traffic(workload, layout, plan.micro_batch))
        return Method(name, near, far, time.parts.get("ep", 0.0), time.parts.get("imbalance", 0.0), time.seconds)

    def under_each(suffix: str, workload: Workload) -> list[Method]:
        return [costed(name + suffix, replace(workload, dispatch=name)) for name in dispatchers]

    others = {
        ", affinity at best": replace(usual, placement="affinity", clustering=1.0),
        ", balanced": replace(usual, placement="balanced"),
        FARSKIP: replace(usual, shape=rewired),
    }
    best = [min(under_each(*other), key=lambda method: method.step_seconds) for other in others.items()]
    return [*under_each("", usual), *best]


def which_method(plan: Plan, found: list[Method]) -> Iterator[str]:
    """Where `ep` spans nodes. The gain of `affinity` is only a bound, and FarSkip makes another model."""
    workload, ep = plan.space.workload, plan.layout.ep
    if node_ranks(workload, ep) == ep or workload.shape.farskip_layers:
        return
    plain, farskip = found[0], found[-1]
    best = min((each for each in found if each.name in DISPATCHERS), key=lambda each: each.step_seconds)
    if (gain := plain.step_seconds / best.step_seconds) < WORTH_SAYING:
        best = plain
        yield f"ep spans nodes, but no dispatcher is modelled as {WORTH_SAYING - 1:.0%} faster than plain."
    else:
        yield (
            f"ep spans nodes, and moe.dispatch={best.name} is modelled as {gain:.2f}x as fast as plain. "
            "The default, auto, measures the links before it chooses."
        )
    for other, price in ((found[-2], "memory"), (farskip, "a change of the model's wiring")):
        if (gain := best.step_seconds / other.step_seconds) >= WORTH_SAYING:
            setting = "moe.farskip=1" if other is farskip else "moe.placement=balanced"
            dispatch = other.name.partition(",")[0]
            yield f"{setting} with {dispatch} is modelled as {gain:.2f}x as fast as {best.name}, and costs {price}."
