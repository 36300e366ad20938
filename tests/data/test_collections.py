import os
import pickle
import shutil
import unicodedata
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from samestep import InputError
from samestep.data import Collection, Files, read_collection


def rows(collection):
    columns = [collection.files.names, collection.labels, collection.splits]
    return list(zip(*(column for column in columns if column is not None), strict=True))


def from_table(text, **options):
    Path("data/labels.csv").write_text(text, "utf-8")
    return read_collection("data/labels.csv", "audio", **options)


def made_up(labels, **columns):
    names = [f"{i}.wav" for i in range(len(labels))]
    return Collection(Files(".", names, [1] * len(names)), labels, **columns)


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["a.wav", "b.wav"], [(), ()]),
        (["clips/a.wav", "clips/b.wav"], [(), ()]),
        (["cat/day 1/a.wav", "dog/b.wav"], [("cat",), ("dog",)]),
        (["unzipped/cat/a.wav", "unzipped/dog/b.wav"], [("cat",), ("dog",)]),
        (["bus/a.wav", "train/b.wav"], [("bus",), ("train",)]),
        (["Train/a.wav", "valid/b.wav"], [("train",), ("val",)]),
        (["test/cat/a.wav", "train/dog/b.wav"], [("cat", "test"), ("dog", "train")]),
        (["train_video/x/a.wav", "val_video/y/b.wav"], [("x", "train"), ("y", "val")]),
        (["unzipped/train/x/a.wav", "unzipped/val/y/b.wav"], [("x", "train"), ("y", "val")]),
    ],
)
def test_folders_give_labels_and_splits(tree, names, expected):
    collection = read_collection(tree(*names, "__MACOSX/train/._a.wav"), "audio")
    assert [row[1:] for row in rows(collection)] == expected
    assert list(collection.files) == [Path("data", name) for name in names]


def test_nothing_is_read_beside_the_split_folders(tree):
    data = tree("train/x/a.wav", "train/y/b.wav", "extra/z/c.wav", "d.wav")
    assert read_collection(data).files.names == ["train/x/a.wav", "train/y/b.wav"]


def test_a_table_or_a_column_that_a_folder_does_not_use_is_pointed_out(tree, caplog):
    (tree("a.wav") / "people.csv").write_text("name,sex\nAnn,F")
    caplog.set_level("INFO")
    assert read_collection("data", "audio", label="sex").labels is None
    assert "not about these files: data/people.csv" in caplog.text
    assert "no column 'sex'" in caplog.text


def test_two_folders_for_one_split_are_refused(tree):
    with pytest.raises(InputError, match="two names for one split"):
        read_collection(tree("train/a.wav", "val/b.wav", "dev/c.wav"))


def test_select_edits_the_listing_before_it_is_labelled(tree):
    def folders(files):
        return Files(files.root, dict.fromkeys(name.rpartition("/")[0] for name in files.names))

    data = tree("run/a/1.jpg", "run/a/2.jpg", "sit/b/1.jpg")
    assert rows(read_collection(data, select=folders)) == [("run/a", "run"), ("sit/b", "sit")]


def test_a_table_from_windows_gives_the_same_data_as_folders(tree):
    data = tree("café/" + unicodedata.normalize("NFD", "é.wav"), "dog/b.wav", "dog/c d.wav")
    folders = read_collection(data)
    text = "Pets\r\nFile Name;Class\r\n.\\café\\é.wav; Café\r\n;\r\nDOG\\B.WAV;dog\r\n"
    (data / "t.csv").write_bytes(f"{text}{data.absolute()}/dog/c d.wav;DOG ".encode("cp1252"))
    table = read_collection(data / "t.csv")
    assert list(table.files) == list(folders.files)
    assert table.targets(folders.classes).tolist() == [0, 1, 1]
    assert table.fingerprint == folders.fingerprint


@pytest.mark.parametrize("cell", ["a.wav", "a", "C:\\Users\\me\\clips\\a.wav"])
def test_paths_that_lead_nowhere_are_looked_for_below_the_table(tree, cell):
    tree("clips/a.wav", "clips/b.wav")
    assert rows(from_table(f"path,label\n{cell},x")) == [("clips/a.wav", "x")]


def test_columns_can_be_named_and_identifiers_stay_as_typed(tree):
    tree("a.wav", "b.wav")
    text = "take;sex;age;Subject ID;label\na.wav;F;38,5;007;x\nb.wav;M;4;7;y\n"
    collection = from_table(text, label="Sex")
    assert rows(collection) == [("a.wav", "F"), ("b.wav", "M")]
    assert collection.groups == ["007", "7"]
    assert from_table(text, label="age").numbers().tolist() == [38.5, 4]


def test_a_column_that_is_the_label_is_not_also_the_group(tree):
    tree("a.wav")
    assert from_table("path,group\na.wav,patient", label="group").groups is None


def test_for_scans_a_column_called_group_is_the_diagnosis(tree):
    tree("a.nii")
    assert from_table("path,group\na.nii,AD").groups == ["AD"]
    scans = read_collection("data/labels.csv", "volume")
    assert (scans.labels, scans.groups) == (["AD"], None)


def test_a_folder_may_hold_a_table_for_each_split(tree):
    data = tree("clips/a.wav", "clips/b.wav")
    (data / "train.csv").write_text("wav_path,label\nclips/a.wav,x")
    (data / "test.tsv").write_text("Path\tLabel\nclips/b.wav\ty")
    assert rows(read_collection(data)) == [
        ("clips/b.wav", "y", "test"),
        ("clips/a.wav", "x", "train"),
    ]


