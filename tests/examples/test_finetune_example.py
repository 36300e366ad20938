import shutil

import numpy as np
import pytest
import timm
import torch
from helpers import assert_passes_check, assert_resumes_exactly
from PIL import Image

import samestep

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def task(example):
    return example("finetune.py:Finetune")


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    """Noisy stripes of any colour and width, which run across or down."""
    root, rng = tmp_path_factory.mktemp("stripes"), np.random.default_rng(0)
    for split, count in (("train", 32), ("val", 16)):
        for name, axes in (("across", (0, 1, 2)), ("down", (1, 0, 2))):
            (folder := root / split / name).mkdir(parents=True)
            for number in range(count):
                wave = np.sin(np.arange(40) * rng.uniform(0.6, 1.2))[:, None, None]
                pixels = rng.uniform(90, 160, 3) + 70 * wave + rng.normal(0, 4, (40, 40, 3))
                picture = pixels.transpose(axes).clip(0, 255).astype(np.uint8)
                Image.fromarray(picture).save(folder / f"{number}.png")
    return {"data": root, "size": 32, "batch_size": 8, "workers": 0}


@pytest.fixture(scope="module")
def trained(task, settings, tmp_path_factory):
    run = tmp_path_factory.mktemp("run")
    return samestep.train(task, **settings, run=run, steps=30, evaluate={"every": None})


def test_it_learns_to_tell_stripes_apart(trained):
    assert trained.metrics["accuracy"] >= 0.85
    assert samestep.evaluate(trained.run) == trained.metrics


def test_it_starts_from_the_published_weights(trained):
    published = timm.create_model("resnet18.a1_in1k", pretrained=True).conv1.weight
    tuned = trained.task.net.conv1.weight
    assert not torch.equal(tuned, published)
    assert torch.cosine_similarity(tuned.flatten(), published.flatten(), 0) > 0.99


def test_a_run_loads_without_downloading(trained, monkeypatch):
    monkeypatch.delattr(timm.models, "load_pretrained")
    assert samestep.load(trained.run).config.classes == ["across", "down"]


def test_data_with_other_classes_is_refused(trained, settings, tmp_path):
    shutil.copytree(settings["data"] / "val" / "down", tmp_path / "other" / "val" / "down")
    with pytest.raises(samestep.InputError, match=r"needs the folders \['across', 'down'\]"):
        samestep.evaluate(trained.run, data="other")


def test_it_resumes_exactly(task, settings):
    assert_resumes_exactly(task, **settings, steps=2)


def test_it_passes_check(task, settings):
    assert {finding.level for finding in assert_passes_check(task, **settings).values()} == {"ok"}
