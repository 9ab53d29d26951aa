"""An answer as plain text for a terminal."""

import textwrap

from phalanx.plan.output import wording
from phalanx.plan.output.units import size
from phalanx.plan.result import PlanResult


def table(answer: PlanResult, width: int) -> str:
    best = answer.plans[0]
    blocks = [
        f"{answer.model_name}: {wording.subject(answer)}",
        _hang("", wording.headline(answer) or "", width),
        _columns(wording.rows(answer)),
    ]

    stage = f" on pipeline rank {best.memory.stage}" * (best.layout.pp > 1)
    memory = ", ".join(f"{part} {size(count)}" for part, count in wording.memory_parts(best).items())
    share = f"{best.memory.total / best.space.device_bytes:.0%} of a device{stage}"
    time = ", ".join(f"{part} {share:.0%}" for part, share in wording.time_shares(best).items())
    facts = [("memory", f"{share}: {memory}"), ("time", time), *wording.facts(answer, best)]
    blocks.append("\n".join(["Plan 1", *(_hang(f"  {label:<11} ", text, width) for label, text in facts)]))

    if answer.methods:
        blocks.append(f"{_hang('', wording.METHODS_TITLE, width)}\n{_columns(wording.method_rows(answer))}")
    remarks = [*(("advice: ", text) for text in answer.advice), *(("note: ", text) for text in answer.notes)]
    blocks.append("\n".join(_hang(label, text, width) for label, text in remarks))
    if best.verdict != "oom" and answer.trainable:
        blocks.append(f"To merge into the run file:\n\n{best.run_file_lines().rstrip()}")
    return "\n\n".join(filter(None, blocks))


def _columns(rows: list[dict[str, str]]) -> str:
    widths = {name: max(len(name), *(len(row[name]) for row in rows)) for name in rows[0]}

    def line(row: dict[str, str]) -> str:
        cells = (f"{row[name]:{'<' if name in wording.TEXT_COLUMNS else '>'}{n}}" for name, n in widths.items())
        return "  ".join(cells).rstrip()

    return "\n".join(map(line, [{name: name for name in widths}, *rows]))


def _hang(label: str, text: str, width: int) -> str:
    lines = textwrap.wrap(text, max(width - len(label), 20), break_long_words=False, break_on_hyphens=False)
    return label + f"\n{' ' * len(label)}".join(lines)
