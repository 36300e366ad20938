"""Runs a reader ahead of the training, in worker processes or in this one."""

import copy
import gc
import logging
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import cached_property, partial
from multiprocessing import resource_tracker
from types import FrameType
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, default_collate

from samestep._torch import (
    forget_weights,
    shut_down_workers,
    unwatch_workers,
    watch_workers,
    workers_of,
)
from samestep.allocator import keep_freed_memory
from samestep.loading.handover import Outbox, Parcel, Undelivered, forget_blocks
from samestep.loading.inheritance import reopen_inherited_files
from samestep.loading.reading import Collate, LocalBatch
from samestep.processes import die_with_parent, interrupt_deferred, stop_signals_blocked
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


class Loader:
    """A reader with its worker processes, which wait between calls of `batches` until `close`."""

    def __init__(self, reader: Callable[[int], LocalBatch], workers: int, pin: bool) -> None:
        self._reader, self._workers, self._pin = reader, workers, pin
        self._jobs = _Jobs()
        self._loader: DataLoader | None = None
        self._iterator: Any = None

    def batches(self, jobs: Sequence[int]) -> Generator[LocalBatch, None, None]:
        """Yield `reader(job)` for each job, in order. Leaving early ends the workers."""
        done = 0
        try:
            if self._workers and jobs:
                self._hand_out(jobs)
            while self._workers and done < len(jobs):
                if isinstance(batch := next_batch(self._iterator), Undelivered):
                    self._do_without_workers(batch.cause)
                else:
                    done += 1
                    yield batch
        finally:
            if done < len(jobs):
                self.close()
        batches = (on_one_thread(self._reader, job) for job in jobs[done:])
        for _ in jobs[done:]:
            yield next_batch(batches)

    def close(self) -> None:
        iterator, self._iterator, self._loader = self._iterator, None, None
        if iterator is not None:
            end_workers(iterator)

    def _hand_out(self, jobs: Sequence[int]) -> None:
        self._jobs.numbers = jobs
        if self._loader is not None:
            iter(self._loader)
            return
        options = worker_options(min(self._workers, len(jobs)), self._pin)
        work = _Work(self._reader)
        self._loader = DataLoader(work, sampler=self._jobs, persistent_workers=True, **options)
        self._iterator = start(self._loader)

    def _do_without_workers(self, cause: str) -> None:
        self.close()
        self._workers = 0
        log.error(  # Unlike a warning, this is shown whichever rank has it.
            f"A data worker could not hand over its batch ({cause}), so the data is read "
            "without workers, which is slower. A batch must be picklable, and a few must fit in "
            "/dev/shm (Docker's --shm-size) and within the limit on open files (ulimit -n)."
        )


def load(
    reader: Callable[[int], LocalBatch], jobs: Sequence[int], workers: int, pin: bool
) -> Generator[LocalBatch, None, None]:
    """Yield `reader(job)` for each job, in order. Closing the generator ends the workers."""
    with closing(Loader(reader, workers, pin)) as loader:
        yield from loader.batches(jobs)


def worker_options(workers: int, pin: bool) -> dict[str, Any]:
    """For a DataLoader whose items are whole batches."""
    return {
        "batch_size": None,
        "num_workers": workers,
        "collate_fn": _unchanged,
        "pin_memory": pin,
        "worker_init_fn": partial(_start_worker, os.getpid()),
        "generator": torch.Generator(),
    }


def start(loader: DataLoader) -> Any:
    """Start its workers, and return its iterator."""
    if os.name == "posix" and _start_method() != "fork":
        resource_tracker.ensure_running()  # Started inside the block below, it would lift it.
    others, iterator = set(multiprocessing.active_children()), None
    try:
        # Workers inherit the block, so they outlive a signal to the group and feed the last step.
        with interrupt_deferred(), stop_signals_blocked(), _garbage_frozen():
            iterator = iter(loader)
            unwatch_workers(iterator)
    except BaseException:  # They are deaf to SIGTERM, so Python would wait for them at its exit.
        if iterator is not None:
            end_workers(iterator)
        for worker in set(multiprocessing.active_children()) - others:
            worker.kill()
        raise
    return iterator


def next_batch(batches: Iterator[Any]) -> Any:
    """Only here is a dead worker an error. Elsewhere it would pass for that of a loss or a read."""
    try:
        watch_workers(batches)
        return next(batches)
    except BatchOverdue as overdue:
        raise overdue.args[0] from None
    finally:
        unwatch_workers(batches)


def awaits_batch(frame: FrameType) -> bool:
    """Every wait for data has such a frame in its stack."""
    return frame.f_code is next_batch.__code__


def end_workers(iterator: Any) -> None:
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
        forget_blocks(worker.pid for worker in workers)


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


def on_one_thread(read: Callable[..., Any], *arguments: Any) -> Any:
    """Read as a worker would: a large sum rounds differently on several threads."""
    threads = torch.get_num_threads()
    if threads == 1:
        return read(*arguments)
    torch.set_num_threads(1)
    try:
        return read(*arguments)
    finally:
        torch.set_num_threads(threads)


class _Jobs:
    """A DataLoader's sampler, which can be given new numbers."""

    numbers: Sequence[int] = ()

    def __iter__(self) -> Iterator[int]:
        return iter(self.numbers)


class _Work(Dataset):
    """What a worker does with a job, in the form that a DataLoader takes."""

    def __init__(self, reader: Callable[[int], LocalBatch]) -> None:
        self._reader = reader

    @cached_property
    def _outbox(self) -> Outbox:
        outbox = Outbox()
        outbox.collate_here()
        return outbox

    def __getitem__(self, job: int) -> Parcel | Undelivered:
        try:
            return self._outbox.pack(self._reader(job))
        except RuntimeError as error:
            if "</torch_" not in str(error):  # Collating needs shared memory too.
                raise
            return Undelivered.because(error)


def _unchanged(parcel: Any) -> Any:
    return parcel


def _start_worker(parent: int, _worker: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # For Windows, which cannot block signals.
    reopen_inherited_files()
    keep_freed_memory()
    if _start_method() == "forkserver":  # Its parent is the server, which waits for its workers.
        threading.Thread(target=_die_with_trainer, name="trainer watch", daemon=True).start()
    else:
        die_with_parent(parent)


def _die_with_trainer() -> None:
    if trainer := multiprocessing.parent_process():
        trainer.join()
        os._exit(1)
