"""The training batches of one rank, by step."""

import copy
from collections.abc import Callable, Generator, Mapping
from dataclasses import replace
from typing import Any

from samestep.data.sampling.views import sampler_of
from samestep.errors import InputError
from samestep.loading.division import BatchSplit
from samestep.loading.loader import collate_of, load
from samestep.loading.order import Order
from samestep.loading.reading import LocalBatch, TrainingReader, Unreadable
from samestep.task import Task

Gather = Callable[[Any], list[Any]]
"""From this rank's value to those of all ranks."""


class Feed:
    """The source of one rank's training batches. It owns their division into microbatches.

    The workers read ahead while steps are asked for in order. Any other step restarts them there.
    """

    def __init__(self, task: Task, dataset: Any, rank: int = 0, ranks: int = 1) -> None:
        self.dataset, self._task, self._rank = dataset, task, rank
        self.steps_per_epoch = self._count_an_epoch()
        self.split = BatchSplit(task.config.batch_size, task.group_size, ranks)
        self._workers, self._pin, self._last = 0, False, 0
        self._loader: Generator[LocalBatch, None, None] | None = None
        self._coming = range(0)
        self._ready: dict[int, LocalBatch] = {}

    def _count_an_epoch(self) -> int:
        self._order = order_of(self._task, self.dataset)
        return self._order.steps_per_epoch

    def epochs_after(self, step: int) -> float:
        return step / self.steps_per_epoch

    def take_up(self, step: int, saved: Mapping[str, Any], workers: int) -> int:
        """Go on after `step` from what `state_dict` gave. Returns how many `workers` must read."""
        return workers

    def state_dict(self, step: int, gather: Gather = lambda own: [own]) -> dict[str, Any]:
        """Its parts of a checkpoint: none, since a batch follows from the step's number."""
        return {}

    def prefetch(self, workers: int, pin: bool, last: int) -> None:
        """Read ahead in so many processes, up to the step `last`."""
        self._workers, self._pin, self._last = workers, pin, last

    def peek(self, step: int) -> LocalBatch:
        """Wait for a step's batch, and keep it for `pop`."""
        if step not in self._ready:
            if self._loader is None or step not in self._coming[:1]:
                self.close()
                self._loader = self._start(step)
            coming, self._coming = self._coming[1:], range(0)  # An exception ends the loader.
            self._ready[step], self._coming = next(self._loader), coming
        if not (batch := self._ready[step]).microbatches:
            raise too_many_unreadable(batch.unreadable[-1], self._task.config.faults.bad_samples)
        return batch

    def pop(self, step: int) -> LocalBatch:
        self.peek(step)
        return self._ready.pop(step)

    def copy(self, step: int) -> LocalBatch:
        """For a trial, which may change its batch in place."""
        return copy.deepcopy(self.peek(step))

    @property
    def microbatch(self) -> int | None:
        """The most samples in a forward pass. None leaves the rank's rows in one piece."""
        return self.split.microbatch

    def divide(self, microbatch: int | None, passes: int | None = None) -> None:
        if (split := replace(self.split, microbatch=microbatch, passes=passes)) == self.split:
            return
        self.close()
        self.split = split
        if self._task.sync_batch_norm and not (passes or split.is_even):
            raise InputError(
                "sync_batch_norm needs the same number of forward passes on every process, which "
                f"microbatch={microbatch} does not allow. Raise microbatch, or make "
                "batch_size a multiple of the number of processes."
            )

    @property
    def largest_pass(self) -> int:
        start, stop = self.split.of_microbatches(self._rank)[0]
        return stop - start

    def close(self) -> None:
        if self._loader is not None:
            self._loader.close()
        self._loader = None
        self._ready.clear()

    def _start(self, step: int) -> Generator[LocalBatch, None, None]:
        task, spans = self._task, self.split.of_microbatches(self._rank)
        tolerated = task.config.faults.bad_samples
        reader = TrainingReader(self.dataset, collate_of(task), self._order, spans, tolerated)
        self._coming = range(step, max(step, self._last) + 1)
        return load(reader, self._coming, self._workers, self._pin)


def order_of(task: Task, dataset: Any) -> Order:
    config, weights = task.config, task.sample_weights()
    return Order(len(dataset), config.batch_size, config.seed, weights, sampler_of(dataset))


def too_many_unreadable(sample: Unreadable, tolerated: int) -> InputError:
    beyond = (
        f" That is more than the {tolerated} that faults.bad_samples allows." if tolerated else ""
    )
    error = InputError(
        f"Cannot read training {sample}.{beyond} Fix or remove it, or raise faults.bad_samples "
        "to train with other samples in the place of such ones."
    )
    error.add_note(sample.trace)
    return error
