import json
import shutil
from collections import Counter
from pathlib import Path

import downloads
import openpyxl
import pytest
from downloads import ALL, delimited

import samestep
from samestep.data import read_table
from samestep.recipes import audio, video

TINY = {
    "audio": {"channels": 2, "width": 8, "batch_size": 4},
    "video": {"backbone": "tiny", "frames": 3, "image_size": 16, "clips": 1, "batch_size": 4},
}
QUICK = {"data": "data", "run": "run", "steps": 2, "workers": 0, "evaluate": {"every": None}}


def classifier(recipe, **settings):
    return {"audio": audio, "video": video}[recipe].Classify, TINY[recipe] | settings


def build(recipe, **settings):
    task, settings = classifier(recipe, **settings)
    return task(task.resolve(task.Config(**settings), None))


def reading(download, data="data", **settings):
    """Each file's label and split, without opening any."""
    task, settings = classifier(download.recipe, data=data, **download.settings | settings)
    config = task.Config(**settings)
    files = task.divide(task.list_files(config), config)
    rows = zip(files.files, files.labels, files.splits, strict=True)
    return {"/".join(path.parts[-2:]): (label, split) for path, label, split in rows}


def names(dataset):
    return {"/".join(Path(dataset.source(i)).parts[-2:]) for i in range(len(dataset))}


@pytest.mark.parametrize("name", [name for name in ALL if name != "fsd50k"])
def test_a_download_gives_its_classes_and_its_splits(name):
    download = ALL[name]
    task = build(download.recipe, data=download.write("data"), **download.settings)
    assert list(task.config.classes) == download.classes
    found = {split: task.dataset(split) for split in ("train", "val", "test")}
    assert {split: len(part) for split, part in found.items() if part} == download.sizes


@pytest.mark.slow
def test_fsd50k_is_pre_trained_on_in_its_splits_and_a_classifier_is_refused():
    data = ALL["fsd50k"].write("data")
    samestep.train("audio", **QUICK, **TINY["audio"], projector_width=8, views="level")
    account = Path("run/data-account.txt").read_text()
    assert "Data: 16 recordings: train 8, val 3, test 5." in account
    assert "ground_truth/dev.csv: path from 'fname', label from 'labels', split from" in account
    assert "Warning: Some files have several labels" in account
    assert "collection_dev.csv" in account and "vocabulary.csv" in account
    with pytest.raises(samestep.InputError, match="several labels, such as 'Dog,Animal'"):
        build("audio", data=data)


@pytest.mark.parametrize(
    ("name", "file", "expected"),
    [
        ("esc50", "audio/1-105-A-2.wav", ("rain", "val")),
        ("urbansound8k", "fold10/19-1-0-0.wav", ("dog_bark", "train")),
        ("speech_commands", "no/00000005_nohash_0.wav", ("no", "test")),
        ("fsd50k", "FSD50K.dev_audio/70.wav", ("Guitar,Music", "val")),
        ("common_voice", "clips/common_voice_en_14.mp3", ("male_masculine", "val")),
        ("kinetics400", "val/-va_A-b_002_000002_000012.mp4", ("abseiling", "val")),
        ("kinetics600", "train/-tr_A-b_004_000004_000014.mp4", ("abseiling", "train")),
        (
            "something_something",
            "20bn-something-something-v2/15.webm",
            ("Holding [something] next to [something]", "test"),
        ),
    ],
)
def test_a_file_gets_the_label_and_the_split_of_its_own_row(name, file, expected):
    ALL[name].write("data", content=False)
    assert reading(ALL[name])[file] == expected


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("esc50", "meta/esc50.csv"),
        ("urbansound8k", "metadata/UrbanSound8K.csv"),
        ("fsd50k", "FSD50K.ground_truth"),
        ("kinetics400", "annotations"),
        ("something_something", "labels"),
        *((name, "..") for name in ALL),
    ],
)
def test_a_download_is_the_same_from_its_tables_or_from_the_folder_around_it(name, data):
    root = ALL[name].write("unpacked/data", content=False)
    assert reading(ALL[name], (root / data).resolve()) == reading(ALL[name], root)


