"""Any table, written by other code in any of the usual ways, reads back cell for cell."""

import csv
import io
from itertools import groupby
from pathlib import Path

import openpyxl
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from samestep.data import read_table

many = settings(max_examples=150, suppress_health_check=[HealthCheck.function_scoped_fixture])

NAMES = ["label", "speaker", "note", "Länge (s)", "up votes"]
PIECES = [
    "dog",
    "café",
    "007",
    "1,5",
    "n/a",
    "label",
    " ",
    ",",
    ";",
    "|",
    '"',
    "o'c",
    "\\",
    "€",
    "#",
]
TITLES = [[], ["Recordings"], ["Label"], ["Exported, March; draft"], ["Study", "2024"]]


@st.composite
def tables(draw, pieces):
    """A header with `path` anywhere in it, and rows."""
    names = draw(st.permutations(["path", *NAMES[: draw(st.integers(1, len(NAMES)))]]))
    cell = st.lists(st.sampled_from(pieces), max_size=4).map(lambda parts: "".join(parts).strip())
    count = draw(st.integers(1, 6))
    return names, [
        [f"clips/{row}.wav" if name == "path" else draw(cell) for name in names]
        for row in range(count)
    ]


@st.composite
def surroundings(draw):
    """A function that gives a table's rows a title, and empty rows here and there."""
    title, gaps = draw(st.sampled_from(TITLES)), draw(st.lists(st.integers(0, 8), max_size=3))
    is_padded = draw(st.booleans())

    def surround(names, rows):
        lines = [title, names, *rows]
        for gap in gaps:
            lines.insert(gap, [])
        return [line + [""] * (len(names) - len(line)) * is_padded for line in lines]

    return surround


encodings = st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252"])
line_ends = st.sampled_from(["\n", "\r\n", "\r"])


def assert_reads_as(names, rows):
    table = read_table("table", ["path", "label"])
    assert table.columns == names
    assert [list(row) for row in zip(*(table[name] for name in names), strict=True)] == rows


@many
@given(
    tables([*PIECES, "\t", "\n"]),
    surroundings(),
    st.sampled_from(",;\t|"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    encodings,
    line_ends,
)
def test_quoted_text_reads_back(table, surround, separator, quoting, encoding, end):
    writer = csv.writer(text := io.StringIO(), delimiter=separator, quoting=quoting)
    writer.writerows(surround(*table))
    Path("table").write_bytes(text.getvalue().replace("\r\n", end).encode(encoding))
    assert_reads_as(*table)


@many
@given(tables([*PIECES, '"', '"']), surroundings(), encodings, line_ends)
def test_unquoted_tsv_reads_back(table, surround, encoding, end):
    names, rows = table
    # Without a mark that cannot be quoting, a spreadsheet could have written the same bytes.
    rows.append(["last.wav" if name == "path" else '5" tape' for name in names])
    Path("table").write_bytes(end.join(map("\t".join, surround(names, rows))).encode(encoding))
    assert_reads_as(names, rows)


@settings(many, max_examples=40)
@given(tables(["dog", "007", "\n"]), surroundings(), st.booleans())
def test_a_workbook_reads_back_also_with_equal_neighbours_merged(table, surround, has_cover):
    names, rows = table
    book, lines = openpyxl.Workbook(), surround(names, rows)
    sheet = book.active
    if has_cover:
        book.create_sheet("Cover", 0).append(["About", "this study"])
    for line in lines:
        sheet.append(line)
    for column in sheet.iter_cols(min_row=lines.index(names) + 2):
        for _, equal in groupby(column, lambda cell: cell.value):
            first, *rest = equal
            if rest:
                sheet.merge_cells(f"{first.coordinate}:{rest[-1].coordinate}")
    book.save("table")
    assert_reads_as(names, rows)
