"""Jobs in processes of their own, which stand still until it is their turn to be timed.

A trainer may change its whole process (the allocator, cuDNN's switches), so none shares one.
Taking turns lets jobs compile side by side, and spreads a machine's drift evenly over them.
"""

import logging
import multiprocessing
import os
import signal
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from itertools import pairwise
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch

from benchmarks.internals import TRAINING_MODULE
from benchmarks.jobs import Job

log = logging.getLogger(__name__)

MISSING = "missing"

_PROCESSES = multiprocessing.get_context("forkserver")
_COMPILING_SECONDS = 20 * 60


def preload(*modules: str) -> None:
    """Import these once for all later trials. Only a call before the first trial counts."""
    _PROCESSES.set_forkserver_preload(["torch._dynamo", TRAINING_MODULE, *modules])


def apart(folder: Path, function: Callable[..., Any], *arguments: Any) -> Any:
    """Call `function(folder, *arguments)` in a process of its own."""
    with ProcessPoolExecutor(1, _PROCESSES, _settle_in, (folder,)) as pool:
        call = pool.submit(function, folder, *arguments)
        if (error := call.exception()) is not None:
            raise Failed.of(error)
        return call.result()


def _settle_in(folder: Path) -> None:
    """Keep this process's messages and temporary files in `folder`."""
    multiprocessing.set_start_method(None, force=True)  # Data workers start as they usually do.
    folder.mkdir(parents=True, exist_ok=True)
    os.environ["TMPDIR"] = tempfile.tempdir = str(folder)
    os.environ["SAMESTEP_CACHE"] = str(folder.parent / "cache")
    with (folder / "output.txt").open("a") as output:
        for stream in (1, 2):
            os.dup2(output.fileno(), stream)


class Failed(Exception):
    """A job raised an error, died or ran out of time."""

    @classmethod
    def of(cls, error: BaseException) -> "Failed":
        failure = cls(f"{type(error).__name__}: {error}".splitlines()[0])
        failure.add_note("".join(traceback.format_exception(error)))
        return failure


class Lap(NamedTuple):
    seconds: list[float]
    """Of each step. On a GPU only their sum has meaning."""
    megabytes: float
    """The process's resident memory afterwards."""

    @property
    def per_step(self) -> float:
        return sum(self.seconds) / len(self.seconds)


class Trial:
    """Starts a job, which takes `first` steps. The first lap includes its set-up."""

    def __init__(self, job: Job, folder: Path, first: int) -> None:
        self.folder = folder
        self._pipe, theirs = _PROCESSES.Pipe()
        self._process = _PROCESSES.Process(target=_serve, args=(job, folder, first, theirs))
        self._process.start()
        theirs.close()

    def go(self, steps: int, lead_in: int = 0) -> None:
        """`lead_in` untimed steps come first, to use up what was loaded during the pause."""
        self._pipe.send((steps, lead_in))

    def paused(self) -> bool:
        return self._pipe.poll()

    def wait(self, seconds: float = 600) -> Any:
        """The lap in hand. If the job ends first, its task's `result()`, where it has one."""
        if not self._pipe.poll(max(seconds, 0)):
            raise Failed("out of time")
        try:
            answer = self._pipe.recv()
        except EOFError:
            raise Failed("the process died") from None
        if isinstance(answer, Failed):
            raise answer
        return answer

    def lap(self, steps: int, lead_in: int = 0) -> Lap:
        self.go(steps, lead_in)
        return self.wait()

    def kill(self) -> None:
        """SIGKILL, to the job and its workers."""
        if self._process.is_alive():
            with suppress(ProcessLookupError):  # It has not made its group yet.
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.kill()
        self._process.join()

    def __enter__(self) -> "Trial":
        return self

    def __exit__(self, *_error: object) -> None:
        self.kill()
        self._pipe.close()


class _Clock:
    """Ticks before each step, and holds the job there when a lap is over."""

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


def _serve(job: Job, folder: Path, first: int, pipe: Connection) -> None:
    os.setsid()
    _settle_in(folder)
    if job.threads is not None:
        torch.set_num_threads(job.threads)
    try:
        task = job.run(folder, _Clock(pipe, first).tick)
        pipe.send(task.result() if hasattr(task, "result") else None)
    except Exception as error:
        pipe.send(Failed.of(error))


@contextmanager
def scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="bench-", ignore_cleanup_errors=True) as folder:
        yield Path(folder)


class Race(NamedTuple):
    laps: dict[str, list[Lap]]
    absent: dict[str, str]
    """Why a job has no laps: "missing", or how it failed."""

    @property
    def per_step(self) -> dict[str, list[float]]:
        return {name: [lap.per_step for lap in laps] for name, laps in self.laps.items()}

    @property
    def failed(self) -> bool:
        return any(reason != MISSING for reason in self.absent.values())


def race(
    jobs: Mapping[str, Job], folder: Path, rounds: int, lap_seconds: float, together: bool = False
) -> Race:
    """Warm the jobs up, `together` if they compile, then time them in turn."""
    absent = {name: MISSING for name, job in jobs.items() if job.missing}
    trials: dict[str, Trial] = {}

    def in_turn(action: Callable[[str], Any]) -> dict[str, Any]:
        answers = {}
        for name in [name for name in jobs if name not in absent]:
            try:
                answers[name] = action(name)
            except Failed as failure:
                log.warning("%s failed", name, exc_info=failure)
                absent[name] = f"failed ({failure})"
                trials[name].kill()
        return answers

    def start(name: str) -> None:
        trials[name] = stack.enter_context(Trial(jobs[name], folder / name, jobs[name].warm_up))
        if not together:
            trials[name].wait()

    def steps_in_a_lap(name: str) -> int:
        steps = 2
        while (seconds := sum(lap(name, steps).seconds)) < lap_seconds / 10:
            steps *= 4
        return max(2, round(steps * lap_seconds / seconds))

    def lap(name: str, steps: int) -> Lap:
        return trials[name].lap(steps, jobs[name].lead_in)

    with ExitStack() as stack:
        in_turn(start)
        if together:
            deadline = time.monotonic() + _COMPILING_SECONDS
            in_turn(lambda name: trials[name].wait(deadline - time.monotonic()))
        steps = in_turn(steps_in_a_lap)
        laps = [in_turn(lambda name: lap(name, steps[name])) for _ in range(rounds)]
    return Race({name: [each[name] for each in laps] for name in laps[-1]}, absent)