def as_text(separator=",", encoding="utf-8", edit=list):
    return lambda path, rows: path.write_bytes(delimited(edit(rows), separator).encode(encoding))


def as_workbook(path, rows):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    book.save(
        path.with_stem(path.stem + "_labels" * path.with_suffix(".xlsx").exists()).with_suffix(
            ".xlsx"
        )
    )


SAVED = {
    "semicolons": as_text(";"),
    "tabs": as_text("\t"),
    "byte-order mark": as_text(encoding="utf-8-sig"),
    "UTF-16": as_text("\t", "utf-16"),
    "workbook": as_workbook,
    "capitals": as_text(edit=lambda rows: [[str(cell).upper() for cell in rows[0]], *rows[1:]]),
    "empty rows": as_text(edit=lambda rows: [[], rows[0], [""] * len(rows[0]), *rows[1:], []]),
    "title": as_text(edit=lambda rows: [["Exported on Monday"], [], *rows]),
}


@pytest.mark.parametrize("way", SAVED)
@pytest.mark.parametrize("name", ALL)
def test_no_table_is_misread_however_it_was_saved(name, way):
    download = ALL[name]
    right = reading(download, download.write("published", content=False))
    found = reading(download, download.write("saved", SAVED[way], content=False))
    assert found == right
    assert Counter(split for _, split in found.values()) == download.sizes


