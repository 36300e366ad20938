"""The cells of an Excel workbook, as the text that its author sees."""

import datetime
import io
import logging
import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, islice
from typing import Any

from samestep.data.headers import SAMPLE_ROWS, Merged, NumberedRows, find_header
from samestep.data.messages import some
from samestep.data.sheet_markup import Markup, Range, read_markup
from samestep.data.strings import StrPath
from samestep.errors import InputError, require

log = logging.getLogger(__name__)

MAX_UNPACKED_BYTES = 512 * 2**20
# Excel's own limits.
MAX_ROWS = 2**20
MAX_COLUMNS = 2**14

UNCOMPUTED = "=(a formula without a value)"  # Such a cell is refused once its column is read.


def workbook_rows(data: bytes, path: StrPath, expected: set[str]) -> NumberedRows:
    """The filled rows of the first visible sheet among those whose header fits best."""
    sheets, awaits_computing = _open(data, path)
    rows, fits, filled = {}, {}, []
    for sheet in sheets:
        if sheet.sheet_state == "hidden":
            filled.append(f"{sheet.title} (hidden)")
        elif sheet.sheet_state == "visible":
            rest = _rows(sheet, path, awaits_computing)
            if sample := list(islice(rest, SAMPLE_ROWS)):
                header = find_header(sample, expected)
                rows[sheet], fits[sheet] = chain(sample, rest), (header.matches, header.is_grid)
                filled.append(sheet.title)
    if not rows:
        return
    chosen = max(fits, key=fits.__getitem__)
    if others := [name for name in filled if name != chosen.title]:
        log.warning(
            "%s: reading the sheet %r, and not %s. To use another, save it as a file of its own.",
            path,
            chosen.title,
            some(others),
        )
    yield from rows[chosen]


def _open(data: bytes, path: StrPath) -> tuple[list[Any], bool]:
    """The sheets, and whether the workbook asks for its formulas to be computed on opening."""
    openpyxl = require("openpyxl", "all")
    with _reading(path):
        archive = zipfile.ZipFile(io.BytesIO(data))
        unpacked = sum(part.file_size for part in archive.infolist())
        if unpacked > MAX_UNPACKED_BYTES:
            raise InputError(
                f"{path} unpacks to {unpacked:,} bytes, more than the limit of "
                f"{MAX_UNPACKED_BYTES:,}. Save the sheet as CSV."
            )
        with warnings.catch_warnings():
            # It warns of styles and extensions that it would lose on saving.
            warnings.simplefilter("ignore")
            book = openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True)
        # openpyxl reports this flag as set also where it is absent.
        parts = (archive.read(name) for name in archive.namelist() if name == "xl/workbook.xml")
        return book.worksheets, any(re.search(rb'fullCalcOnLoad="(1|true)"', xml) for xml in parts)


@contextmanager
def _reading(path: StrPath) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # openpyxl lets the errors of zip, zlib and XML through.
        raise InputError(
            f"{path} is damaged or not an Excel workbook ({type(error).__name__}: {error}). "
            "Save it again as .xlsx or CSV."
        ) from error


def _rows(sheet: Any, path: StrPath, awaits_computing: bool) -> NumberedRows:
    with _reading(path):
        with sheet._get_source() as xml:
            markup = read_markup(xml, awaits_computing)
        hidden = []
        for number, cells in _unmerged(_stored_rows(sheet, markup), markup):
            if number in markup.hidden_rows:
                hidden.append(number)
            yield number, cells
    if hidden:
        log.warning(
            "%s: the sheet %r has rows that are hidden or filtered out (%s). They count like "
            "the others: delete those that should not.",
            path,
            sheet.title,
            some(hidden),
        )


def _stored_rows(sheet: Any, markup: Markup) -> NumberedRows:
    """Every row, also the empty ones. A formula gives the value last computed."""
    # Some programs record a wrong size, and openpyxl would stop there.
    sheet.reset_dimensions()
    for number, row in enumerate(sheet.iter_rows(), 1):
        if number > MAX_ROWS or len(row) > MAX_COLUMNS:
            raise ValueError("it has more rows or columns than Excel allows")
        cells = [_text(cell) for cell in row]
        for column in markup.uncomputed.get(number, ()):
            cells[column - 1] = UNCOMPUTED
        yield number, cells


def _unmerged(rows: NumberedRows, markup: Markup) -> NumberedRows:
    """The rows with text of their own. Each cell of a merged range has the range's text."""
    ranges: list[tuple[Range, str]] = []
    for number, cells in rows:
        for block in markup.merged.get(number, ()):
            ranges.append((block, cells[block.left - 1] if block.left <= len(cells) else ""))
        if not "".join(cells).strip():
            continue
        ranges = [(block, text) for block, text in ranges if block.bottom >= number and text]
        if sum(block.right - block.left + 1 for block, _ in ranges) > MAX_COLUMNS:
            raise ValueError("its merged ranges overlap, or have more columns than Excel allows")
        # A title is merged across the table only to be centred.
        is_title = len(ranges) == 1 == sum(1 for cell in cells if cell.strip())
        for block, text in () if is_title and ranges[0][0].top == number else ranges:
            cells += [""] * (block.right - len(cells))
            cells[block.left - 1 : block.right] = [Merged(text)] * (block.right - block.left + 1)
        if "".join(cells).strip():
            yield number, cells


def _text(cell: Any) -> str:
    value = cell.value
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int) or (isinstance(value, float) and value.is_integer()):
        # The identifier 007 is often the number 7 in the format 000.
        padded = re.fullmatch("0+", cell.number_format or "")
        return str(int(value)).zfill(len(padded[0]) if padded else 0)
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    return str(value).replace("\0", "").replace("_x000D_", "")  # Excel's carriage return.
