"""Real commands, stopped and killed."""

import os
import signal
from pathlib import Path

import psutil
import pytest
from helpers import (
    assert_all_end,
    assert_same_run,
    records,
    saved_steps,
    start,
    summary,
    wait_until,
)
from tasks import BUSY

import samestep

SETTINGS = ["steps=150", "checkpoint.every=17"]


def slowed(toy, *words):
    """A run that crawls from step 20 on, for as long as the file `slow` exists."""
    Path("slow").touch()
    toy(SLOW={"from": 20, "while": "slow"})
    process = start("train", BUSY, "run=a", "workers=2", *SETTINGS, *words)
    wait_until(lambda: len(records("a")) >= 20, process)
    return process, psutil.Process(process.pid).children(recursive=True)


@pytest.mark.parametrize(
    "number",
    [
        signal.SIGTERM,
        signal.SIGKILL,
        pytest.param(signal.SIGUSR1, marks=pytest.mark.slow),
        pytest.param(signal.SIGINT, marks=pytest.mark.slow),
    ],
    ids=lambda number: number.name,
)
def test_a_signal_to_the_whole_group_loses_nothing_and_leaves_nobody(toy, number):
    process, workers = slowed(toy)
    if number == signal.SIGKILL:
        wait_until(lambda: saved_steps("a"), process)
        process.kill()  # The workers are left to notice by themselves.
        assert process.wait() == -number and summary("a")["status"] == "running"
    else:
        os.killpg(process.pid, number)
        assert process.wait() == 75, process.output()
        assert summary("a")["status"] == "stopped"
        assert saved_steps("a")[-1] == summary("a")["step"] == len(records("a"))
        assert "Traceback" not in process.output()
    assert len(workers) == 2
    assert_all_end(workers)
    toy(INIT=5)
    samestep.train(BUSY, *SETTINGS, run="a")
    toy()
    samestep.train(BUSY, *SETTINGS, run="straight")
    assert_same_run("straight", "a")


def test_a_second_ctrl_c_leaves_at_once(toy):
    toy(HANG=[3])
    process = start("train", BUSY, "run=a", "workers=1")
    wait_until(lambda: list(Path().glob("hanging-*")), process)
    workers = psutil.Process(process.pid).children()
    os.killpg(process.pid, signal.SIGINT)
    wait_until(lambda: "Ctrl-C again" in process.output(), process)
    os.killpg(process.pid, signal.SIGINT)
    assert process.wait(60) == 75
    assert_all_end(workers)


def test_the_callers_signal_handlers_are_put_back():
    before = signal.getsignal(signal.SIGTERM), signal.getsignal(signal.SIGINT)
    samestep.train(BUSY)
    assert (signal.getsignal(signal.SIGTERM), signal.getsignal(signal.SIGINT)) == before
