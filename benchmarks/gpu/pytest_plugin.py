"""Has pytest write each test's result to the file that `--results` names."""

import re
from pathlib import Path

import pytest

from benchmarks.gpu.results import Results


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--results", type=Path)


def pytest_configure(config: pytest.Config) -> None:
    # xdist's workers pass their reports on to the controller.
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(Writer(Results(config.option.results)))


class Writer:
    def __init__(self, results: Results) -> None:
        self._results, self._collected = results, False

    def pytest_xdist_node_collection_finished(self, ids: list[str]) -> None:
        if not self._collected:
            self._results.expect(list(ids))
        self._collected = True

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        fields = dict(report.user_properties)
        if report.skipped:
            fields["reason"] = report.longrepr[2]
        elif report.failed:
            lines = report.longreprtext.strip().splitlines()
            errors = re.findall(r"^E +([\w.]*(?:Error|Exception|Expired|Failed)\b.*)", report.longreprtext, re.M)
            fields |= {"reason": (errors or lines)[-1], "details": report.longreprtext, "stderr": report.capstderr}
        elif report.when != "call":
            return
        self._results.add(report.nodeid, report.outcome, report.duration, **fields)
