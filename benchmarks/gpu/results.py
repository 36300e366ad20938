"""The file of results, to which each part adds its rows as they arrive."""

import json
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Row:
    """One result. A later row with the same hardware, subject and name replaces it."""

    hardware: str
    versions: list[str]
    simulated: bool
    subject: str
    """A recipe, or for a result that is not a step's time, its part."""
    name: str
    text: str = ""
    """The result in words, or why there are no `seconds`, or what to know about them."""
    seconds: list[float] = field(default_factory=list)
    """A step's time in each round."""
    failed: bool = False
    written: float = 0.0


@dataclass(frozen=True)
class Results:
    """The folder with every row, the tables made from them, and the jobs' output."""

    folder: Path

    @property
    def file(self) -> Path:
        return self.folder / "results.jsonl"

    @property
    def tables(self) -> Path:
        return self.folder / "tables.md"

    @property
    def log(self) -> Path:
        return self.folder / "log.txt"

    def add(self, row: Row) -> None:
        with self.file.open("a", encoding="utf-8") as file:
            # The line break comes first, to part this row from one that a kill has cut short.
            file.write("\n" + json.dumps(asdict(row) | {"written": time.time()}))

    def read(self, since: float = 0) -> list[Row]:
        """The newest of each row."""
        rows = {}
        for line in self.file.read_text("utf-8").splitlines() if self.file.exists() else []:
            with suppress(json.JSONDecodeError):
                row = Row(**json.loads(line))
                rows[row.hardware, row.subject, row.name] = row
        return [row for row in rows.values() if row.written >= since]
