"""The cells of an Excel workbook, as the text that its author sees."""

import datetime
import io
import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from samestep.data.strings import StrPath
from samestep.errors import InputError, require

MAX_UNPACKED_BYTES = 512 * 2**20
# Excel's own limits.
MAX_ROWS = 2**20
MAX_COLUMNS = 2**14

NumberedRows = Iterator[tuple[int, list[str]]]


def read_sheets(data: bytes, path: StrPath) -> dict[str, NumberedRows]:
    """The filled rows of each visible sheet. A formula gives the value last computed."""
    openpyxl = require("openpyxl", "all")
    with _reading(path):
        unpacked = sum(part.file_size for part in zipfile.ZipFile(io.BytesIO(data)).infolist())
        if unpacked > MAX_UNPACKED_BYTES:
            raise InputError(
                f"{path} unpacks to {unpacked:,} bytes, more than the limit of "
                f"{MAX_UNPACKED_BYTES:,}. Save the sheet as CSV."
            )
        with warnings.catch_warnings():
            # It warns of styles and extensions that it would lose on saving.
            warnings.simplefilter("ignore")
            book = openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True)
        return {s.title: _rows(s, path) for s in book.worksheets if s.sheet_state == "visible"}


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


def _rows(sheet: Any, path: StrPath) -> NumberedRows:
    with _reading(path):
        # Some programs record a wrong size, and openpyxl would stop there.
        sheet.reset_dimensions()
        for number, row in enumerate(sheet.iter_rows(), 1):
            if number > MAX_ROWS or len(row) > MAX_COLUMNS:
                raise ValueError("it has more rows or columns than Excel allows")
            cells = [_text(cell) for cell in row]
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
    return str(value).replace("\0", "")
