"""Which row of a table is its header."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from samestep.data.strings import folded

HEADER_WITHIN_ROWS = 30
SAMPLE_ROWS = 200

NumberedRow = tuple[int, list[str]]
NumberedRows = Iterator[NumberedRow]


class Merged(str):
    """The text of a cell that is part of a workbook's merged range."""


class Header(NamedTuple):
    """A header's place in a sample of rows, and the evidence for it, strongest first."""

    matches: int
    is_grid: bool
    agreement: float
    earliness: int
    width: int

    @property
    def row(self) -> int:
        return -self.earliness


def column_key(name: str) -> str:
    """The form in which the names of columns are compared."""
    return re.sub(r"[ _\-#]", "", folded(name))


def find_header(sample: list[NumberedRow], expected: set[str]) -> Header:
    """The row with the most expected names, or else the first that is as wide as most rows."""
    rows = [cells for _, cells in sample]
    widths = [max(i for i, cell in enumerate(cells, 1) if cell.strip()) for cells in rows]
    usual = max(Counter(widths).items(), key=lambda item: (item[1], item[0]))[0]

    def is_data(at: int) -> bool:
        return any(re.search(r"\w\.\w{2,4}$", cell) for cell in rows[at])

    def matches(at: int) -> int:
        # A label such as "patient" may be an expected name, but it stands beside a file's name.
        return 0 if is_data(at) else len(expected.intersection(map(column_key, rows[at])))

    def is_title(at: int) -> bool:
        # So may a title such as "Labels", but it stands alone. pandas writes the header ",path".
        alone = sum(1 for cell in rows[at] if cell.strip()) == 1 < usual
        return alone and not widths[at] == usual == 2

    def is_heading(at: int) -> bool:
        # Such as "Demographics", merged over the names "age" and "sex".
        above, below = rows[at], [] if at + 1 == len(rows) or is_data(at + 1) else rows[at + 1]
        return any(
            isinstance(above[i], Merged)
            and above[i] == above[i - 1]
            and below[i] not in ("", below[i - 1])
            for i in range(1, min(len(above), len(below)))
        )

    def fitness(at: int) -> tuple[bool, int, bool, bool]:
        return not is_title(at), matches(at), widths[at] >= usual, not is_heading(at)

    at = max(range(min(len(rows), HEADER_WITHIN_ROWS)), key=fitness)
    body = range(at + 1, len(rows)) or [at]
    lengths = [len(rows[row]) for row in body if widths[row] <= widths[at]]
    # A row may lack its last, empty cells.
    is_grid = widths[at] > 1 and sum(length > 1 for length in lengths) >= len(body) / 2
    agreement = sum(length >= widths[at] for length in lengths) / len(body)
    return Header(matches(at), is_grid, agreement, -at, widths[at])
