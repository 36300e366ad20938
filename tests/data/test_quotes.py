"""Quotation marks, repeated headers and error cells never lose or change rows in silence."""

import csv
from pathlib import Path

import pytest

from samestep import InputError
from samestep.data import is_missing, read_table

HEADER = ["client_id", "path", "sentence", "up_votes", "age"]


def rows_with(sentences):
    return [[f"c{i}", f"{i}.mp3", text, "2", ""] for i, text in enumerate(sentences)]


def joined(rows, separator):
    Path("t").write_text("".join(separator.join(row) + "\n" for row in rows))
    return read_table("t")


SENTENCES = [
    ['"It was late.', "We ate.", 'We went home."'],
    ['"Never closed', "Two, with a comma.", "Three."],
    ['"Hello," he said.', '"Whole."', "Three."],
    ['She said "no".', '"Whole."', '""'],
    ['"', '"', '"'],
    ["Plain."] * 300 + ['"Past the first rows', 'and closed."'],
]


@pytest.mark.parametrize("sentences", SENTENCES)
def test_the_marks_of_an_unquoted_tsv_are_text(sentences, caplog):
    assert joined([HEADER, *rows_with(sentences)], "\t")["sentence"] == sentences
    assert not caplog.text


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize("sentences", [*SENTENCES, ["a\tb", 'two\n"lines"', "a\tb\tc\nd"]])
def test_the_marks_of_a_quoted_tsv_are_quoting(sentences, quoting, caplog):
    with open("t", "w", newline="") as file:
        csv.writer(file, "excel-tab", quoting=quoting).writerows([HEADER, *rows_with(sentences)])
    assert read_table("t")["sentence"] == sentences
    assert not caplog.text


def test_an_unquoted_tsv_may_have_a_title_and_lack_its_last_tabs():
    rows = [row[:-1] for row in rows_with(['"Hello," he said.', "Two."])]
    table = joined([['The 5" tapes'], HEADER, *rows], "\t")
    assert table["sentence"] == ['"Hello," he said.', "Two."]


def test_a_tsv_that_is_both_quoted_and_not_is_refused():
    with pytest.raises(InputError, match="line 4: a quote is not closed"):
        joined([HEADER, *rows_with(['"two\nlines"', '"Hello," he said.'])], "\t")


@pytest.mark.parametrize("separator", ",;|")
@pytest.mark.parametrize("sentences", [['"Late', "a, b; c|d", 'home"'], ['"', "ditto", '"']])
def test_stray_quotes_that_would_join_rows_of_files_are_refused(separator, sentences):
    with pytest.raises(InputError, match="line 3: a quote that opens here closes on line 5"):
        joined([HEADER, *rows_with(["First", *sentences, "Last"])], separator)


def test_lines_that_may_be_rows_or_one_cell_are_read_as_csv_and_named(caplog):
    table = joined([["id", "text"], ["1", '"Late'], ["2", 'home"'], ["3", '"two\nlines"']], ",")
    assert table["text"] == ["Late\n2,home", "two\nlines"]
    assert "quotes join lines 2 to 3 into one row" in caplog.text


def test_tables_joined_end_to_end_keep_only_their_rows():
    parts = ['"path","label"\na,x\n', '"path","label"\nb,y\n', "Path,Label\nc,label\n"]
    Path("t").write_bytes(b"".join(part.encode("utf-8-sig") for part in parts))
    assert read_table("t")["label"] == ["x", "y", "label"]


def test_joined_tables_whose_columns_differ_in_order_are_refused():
    Path("t").write_text("path,label,speaker\na,x,1\npath,speaker,label\nb,2,y\n")
    with pytest.raises(InputError, match="line 3 repeats the header with its columns in another"):
        read_table("t")


def test_a_spreadsheets_errors_are_missing_values_in_any_language():
    errors = ["#NUM!", "#NULL!", "#SPILL!", "#div/0!", "#NV", "#WERT!", "#¿NOMBRE?", "Err:502"]
    assert [cell for cell in errors if not is_missing(cell)] == []
    assert [cell for cell in ["#1", "#yes!", "C#", "Error", "None"] if is_missing(cell)] == []
