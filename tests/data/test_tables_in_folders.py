"""A table or split list inside the data is used, or named as unused."""

import os
from pathlib import Path

import pytest

from samestep import InputError
from samestep.data import read_collection

PETS = ["cat/a.wav", "cat/b.wav", "dog/c.wav", "dog/d.wav"]


@pytest.fixture
def read(tree, caplog):
    """read(media, {name: text}) gives each file's cells, as "label split group"."""
    caplog.set_level("INFO")

    def read(media, texts, data="data", **options):
        tree(*media)
        for name, text in texts.items():
            tree(name, content=text.encode())
        found = read_collection(data, "audio", **options)
        columns = [column for column in (found.labels, found.splits, found.groups) if column]
        rows = zip(found.files, *columns, strict=True)
        return {path.stem: " ".join(cells) for path, *cells in rows}

    return read


def test_a_table_labels_a_flat_folder_and_files_without_a_row_are_named(read, caplog):
    media, texts = ["a.wav", "b.wav", "c.wav"], {"notes/who.csv": "take,class\nb,y\na,x\n"}
    assert read(media, texts) == {"a": "x", "b": "y"}
    assert "1 of 3 files have no row in data/notes/who.csv: c.wav" in caplog.text
    assert read(media, texts, keep_unlabelled=True) == {"a": "x", "b": "y", "c": ""}
    assert read(media, texts, tables=False) == dict.fromkeys("abc", "")


def test_class_folders_keep_their_labels_unless_a_column_is_named(read, caplog):
    texts = {"about.csv": "file,label,speaker\na,loud,ann\nb,soft,bob\nc,loud,ann\nd,soft,eve\n"}
    assert read(PETS, texts) == {"a": "cat ann", "b": "cat bob", "c": "dog ann", "d": "dog eve"}
    assert "labels in data/about.csv are not used" in caplog.text and "label=label" in caplog.text
    assert read(PETS, texts, label="label")["d"] == "soft eve"
    with pytest.raises(InputError, match=r"no column 'pitch'\. Its columns are: file, label"):
        read(PETS, texts, label="pitch")


def test_a_table_that_only_numbers_the_class_folders_is_no_cause_for_a_warning(read, caplog):
    assert read(PETS, {"ids.csv": "path,target\na,0\nb,0\nc,1\n"})["c"] == "dog"
    assert "WARNING" not in caplog.text


def test_a_table_of_numbered_classes_does_not_label_numbered_files(read):
    media, rows = [f"{number}.wav" for number in range(5)], "id,label\n0,cat\n1,dog\n"
    assert set(read(media, {"classes.csv": rows}).values()) == {""}
    assert read(media, {"rows.csv": rows + "4.0,cat"}) == {"0": "cat", "1": "dog", "4": "cat"}


def test_folders_that_look_like_folds_are_pointed_out(read, caplog):
    read(["fold1/a.wav", "fold2/b.wav"], {})
    assert "fold1, fold2 look like parts of the data" in caplog.text


def test_with_a_training_list_the_files_in_no_list_are_named_and_left_out(read, caplog):
    texts = {"splits/train.txt": "cat\\a.wav\r\ndog/c\r\n", "splits/val.json": '["dog/d.wav"]'}
    assert read(PETS, texts) == {"a": "cat train", "c": "dog train", "d": "dog val"}
    assert "Skipped 1 of 4 files that are in no list: cat/b.wav" in caplog.text


def test_a_class_folder_does_not_bring_a_file_into_training_that_its_table_leaves_out(read):
    texts = {"all.csv": "path,label,split\na,cat,train\nc,dog,train\nd,dog,test"}
    assert read(PETS, texts) == {"a": "cat train", "c": "dog train", "d": "dog test"}


def test_lists_and_a_label_table_work_together(read):
    texts = {"labels.csv": "path,label\na,x\nb,y\n", "test_files.txt": "b.wav"}
    assert read(["a.wav", "b.wav"], texts) == {"a": "x train", "b": "y test"}


def test_a_list_takes_files_out_of_a_training_folder(read):
    media = [f"train/{name}" for name in PETS] + ["test/cat/e.wav"]
    found = read(media, {"train/validation_list.txt": "dog/d.wav"})
    assert (found["c"], found["d"], found["e"]) == ("dog train", "dog val", "cat test")


def test_each_split_folder_may_hold_its_own_table_with_the_same_names(tree):
    tree("train/1.wav", "test/1.wav")
    tree("train/metadata.csv", content=b"file_name,label\n1,x")
    tree("test/metadata.jsonl", content=b'{"file_name": "1", "label": "y"}')
    found = read_collection("data", "audio")
    assert (found.files.names, found.labels) == (["test/1.wav", "train/1.wav"], ["y", "x"])


