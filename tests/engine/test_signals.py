"""Real commands, stopped and killed."""

import multiprocessing
import os
import signal
import subprocess
import time
from pathlib import Path

import psutil
import pytest
from helpers import (
    COMMAND,
    STARTED,
    assert_all_end,
    assert_same_run,
    records,
    saved_steps,
    start,
    summary,
    wait_until,
)
from tasks import BUSY, Plain

import samestep

SETTINGS = ["steps=150", "checkpoint.every=17"]


def slowed(toy, *words):
    """A run that crawls from step 20 on, for as long as the file `slow` exists."""
    Path("slow").touch()
    toy(SLOW={"from": 20, "while": "slow"})
    process = start("train", BUSY, "run=a", "workers=2", *SETTINGS, *words)
    wait_until(lambda: len(records("a")) >= 20, process)
    return process, psutil.Process(process.pid).children(recursive=True)


@pytest.mark.slow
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


@pytest.mark.slow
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


@pytest.mark.slow
@pytest.mark.parametrize("processes", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_ctrl_c_saves_the_run_although_it_also_ends_the_reader_of_the_output(toy, processes):
    Path("task.py").write_text(
        "from tasks import Plain\n\n"
        "class Talking(Plain):\n"
        "    def after_step(self, output):\n"
        "        print('a step', flush=True)\n"
    )
    Path("slow").touch()
    toy(SLOW={"from": 3, "while": "slow"})
    words = ["train", "task.py:Talking", "run=a", "steps=5000", f"processes={processes}"]
    process = subprocess.Popen([*COMMAND, *words], stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    STARTED.append(process)
    wait_until(lambda: len(records("a")) >= 3)
    process.stdout.close()
    process.send_signal(signal.SIGINT)
    assert process.wait() == 75
    assert saved_steps("a") == [summary("a")["step"]] and summary("a")["status"] == "stopped"


def signalled_in_seed_0(number):
    class Signalled(Plain):
        def after_step(self, output):
            if self.config.seed == 0 and self.step == 5:
                signal.raise_signal(number)

    return Signalled


def test_the_callers_own_handler_gets_the_signal_once_the_run_is_saved():
    seen = []
    previous = signal.signal(signal.SIGUSR1, lambda *_: seen.append(saved_steps("a")))
    try:
        result = samestep.train(signalled_in_seed_0(signal.SIGUSR1), run="a")
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert (result.status, seen) == ("stopped", [[5]])


@pytest.mark.parametrize(
    ("number", "ending"), [(signal.SIGTERM, SystemExit), (signal.SIGINT, KeyboardInterrupt)]
)
def test_a_signal_ends_a_loop_over_runs_which_can_then_be_continued(number, ending):
    kind = signalled_in_seed_0(number)

    def trials():
        return [samestep.train(kind, run=f"trials/{seed}", seed=seed).status for seed in (0, 1)]

    with pytest.raises(ending):
        trials()
    assert os.listdir("trials") == ["0"] and saved_steps("trials/0") == [5]
    assert trials() == ["finished", "finished"]


def test_a_script_may_answer_a_stop_by_continuing_or_by_doing_something_else():
    kind = signalled_in_seed_0(signal.SIGTERM)
    assert [samestep.train(kind, run="a").status for _ in range(2)] == ["stopped", "finished"]
    assert samestep.train(kind, run="b").status == "stopped"
    assert samestep.train(kind, run="c", seed=1).status == "finished"


INTERRUPTED_BETWEEN_WORKERS = """
import multiprocessing.process, os, signal, time
from tasks import Plain

start = multiprocessing.process.BaseProcess.start

def start_and_then(process):
    start(process)
    {}

multiprocessing.process.BaseProcess.start = start_and_then

class Task(Plain):
    pass
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("event", "status"),
    [
        ("os.getenv('SENT') or os.kill(os.getpid(), signal.SIGINT); os.environ['SENT'] = '1'", 75),
        ("raise OSError('cannot fork')", 1),
    ],
)
def test_an_interruption_while_the_workers_start_ends_the_run(event, status):
    Path("task.py").write_text(INTERRUPTED_BETWEEN_WORKERS.format(f"{event}; time.sleep(0.2)"))
    job = start("train", "task.py:Task", "workers=2")
    assert job.wait(60) == status, job.output()
    assert status == 1 or "Traceback" not in job.output()


class WorkerDiesInValidation(Plain):
    workers = []

    def after_step(self, output):
        if self.step == 1:
            self.workers[:] = multiprocessing.active_children()

    def loss(self, output, batch):
        if not self.training and self.step == 4 and Path("kill").exists():
            Path("kill").unlink()
            self.workers[0].kill()
            time.sleep(0.2)
        return super().loss(output, batch)


@pytest.mark.slow
def test_a_data_workers_death_is_not_taken_for_an_error_of_the_validation_loss():
    settings = {"workers": 1, "evaluate": {"every": 4}, "checkpoint": {"every": 4}}
    Path("kill").touch()
    with pytest.raises(RuntimeError, match="DataLoader worker"):
        samestep.train(WorkerDiesInValidation, run="a", **settings)
    for run in ("a", "straight"):
        samestep.train(WorkerDiesInValidation, run=run, **settings)
    assert_same_run("straight", "a")
