"""Run folders of every released format. Never edit one: a new format adds a folder of its own.

`run` was stopped at step 6 of 12, and its source is gone but for its snapshot. `expected.json`
holds what the release that wrote it computed, and `export.safetensors` is that release's export.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
from helpers import cli, losses, summary
from safetensors.torch import load_file

import samestep
from samestep.data.order import Order
from samestep.run.folder import FORMAT

HERE = Path(__file__).parent


@pytest.fixture(params=range(1, FORMAT + 1))
def expected(request):
    shutil.copytree(HERE / f"format-{request.param}", ".", dirs_exist_ok=True)
    return json.loads(Path("expected.json").read_text())


def close(value):
    return pytest.approx(value, abs=1e-5)  # Another processor rounds differently.


def test_it_resumes_as_the_release_that_wrote_it_would(expected):
    done = cli("train", "run")
    assert done.returncode == 0, done.stderr
    assert [start["step"] for start in summary("run")["starts"]] == [0, 6]
    assert [loss for _, loss in losses("run")] == close(expected["losses"])
    assert summary("run")["val"] == close(expected["finished"])


def test_it_is_evaluated_listed_reported_and_replayed(expected):
    assert samestep.evaluate("run") == close(expected["best"])
    assert samestep.evaluate("run", weights="last") == close(expected["last"])
    assert [(row["status"], row["step"]) for row in samestep.runs(".")] == [("stopped", 6)]
    assert "stopped" in samestep.report("run").read_text(encoding="utf-8")
    assert samestep.replay("run", 7).indices == expected["step_7"]


def test_it_exports_the_same_weights_and_its_export_starts_a_run(expected):
    stored = load_file("export.safetensors")
    torch.testing.assert_close(load_file(samestep.export("run", "now.safetensors")), stored)
    task = type(samestep.load("run"))
    still = samestep.train(task, init_from="export.safetensors", steps=1, optimizer={"lr": 0})
    assert torch.equal(still.task.net[0].weight, stored["net.0.weight"])


def test_small_and_weighted_sets_keep_their_order(expected):
    assert Order(10, 4, seed=3).indices(5) == expected["small_order"]
    assert Order(10, 4, seed=3, weights=range(10)).indices(5) == expected["weighted_order"]
