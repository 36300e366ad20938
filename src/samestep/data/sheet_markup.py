"""What a sheet's XML says that openpyxl does not pass on when it reads row by row."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import IO, NamedTuple
from xml.etree.ElementTree import Element, iterparse


class Range(NamedTuple):
    """A block of cells. Rows and columns count from 1, and both ends belong to it."""

    left: int
    top: int
    right: int
    bottom: int


@dataclass
class Markup:
    merged: dict[int, list[Range]] = field(default_factory=lambda: defaultdict(list))
    """The merged ranges, by their first row."""
    uncomputed: dict[int, list[int]] = field(default_factory=lambda: defaultdict(list))
    """The columns of the formulas that have no value, by row."""
    hidden_rows: set[int] = field(default_factory=set)


def read_markup(xml: IO[bytes], awaits_computing: bool) -> Markup:
    """awaits_computing: the workbook asks for its formulas to be computed when it is opened."""
    from openpyxl.utils import coordinate_to_tuple, range_boundaries

    markup, number = Markup(), 0
    # XlsxWriter stores 0 for every formula. One other value shows that the zeros are results.
    zeros: list[tuple[int, int]] = []
    for _, element in iterparse(xml):
        namespace, _, tag = element.tag.rpartition("}")
        if tag == "mergeCell":
            block = Range(*map(int, range_boundaries(element.get("ref"))))
            markup.merged[block.top].append(block)
        elif tag == "row":
            number, column = int(float(element.get("r", number + 1))), 0
            if element.get("hidden") in ("1", "true"):
                markup.hidden_rows.add(number)
            formula = f"{namespace}}}f"
            for cell in element if any(True for _ in element.iter(formula)) else ():
                column = coordinate_to_tuple(cell.get("r"))[1] if cell.get("r") else column + 1
                if cell.find(formula) is None:
                    continue
                if (value := _stored_value(cell)) is None:
                    markup.uncomputed[number].append(column)
                elif awaits_computing := awaits_computing and value == "0":
                    zeros.append((number, column))
            element.clear()
    for number, column in zeros if awaits_computing else ():
        markup.uncomputed[number].append(column)
    return markup


def _stored_value(cell: Element) -> str | None:
    """Only a formula whose result is text can have an empty one."""
    value = cell.findtext("{*}v", cell.findtext("{*}is"))
    return value if value or cell.get("t") in ("str", "inlineStr") else None
