"""Events and several labels, from tables as people save them."""

from pathlib import Path

import numpy as np
import pytest
import soundfile

import samestep
from samestep import InputError
from samestep.data import read_collection
from samestep.recipes.audio import Classify

EVENTS = [[[0.5, 1.0, 1], [2.0, 2.25, 0]], [[1.5, 3.0, 1]], []]
LABELS = ["bird; dog", "dog", ""]


@pytest.fixture(autouse=True)
def recordings():
    Path("data").mkdir()
    for seed, name in enumerate("abc"):
        soundfile.write(f"data/{name}.wav", np.random.default_rng(seed).normal(0, 0.1, 24000), 8000)


def task_of(text, data="data/table.csv", **settings):
    Path("data/table.csv").write_text(text, "utf-8")
    config = samestep.config("audio.classify", data=data, preset="demo", holdout=0, **settings)
    return Classify(Classify.resolve(config, None))


@pytest.mark.parametrize("data", ["data/table.csv", "data"])
@pytest.mark.parametrize(
    "text",
    [
        "path,start,end,label\na.wav,0.5,1,dog\nb.wav,1.5,3,dog\nc.wav\na.wav,2,2.25,bird\n",
        "Night 1\n\nFile;Onset;Offset;Class\na.wav;2;2,25;bird\na.wav;0,5;1;dog\n;;;\n"
        "b.wav;1,5;3,4;DOG\nc.wav;n/a;n/a;\n",
        "path,start,end,label\na.wav,0:00.5,0:01,dog\na.wav,0:00:02,0:02.25,bird\n"
        "b.wav,00:01.500,0:03,dog\nc.wav,,,\n",
        "Begin Time (s),End Time (s),Begin File,File Offset (s),Species\n0.5,1,a.wav,0.5,dog\n"
        "2,2.25,a.wav,2,bird\n4.5,6,b.wav,1.5,dog\n,,c.wav,,\n",
        "path,start_ms,end_ms,label\na.wav,500,1000,dog\na.wav,2000,2250,bird\n"
        "b.wav,1500,3000,dog\nc.wav,,,\n",
        "Selection\tView\tBegin Time (s)\tEnd Time (s)\tBegin File\tAnnotation\n"
        "1\tWaveform 1\t0.5\t1\ta.wav\tdog\n1\tSpectrogram 1\t0.5\t1\ta.wav\tdog\n"
        "2\tWaveform 1\t2\t2.25\ta.wav\tbird\n3\tWaveform 1\t1.5\t3\tb.wav\tdog\n\t\t\t\tc.wav\t\n",
    ],
)
def test_events_are_recognised_and_read_alike(text, data):
    task = task_of(text, data)
    assert task.config.events and list(map(str.lower, task.config.classes)) == ["bird", "dog"]
    assert task.config.evaluate.best in ("last", "max:event_f1")
    assert [own.tolist() for own in task.dataset("train").for_evaluation().events] == EVENTS


def test_events_without_labels_are_of_one_class_and_a_file_without_a_row_is_skipped(caplog):
    task = task_of("path,start,end\na.wav,0.5,1\nb.wav,1,2\n", "data")
    assert task.config.classes == ("event",) and "have no row: c.wav" in caplog.text


def test_times_in_the_source_of_cut_clips_are_no_events(caplog):
    text = "path,start,end,label\na.wav,0,3,dog\nb.wav,58.5,61.5,cat\nc.wav,100,110,dog\n"
    assert not task_of(text).config.events and "Each row stands for its whole" in caplog.text
    with pytest.raises(InputError, match=r"2 of 3 events begin after.*events=false"):
        task_of(text, events=True).dataset("train")


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("b.wav,2,1,dog", "line 4: an event needs"),
        ("b.wav,1,,dog", "line 4: an event needs"),
        ("b.wav,1,2,", "line 4: an event needs"),
        ("b.wav,,,dog", "line 4: an event needs"),
        ("b.wav,-1,2,dog", "line 4: an event needs"),
        ("b.wav,soon,2,dog", "line 4.*'soon' is not a number"),
        ("b.wav,0:01,0:02,dog", "line 2.*is not a time"),
    ],
)
def test_a_faulty_event_is_refused_by_its_line(rows, message):
    with pytest.raises(InputError, match=message):
        task_of(f"path,start,end,label\na.wav,0,1,dog\na.wav,2,3,cat\n{rows}\n")


def test_times_in_frames_are_refused():
    with pytest.raises(InputError, match="'start_frame' counts frames"):
        task_of("path,start_frame,end_frame,label\na.wav,0,10,dog\na.wav,20,30,cat\n")


