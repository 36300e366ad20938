"""Lets PyTorch's threads spin between operations only while nobody else needs their cores.

Spinning is the faster way to wait on an idle machine. On a busy one, a thread spins away its turn
while the thread that it waits for has none, and a step takes several times as long.

GNU OpenMP reads OMP_WAIT_POLICY once, when PyTorch is imported. It also stops spinning whenever it
has more threads than cores, as its manual says under GOMP_SPINCOUNT. So while the cores are crowded
it is given a team of idle threads. Those that compute stay as they are, and so do the results.
"""

import ctypes
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import psutil
import torch

from samestep._torch import openmp

_ROUND_SECONDS = 0.25
_SLACK_CORES = 0.3
_RESTING_CORES = 0.02


@contextmanager
def cores_shared() -> Iterator[None]:
    """It does nothing if the user has chosen how threads wait."""
    threads, done = torch.get_num_threads(), threading.Event()
    is_chosen = "OMP_WAIT_POLICY" in os.environ or "GOMP_SPINCOUNT" in os.environ
    if sys.platform == "linux" and threads > 1 and not is_chosen and openmp() is not None:
        readings = _crowding(threads, done)
        threading.Thread(target=_watch, args=[readings], name="core watch", daemon=True).start()
    try:
        yield
    finally:
        done.set()


def _watch(crowded: Iterator[bool]) -> None:
    for _ in filter(None, crowded):
        # A team lives as long as the thread that started it.
        holder = threading.Thread(target=_hold_team, args=[crowded], name="idle team", daemon=True)
        holder.start()
        holder.join()


def _hold_team(crowded: Iterator[bool]) -> None:
    library, size = openmp(), len(_own_cores()) + 1
    library.GOMP_parallel(ctypes.cast(library.omp_get_thread_num, ctypes.c_void_p), None, size, 0)
    while next(crowded, False):
        pass


def _crowding(threads: int, done: threading.Event) -> Iterator[bool]:
    """For each round, whether others left too few cores for `threads` in it and the one before."""
    cores, rounds = _own_cores(), 0
    before = _clocks(cores)
    while not done.wait(_ROUND_SECONDS):
        seconds, own, everyones = (now := _clocks(cores)) - before
        spare = len(cores) + _SLACK_CORES - (everyones - own) / seconds
        rounds = rounds + 1 if spare < threads and own > _RESTING_CORES * seconds else 0
        before = now
        yield rounds >= 2


def _own_cores() -> list[int]:
    return psutil.Process().cpu_affinity()


def _clocks(cores: list[int]) -> np.ndarray:
    """Seconds: on the wall, of this process's work, and of all work on these cores."""
    times = (each for core, each in enumerate(psutil.cpu_times(percpu=True)) if core in cores)
    busy = sum(each.user + each.nice + each.system for each in times)
    return np.array([time.monotonic(), time.process_time(), busy])
