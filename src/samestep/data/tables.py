"""Tables with a header, as people and spreadsheets save them."""

import csv
import logging
import re
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from samestep.atomic import replacing
from samestep.data.cells import to_numbers
from samestep.data.files import Files, Kind
from samestep.data.locating import locate
from samestep.data.messages import shorten, some
from samestep.data.strings import StrPath, folded, tidy
from samestep.data.text import MAX_BYTES, decode, numbered_lines, read_bytes
from samestep.data.workbooks import MAX_COLUMNS, NumberedRows, read_sheets
from samestep.errors import InputError

log = logging.getLogger(__name__)

MAX_CELLS = 100_000_000
MAX_LINE_CHARACTERS = 2**20
HEADER_WITHIN_ROWS = 30

_SAMPLE_ROWS = 200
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
        places = [i for i, column in enumerate(self.columns) if _key(column) == _key(name)]
        if not places:
            raise InputError(
                f"{self.path} has no column {name!r}. Its columns are: {some(self.columns, 30)}."
            )
        if len(places) > 1:
            raise InputError(f"{self.path} has {len(places)} columns {name!r}. Rename all but one.")
        cells: list[str] = []
        for chunk in self._chunks[places[0]]:
            stripped = map(str.strip, chunk.split("\0"))
            guarded = "'" in chunk or '="' in chunk
            cells += (_GUARD.sub(r"\1", cell) for cell in stripped) if guarded else stripped
        return cells

    def find(self, *names: str) -> str | None:
        """The first of `names` that is a column, as the table spells it."""
        spelling = {_key(column): column for column in self.columns}
        return next((spelling[_key(name)] for name in names if _key(name) in spelling), None)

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
        width = len(header)
        for line, cells in rows:
            if len(cells) != width:
                if extra := "".join(cells[width:]).strip():
                    raise InputError(
                        f"{self.path}, line {line}: {shorten(extra)!r} stands beyond the header's "
                        f"{width} columns ({some(self.columns)}). Name its column, or put quotes "
                        "around cells that hold the separator."
                    )
                cells = cells[:width] + [""] * (width - len(cells))
            # Tables that were joined end to end repeat their header.
            if cells != header:
                self._lines.append(line)
                yield cells


def read_table(path: StrPath, expect: Iterable[str] = ()) -> Table:
    """Read a table with a header from delimited text or an `.xlsx` workbook.

    The separator, the encoding and the header's row are found from the content. `expect` lists
    names that the header is likely to hold, which tells it from a title of several cells.
    """
    path, expected = Path(path), {_key(name) for name in expect}
    data = read_bytes(path, MAX_BYTES)
    if data.startswith(b"\xd0\xcf\x11\xe0"):
        raise InputError(f"{path} is an old or encrypted Excel file. Save it as .xlsx or CSV.")
    reader = _workbook_rows if data.startswith(b"PK\x03\x04") else _text_rows
    rows = reader(data, path, expected)
    sample = list(islice(rows, _SAMPLE_ROWS))
    if not sample:
        raise InputError(f"{path} is empty. A table needs a header and rows.")
    at = _find_header(sample, expected).row
    line, header = sample[at][0], _trimmed(sample[at][1])
    if at:
        log.info("%s: the header is on line %d; what stands above it is not read.", path, line)
    return Table(path, header, chain(sample[at + 1 :], rows))


