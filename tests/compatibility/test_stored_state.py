"""Stored runs, one for each kind of state or order that a checkpoint may depend on.

Each was stopped at step 4 of 8. `expected.json` holds its losses without a stop. Never edit them.
"""

import json
import shutil
from pathlib import Path

import pytest
from helpers import cli, losses, summary

STORED = [
    *("odd-state/unfrozen", "odd-state/wrapped", "several/sharded", "several/passes"),
    *("grown/stream", "grown/ordered", "grown/branch"),
    *(pytest.param(f"grown/{run}", marks=pytest.mark.slow) for run in ("sounds", "scans")),
]


@pytest.mark.parametrize("stored", STORED)
def test_it_resumes_as_the_release_that_wrote_it_would(stored):
    folder, run = stored.split("/")
    shutil.copytree(Path(__file__).with_name(folder), ".", dirs_exist_ok=True)
    done = cli("train", run, "processes=1")
    assert done.returncode == 0, done.stderr
    assert summary(run)["starts"][-1]["step"] == 4
    expected = json.loads(Path("expected.json").read_text())[run]
    assert [loss for _, loss in losses(run)] == pytest.approx(expected, abs=1e-5)
