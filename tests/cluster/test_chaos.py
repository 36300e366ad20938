"""Kills and signals a run at seeded random moments. SAMESTEP_CHAOS_ROUNDS=200 is the long form."""

import itertools
import os
import random
import signal
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from helpers import assert_all_end, assert_same_run, saved_steps, start, summary, wait_until
from tasks import BUSY

import samestep

pytestmark = pytest.mark.slow

ROUNDS = int(os.environ.get("SAMESTEP_CHAOS_ROUNDS", 5))
ROUNDS_A_RUN = 10
SIGNALS = [signal.SIGKILL, signal.SIGKILL, signal.SIGTERM, signal.SIGUSR1, signal.SIGINT]
SETTINGS = [
    "width=200",
    "evaluate.every=7",
    "checkpoint.every=2",
    "optimizer.ema=0.9",
    "device=cpu",
]
# A run's passes, whether it is sharded, and the numbers of processes that its starts take in turn.
WAYS = [(4, False, [3, 1, 2]), ("null", False, [1]), (4, False, [1, 2]), ("null", False, [2])]
WAYS += [(4, False, [2, 3]), ("null", True, [2])]


def starts(run):
    return summary(run)["starts"] if Path(run, "summary.json").exists() else []


def lock_owners(run):
    with suppress(FileNotFoundError):
        return set(os.listdir(Path(run, ".lock")))
    return set()


def disturb(run, words, dice):
    before, earlier_starts = max(saved_steps(run), default=0), starts(run)
    dead_owners = lock_owners(run)
    job = start("train", BUSY, f"run={run}", f"workers={dice.randrange(3)}", *words)
    moment = dice.choice(["starting", "training", "training", "saving", "saving"])
    if moment == "starting":
        wait_until(lambda: lock_owners(run) - dead_owners, job)
    else:
        # Not by their number: a run that never took a step is created anew.
        wait_until(lambda: starts(run) not in ([], earlier_starts), job)
        assert starts(run)[-1]["step"] == before
    time.sleep(dice.uniform(0, 0.3))
    everyone = [psutil.Process(job.pid), *psutil.Process(job.pid).children(recursive=True)]
    while moment == "saving" and not any(Path(run, "checkpoints").glob(".partial-*")):
        assert job.poll() is None, job.output()
    number, whom = dice.choice(SIGNALS), dice.choice(["first", "group", "any"])
    print(f"{run}: {number.name} to {whom} while {moment}, from step {before}")
    with suppress(psutil.NoSuchProcess):
        if whom == "group":
            os.killpg(job.pid, number)
        elif whom == "any" and number == signal.SIGKILL:
            everyone[int(dice.random() * len(everyone))].kill()
        else:
            job.send_signal(number)
    if whom == "any" and number == signal.SIGKILL:
        # An evaluation's worker may have done its work by then, and the run rightly goes on.
        goal = max(saved_steps(run), default=0) + 30
        wait_until(lambda: job.poll() is not None or max(saved_steps(run), default=0) > goal)
        job.kill()
    status = job.wait(120)
    assert_all_end(everyone)
    assert max(saved_steps(run), default=0) >= before
    assert not any(Path(run, "checkpoints").glob("damaged-*"))
    if number != signal.SIGKILL:
        assert status == 75 and "Traceback" not in job.output(), job.output()
        if moment != "starting":
            assert max(saved_steps(run), default=0) == summary(run)["step"]


@pytest.mark.parametrize("first", range(0, ROUNDS, ROUNDS_A_RUN))
def test_no_interruption_loses_or_changes_anything(first, toy):
    passes, sharded, numbers = WAYS[first // ROUNDS_A_RUN % len(WAYS)]
    toy(SHARD=sharded)
    dice, counts = random.Random(first), itertools.cycle(numbers)
    # A constant rate and a distant end, so that the run can be finished wherever it has got to.
    words = [*SETTINGS, "steps=1000000", "schedule.name=constant", f"optimizer.passes={passes}"]
    for _ in range(min(ROUNDS_A_RUN, ROUNDS - first)):
        disturb("chaos", [*words, f"processes={next(counts)}"], dice)
    end = max(saved_steps("chaos"), default=0) + 10
    for run in ("chaos", "calm"):
        samestep.train(BUSY, *words, run=run, stop_after=end, processes=next(counts))
    assert_same_run("calm", "chaos")
