import csv
from pathlib import Path

import numpy as np
import pytest
from helpers import assert_passes_check, assert_resumes_exactly
from PIL import Image

import samestep
from samestep import InputError
from samestep.data import write_csv

TINY = {"preset": "small", "frames": 4, "stride": 1, "image_size": 16, "batch_size": 8, "clips": 2}
TINY |= {"colour": False, "steps": 4, "workers": 0, "evaluate": {"every": None}}
CHANNELS = {"red": 0, "blue": 2}


def read(path):
    with open(path, encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def flashes(seed, fps=10):
    """Twelve seconds of dark noise, in which a colour lights up for a second three times."""
    rng = np.random.default_rng(seed)
    frames, events = rng.integers(0, 40, (12 * fps, 32, 32, 3), np.uint8), []
    for start, label in zip(
        np.add([1, 5, 9], rng.integers(0, 2, 3)),
        rng.permutation(["red", "blue", "red"]),
        strict=True,
    ):
        frames[start * fps : (start + 1) * fps, ..., CHANNELS[label]] += 200
        events.append((start, start + 1, label))
    return frames, events


@pytest.fixture(scope="module")
def films(write_video, tmp_path_factory):
    folder, events, whole = tmp_path_factory.mktemp("films"), [], []
    for n in range(4):
        frames, own = flashes(n)
        write_video(folder / f"{n}.mp4", frames, fps=10)
        events += [[f"{n}.mp4", *event, "train" if n else "val"] for event in own]
        whole.append([f"{n}.mp4", "red;blue" if n % 2 else "red", n])
    write_csv(folder / "events.csv", ["path", "start", "end", "label", "split"], events)
    write_csv(folder / "whole.csv", ["path", "label", "number"], whole)
    return folder


@pytest.mark.slow
def test_a_timeline_has_the_events_of_a_new_video(films, write_video):
    result = samestep.train(
        "video.classify", **TINY | {"steps": 120}, data=films / "events.csv", fps=10
    )
    assert result.metrics["event_f1"] == 1
    frames, true = flashes(7, fps=25)
    write_video(Path("new.mp4"), frames, fps=25)
    Path("broken.mp4").write_text("no video")
    with pytest.raises(InputError, match=r"broken\.mp4"):
        samestep.predict(result.run, ["new.mp4", "broken.mp4"], out="found.csv", timeline=True)
    found = read("found.csv")
    assert [row["label"] for row in found] == [label for *_, label in true]
    times = np.array([[float(row["start"]), float(row["end"])] for row in found])
    assert times == pytest.approx(np.array([event[:2] for event in true]), abs=0.25)
    assert [path.name for path in Path("found-timelines").iterdir()] == ["new.png"]


@pytest.mark.slow
def test_events_resume_exactly_from_packed_videos_and_a_miss_shows_its_frames(films):
    settings = TINY | {"data": films / "events.csv", "store": "packed"}
    assert_resumes_exactly("video.classify", **settings)
    assert_passes_check("video.classify", **settings)
    run = samestep.train("video.classify", **settings, threshold=0.999).run
    for miss in (misses := read(run / "pictures/mistakes.csv")):
        colour = np.asarray(Image.open(run / "pictures" / miss["shown"])).mean((0, 1))
        assert colour.argmax() == CHANNELS[miss["true_label"]] and colour.max() > 180
    assert len(misses) == 3


def test_frames_without_a_rate_have_no_times():
    Path("data/film").mkdir(parents=True)
    for n, frame in enumerate(flashes(0)[0][:30]):
        Image.fromarray(frame).save(f"data/film/{n}.png")
    Path("data/events.csv").write_text("path,start,end,label\nfilm,0,1,red\nfilm,2,3,red\n")
    with pytest.raises(InputError, match="Give their rate with fps="):
        samestep.train("video.classify", **TINY, data="data/events.csv")
    task = samestep.train("video.classify", **TINY, data="data/events.csv", fps=10).task
    assert task.dataset("train").for_evaluation().lengths == [3]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "score"),
    [("multilabel=true", "mean_average_precision"), ("regression=true label=number", "mae")],
)
def test_several_labels_and_quantities_are_cross_validated(films, command, words, score):
    small = "preset=small frames=4 image_size=16 clips=1 steps=1 workers=0 folds=2 run=folds"
    status, *_ = command(
        "video.classify",
        "cross-validate",
        f"data={films / 'whole.csv'}",
        *f"{words} {small}".split(),
    )
    pooled, rows = (
        {r["score"]: r["pooled"] for r in read("folds/scores.csv")},
        read("folds/predictions.csv"),
    )
    assert status == 0 and len(rows) == 4 and float(pooled[score]) > 0
    if score == "mae":
        errors = [abs(float(row["label"]) - float(row["true_label"])) for row in rows]
        assert float(pooled["mae"]) == pytest.approx(np.mean(errors), rel=1e-4)


@pytest.mark.slow
def test_real_intervals_are_read_rightly(real_data):
    table = real_data / "events/falls.csv"
    result = samestep.train("video.classify", **TINY | {"steps": 1}, data=table)
    pieces, marked = result.task.dataset("val"), [r for r in read(table) if r["split"] == "val"]
    assert len(pieces.events) == len(marked) == 5 and result.metrics["event_recall_high"] > 0
    for events, seconds, row in zip(pieces.events, pieces.lengths, marked, strict=True):
        expected = (
            [[float(row["start"]), min(float(row["end"]), seconds), 0]] if row["label"] else []
        )
        assert events.tolist() == expected
