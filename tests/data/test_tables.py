import csv
import math

import numpy as np
import openpyxl
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from samestep import InputError
from samestep.data import read_table, write_csv

PLAIN = "path,label,id,age\na.wav,café,007,38.5\nb c.wav,dog,010,4\n"
SEMICOLONS = PLAIN.replace(",", ";").replace("38.5", "38,5")
FORMS = {
    "plain": PLAIN,
    "tabs": PLAIN.replace(",", "\t"),
    "bars": PLAIN.replace(",", "|"),
    "semicolons and decimal commas": SEMICOLONS,
    "a quoted decimal comma": PLAIN.replace("38.5", '"38,5"'),
    "a declared separator": "sep=;\n" + SEMICOLONS,
    "windows line ends": PLAIN.replace("\n", "\r\n"),
    "other case and spaces": " Path , LABEL ,Id,Age \n a.wav , café ,007, 38.5\nb c.wav,dog,010,4",
    "empty rows": "\n\n" + PLAIN.replace("\n", "\n,,,\n\n"),
    "a title": "Recordings\n\n" + PLAIN,
    "a padded title that is a column's name": "Label,,,\n" + PLAIN,
    "a title with a comma": "Recordings, March\n" + SEMICOLONS,
    "trailing separators": PLAIN.replace("\n", ",,\n"),
    "an index column": ",path,label,id,age\n0,a.wav,café,007,38.5\n1,b c.wav,dog,010,4\n",
    "a repeated header": PLAIN.replace("b c", "path,label,id,age\nb c"),
    "excel's text formula": PLAIN.replace("007", '="007"'),
}


def table_of(text, encoding="utf-8", **options):
    with open("table.csv", "wb") as file:
        file.write(text.encode(encoding))
    return read_table("table.csv", **options)


def assert_is_the_plain_table(table):
    assert len(table) == 2
    assert table["path"] == ["a.wav", "b c.wav"]
    assert table["label"] == ["café", "dog"]
    assert table["id"] == ["007", "010"]
    assert table.numbers("age").tolist() == [38.5, 4]


@pytest.mark.parametrize("form", FORMS)
def test_a_table_is_the_same_however_it_was_saved(form):
    for encoding in ("utf-8", "utf-8-sig", "cp1252", "utf-16"):
        for expect in ((), ("path", "label")):
            assert_is_the_plain_table(table_of(FORMS[form], encoding, expect=expect))


def test_expected_names_tell_the_header_from_a_title_as_wide_as_the_table():
    table = table_of("Exported,March\npath,label\na.wav,x\n", expect=["path"])
    assert table.columns == ["path", "label"]
    assert table.source(0) == "table.csv, line 3"


def test_a_label_that_is_an_expected_name_does_not_make_its_row_the_header():
    table = table_of("nifti,status\na.nii,patient\nb.nii,control\n", expect=["patient"])
    assert table["status"] == ["patient", "control"]


def test_one_column_may_hold_commas():
    assert table_of("path\na, b.wav\nc.wav\nd.wav\n")["path"] == ["a, b.wav", "c.wav", "d.wav"]


def test_rows_know_their_lines_past_cells_of_several_lines():
    table = table_of('a,b\n\n1,"x\ny"\n2,z\n')
    assert [table.source(0), table.source(1)] == ["table.csv, line 3", "table.csv, line 5"]


def test_a_workbook_reads_as_its_author_sees_it(caplog):
    book = openpyxl.Workbook()
    book.active.append(["Notes on the study"])
    sheet = book.create_sheet("Labels")
    for row in (["Recordings"], [], ["Path", "Label", "ID", "Age"], ["a.wav", "café", 7, 38.5]):
        sheet.append(row)
    sheet.append(["b c.wav", "dog ", "010", 4.0])
    sheet["C4"].number_format = "000"
    book.save("table.xlsx")
    table = read_table("table.xlsx")
    assert_is_the_plain_table(table)
    assert table.source(0) == "table.xlsx, line 4"
    assert "reading the sheet 'Labels'" in caplog.text


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("\n,,\n", "is empty"),
        ("path,age\na,1\nb,38,5\nc,2\n", "line 3: '5' stands beyond the header's 2 columns"),
        ('path,age\na,1\n"b,2\nc,3\n', "line 3: a quote is not closed"),
        ("path,Age,age\na,1,2\n", "2 columns 'age'"),
        ("path,years\na,1\n", "no column 'age'. Its columns are: path, years"),
        ("path;age\na;1,234\nb;5\n", "line 2, column 'age': '1,234' may have a decimal comma"),
        ("path;age\na;1,5\nb;2.5\n", "line 3, column 'age': '2.5' mixes"),
        ("path;age\na;old\n", "'old' is not a number"),
        ("path;age\na;1e999\n", "too large"),
    ],
)
def test_what_is_ambiguous_is_refused_with_its_place(text, cause):
    with pytest.raises(InputError, match=cause):
        table_of(text).numbers("age")


def test_an_old_excel_file_is_refused_by_name(tmp_path):
    (tmp_path / "a.xls").write_bytes(b"\xd0\xcf\x11\xe0" + bytes(100))
    with pytest.raises(InputError, match=r"Save it as \.xlsx"):
        read_table("a.xls")


@pytest.mark.parametrize(
    ("cells", "numbers"),
    [
        (["1,234", "0,5"], [1.234, 0.5]),
        (["1,234", "2.5"], [1234, 2.5]),
        (["1.234,5", "1.234"], [1234.5, 1234]),
        (["1.234", "1e-3", "−2", "1 000"], [1.234, 0.001, -2, 1000]),
        (["n/a", "", "#N/A", "3"], [math.nan] * 3 + [3]),
    ],
)
def test_the_column_decides_what_a_comma_means(cells, numbers):
    table = table_of("id;x\n" + "".join(f"a;{cell}\n" for cell in cells))
    np.testing.assert_array_equal(table.numbers("x"), numbers)


def test_written_text_is_never_a_formula_and_numbers_stay_numbers():
    texts = ["=1+1", "+A1", "-A1", "@SUM(A1)", " =1", "\t=1"]
    write_csv("out/a.csv", ["=x"], [[cell] for cell in [*texts, -1.5, "-1", np.float32(0.25)]])
    with open("out/a.csv", newline="", encoding="utf-8") as file:
        cells = [cell for (cell,) in csv.reader(file)]
    assert cells == ["'=x", *(f"'{text}" for text in texts), "-1.5", "-1", "0.25"]


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.text("=+-@',;\"\n aé1").map(str.strip), min_size=1, max_size=5))
def test_what_is_written_reads_back_the_same(cells):
    write_csv("a.csv", ["id", "text"], enumerate(cells))
    assert read_table("a.csv", ["id", "text"])["text"] == cells


def test_a_failed_write_leaves_the_old_file(tmp_path):
    write_csv("a.csv", ["x"], [[1]])
    with pytest.raises(ZeroDivisionError):
        write_csv("a.csv", ["x"], ([1 / x] for x in (1, 0)))
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"x\r\n1\r\n"]


def test_a_column_of_paths_gives_one_file_for_each_row(tree):
    (tree("clips/a.mp4") / "t.csv").write_text("video\nCLIPS\\a.mp4\nclips/a.mp4\ngone.mp4\n")
    files = read_table("data/t.csv").files("video")
    assert files.names == ["clips/a.mp4", "clips/a.mp4", "gone.mp4"]
    assert files.sizes.tolist() == [12, 12, -1]
