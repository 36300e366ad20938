"""What a benchmark reports, and its form in Markdown."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

NOT_MEASURED = "not measured"


class Spread(NamedTuple):
    """The median of some rounds, with the lowest and the highest."""

    median: float
    low: float
    high: float

    @classmethod
    def of(cls, values: Sequence[float]) -> "Spread":
        return cls(statistics.median(values), min(values), max(values))

    def show(self, unit: str = "×", scale: float = 1) -> str:
        median, low, high = (three_digits(value * scale) for value in self)
        return f"{median}{unit} ({low} to {high})"


def ratio(above: Sequence[float], below: Sequence[float]) -> str:
    """Round by round, so that what slowed both in a round cancels."""
    return Spread.of([a / b for a, b in zip(above, below, strict=True)]).show()


def three_digits(value: float) -> str:
    return f"{value:,.{0 if abs(value) >= 100 else 1 if abs(value) >= 10 else 2}f}"


@dataclass
class Section:
    """One measure's results, and the figures behind them."""

    results: Mapping[str, str]
    """By what was measured."""
    details: list[list[str]] = field(default_factory=list)
    """A table, whose first line is its header."""
    samples: dict[str, list[float]] = field(default_factory=dict)
    """The seconds that were measured in each round."""
    failed: bool = False


def report(sections: Sequence[Section]) -> str:
    rows = [list(row) for section in sections for row in section.results.items()]
    tables = [[["Measure", "Result"], *rows], *(section.details for section in sections)]
    return "\n\n".join(table(lines) for lines in tables if len(lines) > 1)


def table(lines: Sequence[Sequence[str]]) -> str:
    header, *body = ([cell.replace("|", "/") for cell in line] for line in lines)
    return "\n".join(f"| {' | '.join(line)} |" for line in [header, ["---"] * len(header), *body])
