from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(scope="session")
def example():
    """`example("digits.py:Digits")` is that task, named as on the command line."""
    return lambda name: f"{EXAMPLES / name}"