@pytest.mark.parametrize(
    ("texts", "said"),
    [
        ({"a.csv": "path,label\na,x", "b.csv": "path,label\na,y"}, "b.csv. To use one, name it"),
        ({"f1_test.txt": "a.wav", "f2_test.txt": "b.wav"}, "f2_test.txt. To use split lists"),
        ({"test_1.txt": "a.wav"}, "test_1.txt has no header"),
        ({"test.txt": "a.wav 0\nb.wav 1"}, "test.txt. To use such a list"),
        ({"test.txt": "a.wav\nb.wav"}, "leave nothing to train on"),
        ({"e.csv": "path,label\na,x\na,y"}, "data/e.csv is not used. data/e.csv, line 3 gives"),
        ({"l.csv": "path,label\na,x\0\0\1"}, "l.csv holds binary data"),
        ({"old.xls": ""}, "old.xls is empty"),
        ({f"{i:02}.csv": "x,y\n1,2" for i in range(40)}, "Not used: data/32.csv"),
    ],
)
def test_what_cannot_be_used_without_guessing_is_named(read, caplog, texts, said):
    assert read(["a.wav", "b.wav"], texts) == {"a": "", "b": ""}
    assert said in caplog.text


@pytest.mark.parametrize(
    ("texts", "cause"),
    [
        ({"val.txt": "a.wav", "test.txt": "a.wav"}, "gives cat/a.wav the split 'val'"),
        ({"val.txt": "a.wav", "test.json": '["b.wav"'}, "test.json, line 1.*not valid JSON"),
        ({"who.csv": "file,speaker\na,ann\nb,\n"}, "'speaker' is blank.* tables=false"),
    ],
)
def test_lists_that_could_let_a_test_file_into_training_are_refused(read, texts, cause):
    with pytest.raises(InputError, match=cause):
        read(PETS, texts)


def test_the_tables_of_a_run_inside_the_data_are_not_the_datas(read):
    texts = {"runs/x/run.json": "{}", "runs/x/predictions/val.csv": "path,label\ncat/a.wav,dog"}
    assert read(PETS, texts)["a"] == "cat"


def test_files_beside_the_split_folders_are_counted_and_named(read, caplog):
    read(["train/x/a.wav", "train/y/b.wav", "unseen/z/c.wav", "d.wav"], {})
    assert "Skipped 2 files beside train in data: d.wav, unseen/z/c.wav" in caplog.text


def test_a_named_table_points_out_the_files_and_the_splits_that_it_leaves_out(read, caplog):
    texts = {"train.csv": "path,label\na.wav,x", "test.csv": "path\nb.wav"}
    assert read(["a.wav", "b.wav"], texts, "data/train.csv") == {"a": "x"}
    assert "Skipped 1 files that have no row in data/train.csv: b.wav" in caplog.text
    assert "Not used: test.csv. To use them too, give data=data." in caplog.text
    assert read([], {}, label="label") == {"a": "x train"}
    assert "(all of test) for want of a label: b.wav" in caplog.text


def test_files_are_looked_for_beside_a_tables_folder_only_if_that_is_named_for_tables(read):
    texts = dict.fromkeys(["meta/t.csv", "project/t.csv"], "path,label\na.wav,x")
    assert read(["other/a.wav"], texts, "data/meta/t.csv") == {"a": "x"}
    with pytest.raises(InputError, match="a folder that holds both the table and the files"):
        read([], {}, "data/project/t.csv")


def test_a_blank_among_groups_is_refused_and_no_group_can_be_said(read):
    rows = "path,label,speaker\na,x,ann\nb,x,{}\nc,y,bob\nd,y,{}\n"
    with pytest.raises(InputError, match=r"line 3: the column 'speaker' is blank, in 2 of 4"):
        read(PETS, {"t.csv": rows.format("", "")}, "data/t.csv")
    assert read(PETS, {"t.csv": rows.format("ann", "n/a")}, "data/t.csv")["d"] == "y "
    assert read(PETS, {"t.csv": "path,label,speaker\na,x,\nc,y,\n"}, "data/t.csv")["a"] == "x "


def test_a_class_folder_that_is_not_utf8_gets_a_label_that_can_be_written(read):
    try:
        Path("data", os.fsdecode(b"caf\xe9")).mkdir(parents=True)
    except (OSError, UnicodeError):
        pytest.skip("this file system takes only Unicode names")
    assert read([os.fsdecode(b"caf\xe9/a.wav"), "dog/b.wav"], {}) == {"a": "café", "b": "dog"}
