"""Puts this process and its children on the simulated GPU of tests/simulated_gpu."""

import os
import sys
from importlib import import_module
from pathlib import Path

ROOT = Path(__file__).parents[1]
_VARIABLE = "SAMESTEP_BENCHMARK_SIMULATED"
_TESTS_VARIABLE = "SAMESTEP_SIMULATE_GPU"
_NO_COMPILING = "TORCHDYNAMO_DISABLE"


def start() -> None:
    """Call it before torch is imported. An ImportError says what the simulation lacks."""
    os.environ[_VARIABLE] = "1"
    os.environ[_NO_COMPILING] = "1"  # Triton needs a real driver.
    follow_parent()


def environment_for_tests(simulated: bool) -> dict[str, str]:
    """The tests set up their device themselves. Only a rehearsal lets them ask for this one."""
    ours = (_VARIABLE, _NO_COMPILING, _TESTS_VARIABLE)
    kept = {name: value for name, value in os.environ.items() if name not in ours}
    return kept | ({_TESTS_VARIABLE: "1"} if simulated else {})


def follow_parent() -> None:
    if _VARIABLE in os.environ:
        sys.path.append(str(ROOT / "tests"))
        import_module("simulated_gpu")
