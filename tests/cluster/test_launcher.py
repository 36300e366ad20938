"""`processes=N`: however a job ends, it ends promptly, says why, and leaves nobody behind."""

import os
import signal
from pathlib import Path

import psutil
import pytest
import warm
from helpers import (
    assert_all_end,
    assert_same_run,
    cli,
    records,
    saved_steps,
    start,
    summary,
    wait_until,
)
from tasks import BUSY

import samestep

JOB = ["train", BUSY, "processes=2", "device=cpu", "steps=200"]


def running(toy, run, *words, **switches):
    """A job that crawls while the file `slow` exists, its processes by rank, and all its kin."""
    Path("slow").touch()
    done = len(records(run))
    toy(SLOW={"from": 0, "while": "slow"}, **switches)
    job = start(*JOB, f"run={run}", *words)
    wait_until(lambda: len(records(run)) > done + 1, job)
    launcher = psutil.Process(job.pid)
    ranks = sorted(launcher.children(), key=lambda child: (child.create_time(), child.pid))
    return job, ranks, launcher.children(recursive=True)


@pytest.mark.slow
def test_a_job_survives_a_warning_a_killed_process_and_a_killed_launcher(toy):
    job, _, everyone = running(toy, "a", "workers=1")
    with warm.starts(None):  # The launcher and its ranks in new interpreters, as a user has them.
        beside = start(*JOB, "run=straight")  # At the same time, so on another port.
    job.send_signal(signal.SIGUSR1)
    assert job.wait() == 75 and "Traceback" not in job.output(), job.output()
    assert saved_steps("a") == [summary("a")["step"]] and len(everyone) == 4
    assert_all_end(everyone)

    job, ranks, everyone = running(toy, "a", "workers=1")
    ranks[1].kill()
    assert job.wait(60) == 1 and "Process 1 was killed by SIGKILL" in job.output()
    assert summary("a")["status"] == "failed"
    assert_all_end(everyone)

    job, _, everyone = running(toy, "a", "workers=1")
    job.kill()
    assert_all_end(everyone)

    os.remove("slow")
    assert samestep.train("a").status == "finished" and beside.wait() == 0
    assert_same_run("straight", "a")


@pytest.mark.slow
def test_one_process_s_error_is_shown_while_the_other_is_busy(toy):
    Path("task.py").write_text(
        "import time\nfrom tasks import Plain, rank\n\n"
        "class Failing(Plain):\n"
        "    def misbehave(self, size):\n"
        "        if self.step == 3:\n"
        "            time.sleep(0 if rank() else 600)\n"
        "            raise KeyError('the real cause')\n"
    )
    failed = cli("train", "task.py:Failing", "processes=2", "device=cpu", "run=a", timeout=300)
    assert failed.returncode == 1 and failed.stderr.count("Traceback") == 1
    assert "Process 1 failed" in failed.stderr and "KeyError: 'the real cause'" in failed.stderr
    assert summary("a")["status"] == "failed"


@pytest.mark.slow
def test_wrong_input_found_by_a_process_exits_2_with_one_message(toy):
    toy(UNREADABLE=[17])
    failed = cli(*JOB)
    assert failed.returncode == 2 and "Traceback" not in failed.stderr
    assert failed.stderr.count("train/17.dat") == 1


@pytest.mark.slow
def test_a_process_stuck_in_its_own_code_is_named(toy):
    job, _, everyone = running(toy, "a", "faults.timeout=3s", HANG=[8], RANK=[1])
    assert job.wait(120) == 1 and "Process 1 on " in job.output(), job.output()
    assert "faults.timeout" in job.output()
    assert_all_end(everyone)


@pytest.mark.slow
def test_a_frozen_process_is_named(toy):
    job, ranks, everyone = running(toy, "a", "faults.timeout=3s")
    ranks[0].suspend()
    assert job.wait(120) == 1 and "Process 0 on " in job.output(), job.output()
    assert_all_end(everyone)
