import json
import shutil

import pytest

from samestep.recipes.hand.demo import write_hands


@pytest.fixture(scope="session")
def hands(tmp_path_factory):
    """24 training and 6 evaluation hands, with meshes, in FreiHAND's layout. Do not change it."""
    folder = tmp_path_factory.mktemp("hands")
    write_hands(folder, training=24, evaluation=6)
    return folder


@pytest.fixture
def own_hands(hands, tmp_path):
    """A copy of `hands` to change."""
    return shutil.copytree(hands, tmp_path / "FreiHAND_pub_v2")


@pytest.fixture
def sidecars(hands, tmp_path):
    """`hands` with a JSON file beside each photo, and lists written on another machine."""
    folder = tmp_path / "repackaged"
    for split, listing in (("training", "train.json"), ("evaluation", "eval.json")):
        shutil.copytree(hands / split / "rgb", folder / "images" / split)
        photos = sorted((folder / "images" / split).iterdir())
        labels = [
            json.loads((hands / f"{split}_{k}.json").read_text()) for k in ("K", "xyz", "verts")
        ]
        for photo, *values in zip(photos, *labels, strict=True):
            content = dict(zip(("K", "xyz", "vertices"), values, strict=True), image_path="stale")
            photo.with_suffix(".json").write_text(json.dumps(content))
        names = [f"/old/place/images/{split}/{photo.name}" for photo in photos]
        (folder / listing).write_text(json.dumps(names))
    return folder


@pytest.fixture(scope="session")
def tiny(hands):
    """Settings for a run of a few seconds."""
    return {"preset": "demo", "data": hands, "steps": 4, "batch_size": 4, "workers": 0} | {
        "evaluate": {"every": None}
    }
