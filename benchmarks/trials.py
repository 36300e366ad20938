"""Jobs in processes of their own, which stand still until it is their turn to be timed.

A trainer may change its whole process (the allocator, cuDNN's switches), so none shares one.
Taking turns lets jobs compile side by side, and spreads a machine's drift evenly over them.
"""

import logging
import os
import re
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from itertools import pairwise
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch

from benchmarks.jobs import Job
from benchmarks.processes import Child, Failed, Missing

log = logging.getLogger(__name__)

_SECONDS_FOR_LAPS = 10
"""What is kept back for each job's laps when the jobs warm up together."""


class Lap(NamedTuple):
    """Consecutive steps of one job, timed."""

    seconds: list[float]
    """Of each step. On a GPU only their sum has meaning."""
    megabytes: float
    """The process's resident memory afterwards."""

    @property
    def per_step(self) -> float:
        return sum(self.seconds) / len(self.seconds)


class Trial(Child):
    """A running job, which takes `first` steps and then waits. The first lap includes its set-up.

    `wait` returns the lap in hand. If the job ends first, it returns its task's `result()`.
    """

    def __init__(self, job: Job, folder: Path, first: int) -> None:
        super().__init__(folder, partial(_run, job, first))

    def go(self, steps: int, lead_in: int = 0) -> None:
        """`lead_in` untimed steps come first, to use up what was loaded during the pause."""
        self.send((steps, lead_in))

    def lap(self, steps: int, lead_in: int = 0, seconds: float = 600) -> Lap:
        self.go(steps, lead_in)
        return self.wait(seconds)


def _run(job: Job, first: int, folder: Path, pipe: Connection) -> Any:
    if job.threads is not None:
        torch.set_num_threads(job.threads)
    if job.always_spins:
        os.environ["GOMP_SPINCOUNT"] = "300000"  # The default, which samestep then leaves alone.
    task = job.run(folder, Clock(pipe, first).tick)
    return task.result() if hasattr(task, "result") else None


class Clock:
    """A stopwatch that ticks before each step, and holds the job there when a lap is over.

    A lap begins and ends with the GPU idle, so it holds all of its own steps' work and no other.
    """

    def __init__(self, pipe: Connection, steps: int) -> None:
        self._pipe, self._steps, self._lead_in = pipe, steps, 0
        self._times = [time.perf_counter()]

    def tick(self) -> None:
        if self._lead_in:
            self._lead_in -= 1
            self._times = [_when_idle()]
        elif len(self._times) < self._steps:
            self._times.append(time.perf_counter())
        else:
            seconds = [new - old for old, new in pairwise([*self._times, _when_idle()])]
            self._pipe.send(Lap(seconds, psutil.Process().memory_info().rss / 1e6))
            self._steps, self._lead_in = self._pipe.recv()
            self._times = [time.perf_counter()]


def _when_idle() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


class Race(NamedTuple):
    """The laps of each job that finished, and why each other job has none."""

    laps: dict[str, list[Lap]]
    absent: dict[str, Failed]

    @property
    def per_step(self) -> dict[str, list[float]]:
        return {name: [lap.per_step for lap in laps] for name, laps in self.laps.items()}


def folder_of(parent: Path, name: str) -> Path:
    """A job's folder. Compilers get its path on their command lines, so it has no spaces."""
    return parent / re.sub(r"\W+", "-", name)


def race(
    jobs: Mapping[str, Job],
    folder: Path,
    rounds: int,
    lap_seconds: float,
    seconds: float = 3600,
    together: bool = False,
) -> Race:
    """Warm the jobs up, one by one or `together`, then time them in turn, all within `seconds`."""
    deadline = time.monotonic() + seconds
    warm_by = deadline - min(_SECONDS_FOR_LAPS * len(jobs), seconds / 4)
    absent: dict[str, Failed] = {n: Missing(job.missing) for n, job in jobs.items() if job.missing}
    trials: dict[str, Trial] = {}

    def in_turn(action: Callable[[str], Any]) -> dict[str, Any]:
        answers = {}
        for name in [name for name in jobs if name not in absent]:
            try:
                answers[name] = action(name)
            except Failed as failure:
                log.warning("%s: %s", name, failure.details)
                absent[name] = failure
                trials[name].kill()
        return answers

    def start(name: str) -> None:
        job = jobs[name]
        trials[name] = stack.enter_context(Trial(job, folder_of(folder, name), job.warm_up))
        if not together:
            warm_up(name)

    def warm_up(name: str) -> None:
        trials[name].wait(warm_by - time.monotonic())

    def steps_in_a_lap(name: str) -> int:
        steps = 2
        while (taken := sum(lap(name, steps).seconds)) < lap_seconds / 10:
            steps *= 4
        return max(jobs[name].least_steps, round(steps * lap_seconds / taken))

    def lap(name: str, steps: int) -> Lap:
        # A job that hangs leaves half of the time to the others.
        left = (deadline - time.monotonic()) / min(len(jobs) - len(absent), 2)
        return trials[name].lap(steps, jobs[name].lead_in, left)

    with ExitStack() as stack:
        in_turn(start)
        if together:
            in_turn(warm_up)
        steps = in_turn(steps_in_a_lap)
        laps = [in_turn(lambda name: lap(name, steps[name])) for _ in range(rounds)]
    return Race({name: [each[name] for each in laps] for name in laps[-1]}, absent)