def test_an_edited_time_changes_the_fingerprint():
    tasks = (task_of(f"path,start,end,label\na.wav,0,{end},dog\nb.wav\n") for end in (1, 1.1))
    assert len({task.dataset("train").fingerprint for task in tasks}) == 2


@pytest.mark.parametrize("data", ["data/table.csv", "data"])
@pytest.mark.parametrize(
    "text",
    [
        "path,label\na.wav,dog;bird\nb.wav,dog\nc.wav,\n",
        'path,labels\na.wav,"dog, bird,"\nb.wav,dog\nc.wav,n/a\n',
        "path,label\na.wav,dog | bird\nb.wav,dog\nc.wav\n",
        "path,label\na.wav,\"['dog', 'bird']\"\nb.wav,['dog']\nc.wav,[]\n",
        "path,label\na.wav,dog\nb.wav,dog\na.wav,bird\nc.wav,\na.wav,Dog\n",
        "path,dog,bird,place\na.wav,1,1.0,x1\nb.wav,1,0,x2\nc.wav,0,0,x3\n",
        "path,dog,bird\n,count,count\na.wav,1e0,１\nb.wav,1,0\nc.wav,0,n/a\nTotal,2,1\n",
        "path;bird;dog\na.wav;x;TRUE\nb.wav;;yes\nc.wav;no;False\n",
    ],
)
def test_several_labels_are_read_alike(text, data):
    task = task_of(text, data, multilabel=True)
    files = task.open_split("train")
    assert (task.config.classes, files.collection.labels) == (("bird", "dog"), LABELS)
    assert files.targets.tolist() == [[True, True], [False, True], [False, False]]


def test_a_name_keeps_its_comma_where_something_else_divides():
    for text in ('a.wav,"Speech, male;Dog"\n', 'a.wav,"Speech, male"\na.wav,Dog\n'):
        task = task_of(f"path,label\n{text}b.wav,Dog\n", multilabel=True)
        assert task.config.classes == ("Dog", "Speech, male")


def test_classes_chooses_columns_and_a_cell_that_is_no_mark_is_refused():
    text = "path,dog,bird,checked\na.wav,1,1,1\nb.wav,1,0,?\n"
    assert task_of(text, multilabel=True, classes="dog,bird").config.classes == ("bird", "dog")
    with pytest.raises(InputError, match=r"line 3: '\?' in the column 'checked'"):
        task_of(text, multilabel=True, classes="dog,checked")


def test_class_folders_beside_a_table_of_notes_are_single_labels():
    for name, label in zip("abc", ("dog", "dog", "bird"), strict=True):
        Path("data", label).mkdir(exist_ok=True)
        Path(f"data/{name}.wav").rename(f"data/{label}/{name}.wav")
    task = task_of("path,note\na.wav,loud\nb.wav,far\nc.wav,\n", "data", multilabel=True)
    assert task.open_split("train").collection.labels == ["bird", "dog", "dog"]


def test_settings_that_contradict_each_other_are_refused():
    with pytest.raises(InputError, match="regression learns one number"):
        samestep.config("audio.classify", regression=True, multilabel=True)
    with pytest.raises(InputError, match="marks no events"):
        task_of("path,label\na.wav,dog\nb.wav,cat\n", events=True)


def test_the_tables_of_several_splits_keep_each_files_rows():
    Path("data/train.csv").write_text("file,label,place\na.wav,dog,park\nb.wav,cat,\na.wav,owl,x\n")
    Path("data/val.csv").write_text("path,class,weather\nc.wav,dog,rain\n")
    rows = read_collection("data", "audio", keep_repeats=True).take([2, 0]).rows
    assert (rows.others, rows["place"], rows["weather"]) == (
        ["place", "weather"],
        ["", "park"],
        ["rain", ""],
    )
    assert [rows.table["label"][row] for row in rows.of(1) + rows.of(0)] == ["dog", "owl", "dog"]
    assert rows.table.source(rows.of(0)[0]).endswith("val.csv, line 2")


@pytest.mark.parametrize("name", ["data", "Owl, barn", "call/song", "notes.txt"])
@pytest.mark.parametrize(
    ("text", "asked"),
    [
        ('path,start,end,label\na.wav,0.5,1,"{}"\nb.wav\nc.wav\n', {}),
        ('path,"{}"\na.wav,1\nb.wav,0\nc.wav,0\n', {"multilabel": True}),
    ],
)
def test_a_single_class_is_not_taken_for_a_path_or_a_list(name, text, asked):
    config = task_of(text.format(name), **asked).config
    assert config.classes == (name,)
    assert Classify.Config.model_validate_json(config.model_dump_json()).classes == (name,)
