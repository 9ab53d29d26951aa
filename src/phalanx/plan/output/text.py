"""An answer in words and rows, which the terminal and the page both show."""

import textwrap
from collections.abc import Callable, Iterator

from phalanx.plan.cluster.power import describe_power
from phalanx.plan.costing import MEMORY_PARTS, Plan, doubt
from phalanx.plan.output.units import amount, counted, duration, figure, size
from phalanx.plan.result import PlanResult
from phalanx.plan.time.goodput import DAY, Range
from phalanx.spec.model.parameters import parameter_count

TEXT_COLUMNS = ("layout", "verdict", "trust", "method")
METHODS_TITLE = "Plan 1 under each way to reach the experts: modelled, for a device and a step"
SMALLEST_PART = 0.005


def subject(answer: PlanResult) -> str:
    space = answer.request.space
    workload, hardware = space.workload, space.hardware
    if hardware.on_cpu:
        where = f"{counted(space.ranks, 'CPU rank')} ({hardware.name}), {size(space.device_bytes)} each"
    else:
        nodes = counted(-(-space.ranks // hardware.devices_per_node), "node")
        where = f"{space.ranks:,} x {hardware.name} ({size(space.device_bytes)}) in {nodes}"
    return (
        f"{amount(parameter_count(workload.shape))} parameters on {where}.\n"
        f"A step is {counted(workload.global_batch, 'sequence')} "
        f"of {workload.seq_len:,} tokens, in {workload.precision}."
    )


def headline(answer: PlanResult) -> str | None:
    searched = answer.request.layout is None
    match answer.plans[0].verdict:
        case "oom":
            lead = "Nothing fits. This layout comes nearest." if searched else "This layout does not fit."
            return f"{lead} {_largest_part(answer.plans[0])}"
        case "tight":
            return f"{'No layout is safe. These' if searched else 'This layout'} may fit, at over 80% of the memory."
    return None


def _largest_part(plan: Plan) -> str:
    layout, (part, count) = plan.layout, max(memory_parts(plan).items(), key=lambda each: each[1])
    reasons = []
    if part == "activations":
        if layout.pp > 1:
            reasons.append(f"pipeline rank {plan.memory.stage} holds several micro-batches at once")
        if layout.tp > 1 and layout.recompute == "none":
            reasons.append("with recompute=none each tensor rank keeps all the tokens that it gathered")
    return f"Its largest part is {part}, at {size(count)}{': ' * bool(reasons)}{', and '.join(reasons)}."


def rows(answer: PlanResult) -> list[dict[str, str]]:
    """Where a kind of run has failed its gate, only the ratio of its time to the first plan's is given."""
    table = []
    for number, plan in enumerate(answer.plans, 1):
        timed = not plan.trust.ratios_only
        row = {"#": str(number), "layout": plan.layout.describe(), "micro": str(plan.micro_batch)}
        row |= {"memory": size(plan.memory.total), "verdict": plan.verdict}
        if not answer.ratios_only:
            row["step"] = duration(plan.time.seconds) if timed else "-"
            row["tokens/s"] = amount(plan.tokens_per_s) if timed else "-"
            row["MFU"] = f"{plan.mfu:.0%}" if timed else "-"
        if any(each.trust.ratios_only for each in answer.plans):
            row["time"] = f"{plan.time.seconds / answer.plans[0].time.seconds:.2f}x"
        table.append(row | {"trust": trust_label(plan)})
    return table


def method_rows(answer: PlanResult) -> list[dict[str, str]]:
    timed = not answer.plans[0].trust.ratios_only
    return [
        {
            "method": method.name,
            "in node": size(method.bytes_in_node),
            "between nodes": size(method.bytes_between_nodes),
            **({"exposed": duration(method.exposed_seconds)} if timed else {}),
            "exposed share": f"{method.exposed_seconds / method.step_seconds:.0%}",
            "imbalance": f"{method.imbalance_seconds / method.step_seconds:.0%}",
            "speed": f"{answer.methods[0].step_seconds / method.step_seconds:.2f}x",
        }
        for method in answer.methods
    ]


def trust_label(plan: Plan) -> str:
    if plan.trust.ratios_only:
        return "ratios only"
    return "extrapolation" if plan.trust.extrapolation or plan.trust.error is None else f"+-{plan.trust.error:.0%}"


def memory_parts(plan: Plan) -> dict[str, int]:
    return {part: getattr(plan.memory, part) for part in MEMORY_PARTS}


def time_shares(plan: Plan) -> dict[str, float]:
    shares = {part: seconds / plan.time.seconds for part, seconds in plan.time.parts.items()}
    return {part: share for part, share in shares.items() if share >= SMALLEST_PART}


def facts(answer: PlanResult, plan: Plan) -> Iterator[tuple[str, str]]:
    """All but the breakdowns of memory and time, which each medium shows in its own way."""
    yield "wall", plan.time.wall
    sent = ", ".join(f"{axis} {size(count)}" for axis, count in vars(plan.traffic).items() if count)
    yield "traffic", f"{sent}, sent by a device in a step" if sent else "none"
    offloaded, taken = plan.memory.offloaded, 0 < plan.snapshot_bytes <= plan.space.snapshot_room
    host = f"{size(offloaded)} offloaded, and " * bool(offloaded)
    host += f"{size(plan.snapshot_bytes) if taken else 'nothing'} for snapshots"
    yield "host", f"{host}, of {size(plan.space.host_bytes)} for each device"
    outside = f" Extrapolation: {'; '.join(plan.trust.extrapolation)}." if plan.trust.extrapolation else ""
    yield "trust", f"{plan.trust.kind}. {plan.trust.why}{outside}"
    if plan.verdict == "oom":
        return
    ahead = plan.forecast
    saves = f"{size(ahead.checkpoint_bytes)} every {span(ahead.interval_seconds, duration)}"
    yield "checkpoint", f"{saves}, stalling training for {duration(ahead.stall_seconds)}"
    fewest, most = ahead.failures_per_day
    failing = f"a failure every {span((DAY / most, DAY / fewest), duration)}" if fewest else "few or no failures"
    yield "goodput", f"{span(ahead.goodput, '{:.1%}'.format)}, with {failing}"
    if power := answer.power(plan):
        yield from describe_power(power).items()
        if power.max_ramp:
            lost = (fewest * power.ramp_seconds / DAY, most * power.ramp_seconds / DAY)
            share = f"{span(lost, '{:.2%}'.format)} of the time, which goodput and budget leave out"
            yield "ramp cost", f"{duration(power.ramp_seconds)} more for each restart: {share}"
    if plan.trust.ratios_only:
        return
    if (tokens := answer.request.tokens) and ahead.days:
        price = f" and {span(ahead.dollars, lambda dollars: '$' + amount(dollars))}" if ahead.dollars else ""
        lasts = span(ahead.days, lambda days: duration(days * DAY))
        yield (
            "budget",
            f"{amount(tokens)} tokens take {lasts}{price}, allowing {figure(100 * doubt(plan.trust))}% on the step",
        )
    else:
        yield "budget", "give --tokens, such as 300B, for days and cost"


def span(ends: Range, spell: Callable[[float], str]) -> str:
    return " to ".join(dict.fromkeys(map(spell, ends)))


def render_text(answer: PlanResult, width: int) -> str:
    best = answer.plans[0]
    blocks = [
        f"{answer.model_name}: {subject(answer)}",
        _hang("", headline(answer) or "", width),
        _columns(rows(answer)),
    ]

    stage = f" on pipeline rank {best.memory.stage}" * (best.layout.pp > 1)
    memory = ", ".join(f"{part} {size(count)}" for part, count in memory_parts(best).items())
    share = f"{best.memory.total / best.space.device_bytes:.0%} of a device{stage}"
    time = ", ".join(f"{part} {share:.0%}" for part, share in time_shares(best).items())
    lines = [("memory", f"{share}: {memory}"), ("time", time), *facts(answer, best)]
    blocks.append("\n".join(["Plan 1", *(_hang(f"  {label:<11} ", text, width) for label, text in lines)]))

    if answer.methods:
        blocks.append(f"{_hang('', METHODS_TITLE, width)}\n{_columns(method_rows(answer))}")
    remarks = [*(("advice: ", text) for text in answer.advice), *(("note: ", text) for text in answer.notes)]
    blocks.append("\n".join(_hang(label, text, width) for label, text in remarks))
    if best.verdict != "oom" and answer.trainable:
        blocks.append(f"To merge into the run file:\n\n{best.run_file_lines().rstrip()}")
    return "\n\n".join(filter(None, blocks))


def _columns(rows: list[dict[str, str]]) -> str:
    widths = {name: max(len(name), *(len(row[name]) for row in rows)) for name in rows[0]}

    def line(row: dict[str, str]) -> str:
        cells = (f"{row[name]:{'<' if name in TEXT_COLUMNS else '>'}{n}}" for name, n in widths.items())
        return "  ".join(cells).rstrip()

    return "\n".join(map(line, [{name: name for name in widths}, *rows]))


def _hang(label: str, text: str, width: int) -> str:
    lines = textwrap.wrap(text, max(width - len(label), 20), break_long_words=False, break_on_hyphens=False)
    return label + f"\n{' ' * len(label)}".join(lines)
