import json
from pathlib import Path

import numpy as np
import pytest
from helpers import scores_after

import samestep
from samestep.recipes.hand.geometry import project

pytestmark = [pytest.mark.full, pytest.mark.cold, pytest.mark.timeout(3600)]


def stored(data, name):
    return np.array(json.loads((data / f"{name}.json").read_text()))


def error_of_the_mean_mm(data, kind):
    training, evaluation = (
        stored(data, f"{split}_{kind}") - stored(data, f"{split}_xyz")[:, 9:10]
        for split in ("training", "evaluation")
    )
    return 1000 * np.linalg.norm(evaluation - training.mean(axis=0), axis=-1).mean()


def test_the_small_preset_learns_real_hands(real_data):
    data = real_data / "hand"
    scores = scores_after("train", "hand", f"data={data}", "preset=small")
    samestep.predict("run", [data / "evaluation" / "rgb"], out="out")
    drawn = [json.loads(path.read_text())["pixels"] for path in sorted(Path("out").glob("*.json"))]
    true = np.array([*map(project, stored(data, "evaluation_xyz"), stored(data, "evaluation_K"))])
    off, off_mean = (np.linalg.norm(true - p, axis=-1).mean() for p in (drawn, true.mean(axis=0)))
    print(f"  mean pose {error_of_the_mean_mm(data, 'xyz'):.1f} mm")
    print(f"overlays are {off:.1f} pixels off, the mean skeleton {off_mean:.1f}")
    assert scores["mpjpe_mm"] <= 20
    assert off < 0.6 * off_mean


def test_the_demo_halves_the_error_of_the_mean_mesh():
    scores = scores_after("demo", "hand")
    baseline = error_of_the_mean_mm(Path("run/demo-data"), "verts")
    print(f"  mean mesh {baseline:.1f} mm")
    assert scores["mpvpe_mm"] < baseline / 2
