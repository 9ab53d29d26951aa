"""Print the planner's errors against published runs and against Phalanx's own engine, beside their targets."""

import argparse
import json
from collections.abc import Iterator

from rich import box
from rich.console import Console
from rich.table import Table

from benchmarks.planner import cpu_times, fit, memory_rows, published, time_rows

LEGEND = (
    "Errors are of step time unless named; a positive bias predicts too slow a step. `plain` is what `phalanx plan` "
    "says of the same model and layout, with Phalanx's kernels and the built-in hardware in place of the run's own."
)


def rows(quick: bool, on_cpu: str | None) -> Iterator[time_rows.Row]:
    yield from time_rows.published_rows()
    yield time_rows.supermuc_row()
    yield from time_rows.sweep_rows()
    record = on_cpu or cpu_times.RECORD.read_text(encoding="utf-8")
    yield from time_rows.cpu_rows(cpu_times.runs_of(record), "timed now" if on_cpu else "as recorded")
    yield time_rows.search_row()
    yield from memory_rows.rows(quick)
    yield from time_rows.accuracy_limit_rows()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.planner", description=__doc__)
    parser.add_argument(
        "--refit", action="store_true", help="first rewrite the constants and the errors that plans state"
    )
    parser.add_argument("--quick", action="store_true", help="use the recorded CPU step times, and fewer memory cases")
    parser.add_argument("--json", action="store_true", help="print one JSON object in place of the table")
    options = parser.parse_args()
    if not (published.DATA / "runs").is_dir():
        parser.error(f"the published runs are not at {published.DATA / 'runs'}")
    on_cpu = None if options.quick else "".join(cpu_times.measure())
    if options.refit:
        if on_cpu:
            cpu_times.RECORD.write_text(on_cpu, encoding="utf-8")
        fit.refit()
        fit.write_validated()
    headings, found = ("against", "target", "measured"), list(rows(options.quick, on_cpu))
    if options.json:
        print(json.dumps({"rows": [dict(zip(headings, row, strict=True)) for row in found]}))
        return
    table = Table(*headings, box=box.MARKDOWN)
    for row in found:
        table.add_row(*row)
    Console(width=180, markup=False).print(table, LEGEND)


if __name__ == "__main__":
    main()
