"""Whole trainings.

The boxes and sentences of model_labelled_boxes.csv are model-labelled. The clips are from GMDCSA24,
recorded by Ekram Alam, Abu Sufian, Paramartha Dutta, Marco Leo and I. A. Hameed.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import scores_after

import samestep
from samestep.recipes.grounding import Grounding
from samestep.recipes.grounding.boxes import iou

pytestmark = [pytest.mark.full, pytest.mark.cold]


def test_the_demo_tells_look_alikes_apart_by_position():
    scores = scores_after("demo", "grounding")
    assert scores["accuracy"] >= 0.95


def test_a_model_without_positions_has_to_guess():
    scores = scores_after("demo", "grounding", "model=imggrnd")
    assert 0.7 < scores["accuracy"] < 0.85


def test_real_videos_go_through_prepare_train_and_predict(real_data):
    videos = real_data / "video/long"
    table = shutil.copy(Path(__file__).with_name("model_labelled_boxes.csv"), "boxes.csv")
    for split in ("train", "val"):
        Path(split).symlink_to(videos / split)
    Grounding.commands["prepare"](table, out=Path("prepared"), frames=3)
    result = samestep.train("grounding", data="prepared", preset="small", steps=300)
    print(result.metrics)
    assert result.metrics["accuracy"] >= 2 / 3

    unseen = [videos / "val/daily/daily_s1_10.mp4", videos / "train/fall/fall_s2_13.mp4"]
    sentence = "[ARG0: a man] [V: falls] [ARG1: near a bed]"
    samestep.predict(result.run, unseen, out="boxes.jsonl", sentence=sentence)
    found = [json.loads(line) for line in Path("boxes.jsonl").read_text().splitlines()]
    man = np.array([hit["box"] for hit in found[0]["roles"][0]["boxes"]])
    model_labelled = np.array([[149, 10, 211, 151], [202, 10, 255, 148], [177, 9, 222, 152]])
    print("IoU of the man in a room that training never saw:", iou(man, model_labelled))
    assert (iou(man, model_labelled) > 0.5).all()
    assert len(list(Path("boxes-frames").glob("*.png"))) == 2
