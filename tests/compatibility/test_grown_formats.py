"""Stored files of kinds that samestep 0.1 did not write. Never edit them.

`expected.json` holds what the release that wrote them computed. `test_stored_state` resumes them.
"""

import csv
import json
import shutil
from pathlib import Path

import pytest
import torch
from helpers import last_state

import samestep


@pytest.fixture
def expected():
    shutil.copytree(Path(__file__).with_name("grown"), ".", dirs_exist_ok=True)
    return json.loads(Path("expected.json").read_text())


def close(value):
    return pytest.approx(value, abs=1e-4)  # Another processor rounds differently.


def test_a_branch_knows_its_origin(expected):
    assert samestep.runs("branch")[0]["origin"] == {"run": "/project/trunk", "step": 2}


def test_an_imported_run_keeps_its_scores_and_the_tensors_that_it_does_not_use(expected):
    assert samestep.runs("imported")[0]["test"] == expected["imported"]
    assert samestep.evaluate("imported", split="test") == close(expected["imported"])
    original = torch.load(samestep.export("imported", "back.pth", layout="original"))
    assert original["spare"].tolist() == [0, 1, 2]
    assert torch.equal(original["fc"]["0.weight"], last_state("imported", "model")["net.0.weight"])


def test_an_export_brings_its_settings_and_its_step(expected):
    run = samestep.import_run("imported/code/grown.py:Product", "export.safetensors", out="run")
    task = samestep.load(run)
    assert (task.config.width, int(task.step)) == (5, 8)
    assert samestep.evaluate(run) == close(expected["export"])


@pytest.mark.slow
@pytest.mark.parametrize("run", ["sounds", "scans"])
def test_a_recipes_split_and_baseline_outlast_its_training_files(expected, run):
    samestep.train(run)
    with Path(run, "split.csv").open(newline="") as file:
        trained = [Path(row["path"]) for row in csv.DictReader(file) if row["split"] == "train"]
    assert trained
    for path in trained:
        Path(run, "data", *path.parts[-2:]).unlink()
    scores, then = samestep.evaluate(run), expected[f"{run} val"]
    assert {name: scores.get(name) for name in then} == close(then)
