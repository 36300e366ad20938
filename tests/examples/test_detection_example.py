import json

import numpy as np
import pytest
import timm
import torch
from helpers import assert_resumes_exactly, records
from PIL import Image
from torchvision.ops import box_iou

import samestep

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def task(example):
    return example("detection.py:Detection")


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    """Pictures of many sizes with a red or a green box on noise. Every eighth has none."""
    root, rng = tmp_path_factory.mktemp("boxes"), np.random.default_rng(0)
    for split, count in (("train", 96), ("val", 16)):
        (root / split).mkdir()
        coco = {"images": [], "annotations": [], "categories": [{"id": 1}, {"id": 2}]}
        for number in range(count):
            pixels = rng.integers(0, 80, (*rng.integers(60, 72, 2), 3), dtype=np.uint8)
            if number % 8:
                x, y, w, h, label = rng.integers([0, 0, 28, 28, 1], [22, 22, 38, 38, 3]).tolist()
                pixels[y : y + h, x : x + w, label - 1] = 250
                box = {"image_id": number + 7, "bbox": [x, y, w, h], "category_id": label}
                coco["annotations"].append(box)
            Image.fromarray(pixels).save(root / split / f"{number}.png")
            coco["images"].append({"id": number + 7, "file_name": f"{number}.png"})
        (root / f"{split}.json").write_text(json.dumps(coco))
    model = {"resnet": "test_resnet", "pretrained": False, "size": 64, "width": 16}
    return {"data": root, "batch_size": 4, "optimizer": {"lr": 3e-3}, "workers": 0, **model}


@pytest.fixture(scope="module")
def trained(task, settings, tmp_path_factory):
    run = tmp_path_factory.mktemp("run")
    return samestep.train(task, **settings, run=run, steps=150, evaluate={"every": None})


def test_it_learns_to_find_boxes(trained):
    """Not their classes, which so short a training learns with only some seeds."""
    with np.load(trained.run / "predictions" / "val.npz") as written:
        surest, true = (
            torch.tensor(np.stack([written[f"{name}/{i}/boxes"][0] for i in range(16) if i % 8]))
            for name in ("found", "truth")
        )
    always_the_mean = box_iou(true.mean(0, keepdim=True), true).mean()
    assert box_iou(surest, true).diagonal().mean() > 0.75 > always_the_mean
    assert samestep.evaluate(trained.run) == trained.metrics


def test_each_box_is_read_with_its_picture_and_its_class(trained):
    for number, (picture, target) in enumerate(trained.task.dataset("val")):
        assert len(target["boxes"]) == bool(number % 8)
        for box, label in zip(target["boxes"].tolist(), target["labels"], strict=True):
            rows, columns = torch.where(picture[label - 1] > 0.9)
            assert box == [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]


def test_the_models_own_losses_are_logged(trained):
    last = records(trained.run)[-1]
    assert last["loss"] == pytest.approx(last["classification"] + last["bbox_regression"], 1e-4)


def test_each_pictures_detections_are_written(trained):
    with np.load(trained.run / "predictions" / "val.npz") as written:
        assert written["found/15/boxes"].shape == (len(written["found/15/scores"]), 4)


def test_a_repeated_or_mislabelled_detection_is_no_hit(trained):
    here, there = [0.0, 0, 10, 10], [20.0, 20, 30, 30]
    truth = {"boxes": torch.tensor([here, there]), "labels": torch.tensor([1, 2])}
    found = {
        "boxes": torch.tensor([here, here, there, there]),
        "labels": torch.tensor([1, 1, 1, 2]),
        "scores": torch.tensor([0.9, 0.8, 0.9, 0.1]),
    }
    precision, recall = 1 / 3, 1 / 2
    f1 = trained.task.score({"found": [found], "truth": [truth]})["f1"]
    assert float(f1) == pytest.approx(2 * precision * recall / (precision + recall))


def test_by_default_it_starts_from_a_published_resnet(trained):
    model = type(trained.task)(trained.task.Config(data="unused", classes=3))
    model.initialize()
    published = timm.create_model("resnet18.a1_in1k", pretrained=True).state_dict()
    for name, tensor in model.net.backbone.body.state_dict().items():
        assert torch.equal(tensor, published[name]), name


def test_it_resumes_exactly(task, settings):
    assert_resumes_exactly(task, **settings)


def test_check_warns_only_that_it_cannot_be_a_cuda_graph(task, settings):
    findings = samestep.check(task, **settings)
    assert {f.name: f.level for f in findings if f.level != "ok"} == {"capture": "warning"}
