"""Runs a reader ahead of the training, in worker processes or in this one."""

import copy
import gc
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from multiprocessing import resource_tracker
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, default_collate

from samestep._torch import forget_weights, shut_down_workers
from samestep.loading.reading import Collate, LocalBatch
from samestep.processes import die_with_parent, stop_signals_blocked
from samestep.task import Task, overrides


def collate_of(task: Task) -> Collate:
    """The task's `collate`, in a form that does not carry the model into spawned workers."""
    if not overrides(task, "collate"):
        return default_collate
    if _start_method() == "fork":
        return task.collate
    forget_weights(shell := copy.copy(task))
    return shell.collate


def _start_method() -> str:
    chosen = multiprocessing.get_start_method(allow_none=True)
    return chosen or multiprocessing.get_all_start_methods()[0]


def load(
    reader: Callable[[int], LocalBatch], jobs: Sequence[int], workers: int, pin: bool
) -> Generator[LocalBatch, None, None]:
    """Yield `reader(job)` for each job, in order. Closing the generator ends the workers."""
    if workers == 0 or not jobs:
        for job in jobs:
            yield _on_one_thread(reader, job)
        return
    loader = DataLoader(
        _Jobs(reader),
        batch_size=None,
        sampler=jobs,
        num_workers=min(workers, len(jobs)),
        collate_fn=_unchanged,
        pin_memory=pin,
        worker_init_fn=partial(_start_worker, os.getpid()),
        generator=torch.Generator(),
    )
    if os.name == "posix" and _start_method() != "fork":
        resource_tracker.ensure_running()  # Started inside the block below, it would lift it.
    # Workers inherit the block, so they outlive a signal to the group and feed the last step.
    with stop_signals_blocked(), _garbage_frozen():
        iterator: Any = iter(loader)
    try:
        yield from iterator
    finally:
        for worker in shut_down_workers(iterator):
            if worker.is_alive():  # Stuck in a read, and deaf to the loader's SIGTERM.
                worker.kill()
                worker.join()


@contextmanager
def _garbage_frozen() -> Iterator[None]:
    """A forked worker must not collect this process's garbage: freeing CUDA's objects aborts it."""
    was_frozen = gc.get_freeze_count()
    gc.freeze()
    try:
        yield
    finally:
        if not was_frozen:
            gc.unfreeze()


def _on_one_thread(reader: Callable[[int], LocalBatch], job: int) -> LocalBatch:
    """Read as a worker would: a large sum rounds differently on several threads."""
    threads = torch.get_num_threads()
    if threads == 1:
        return reader(job)
    torch.set_num_threads(1)
    try:
        return reader(job)
    finally:
        torch.set_num_threads(threads)


class _Jobs(Dataset):
    """A reader, in the form that a DataLoader takes."""

    def __init__(self, reader: Callable[[int], LocalBatch]) -> None:
        self._reader = reader

    def __getitem__(self, job: int) -> LocalBatch:
        return self._reader(job)


def _unchanged(loaded: Any) -> Any:
    return loaded


def _start_worker(parent: int, _worker: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # For Windows, which cannot block signals.
    if _start_method() == "forkserver":  # Its parent is the server, which waits for its workers.
        threading.Thread(target=_die_with_trainer, name="trainer watch", daemon=True).start()
    else:
        die_with_parent(parent)


def _die_with_trainer() -> None:
    if trainer := multiprocessing.parent_process():
        trainer.join()
        os._exit(1)
