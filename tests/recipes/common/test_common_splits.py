import csv
import logging
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile

import samestep
from samestep.recipes.common.splits.division import Division
from samestep.recipes.hand.demo import write_hands
from samestep.recipes.video import demo as video_demo

QUICK = {"data": "data", "run": "run", "steps": 2, "workers": 0, "evaluate": {"every": None}}
AUDIO = QUICK | {"preset": "small", "channels": 4, "width": 16, "batch_size": 4}
VIDEO = QUICK | {"preset": "small", "frames": 4, "image_size": 16, "clips": 1, "batch_size": 4}


def record(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        noise = np.random.default_rng(list(name.encode())).normal(0, 0.1, 2000)
        soundfile.write(name, noise, 16_000)


@pytest.fixture
def recordings():
    record(*(f"data/{label}/{number}.wav" for label in "ab" for number in range(10)))


@pytest.fixture
def warnings():
    said = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: said.append(record.getMessage())
    logging.getLogger("samestep.recipes").addHandler(handler)
    yield said
    logging.getLogger("samestep.recipes").removeHandler(handler)


def short(path):
    return "/".join(Path(path).parts[-2:])


def saved(split):
    with open("run/split.csv", newline="") as file:
        return {short(row["path"]) for row in csv.DictReader(file) if row["split"] == split}


def scored(**settings):
    """The files in the predictions that `evaluate` writes."""
    shutil.rmtree("run/predictions")
    samestep.evaluate("run", **settings)
    (out,) = (path for path in Path("run/predictions").rglob("*") if path.is_file())
    if out.suffix == ".npz":
        return set(map(short, np.load(out)["paths"]))
    with out.open(newline="") as file:
        return {short(row["path"]) for row in csv.DictReader(file)}


@pytest.mark.slow
def test_a_classifier_scores_its_held_out_and_new_files_however_the_folder_changes(
    recordings, warnings
):
    samestep.train("audio.classify", **AUDIO)
    held, trained = saved("val"), sorted(saved("train"))
    assert (len(held), len(trained)) == (4, 16)
    assert scored() == held and not warnings
    assert scored(holdout=0.5) == held

    record("data/a/new.wav")
    Path("data", trained[0]).rename("data/b/renamed.wav")
    Path("data", trained[1]).unlink()
    soundfile.write(Path("data", trained[2]), np.zeros(3000), 16_000)
    assert scored() == held | {"a/new.wav"}
    assert "19 of 20 files are known" in warnings[-1]
    assert scored(data=shutil.move("data", "moved")) == held | {"a/new.wav"}


def test_an_encoder_never_takes_a_training_file_as_a_query(recordings):
    samestep.train("audio", **AUDIO, projector_width=8)
    held = saved("val")
    for name in sorted(held)[1:]:
        Path("data", name).unlink()
    assert scored() == {min(held)}


def test_an_encoder_can_be_scored_with_labels_that_came_later_and_says_so(recordings, warnings):
    samestep.train("audio", **AUDIO, projector_width=8, holdout=0)
    assert "knn_accuracy" in samestep.evaluate("run", holdout=0.2)
    assert "pre-trained on may be too high" in warnings[-1]


def test_a_test_folder_is_scored_as_other_data_and_unreadable_files_are_listed(recordings):
    shutil.move("data", "train")
    record("data/test/a/x.wav", "data/test/b/y.wav")
    shutil.move("train", "data/train")
    Path("data/train/a/empty.wav").touch()
    samestep.train("audio.classify", **AUDIO)
    assert "a/empty.wav" in saved("train") | saved("val")
    assert scored(data="data/test") == {"a/x.wav", "b/y.wav"}


def test_a_run_without_a_saved_split_continues_and_warns_once_its_data_changes(
    recordings, warnings
):
    samestep.train("audio.classify", **AUDIO, stop_after=1)
    held = saved("val")
    Path("run/split.csv").unlink()
    assert samestep.train("run").status == "finished"
    samestep.replay("run", 1)
    assert not Path("run/split.csv").exists()
    assert scored() == held and not warnings

    record("data/a/new.wav")
    assert len(scored()) == 4
    assert "these scores are too high" in warnings[-1]


def test_a_users_file_of_the_same_name_is_not_overwritten(recordings):
    Path("run").mkdir()
    Path("run/split.csv").write_text("path,split\n")
    with pytest.raises(samestep.InputError, match=r"would overwrite .*split\.csv"):
        samestep.train("audio.classify", **AUDIO)
    assert Path("run/split.csv").read_text() == "path,split\n"


@pytest.mark.slow
def test_a_video_classifier_scores_its_held_out_and_new_videos(monkeypatch):
    monkeypatch.setattr(video_demo, "_VIDEOS", {"train": 3, "val": 1})
    video_demo.write_demo_videos(Path("all"))
    shutil.move("all/train", "data")
    samestep.train("video.classify", **VIDEO)
    assert len(saved("val")) == 5
    shutil.move("all/val/darting/darting_00.mp4", "data/darting/new.mp4")
    assert scored() == saved("val") | {"darting/new.mp4"}


@pytest.mark.slow
def test_a_hand_run_scores_its_held_out_and_new_samples():
    Path("data").mkdir()
    write_hands(Path("data"), training=13, evaluation=1)
    for path in Path("data").glob("evaluation_*.json"):
        path.unlink()
    shutil.rmtree("data/evaluation")
    shutil.move("data/training/rgb/00000012.jpg", "new.jpg")
    samestep.train("hand", **QUICK, preset="demo", batch_size=4, holdout=0.25)
    assert len(saved("val")) == 3
    shutil.move("new.jpg", "data/training/rgb/00000012.jpg")
    # Another version of each sample, which is in that sample's split.
    for number in range(12):
        photo = "data/training/rgb/{:08}.jpg".format
        shutil.copy(photo(number), photo(number + 13))
    held = {int(Path(name).stem) for name in saved("val")}
    files = samestep.load("run").dataset("val").files
    assert {int(file.stem) for file in files} == held | {number + 13 for number in held} | {12}


@pytest.mark.parametrize(
    ("subject", "digest", "split"),
    [
        ("ann", "new", "train"),
        ("bob", "new", "val"),
        ("bob", "a", "train"),  # a copy of a training file
        ("renamed", "b", "val"),
        ("divided", "d", "val"),
        ("divided", "new", None),
        ("stranger", "new", None),
        ("stranger", "", None),
    ],
)
def test_a_file_is_known_by_its_content_and_then_by_its_subject(subject, digest, split):
    subjects, splits = ["ann", "bob", "divided", "divided", "x"], ["train", "val"] * 2 + ["train"]
    Division("12345", subjects, None, splits, ["a", "b", "c", "d", ""]).save(Path())
    now = Division("12", ["divided", subject], None, [None, None], ["c", digest])
    assert now.kept(Path(), "", "people") == ["train", split]
