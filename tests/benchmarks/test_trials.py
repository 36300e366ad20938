"""A job that fails, hangs or loses its parent costs its own row and no more."""

import subprocess
import sys
from itertools import chain, repeat
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch

import samestep
from benchmarks import trials
from benchmarks.jobs import Job
from benchmarks.processes import Failed, any_fault
from benchmarks.tasks import Bulky, Tiny


@pytest.mark.slow
def test_a_job_that_hangs_or_fails_leaves_the_others_their_laps(tmp_path, monkeypatch):
    # The time to warm up runs out just after the first two jobs have been waited for.
    clock = chain([0, 0, 0], repeat(3570))
    monkeypatch.setattr(trials, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    jobs = {
        "fails": Job(Tiny, {"batch_size": 0}),
        "works": Job(Tiny, least_steps=7),
        "hangs": Job(Bulky, {"megabytes": 0, "pause": 10_000}),
    }
    result = trials.race(jobs, tmp_path, rounds=2, lap_seconds=0, seconds=3600, together=True)
    assert {name: [len(lap.seconds) for lap in laps] for name, laps in result.laps.items()} == {
        "works": [7, 7]
    }
    assert result.absent["hangs"].reason == "failed (out of time)"
    assert "batch_size" in result.absent["fails"].details


def test_a_package_that_is_not_installed_is_named_and_is_no_fault():
    with pytest.raises(samestep.InputError) as raised:
        samestep.require("no_such_package", "video")
    missing, other = Failed.of(raised.value), Failed.of(KeyError("x"))
    assert missing.reason == "missing (no_such_package)"
    assert not any_fault([missing]) and any_fault([missing, other])


@pytest.mark.slow
def test_a_child_and_its_own_children_end_when_the_benchmark_is_killed(tmp_path):
    Path("parent.py").write_text("""
import subprocess, sys, time
from pathlib import Path
from benchmarks.processes import Child

def compile_for_ever(folder, pipe):
    compiler = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(1000)"])
    pipe.send(compiler.pid)
    time.sleep(1000)

if __name__ == "__main__":
    print(Child(Path("child").absolute(), compile_for_ever).wait(), flush=True)
    time.sleep(1000)
""")
    variables = {"PYTHONPATH": str(Path(__file__).parents[2])}
    command = [sys.executable, "parent.py"]
    with subprocess.Popen(command, env=variables, stdout=subprocess.PIPE) as parent:
        compiler = psutil.Process(int(parent.stdout.readline()))
        family = [compiler.parent(), compiler]
        parent.kill()
    _, alive = psutil.wait_procs(family, timeout=20)
    assert [each for each in alive if each.status() != psutil.STATUS_ZOMBIE] == []


def test_a_lap_holds_the_gpus_time_for_its_own_steps_and_no_others(monkeypatch):
    """On this stand-in for a GPU, a step takes the host 1 to queue and the device 10 to do."""
    gpu = SimpleNamespace(now=0, busy_until=0)

    def synchronize():
        gpu.now = max(gpu.now, gpu.busy_until)

    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "synchronize", synchronize)
    monkeypatch.setattr(trials, "time", SimpleNamespace(perf_counter=lambda: gpu.now))
    laps, orders = [], iter([(4, 3), (5, 0), (1, 0)])
    clock = trials.Clock(SimpleNamespace(send=laps.append, recv=lambda: next(orders)), 2)
    while len(laps) < 3:
        clock.tick()
        gpu.busy_until = max(gpu.now, gpu.busy_until) + 10
        gpu.now += 1
    assert [(len(lap.seconds), lap.per_step) for lap in laps[1:]] == [(4, 10), (5, 10)]


def test_each_checkpoint_of_the_bulky_task_is_written_whole(tmp_path):
    Job(Bulky, {"megabytes": 5, "steps": 6, "checkpoint": {"every": 3}}).run(tmp_path)
    sizes = [file.stat().st_size for file in tmp_path.glob("run/checkpoints/step-*/model.*")]
    assert len(sizes) == 2 and min(sizes) > 5e6
