"""The declared requirements leave out the releases that are known to break samestep."""

import tomllib
from itertools import chain

import pytest
from manual.pages import ROOT
from packaging.requirements import Requirement

# The newest release of each that fails.
BROKEN = {
    "typer": "0.17.4",  # Beside click 8.5, a missing argument arrives as None.
    "onnxscript": "0.6.2",  # Its `mean` takes no dtype, so the hand recipe cannot be exported.
    "av": "18.0.0",  # A damaged recording ends the process with a segmentation fault.
}


@pytest.mark.parametrize(("package", "version"), BROKEN.items())
def test_a_release_that_is_known_to_break_cannot_be_installed(package, version):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    declared = chain(project["dependencies"], *project["optional-dependencies"].values())
    wanted = [each for each in map(Requirement, declared) if each.name == package]
    assert wanted and all(version not in each.specifier for each in wanted)


@pytest.mark.parametrize(
    ("words", "missing"), [(["train"], "target"), (["export", "runs/any"], "--out")]
)
def test_a_command_names_the_argument_that_it_lacks(command, words, missing):
    status, _, errors = command(*words)
    assert status == 2
    assert "missing" in (line := errors.splitlines()[-1].lower()) and missing in line
