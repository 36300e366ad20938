from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(scope="session")
def example():
    """`example("digits.py:Digits")` is that task, named as on the command line."""
    return lambda name: f"{EXAMPLES / name}"


@pytest.fixture(autouse=True)
def unhurried_check(monkeypatch):
    """Whether a batch is overfitted must not depend on how busy the machine is."""
    monkeypatch.setattr("samestep.checks.steps._OVERFIT_SECONDS", 600)