def test_common_voices_speakers_are_not_divided_where_a_share_is_held_out():
    ALL["common_voice"].write("data", content=False)
    found = reading(ALL["common_voice"], "data/validated.tsv", holdout=0.5)
    sides = {(int(Path(name).stem.rpartition("_")[2]) // 2, s) for name, (_, s) in found.items()}
    assert Counter(split for _, split in sides) == {"train": 4, "val": 4}


def test_captions_are_not_taken_for_classes(caplog):
    caplog.set_level("INFO")
    ALL["something_something"].write("data", content=False)
    with pytest.raises(samestep.InputError, match=r"names or captions.* label=NAME"):
        build("video", data="data")
    assert "other columns are: template, placeholders" in caplog.text


@pytest.mark.slow
def test_a_run_begins_with_an_account_of_its_data_and_its_report_keeps_it(capsys):
    ALL["common_voice"].write("data")
    Path("data/clips/common_voice_en_0.mp3").write_bytes(b"ID3")
    samestep.train("audio.classify", **QUICK, **TINY["audio"], label="gender")
    said, report = capsys.readouterr().err, Path("run/report.html").read_text()
    for fact in (
        "Data: 16 recordings: train 8, val 4, test 4.",
        "Groups: 8: train 4, val 2, test 2.",
        "Classes: 2: female_feminine 8, male_masculine 8.",
        "label from ",
        "Skipped 8 of 24 files (2 of val, 2 of test, 4 of train) for want of a label",
        "Skipped 2 files that have no row in",
        "validated.tsv. To use one, name it",
        "1 of 8 files cannot be read",
    ):
        assert said.count(fact) >= 1 and fact in report
    assert said.index("Classes: 2") < said.index("step 1/2")
    assert "        4        2        2  male_masculine" in report


def start_like_the_first_release(name, **settings):
    """Which read a folder by its subfolders, and saved no split. Returns the training files."""
    ALL[name].write("data")
    result = samestep.train("audio.classify", **QUICK, **TINY["audio"], **settings, stop_after=1)
    trained = names(result.task.dataset("train"))
    Path("run/split.csv").unlink()
    config, record = Path("run/config.yaml"), json.loads(Path("run/run.json").read_text())
    config.write_text(config.read_text().replace("tables: false\n", ""))
    del record["requested"]["tables"]
    Path("run/run.json").write_text(json.dumps(record))
    return trained


@pytest.mark.slow
def test_a_run_that_began_without_the_lists_keeps_its_split(capsys):
    trained = start_like_the_first_release("speech_commands", tables=False)
    assert trained & set(Path("data/testing_list.txt").read_text().split())
    assert samestep.train("audio.classify", **QUICK, **TINY["audio"]).status == "finished"
    assert "keeps its own labels and split" in capsys.readouterr().err
    for data in ("data", shutil.copytree("data", "copy")):
        shutil.rmtree("run/predictions")
        samestep.evaluate("run", data=data)
        table = read_table(next(Path("run/predictions").rglob("*.csv")))
        scored = {"/".join(Path(path).parts[-2:]) for path in table["path"]}
        assert scored == set(ALL["speech_commands"].media) - trained

    Path("data", min(trained)).unlink()
    with pytest.raises(samestep.InputError, match="training files cannot be told from the others"):
        samestep.evaluate("run")


def table_of(recipe, header, rows, seconds=0.25):
    """Writes labels.csv, with a new file in front of each row."""
    suffix = {"audio": "wav", "video": "mp4"}[recipe]
    for number in range(len(rows)):
        path = Path(f"{number}.{suffix}")
        if recipe == "audio":
            downloads.write_sound(path, seconds)
        else:
            downloads.write_film(path, max(4, round(4 * seconds)))
    lines = [["path", *header], *([f"{i}.{suffix}", *row] for i, row in enumerate(rows))]
    Path("labels.csv").write_text(delimited(lines, ","))
    return "labels.csv"


@pytest.mark.parametrize(
    ("recipe", "labels", "cause"),
    [
        ("audio", [f"{20 + i % 11}.5" for i in range(33)], "11 different numbers"),
        ("video", [f"{20 + i},5" for i in range(12)], "12 different numbers"),
        ("audio", [*range(40, 62, 2), "89+"], "12 different numbers"),
        ("audio", ["owl", "wren", "owl;jay", "owl"], "several labels, such as 'owl;jay'"),
        ("video", ["run", "jump", "run, jump", "run"], "several labels, such as 'run, jump'"),
        ("audio", ["['owl']", "['owl', 'jay']", "['jay']", "['owl']"], "several labels"),
        ("audio", ["fold1", "fold2"] * 2, "would be the folds fold1, fold2"),
        ("audio", ["1", "2", "1,2", "1"], "several labels, such as '1,2'"),
    ],
)
def test_labels_that_are_not_classes_are_refused_unless_the_user_insists(recipe, labels, cause):
    data = table_of(recipe, ["label"], [[label] for label in labels])
    with pytest.raises(samestep.InputError, match=f"{cause}.* check_labels=false"):
        build(recipe, data=data)
    task = build(recipe, data=data, check_labels=False, holdout=0)
    assert len(task.config.classes) == len(set(labels))


@pytest.mark.parametrize(
    "labels", [list(range(12)) * 2, ["Chewing, mastication", "Burping, eructation"] * 3]
)
def test_numbered_classes_and_names_with_commas_are_classes(labels, caplog):
    task = build("audio", data=table_of("audio", ["label"], [[label] for label in labels]))
    assert len(task.config.classes) == len(set(labels)) and not caplog.text


def test_classes_of_one_file_are_no_names_where_the_held_out_labels_are_among_them():
    rows = [[f"speaker {i}", "train"] for i in range(12)]
    task = build("audio", data=table_of("audio", ["label", "split"], [*rows, ["speaker 3", "val"]]))
    assert len(task.config.classes) == 12
    with pytest.raises(samestep.InputError, match="names or captions"):
        build("audio", data=table_of("audio", ["label", "split"], [*rows, ["speaker 12", "val"]]))


@pytest.mark.parametrize("recipe", TINY)
@pytest.mark.parametrize("times", [("start", "end"), ("Begin Time (s)", "End Time (s)")])
def test_a_label_for_part_of_a_file_is_not_given_to_all_of_it(recipe, times):
    data = table_of(recipe, [*times, "label"], [[1, 1.5, "owl"], [0, 0.5, "jay"]] * 2, seconds=2)
    assert build(recipe, data=data).config.events
    assert not build(recipe, data=data, events=False).config.events
