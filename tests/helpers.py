"""What the tests of the engine and of the recipes share."""

import json
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import psutil
import torch
from safetensors.torch import load_file

import samestep

COMMAND = [sys.executable, "-m", "samestep"]
STARTED = []


def cli(*arguments, **options):
    return subprocess.run(
        [*COMMAND, *map(str, arguments)], capture_output=True, text=True, **options
    )


def start(*arguments, command=COMMAND, **options):
    """A command in a process group of its own. `.output()` gives what it has printed."""
    file = tempfile.NamedTemporaryFile("w+", dir=".", suffix=".out", delete=False)  # noqa: SIM115
    with file:
        process = subprocess.Popen(
            [*command, *map(str, arguments)],
            stdout=file,
            stderr=file,
            start_new_session=True,
            **options,
        )
    process.output = Path(file.name).read_text
    STARTED.append(process)
    return process


def measured(*arguments):
    """Runs a command to its end, and prints its time and its peak memory, for the manual."""
    began, peak = time.monotonic(), 0
    process = start(*arguments)
    while process.poll() is None:
        with suppress(psutil.NoSuchProcess):
            peak = max(peak, psutil.Process(process.pid).memory_info().rss / 1e9)
        time.sleep(0.1)
    assert process.returncode == 0, process.output()
    print("\nsamestep", *arguments, f"\n  {time.monotonic() - began:.0f} s, {peak:.2f} GB")
    return SimpleNamespace(gigabytes=peak, output=process.output())


def scores_after(*arguments, run="run"):
    """The validation scores of a `measured` training."""
    measured(*arguments, f"run={run}")
    print(" ", {name: round(value, 3) for name, value in summary(run)["val"].items()})
    return summary(run)["val"]


def kill_with_descendants(process):
    if process.poll() is None:
        for descendant in psutil.Process(process.pid).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                descendant.kill()
        process.kill()
        process.wait()


def wait_until(condition, process=None, seconds=300):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert process is None or process.poll() is None, process.output()
        assert time.monotonic() < deadline, "gave up waiting" + (
            process.output() if process else ""
        )
        time.sleep(0.02)
    return result


def listing(path):
    """Changes when anything in `path` is written, made or removed."""
    return {each: each.stat().st_mtime_ns for each in [Path(path), *Path(path).rglob("*")]}


def summary(run):
    return json.loads(Path(run, "summary.json").read_text())


def records(run, split="train"):
    path = Path(run, "metrics.jsonl")
    lines = path.read_text().splitlines(keepends=True) if path.exists() else []
    parsed = [json.loads(line) for line in lines if line.endswith("\n")]
    return [record for record in parsed if record["split"] == split]


def losses(run):
    return [(record["step"], record["loss"]) for record in records(run)]


def saved_steps(run):
    return sorted(int(path.name[5:]) for path in Path(run, "checkpoints").glob("step-*"))


def last_state(run, part="*"):
    """Every tensor of the newest checkpoint, read without samestep."""
    folder = max(Path(run, "checkpoints").glob("step-*"))
    files = sorted(folder.glob(f"{part}.safetensors"))
    prefix = (lambda file: f"{file.stem}/") if part == "*" else (lambda file: "")
    return {prefix(file) + key: value for file in files for key, value in load_file(file).items()}


def assert_same_run(first, second):
    torch.testing.assert_close(last_state(first), last_state(second), rtol=0, atol=0)
    assert losses(first) == losses(second)
    assert records(first, "val") == records(second, "val")


def _with_defaults(settings):
    return {"log": {"every": 1}, "evaluate": {"every": None}, "steps": 4, **settings}


def assert_resumes_exactly(target, **settings):
    """Stops half way, and resumes with another number of data workers."""
    settings = _with_defaults(settings)
    folder = Path(tempfile.mkdtemp(dir="."))
    samestep.train(target, **{**settings, "run": folder / "straight", "workers": 0})
    half = settings["steps"] // 2
    stopped = samestep.train(target, **{**settings, "run": folder / "resumed", "stop_after": half})
    assert (stopped.status, stopped.step) == ("stopped", half)
    samestep.train(target, **{**settings, "run": folder / "resumed", "workers": 1})
    assert [start["step"] for start in summary(folder / "resumed")["starts"]] == [0, half]
    assert_same_run(folder / "straight", folder / "resumed")


def assert_survives_a_kill(words, finished):
    """`finished` is a run of these words that was never interrupted."""
    process = start("train", *words, "run=killed", "checkpoint.every=1")
    wait_until(lambda: saved_steps("killed"), process)
    process.kill()
    assert process.wait() == -signal.SIGKILL
    samestep.train("killed", checkpoint={"every": "10min"})
    assert 0 < summary("killed")["starts"][-1]["step"] < summary(finished)["step"]
    assert_same_run(finished, "killed")


def assert_trains_on_two_processes(target, **settings):
    settings = {"run": tempfile.mkdtemp(dir="."), **_with_defaults(settings), "processes": 2}
    result = samestep.train(target, **settings)
    assert (result.status, summary(result.run)["skipped_steps"]) == ("finished", 0)
    assert summary(result.run)["starts"][0]["processes"] == 2
    return result


def assert_passes_check(target, *words, **settings):
    """No fault, and the step can be captured as a CUDA graph."""
    findings = {finding.name: finding for finding in samestep.check(target, *words, **settings)}
    assert [finding for finding in findings.values() if finding.level == "fault"] == []
    assert findings["capture"].level == "ok", findings["capture"].message
    return findings


def assert_all_end(processes):
    """For psutil processes. An orphan that nobody reaps counts as ended."""

    def ended(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(lambda: all(map(ended, processes)), seconds=30)
