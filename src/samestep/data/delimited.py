"""The rows of CSV and TSV text: its separator, and what its quotation marks mean."""

import csv
import logging
import re
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from samestep.data.headers import SAMPLE_ROWS, NumberedRows, find_header
from samestep.data.messages import some
from samestep.data.text import decode, lines_of
from samestep.data.workbooks import MAX_COLUMNS
from samestep.errors import InputError

log = logging.getLogger(__name__)

MAX_LINE_CHARACTERS = 2**20

_HOW_TO_QUOTE = 'Put the whole cell in quotes, and write a quote inside it as "".'
# Tab-separated text whose every quotation mark encloses a cell, or is doubled inside one.
_WELL_QUOTED = re.compile(r'(?:(?: *+=?"(?:[^"\t\n]++|"")*+"|[^"\t\n]*+)(?:[\t\n]|\Z))*+')
_SUFFIX = re.compile(r"\w\.[A-Za-z]\w{1,3}$")
_LINE_WITH_QUOTE = re.compile(r'(?m)^[^"\n]*+".*')


class _Dialect(NamedTuple):
    separator: str
    is_quoted: bool


def delimited_rows(data: bytes, path: Path, expected: set[str]) -> NumberedRows:
    """The filled rows, under the separator that gives the best header."""
    text = decode(data, path)
    if max(map(len, lines_of(text, path)), default=0) > MAX_LINE_CHARACTERS:
        raise InputError(
            f"{path} has a line of over {MAX_LINE_CHARACTERS:,} characters, the limit. "
            "Check that it is a table."
        )
    if not re.search(r"[^\s,;|]", text):
        return iter(())
    separators = ",\t;|"
    if declared := re.match(r'(?i)"?sep=([^\w\n"])"?[,;\t]*(?=\n)', text):
        text, separators = text[declared.end() :], declared[1]
    headers = {}
    for separator in separators:
        dialect = _Dialect(separator, separator != "\t" or not _is_unquoted(text, path, expected))
        if sample := list(islice(_split(text, dialect, path), SAMPLE_ROWS)):
            headers[dialect] = find_header(sample, expected), sample
    if not headers:
        return _split(text, _Dialect(separators[0], True), path, width=1)
    dialect = max(headers, key=lambda dialect: headers[dialect][0])
    header, sample = headers[dialect]
    return _split(text, dialect, path, width=len(sample[header.row][1]))


def _is_unquoted(text: str, path: Path, expected: set[str]) -> bool:
    """Whether the quotation marks of tab-separated text are part of its cells.

    Many programs join cells with tabs and quote nothing, while spreadsheets quote as in CSV. The
    marks are text if some of them cannot be quoting, and each line is a row all the same.
    """
    if '"' not in text or "\t" not in text or _WELL_QUOTED.fullmatch(text):
        return False
    sample = list(islice(_split(text, _Dialect("\t", False), path), SAMPLE_ROWS))
    line, names = sample[find_header(sample, expected).row]
    if len(names) == 1 or any(name.startswith('"') for name in names):
        return False
    start = sum(map(len, islice(lines_of(text, path), line)))

    def is_row(line: str) -> bool:
        # A row may lack its last, empty cells. A piece of a quoted cell lacks its other mark too.
        lacking = len(names) - line.count("\t") - 1
        return lacking == 0 or (lacking > 0 and line.count('"') % 2 == 0)

    return all(is_row(found[0]) for found in _LINE_WITH_QUOTE.finditer(text, start))


def _split(text: str, dialect: _Dialect, path: Path, width: int | None = None) -> NumberedRows:
    """Without the header's `width` this is a trial, which lets faulty quotes pass."""
    reader = csv.reader(
        lines_of(text, path),
        delimiter=dialect.separator,
        quoting=csv.QUOTE_MINIMAL if dialect.is_quoted else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=width is not None,
    )
    line, doubtful = 1, []
    try:
        for cells in reader:
            last = reader.line_num
            if len(cells) > MAX_COLUMNS:
                raise InputError(
                    f"{path}, line {line} has {len(cells):,} columns, more than the limit of "
                    f"{MAX_COLUMNS:,}."
                )
            if last > line and width:
                inner = _inner_rows(cells, dialect.separator)
                if _each_names_a_file(inner, width):
                    raise InputError(
                        f"{path}, line {line}: a quote that opens here closes on line {last}, "
                        f"and would join the rows between into one. {_HOW_TO_QUOTE}"
                    )
                if sum(len(row) == width for row in inner) > max(1, len(inner) / 2):
                    doubtful.append(f"{line} to {last}")
            if "".join(cells).strip():
                yield line, cells
            line = last + 1
    except csv.Error as error:
        if width is None:
            return  # A wrong separator may well fail. The right one is read again, strictly.
        raise InputError(
            f"{path}, line {line}: a quote is not closed, or a cell is too long ({error}). "
            f"{_HOW_TO_QUOTE}"
        ) from error
    if doubtful:
        log.warning(
            "%s: quotes join lines %s into one row, though these lines look like rows themselves. "
            "If they are, remove the stray quotes.",
            path,
            some(doubtful),
        )


def _inner_rows(cells: list[str], separator: str) -> list[list[str]]:
    """The rows that a row of several lines would be without its quotes."""
    return [line.split(separator) for line in separator.join(cells).split("\n") if line.strip()]


def _each_names_a_file(rows: list[list[str]], width: int) -> bool:
    """Whether these are rows beyond doubt: none too short, and a column of file names."""
    return (
        min(len(rows), width) > 1
        and sum(len(row) >= width for row in rows) > max(1, len(rows) / 2)
        and any(all(map(_SUFFIX.search, column)) for column in zip(*rows, strict=False))
    )
