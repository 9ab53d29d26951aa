"""Keeps a part's results: one JSON line for each case, written as it ends, so that a part that is cut
short loses none.
"""

import json
from pathlib import Path
from typing import Any

LONGEST_REASON = 200


class Results:
    def __init__(self, path: Path) -> None:
        self.path = path

    def expect(self, cases: list[str]) -> None:
        self._write({"version": 1, "cases": cases})

    def add(self, case: str, outcome: str, seconds: float, **fields: Any) -> None:
        """Records a case. `outcome` is `passed`, `failed` or `skipped`. The last two come with a `reason`, and may with
        `details`.
        """
        self._write({"case": case, "outcome": outcome, "seconds": round(seconds, 1), **fields})

    def summary(self) -> tuple[bool, list[str]]:
        """Returns whether every case passed, and lines that count them and name the others. A skipped case has not
        passed.
        """
        records = [json.loads(line) for line in self.path.read_text().splitlines()]
        reasons = {case: "it did not end in time" for record in records for case in record.get("cases", ())}
        if not reasons:
            return False, ["no case ran"]
        expected = len(reasons)
        for record in records:
            if record.get("outcome") == "passed":
                reasons.pop(record["case"], None)
            elif "case" in record:
                reasons[record["case"]] = f"{record['outcome']}: {record['reason'][:LONGEST_REASON]}"
        lines = [f"  {case}: {reason}" for case, reason in reasons.items()]
        return not reasons, [f"{expected - len(reasons)} of {expected} cases passed", *lines]

    def _write(self, record: dict[str, Any]) -> None:
        with self.path.open("a") as file:
            print(json.dumps(record), file=file)
