"""Stored runs: with odd tensors, unfrozen weights, a wrapped optimiser, shards, or fixed passes.

Each was stopped at step 4 of 8. `expected.json` holds its losses without a stop. Never edit them.
"""

import json
import shutil
from pathlib import Path

import pytest
from helpers import cli, losses, summary


@pytest.mark.parametrize(
    "stored", ["odd-state/unfrozen", "odd-state/wrapped", "several/sharded", "several/passes"]
)
def test_it_resumes_as_the_release_that_wrote_it_would(stored):
    folder, run = stored.split("/")
    shutil.copytree(Path(__file__).with_name(folder), ".", dirs_exist_ok=True)
    done = cli("train", run, "processes=1")
    assert done.returncode == 0, done.stderr
    assert [start["step"] for start in summary(run)["starts"]] == [0, 4]
    expected = json.loads(Path("expected.json").read_text())[run]
    assert [loss for _, loss in losses(run)] == pytest.approx(expected, abs=1e-5)
