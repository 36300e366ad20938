"""The GPU tests, each file in a pytest of its own: a CUDA error spoils its whole process."""

import json
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import psutil

from benchmarks import simulation
from benchmarks.gpu.part import Part
from benchmarks.processes import OUTPUT, Missing

_FOLDER = simulation.ROOT / "tests" / "gpu"
OF_RECIPES = _FOLDER / "test_recipes.py"
_FAILURES_NAMED = 3


def of_toy_tasks() -> list[Path]:
    return [file for file in sorted(_FOLDER.glob("test_*.py")) if file != OF_RECIPES]


def run(part: Part, files: Sequence[Path]) -> None:
    for number, file in enumerate(files, 1):
        name = f"`{file.name}`"
        if find_spec("pytest") is None:
            part.add_failure(name, Missing("pytest"))
            continue
        (folder := part.folder / file.stem).mkdir()
        _run_file(part, name, file, folder, part.budget.share(waiting=len(files) - number))
        part.keep_output(name, folder)


def _run_file(part: Part, name: str, file: Path, folder: Path, seconds: float) -> None:
    deadline, outcomes = time.monotonic() + seconds, folder / "outcomes.json"
    command = [sys.executable, "-m", "pytest", file, "-m", "gpu and not full"]
    command += ["-p", "benchmarks.gpu.pytest_outcomes", f"--outcomes={outcomes}"]
    # One test that hangs leaves time to the others.
    command += ["-o", f"timeout={seconds / 2}", f"--basetemp={folder / 'tmp'}"]
    variables, found = simulation.environment_for_tests(part.plan.quick), {}
    with (folder / OUTPUT).open("w") as output:
        process = subprocess.Popen(
            command, cwd=simulation.ROOT, env=variables, stdout=output, stderr=output
        )
    try:
        while True:
            with suppress(subprocess.TimeoutExpired):
                process.wait(0.5)
            status = process.returncode
            before, found = found, json.loads(outcomes.read_text()) if outcomes.exists() else {}
            if status is not None or time.monotonic() > deadline:
                break
            if found != before:
                part.add(name, f"unfinished: {_in_words(found)}", failed=True, quietly=True)
    finally:
        _kill_with_children(process)
    faults = {
        "out of time": status is None,
        f"pytest ended with status {status}": status not in (None, 0, 1) or not found,
        "no test passed": "passed" not in found.values(),
    }
    fault = next((fault for fault, present in faults.items() if present), None)
    text = _in_words(found) if fault is None else f"failed ({fault}): {_in_words(found)}"
    part.add(name, text, failed=fault is not None or status != 0)


def _in_words(outcomes: dict[str, str]) -> str:
    counts = ", ".join(f"{n} {outcome}" for outcome, n in Counter(outcomes.values()).most_common())
    failed = [f"`{test}`" for test, outcome in outcomes.items() if outcome == "failed"]
    named = [*failed[:_FAILURES_NAMED], *["…"] * (len(failed) > _FAILURES_NAMED)]
    return f"{counts}. Failed: {', '.join(named)}" if failed else counts or "no test was found"


def _kill_with_children(process: subprocess.Popen) -> None:
    if process.poll() is None:
        for child in psutil.Process(process.pid).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                child.kill()
        process.kill()
        process.wait()
