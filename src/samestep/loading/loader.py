"""Runs a reader ahead of the training, in worker processes or in this one."""

import copy
import gc
import logging
import multiprocessing
import os
import pickle
import signal
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from multiprocessing import resource_tracker
from multiprocessing.reduction import ForkingPickler
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, Dataset, default_collate

from samestep._torch import forget_weights, shut_down_workers, workers_of
from samestep.loading.inheritance import reopen_inherited_files
from samestep.loading.reading import Collate, LocalBatch
from samestep.processes import die_with_parent, stop_signals_blocked
from samestep.task import Task, overrides

log = logging.getLogger(__name__)

_LEAVING_SECONDS = 5.0  # For the workers to finish the batches that they are reading.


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


class BatchOverdue(BaseException):
    """Carries an error out of a read, where an ordinary one would count as a bad sample."""


def load(
    reader: Callable[[int], LocalBatch], jobs: Sequence[int], workers: int, pin: bool
) -> Generator[LocalBatch, None, None]:
    """Yield `reader(job)` for each job, in order. Closing the generator ends the workers."""
    if workers and jobs:
        with _in_workers(reader, jobs, min(workers, len(jobs)), pin) as batches:
            for done in range(len(jobs)):
                if isinstance(batch := _next_batch(batches), _Undelivered):
                    jobs = jobs[done:]
                    break
                yield batch
            else:
                return
        log.error(  # Unlike a warning, this is shown whichever rank has it.
            f"A data worker could not hand over its batch ({batch.cause}), so the data is read "
            "without workers, which is slower. A batch must be picklable, and a few must fit in "
            "/dev/shm (Docker's --shm-size) and within the limit on open files (ulimit -n)."
        )
    batches = (_on_one_thread(reader, job) for job in jobs)
    for _ in jobs:
        yield _next_batch(batches)


def _next_batch(batches: Iterator[Any]) -> Any:
    try:
        return next(batches)
    except BatchOverdue as overdue:
        raise overdue.args[0] from None


def awaits_batch(frame: FrameType) -> bool:
    """Every wait for data has such a frame in its stack."""
    return frame.f_code is _next_batch.__code__


@contextmanager
def _in_workers(
    reader: Callable[[int], LocalBatch], jobs: Sequence[int], workers: int, pin: bool
) -> Iterator[Iterator[Any]]:
    loader = DataLoader(
        _Jobs(reader),
        batch_size=None,
        sampler=jobs,
        num_workers=workers,
        collate_fn=_Parcel,
        pin_memory=pin,
        worker_init_fn=partial(_start_worker, os.getpid()),
        generator=torch.Generator(),
    )
    if os.name == "posix" and _start_method() != "fork":
        resource_tracker.ensure_running()  # Started inside the block below, it would lift it.
    # Workers inherit the block, so they outlive a signal to the group and feed the last step.
    with stop_signals_blocked(), _garbage_frozen():
        iterator = iter(loader)
    try:
        yield iterator
    finally:
        _end_workers(iterator)


def _end_workers(iterator: Any) -> None:
    """The loader would wait for each stuck worker in turn, and they are deaf to its SIGTERM."""
    workers = workers_of(iterator)

    def kill() -> None:
        for worker in workers:
            if worker.is_alive():
                worker.kill()

    deadline = threading.Timer(_LEAVING_SECONDS, kill)
    deadline.start()
    try:
        with suppress(RuntimeError):  # By which the loader reports that a worker was killed.
            shut_down_workers(iterator)
    finally:
        deadline.cancel()
        kill()
        for worker in workers:
            worker.join(_LEAVING_SECONDS)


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

    def __getitem__(self, job: int) -> "LocalBatch | _Undelivered":
        try:
            return self._reader(job)
        except RuntimeError as error:
            if "</torch_" not in str(error):  # PyTorch collates straight into shared memory.
                raise
            return _Undelivered.because(error)


class _Undelivered(NamedTuple):
    """What arrives in the place of a batch that could not leave its worker."""

    cause: str

    @classmethod
    def because(cls, error: Exception) -> "_Undelivered":
        return cls(f"{type(error).__name__}: {error}")


class _Parcel:
    """A batch on its way. A queue drops what it cannot pickle, and the loader would wait for it."""

    def __init__(self, batch: Any) -> None:
        self._batch = batch

    def __reduce__(self) -> tuple[Any, ...]:
        try:
            return _unpacked, (bytes(ForkingPickler.dumps(self._batch)),)
        except Exception as error:
            return _Undelivered, tuple(_Undelivered.because(error))


def _unpacked(pickled: bytes) -> Any:
    try:
        return pickle.loads(pickled)
    except Exception as error:
        return _Undelivered.because(error)


def _start_worker(parent: int, _worker: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # For Windows, which cannot block signals.
    reopen_inherited_files()
    if _start_method() == "forkserver":  # Its parent is the server, which waits for its workers.
        threading.Thread(target=_die_with_trainer, name="trainer watch", daemon=True).start()
    else:
        die_with_parent(parent)


def _die_with_trainer() -> None:
    if trainer := multiprocessing.parent_process():
        trainer.join()
        os._exit(1)
