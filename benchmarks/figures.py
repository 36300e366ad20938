"""What a benchmark reports, and its form in Markdown."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

NOT_MEASURED = "not measured"


class Spread(NamedTuple):
    median: float
    low: float
    high: float

    @classmethod
    def of(cls, values: Sequence[float]) -> "Spread":
        return cls(statistics.median(values), min(values), max(values))

    def show(self, unit: str = "×", scale: float = 1) -> str:
        median, low, high = (_three_digits(value * scale) for value in self)
        return f"{median}{unit} ({low} to {high})"


def ratio(above: Sequence[float], below: Sequence[float]) -> Spread:
    """Round by round, so that what slowed both in a round cancels."""
    return Spread.of(ratios(above, below))


def ratios(above: Sequence[float], below: Sequence[float]) -> list[float]:
    return [a / b for a, b in zip(above, below, strict=True)]


def _three_digits(value: float) -> str:
    return f"{value:,.{0 if abs(value) >= 100 else 1 if abs(value) >= 10 else 2}f}"


@dataclass
class Row:
    measure: str
    target: str
    result: str = NOT_MEASURED
    met: bool | None = None

    def judge(self, spread: Spread, at_least: float = 0, at_most: float = math.inf) -> "Row":
        return Row(self.measure, self.target, spread.show(), at_least <= spread.median <= at_most)


@dataclass
class Section:
    """The rows of the table of targets that one measure fills, and the figures behind them."""

    rows: list[Row]
    details: list[list[str]] = field(default_factory=list)
    """A table, whose first line is its header."""
    samples: dict[str, list[float]] = field(default_factory=dict)
    """The seconds that were measured in each round."""
    failed: bool = False


def report(sections: Sequence[Section]) -> str:
    verdicts = {True: "met", False: "**missed**", None: ""}
    rows = [[r.measure, r.target, r.result, verdicts[r.met]] for s in sections for r in s.rows]
    tables = [[["Measure", "Target", "Result", ""], *rows], *(s.details for s in sections)]
    return "\n\n".join(_table(lines) for lines in tables if len(lines) > 1)


def _table(lines: Sequence[Sequence[str]]) -> str:
    header, *body = ([cell.replace("|", "/") for cell in line] for line in lines)
    return "\n".join(f"| {' | '.join(line)} |" for line in [header, ["---"] * len(header), *body])
