"""Tables with a header, as people and spreadsheets save them."""

import csv
import logging
import re
from array import array
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from samestep.atomic import replacing
from samestep.data.cells import to_numbers
from samestep.data.delimited import delimited_rows
from samestep.data.files import Files, Kind
from samestep.data.headers import SAMPLE_ROWS, NumberedRows, column_key, find_header
from samestep.data.locating import locate
from samestep.data.messages import shorten, some
from samestep.data.strings import StrPath, tidy
from samestep.data.text import MAX_BYTES, read_bytes
from samestep.data.workbooks import UNCOMPUTED, workbook_rows
from samestep.errors import InputError

log = logging.getLogger(__name__)

MAX_CELLS = 100_000_000

_CHUNK_ROWS = 256
_FORMULA = r"\s*[=+\-@＝＋－＠]|[\t\r\n]"
# What keeps a cell as text in a spreadsheet: the apostrophe of `write_csv`, and ="007".
_GUARD = re.compile(rf"""^'(?='*(?:{_FORMULA}))|^="([^"]*)"$""")


class Table:
    """The columns of a table, as text. Names match whatever their case, spaces, `_` and `-`."""

    def __init__(self, path: Path, header: Sequence[str], rows: NumberedRows) -> None:
        self.path = path
        """The table's file."""
        self.columns = [tidy(name) for name in header]
        """The names in the header."""
        self._lines = array("i")
        # A column is long strings of cells joined by NUL, which no cell can hold.
        self._chunks: list[list[str]] = [[] for _ in header]
        even = self._even(rows, list(header))
        while chunk := list(islice(even, _CHUNK_ROWS)):
            if len(self) * len(header) > MAX_CELLS:
                raise InputError(
                    f"{path} has more than {MAX_CELLS:,} cells, the limit. "
                    "Remove the columns that are not needed."
                )
            for chunks, column in zip(self._chunks, zip(*chunk, strict=True), strict=True):
                chunks.append("\0".join(column))

    def __len__(self) -> int:
        return len(self._lines)

    def __getitem__(self, name: str) -> list[str]:
        """A column's cells, without spaces around them. `007` stays `007`."""
        key = column_key(name)
        places = [i for i, column in enumerate(self.columns) if column_key(column) == key]
        if not places:
            raise InputError(
                f"{self.path} has no column {name!r}. Its columns are: {some(self.columns, 30)}."
            )
        # A name that is merged over two columns may still stand for one.
        chunks, *others = (self._chunks[place] for place in places)
        if any(other != chunks and "".join(other).strip("\0") for other in others):
            raise InputError(f"{self.path} has {len(places)} columns {name!r}. Rename all but one.")
        cells: list[str] = []
        for chunk in chunks:
            if UNCOMPUTED in chunk and UNCOMPUTED in (part := chunk.split("\0")):
                row = len(cells) + part.index(UNCOMPUTED)
                raise _uncomputed(f"{self.source(row)}, column {name!r}")
            stripped = map(str.strip, chunk.split("\0"))
            guarded = "'" in chunk or '="' in chunk
            cells += (_GUARD.sub(r"\1", cell) for cell in stripped) if guarded else stripped
        return cells

    def find(self, *names: str) -> str | None:
        """The first of `names` that is a column, as the table spells it."""
        spelling = {column_key(column): column for column in self.columns}
        return next((spelling[key] for key in map(column_key, names) if key in spelling), None)

    def numbers(self, name: str) -> NDArray[np.float64]:
        """A column as numbers, with decimal points or commas. A missing value is NaN."""
        return to_numbers(self[name], lambda row: f"{self.source(row)}, column {name!r}")

    def files(self, name: str, kind: Kind = None) -> Files:
        """A column as paths, found as those of a label table are. A missing one has the size -1."""
        return locate(self[name], self.path.parent, kind, self.source)

    def source(self, row: int) -> str:
        """A row's location, for messages: `labels.csv, line 7`."""
        return f"{self.path}, line {self._lines[row]}"

    def _even(self, rows: NumberedRows, header: list[str]) -> Iterator[list[str]]:
        """Each row with one cell for each column. Its line is recorded on the way."""
        width, names = len(header), {name.lower() for name in header} - {""}
        for line, cells in rows:
            if len(cells) != width:
                if extra := "".join(cells[width:]).strip():
                    raise InputError(
                        f"{self.path}, line {line}: {shorten(extra)!r} stands beyond the header's "
                        f"{width} columns ({some(self.columns)}). Name its column, or put quotes "
                        "around cells that hold the separator."
                    )
                cells = cells[:width] + [""] * (width - len(cells))
            if cells[-1].lower() not in names or not self._repeats_header(line, cells):
                self._lines.append(line)
                yield cells

    def _repeats_header(self, line: int, cells: list[str]) -> bool:
        """Tables that were joined end to end do, each with its own byte-order mark."""
        if len(cells) == 1:
            return tidy(cells[0]) == self.columns[0]
        keys = [column_key(cell.replace('"', "")) for cell in cells]
        own = [column_key(name.replace('"', "")) for name in self.columns]
        if keys != own and sorted(keys) == sorted(own):
            raise InputError(
                f"{self.path}, line {line} repeats the header with its columns in another order. "
                "Give all parts of the table the same order."
            )
        return keys == own


def read_table(path: StrPath, expect: Iterable[str] = ()) -> Table:
    """Read a table with a header from delimited text or an `.xlsx` workbook.

    The separator, the encoding and the header's row are found from the content. `expect` lists
    names that the header is likely to hold, which tells it from a title of several cells.
    """
    path, expected = Path(path), {column_key(name) for name in expect}
    data = read_bytes(path, MAX_BYTES)
    if data.startswith(b"\xd0\xcf\x11\xe0"):
        raise InputError(f"{path} is an old or encrypted Excel file. Save it as .xlsx or CSV.")
    reader = workbook_rows if data.startswith(b"PK\x03\x04") else delimited_rows
    rows = reader(data, path, expected)
    sample = list(islice(rows, SAMPLE_ROWS))
    if not sample:
        raise InputError(f"{path} is empty. A table needs a header and rows.")
    header = find_header(sample, expected)
    line, cells = sample[header.row]
    if UNCOMPUTED in cells:
        raise _uncomputed(f"{path}, line {line}")
    if header.row:
        log.info("%s: the header is on line %d; what stands above it is not read.", path, line)
    return Table(path, cells[: header.width], chain(sample[header.row + 1 :], rows))


def write_csv(path: StrPath, columns: Sequence[str], rows: Iterable[Iterable[Any]]) -> None:
    """Write a UTF-8 CSV file, whole or not at all.

    Text that a spreadsheet would run as a formula gets a leading `'`, which `read_table` removes.
    """
    with (
        replacing(path) as temporary,
        open(temporary, "w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        csv.writer(file).writerows(map(_harmless, row) for row in chain([columns], rows))


def _uncomputed(where: str) -> InputError:
    return InputError(
        f"{where}: the formula has no stored value, as happens when a script writes a workbook. "
        "Open the workbook in a spreadsheet and save it, or write values in place of formulas."
    )


def _harmless(value: Any) -> str:
    text = "" if value is None else str(value)
    if re.match(f"'*(?:{_FORMULA})", text) and not re.fullmatch(r"-[\d.]+(e[+-]?\d+)?", text):
        return "'" + text
    return text
