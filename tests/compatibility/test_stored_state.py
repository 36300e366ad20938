"""Stored runs of format 1 with sparse and complex tensors, unfrozen weights or a wrapped optimiser.

Each was stopped at step 4 of 8. `expected.json` holds its losses without a stop. Never edit them.
"""

import json
import shutil
from pathlib import Path

import pytest
from helpers import cli, losses, summary


@pytest.mark.parametrize("run", ["unfrozen", "wrapped"])
def test_it_resumes_as_the_release_that_wrote_it_would(run):
    shutil.copytree(Path(__file__).with_name("odd-state"), ".", dirs_exist_ok=True)
    done = cli("train", run)
    assert done.returncode == 0, done.stderr
    assert [start["step"] for start in summary(run)["starts"]] == [0, 4]
    expected = json.loads(Path("expected.json").read_text())[run]
    assert [loss for _, loss in losses(run)] == pytest.approx(expected, abs=1e-5)
