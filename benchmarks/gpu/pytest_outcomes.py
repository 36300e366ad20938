"""A pytest plugin that keeps each test's outcome in a file, and prints each failure at once.

pytest's own summary comes at the end, which a run that is out of time does not reach.
"""

import json
from pathlib import Path

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--outcomes", type=Path, required=True)


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(_Outcomes(config.getoption("outcomes")))


class _Outcomes:
    """The hooks, with the outcomes so far."""

    def __init__(self, file: Path) -> None:
        self._file, self._outcomes = file, {}

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._outcomes = {_name(item.nodeid): "not run" for item in session.items}
        self._write()

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed:
            print(f"\n{report.nodeid}\n{report.longreprtext}\n{report.capstderr}", flush=True)
        if report.when == "call" or not report.passed:
            self._outcomes[_name(report.nodeid)] = report.outcome
            self._write()

    def _write(self) -> None:
        staged = self._file.with_suffix(".partial")
        staged.write_text(json.dumps(self._outcomes))
        staged.replace(self._file)


def _name(node: str) -> str:
    return node.partition("::")[2]
