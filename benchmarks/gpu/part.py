"""What every part has while it runs: a clock, a scratch folder and a place for its rows."""

import logging
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from benchmarks.gpu import tables
from benchmarks.gpu.results import Results, Row
from benchmarks.plan import Plan
from benchmarks.processes import OUTPUT, Failed, any_fault

log = logging.getLogger(__name__)


class Budget:
    """A time limit that jobs share, so that one slow job cannot take the turn of the others."""

    def __init__(self, seconds: float) -> None:
        self._deadline = time.monotonic() + seconds

    def share(self, waiting: int = 0) -> float:
        """The seconds that the next job may take, when so many more are `waiting`.

        Each of those keeps half of an even share.
        """
        left = max(self._deadline - time.monotonic(), 0)
        return left - waiting * left / (waiting + 1) / 2


@dataclass(frozen=True)
class Part:
    """One part of the command, in progress."""

    plan: Plan
    folder: Path
    budget: Budget
    results: Results
    blank: Row
    """A row with this part's hardware, versions and subject."""

    def add(self, name: str, text: str = "", quietly: bool = False, **fields: Any) -> None:
        self.results.add(replace(self.blank, name=name, text=text, **fields))
        self.results.tables.write_text(tables.report(self.results.read()) + "\n", "utf-8")
        if not quietly:
            log.info("  %s: %s", name, text or "done")

    def add_failure(self, name: str, failure: Failed) -> None:
        self.add(name, failure.reason, failed=any_fault([failure]))

    def keep_output(self, name: str, folder: Path) -> None:
        """Copy what a child printed to the log, before its folder is deleted."""
        if (folder / OUTPUT).exists():
            with self.results.log.open("ab") as file:
                file.write(f"--- Output of {name}\n".encode() + (folder / OUTPUT).read_bytes())
