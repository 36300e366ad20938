"""A workbook gives what its author sees, or says why it cannot."""

import io
import zipfile

import openpyxl
import pytest

from samestep import InputError
from samestep.data import read_collection, read_table

EXPECTED = [(), ("path", "subject")]


def book_of(rows, *merged):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    for block in merged:
        book.active.merge_cells(block)
    return book


def saved(book, *replacements):
    """The book's file, with texts in its XML replaced by what another program would write."""
    book.save(plain := io.BytesIO())
    unused = dict(replacements)
    with zipfile.ZipFile(plain) as source, zipfile.ZipFile("t.xlsx", "w") as target:
        for name in source.namelist():
            xml = source.read(name).decode().replace(" />", "/>").replace("<v></v>", "<v/>")
            for old in [old for old in unused if old in xml]:
                xml = xml.replace(old, unused.pop(old))
            target.writestr(name, xml)
    assert not unused
    return "t.xlsx"


def test_people_whose_cells_are_merged_are_never_divided(tree):
    root = tree(*(f"{i}.wav" for i in range(30)))
    rows = [[f"{i}.wav", "ab"[i // 15], f"S{i // 3}"] for i in range(30)]
    people = [f"C{top}:C{top + 2}" for top in range(2, 32, 3)]
    book = book_of([["path", "label", "subject"], *rows], "B2:B16", "B17:B31", *people)
    book.save(root / "t.xlsx")
    held = read_collection(root / "t.xlsx", "audio").hold_out(0.2)
    people = [
        {int(name[:-4]) // 3 for name in held.split(split).files.names}
        for split in ("train", "val")
    ]
    assert len(held) == 30
    assert people[1]
    assert not people[0] & people[1]


ROWS = [["a.wav", "S1", 30], ["b.wav", "S2", 40]]
NAMES = ["path", "subject", "age"]
SPREAD = [[path, None, *rest] for path, *rest in [NAMES, *ROWS]]
MERGED_FORMS = {
    "a centred title": ([["Subject"], NAMES, *ROWS], "A1:C1"),
    "a tall title": ([["Study"], [], NAMES, *ROWS], "A1:C2"),
    "a tall header": ([NAMES, [], *ROWS], "A1:A2", "B1:B2", "C1:C2"),
    "a heading": ([["path", "Person"], [None, "subject", "age"], *ROWS], "A1:A2", "B1:C1"),
    "headings alone": ([["Audio", "Person"], NAMES, *ROWS], "B1:C1"),
    "a tall row": ([NAMES, ROWS[0], [], ROWS[1]], "A2:A3", "B2:B3", "C2:C3"),
    "a wide column": (SPREAD, "A1:B1", "A2:B2", "A3:B3"),
    "a wide name": (SPREAD, "A1:B1"),
    "an empty range": ([NAMES, *ROWS], "D1:F9"),
}


@pytest.mark.parametrize("expect", EXPECTED)
@pytest.mark.parametrize("form", MERGED_FORMS)
def test_merging_for_looks_changes_nothing(form, expect):
    table = read_table(saved(book_of(*MERGED_FORMS[form])), expect)
    assert [table[name] for name in NAMES] == [["a.wav", "b.wav"], ["S1", "S2"], ["30", "40"]]


def test_a_name_merged_over_two_different_columns_is_refused():
    table = read_table(saved(book_of([["path", "label"], ["a.wav", "dog", "cat"]], "B1:C1")))
    with pytest.raises(InputError, match="2 columns 'label'"):
        table["label"]


def test_a_range_as_large_as_a_sheet_is_refused_without_being_filled():
    path = saved(book_of([NAMES, *ROWS], "C2:C3"), ('ref="C2:C3"', 'ref="C2:XFD1048576"'))
    with pytest.raises(InputError, match=r"line 2: .* beyond the header"):
        read_table(path, NAMES)


FORMULAS = [["path", "subject"], ["a.wav", "S1"], ["b.wav", "=B2"], ["c.wav", "=B3"]]
COMPUTED = (' fullCalcOnLoad="1"', "")


def storing(first, second):
    return ("B2</f><v/>", f"B2</f><v>{first}</v>"), ("B3</f><v/>", f"B3</f><v>{second}</v>")


@pytest.mark.parametrize("edits", [(), storing(0, 0)], ids=["openpyxl", "xlsxwriter"])
def test_a_formula_that_was_never_computed_refuses_its_column_alone(edits):
    table = read_table(saved(book_of(FORMULAS), *edits))
    assert table["path"] == ["a.wav", "b.wav", "c.wav"]
    with pytest.raises(InputError, match="line 3, column 'subject': the formula has no stored"):
        table["subject"]


def test_a_name_that_was_never_computed_is_refused():
    with pytest.raises(InputError, match="line 1: the formula has no stored value"):
        read_table(saved(book_of([["path", '="subject"'], ["a.wav", "S1"]])))


@pytest.mark.parametrize(
    ("edits", "cells"),
    [
        ((*storing(0, 0), COMPUTED), ["0", "0"]),
        (storing(0, 5), ["0", "5"]),
        ((*storing("", 1), ('r="B3"', 'r="B3" t="str"'), COMPUTED), ["", "1"]),
    ],
)
def test_a_computed_formula_gives_its_value_even_zero_or_nothing(edits, cells):
    assert read_table(saved(book_of(FORMULAS), *edits))["subject"] == ["S1", *cells]


def test_hidden_rows_and_sheets_are_named(caplog):
    book = book_of([NAMES, *ROWS])
    book.active.row_dimensions[3].hidden = True
    book.create_sheet("Old").sheet_state = "hidden"
    assert read_table(saved(book))["path"] == ["a.wav", "b.wav"]
    assert "hidden or filtered out (3)" in caplog.text
    assert "and not Old (hidden)" in caplog.text


def test_a_carriage_return_that_was_pasted_with_a_label_is_no_part_of_it():
    assert read_table(saved(book_of([["label"], ["dog_x000D_"]])))["label"] == ["dog"]
