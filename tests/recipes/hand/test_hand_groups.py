import csv
import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import samestep
from samestep import InputError
from samestep.data import write_csv


def read(path):
    with open(path, encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def test_each_photos_error_is_written_and_its_true_joints_are_drawn(tiny, hands):
    result = samestep.train("hand", **tiny | {"steps": 1})
    rows = read(result.run / "predictions/val/errors.csv")
    predicted = np.array(json.loads((result.run / "predictions/val/pred.json").read_text())[0])
    true = np.array(json.loads((hands / "evaluation_xyz.json").read_text()))
    errors = 1000 * np.linalg.norm(predicted - (true - true[:, 9:10]), axis=2).mean(1)
    assert [float(row["mpjpe_mm"]) for row in rows] == pytest.approx(errors, abs=0.01)
    for name in ("pa_mpjpe_mm", "mpvpe_mm"):
        mean = np.mean([float(row[name]) for row in rows])
        assert mean == pytest.approx(result.metrics[name], abs=0.01)
    assert Image.open(result.run / "pictures/hands.png").size == (1200, 600)
    assert Image.open(result.run / "pictures/worst-hands.png").size == (1200, 400)


@pytest.mark.parametrize("groups", ["person", "people.csv", "folder"])
def test_whole_groups_are_held_out(tiny, sidecars, groups):
    photos = []
    for n, photo in enumerate(sorted(sidecars.glob("images/training/*.jpg"))):
        (home := Path("data", f"p{n % 4}")).mkdir(parents=True, exist_ok=True)
        labels = json.loads(photo.with_suffix(".json").read_text()) | {"person": f"p{n % 4}"}
        photos.append([photo.rename(home / photo.name), home.name])
        photos[-1][0].with_suffix(".json").write_text(json.dumps(labels))
    write_csv("people.csv", ["path", "subject"], photos)
    run = samestep.train("hand", **tiny | {"data": "data", "steps": 1}, groups=groups).run
    sides = {(Path(row["path"]).parent.name, row["split"]) for row in read(run / "split.csv")}
    assert sorted(split for _, split in sides) == ["train", "train", "train", "val"]
    assert samestep.evaluate(run, data=tiny["data"])["mpjpe_mm"] > 0


@pytest.mark.parametrize(
    ("groups", "message"), [("person", "no group to 24 of 24"), ("folder", "in one group")]
)
def test_groups_that_divide_nothing_are_refused(tiny, groups, message):
    with pytest.raises(InputError, match=message):
        samestep.train("hand", **tiny, groups=groups)
