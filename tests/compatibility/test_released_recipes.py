"""The first release itself stops a run of each recipe, and this one goes on with it.

Its source comes from the clone's history. `recipe-folders.json` holds the folders that it named.
"""

import io
import json
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
import torch
from helpers import cli, last_state, losses, summary

from samestep.api.resolution import request

HERE = Path(__file__).parent
RELEASE = "5443f1a"
FOLDERS = json.loads((HERE / "recipe-folders.json").read_text())
WORDS = ["data=data", "preset=demo", "steps=4", "log.every=1", "evaluate.every=null"]

# It stops the run in its default folder, and finishes a copy.
IN_THE_RELEASE = """
import pathlib, shutil, sys
import samestep
from samestep.api.targets import find

source, recipe, *words = sys.argv[1:]
assert samestep.__file__.startswith(source)
(data := pathlib.Path("data")).mkdir()
find(recipe).kind.write_demo_data(data)
shutil.copytree(samestep.train(recipe, *words, stop_after=2).run, "finished")
samestep.train("finished")
"""


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    try:
        command = ["git", "archive", RELEASE, "src"]
        archive = subprocess.run(command, cwd=HERE.parents[1], capture_output=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip(f"needs git, and a clone whose history has {RELEASE}")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder := tmp_path_factory.mktemp("release"), filter="data")
    return str(folder / "src")


@pytest.mark.slow
@pytest.mark.parametrize("recipe", FOLDERS)
def test_the_same_command_finds_a_stopped_run_and_ends_it_as_that_release_does(release, recipe):
    command = [sys.executable, "-c", IN_THE_RELEASE, release, recipe, *WORDS]
    began = subprocess.run(command, env=os.environ | {"PYTHONPATH": release}, capture_output=True)
    assert began.returncode == 0, began.stderr.decode()
    (run,) = Path("runs").iterdir()

    resumed = cli("train", recipe, *WORDS)
    assert resumed.returncode == 0, resumed.stderr
    assert list(Path("runs").iterdir()) == [run]
    assert [start["step"] for start in summary(run)["starts"]] == [0, 2]
    assert losses(run) == losses("finished")
    torch.testing.assert_close(last_state(run), last_state("finished"), rtol=0, atol=0)
    then, now = summary("finished")["val"], summary(run)["val"]
    assert then and {name: now.get(name) for name in then} == pytest.approx(then)


@pytest.mark.parametrize("recipe", FOLDERS)
def test_each_preset_keeps_its_default_folder(recipe):
    for preset, name in FOLDERS[recipe].items():
        settings = {"data": "/data", "preset": None if preset == "null" else preset}
        assert request(recipe, [settings]).folder.path.name == name
