"""Missing values and numbers, as they are typed into tables."""

import math
import re
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from samestep.data.messages import shorten
from samestep.errors import InputError

_MISSING = {"", "n/a", "na", "nan", "null", "<na>"}
# A spreadsheet's errors, which a CSV file holds in the spreadsheet's language: #NUM!, #¡VALOR!
_ERROR = re.compile(r"#[¡¿]?[A-ZÀ-Þ/0]+[!?]|(?i:#(n/[abd]|nv|value!|ref!|div/0!|name\?))|Err:5\d\d")

_SPACING = re.compile(r"(?<=\d)[ '’\xa0\u202f\u2009](?=\d{3}(?!\d))")
_EITHER = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_READINGS = {
    point: re.compile(
        rf"[+-]?((\d+|[1-9]\d{{0,2}}(\{group}\d{{3}})+)(\{point}\d*)?|\{point}\d+)([eE][+-]?\d+)?"
    )
    for point, group in (".,", ",.")
}


def is_missing(cell: str) -> bool:
    """Whether a cell is empty or says that it has no value, as `n/a` and `#N/A` do."""
    text = cell.strip()
    return text.lower() in _MISSING or (text[0] in "#E" and bool(_ERROR.fullmatch(text)))


def to_numbers(cells: list[str], source: Callable[[int], str]) -> NDArray[np.float64]:
    """A column's numbers, with NaN where one is missing. `source` says where a cell stands.

    The column as a whole decides between decimal points and decimal commas.
    """
    texts = {cell: _SPACING.sub("", cell).replace("−", "-") for cell in dict.fromkeys(cells)}
    texts = {cell: text for cell, text in texts.items() if not is_missing(cell)}

    def refuse(cell: str, why: str) -> InputError:
        return InputError(f"{source(cells.index(cell))}: {shorten(cell)!r} {why}")

    point = "."
    if commas := [cell for cell, text in texts.items() if "," in text]:
        telling = (t for t in texts.values() if re.search("[.,]", t) and not _EITHER.fullmatch(t))
        if (example := next(telling, None)) is None:
            raise refuse(
                commas[0],
                "may have a decimal comma or a thousands separator, and no other value in the "
                "column says which. Write it with a decimal point, or without the separator.",
            )
        point = "." if _READINGS["."].fullmatch(example) else ","

    values = {}
    for cell, text in texts.items():
        if not _READINGS[point].fullmatch(text):
            mixed = any(reading.fullmatch(text) for reading in _READINGS.values())
            raise refuse(
                cell,
                "mixes decimal points and decimal commas with the rest of its column. Use one."
                if mixed
                else "is not a number. Correct it, or leave the cell empty.",
            )
        values[cell] = float(text.replace("," if point == "." else ".", "").replace(",", "."))
        if math.isinf(values[cell]):
            raise refuse(cell, "is too large a number.")
    return np.array([values.get(cell, math.nan) for cell in cells], dtype=np.float64)
