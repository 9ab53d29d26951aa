"""Compares one layout under each token dispatcher, expert placement and FarSkip. No measured step tests these times."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, get_args

from phalanx.plan.costing import Plan
from phalanx.plan.search.advice import SMALLEST_GAIN
from phalanx.plan.time.expert_routes import ep_ranks_per_node
from phalanx.plan.time.step_time import step_time
from phalanx.plan.time.traffic import expert_traffic
from phalanx.plan.workload import Workload
from phalanx.spec.config.moe import DispatcherName

_ONE_HOP_DISPATCHERS = ("plain", "dedup")


@dataclass(frozen=True)
class MoeMethod:
    """The cost of one way to reach the experts, for a device and a step."""

    name: str
    """Holds the dispatcher, and after a comma the placement or FarSkip."""
    bytes_in_node: int
    bytes_between_nodes: int
    exposed_seconds: float
    imbalance_seconds: float
    step_seconds: float
    modelled: bool = True

    @property
    def dispatcher(self) -> str:
        return self.name.partition(",")[0]


class MoeComparison(NamedTuple):
    """Each dispatcher by itself, and then each other method with the dispatcher that suits it best."""

    dispatchers: list[MoeMethod]
    """Plain dispatch comes first."""
    affinity: MoeMethod
    balanced: MoeMethod
    farskip: MoeMethod

    @property
    def methods(self) -> list[MoeMethod]:
        return [*self.dispatchers, self.affinity, self.balanced, self.farskip]


def compare_moe_methods(plan: Plan) -> MoeComparison:
    """Compares the methods for mixture-of-experts layers on a plan, which must have expert parallelism."""
    asked, layout = plan.space.workload, plan.layout
    has_two_tiers = 1 < ep_ranks_per_node(asked, layout.ep) < layout.ep
    dispatchers = get_args(DispatcherName) if has_two_tiers else _ONE_HOP_DISPATCHERS

    def cost(name: str, workload: Workload) -> MoeMethod:
        time = step_time(workload, layout, plan.micro_batch, plan.space.hardware)
        sent = expert_traffic(workload, layout, plan.micro_batch)
        return MoeMethod(
            name=name,
            bytes_in_node=round(sent.in_node),
            bytes_between_nodes=round(sent.between_nodes),
            exposed_seconds=time.parts.get("ep", 0.0),
            imbalance_seconds=time.parts.get("imbalance", 0.0),
            step_seconds=time.seconds,
        )

    def with_best_dispatcher(name: str, workload: Workload) -> MoeMethod:
        return _fastest([cost(f"{each}, {name}", replace(workload, dispatch=each)) for each in dispatchers])

    baseline = replace(asked, shape=replace(asked.shape, farskip_layers=0), placement="fixed")
    farskip_shape = replace(asked.shape, farskip_layers=asked.shape.farskip_layers or asked.shape.layers)
    return MoeComparison(
        dispatchers=[cost(each, replace(baseline, dispatch=each)) for each in dispatchers],
        affinity=with_best_dispatcher("affinity at best", replace(baseline, placement="affinity", clustering=1.0)),
        balanced=with_best_dispatcher("balanced", replace(baseline, placement="balanced")),
        farskip=with_best_dispatcher("FarSkip", replace(baseline, shape=farskip_shape)),
    )


def moe_advice(plan: Plan, comparison: MoeComparison) -> Iterator[str]:
    """Names the best methods where `ep` spans nodes. Affinity is left out, since its gain is only a bound."""
    workload, ep = plan.space.workload, plan.layout.ep
    if ep_ranks_per_node(workload, ep) == ep or workload.shape.farskip_layers:
        return
    plain, best = comparison.dispatchers[0], _fastest(comparison.dispatchers)
    gain = plain.step_seconds / best.step_seconds
    if gain < SMALLEST_GAIN:
        best = plain
        yield f"ep spans nodes, but no dispatcher is modelled as {SMALLEST_GAIN - 1:.0%} faster than plain."
    else:
        yield (
            f"ep spans nodes, and moe.dispatch={best.name} is modelled as {gain:.2f}x as fast as plain. "
            "The default, auto, measures the links before it chooses."
        )
    for other, setting, price in (
        (comparison.balanced, "moe.placement=balanced", "memory"),
        (comparison.farskip, "moe.farskip=1", "a change of the model's wiring"),
    ):
        gain = best.step_seconds / other.step_seconds
        if gain >= SMALLEST_GAIN:
            yield (
                f"{setting} with {other.dispatcher} is modelled as {gain:.2f}x as fast as {best.name}, "
                f"and costs {price}."
            )


def _fastest(methods: list[MoeMethod]) -> MoeMethod:
    return min(methods, key=lambda method: method.step_seconds)