def write_csv(path: StrPath, columns: Sequence[str], rows: Iterable[Iterable[Any]]) -> None:
    """Write a UTF-8 CSV file, whole or not at all.

    Text that a spreadsheet would run as a formula gets a leading `'`, which `read_table` removes.
    """
    with (
        replacing(path) as temporary,
        open(temporary, "w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        csv.writer(file).writerows(map(_harmless, row) for row in chain([columns], rows))


def _harmless(value: Any) -> str:
    text = "" if value is None else str(value)
    if re.match(f"'*(?:{_FORMULA})", text) and not re.fullmatch(r"-[\d.]+(e[+-]?\d+)?", text):
        return "'" + text
    return text


def _key(name: str) -> str:
    return re.sub(r"[ _\-#]", "", folded(name))


def _trimmed(cells: list[str]) -> list[str]:
    return cells[: max(i for i, cell in enumerate(cells) if cell.strip()) + 1]


class _Header(NamedTuple):
    """A header's place in a sample of rows, and the evidence for it, strongest first."""

    matches: int
    is_grid: bool
    agreement: float
    earliness: int
    width: int

    @property
    def row(self) -> int:
        return -self.earliness


def _find_header(sample: list[tuple[int, list[str]]], expected: set[str]) -> _Header:
    """The row with the most expected names, or else the first that is as wide as most rows."""
    rows = [cells for _, cells in sample]
    widths = [len(_trimmed(cells)) for cells in rows]
    usual = max(Counter(widths).items(), key=lambda item: (item[1], item[0]))[0]

    def matches(at: int) -> int:
        # A label such as "patient" may be an expected name, but it stands beside a file's name.
        is_data = any(re.search(r"\w\.\w{2,4}$", cell) for cell in rows[at])
        return 0 if is_data else len(expected.intersection(map(_key, rows[at])))

    def is_title(at: int) -> bool:
        # So may a title such as "Labels", but it stands alone. pandas writes the header ",path".
        alone = sum(1 for cell in rows[at] if cell.strip()) == 1 < usual
        return alone and not widths[at] == usual == 2

    candidates = range(min(len(rows), HEADER_WITHIN_ROWS))
    at = max(candidates, key=lambda at: (not is_title(at), matches(at), widths[at] >= usual))
    body = range(at + 1, len(rows)) or [at]
    agreement = sum(widths[row] <= widths[at] <= len(rows[row]) for row in body) / len(body)
    return _Header(matches(at), widths[at] > 1 and agreement >= 0.5, agreement, -at, widths[at])


def _text_rows(data: bytes, path: Path, expected: set[str]) -> NumberedRows:
    text = decode(data, path)
    if re.search(rf"(?m)^[^\n]{{{MAX_LINE_CHARACTERS}}}", text):
        raise InputError(
            f"{path} has a line of over {MAX_LINE_CHARACTERS:,} characters, the limit. "
            "Check that it is a table."
        )
    if not re.search(r"[^\s,;|]", text):
        return iter(())
    if declared := re.match(r'(?i)"?sep=([^\w\n"])"?[,;\t]*(?=\n)', text):
        return _split(text[declared.end() :], declared[1], path, strict=True)
    headers = {}
    for separator in ",\t;|":
        if sample := list(islice(_split(text, separator, path, strict=False), _SAMPLE_ROWS)):
            headers[separator] = _find_header(sample, expected)
    return _split(text, max(headers, key=headers.__getitem__, default=","), path, strict=True)


def _split(text: str, separator: str, path: Path, strict: bool) -> NumberedRows:
    lines = (line for _, line in numbered_lines(text, path))
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)
    line = 1
    try:
        for cells in reader:
            if len(cells) > MAX_COLUMNS:
                raise InputError(
                    f"{path}, line {line} has {len(cells):,} columns, more than the limit of "
                    f"{MAX_COLUMNS:,}."
                )
            if "".join(cells).strip():
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        if not strict:
            return  # A wrong separator may well fail. The right one is read again, strictly.
        raise InputError(
            f"{path}, line {line}: a quote is not closed, or a cell is too long ({error}). "
            'Put the whole cell in quotes, and write a quote inside it as "".'
        ) from error


def _workbook_rows(data: bytes, path: Path, expected: set[str]) -> NumberedRows:
    """The rows of the first sheet among those whose header has the most expected names."""
    sheets, matches = {}, {}
    for name, rows in read_sheets(data, path).items():
        if sample := list(islice(rows, _SAMPLE_ROWS)):
            sheets[name] = chain(sample, rows)
            header = _find_header(sample, expected)
            matches[name] = header.matches, header.is_grid
    if not sheets:
        return iter(())
    chosen = max(matches, key=matches.__getitem__)
    if others := [name for name in sheets if name != chosen]:
        log.warning("%s: reading the sheet %r, and not %s.", path, chosen, some(others))
    return sheets[chosen]