def test_rows_that_cannot_be_used_are_reported_and_skipped(tree, caplog):
    tree("a.wav", "b.wav", "c.wav", "d.wav")
    lines = ["a.wav,1.0,Train", "b.wav,n/a,val", "gone.wav,1,val", "c.wav,2,", "d.wav,2,dev"]
    text = "\n".join(["path,label,split", *lines, lines[0]])
    assert rows(from_table(text)) == [("a.wav", "1", "train"), ("d.wav", "2", "val")]
    assert "does not exist: gone.wav (data/labels.csv, line 4)" in caplog.text
    assert "split is empty: c.wav" in caplog.text
    assert "listed already: a.wav" in caplog.text
    assert "want of a label: b.wav" in caplog.text
    assert from_table(text, keep_unlabelled=True).targets(["1", "2"]).tolist() == [0, -1, 1]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("path,label\n", "no rows"),
        ("x/a.wav,cat\ny/a.wav,dog\n", "has no header"),
        ("id,label\n1,cat\n", "which column names the files"),
        ("path,label\nb.wav,cat\n", "1 of 1 rows name a file that does not exist"),
        ("path,label\na.wav,cat\n", "line 2: 'a.wav' could be x/a.wav, y/a.wav"),
        ("path,label\nx/a.wav,cat\nx/a.wav,dog\n", "line 3 gives x/a.wav the label 'dog'"),
        ("path,label\nx/a.wav,\n", "Every label"),
        ("path,split\nx/a.wav,train\ny/a.wav,trian\n", "line 3: the split 'trian'"),
    ],
)
def test_a_table_that_cannot_be_used_is_refused_with_the_cause(tree, text, cause):
    tree("x/a.wav", "y/a.wav")
    with pytest.raises(InputError, match=cause):
        from_table(text)


def test_the_fingerprint_follows_labels_and_survives_a_move(tree):
    tree("a.wav")
    before = from_table(f"path,label\n{Path('data/a.wav').absolute()},x").fingerprint
    moved = Path(shutil.copytree("data", "moved")).absolute()
    assert from_table(f"path,label\n{moved}/a.wav,x").fingerprint == before
    assert from_table("path,label\na.wav,y").fingerprint != before


def test_reading_writes_nothing_into_the_data(tree):
    data = tree("x/a.wav", "y/b.wav")
    paths = [data, *data.rglob("*")]
    for path in paths:
        path.chmod(0o555)
        os.utime(path, (0, 0))
    try:
        assert len(read_collection(data, "audio").hold_out(0.5).split("val")) == 1
        assert [path.stat().st_mtime for path in [data, *data.rglob("*")]] == [0] * len(paths)
    finally:
        for path in paths:
            path.chmod(0o755)


def test_classes_sort_as_people_count_and_an_unknown_one_is_refused():
    collection = made_up(["10", "b", "9", "A", "b"])
    assert collection.classes == ["9", "10", "A", "b"]
    assert pickle.loads(pickle.dumps(collection)).labels == collection.labels
    with pytest.raises(InputError, match="not among the classes: 10"):
        collection.targets(["9", "a", "B"])


def test_a_hold_out_keeps_the_classes_in_proportion():
    collection = made_up(["a"] * 80 + ["b"] * 20 + ["rare"] * 2 + ["alone"])
    val = collection.hold_out(0.2, seed=1).split("val")
    assert Counter(val.labels) == {"a": 16, "b": 4, "rare": 1}
    assert collection.hold_out(0.2, seed=2).split("val").files.names != val.files.names
    backwards = collection.take(range(102, -1, -1)).hold_out(0.2, seed=1)
    assert set(backwards.split("val").files.names) == set(val.files.names)


def test_given_splits_and_folds_are_kept():
    given = made_up(["a"] * 3, splits=["train", "val", "train"], groups=["1", "1", "2"])
    assert given.hold_out().splits == ["train", "val", "train"]
    assert given.shared_groups() == ["1"]
    folded = made_up(["a"] * 4, folds=["10", "2", "2", ""], splits=["train"] * 3 + ["test"])
    assert folded.hold_out().splits == ["train", "val", "val", "test"]
    assert folded.fold(1, 2).splits == ["val", "train", "train", "test"]
    with pytest.raises(InputError, match="has 2 folds"):
        folded.fold(0, 5)


def test_folds_spread_each_class_evenly():
    collection = made_up(["a"] * 10 + ["b"] * 5)
    for index in range(5):
        assert Counter(collection.fold(index, 5).split("val").labels) == {"a": 2, "b": 1}
    with pytest.raises(InputError, match="15 files cannot fill 20 folds"):
        collection.fold(0, 20)


@given(
    st.lists(st.tuples(st.sampled_from("abc"), st.sampled_from("0123456789")), max_size=40),
    st.integers(0, 99),
    st.floats(0.01, 0.99),
)
def test_no_group_is_ever_divided_and_each_file_is_in_one_fold(pairs, seed, fraction):
    labels, groups = zip(*pairs, ("a", "0"), ("b", "1"), ("a", "2"), strict=True)
    collection = made_up(labels, groups=groups)
    held = collection.hold_out(fraction, seed)
    folds = [collection.fold(index, 3, seed) for index in range(3)]
    for divided in (held, *folds):
        assert not set(divided.split("train").groups) & set(divided.split("val").groups)
    names = [name for fold in folds for name in fold.split("val").files.names]
    assert sorted(names) == sorted(collection.files.names)
