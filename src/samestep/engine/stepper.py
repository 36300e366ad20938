"""Feeds the step its batches, and divides them further when memory runs out."""

import copy
import logging
import time
from collections import deque
from collections.abc import Generator
from dataclasses import replace
from typing import Any

import torch

from samestep.cluster.world import World
from samestep.engine.batches import to_device
from samestep.engine.memory import is_out_of_memory
from samestep.engine.runtime import Runtime
from samestep.engine.state import State
from samestep.engine.step.graph import Graph
from samestep.engine.step.step import Outcome, Step
from samestep.errors import InputError, RunError
from samestep.loading.loader import collate_of, load
from samestep.loading.order import Order, Shares
from samestep.loading.reading import Load, TrainingReader, Unreadable, check_dataset
from samestep.optim.schedules import Schedule
from samestep.randomness import derive, seed_host
from samestep.task import Task

log = logging.getLogger(__name__)


def dataset_of(task: Task, split: str) -> Any:
    """Seeded alike for every split, so that a random split made in each call is the same one."""
    seed_host(derive(task.config.seed, "dataset"))
    dataset = task.dataset(split)
    if dataset is not None:
        check_dataset(dataset, split)
    elif split == "train":
        raise InputError(f'{type(task).__name__}.dataset("train") returned None. Return the data.')
    return dataset


def identity_of(dataset: Any) -> tuple[int, str | None]:
    """What a resume compares: the length, and the fingerprint where there is one."""
    found = getattr(dataset, "fingerprint", None)
    return len(dataset), None if found is None else str(found() if callable(found) else found)


def order_of(task: Task, dataset: Any) -> Order:
    return Order(len(dataset), task.config.batch_size, task.config.seed, task.sample_weights())


def too_many_unreadable(sample: Unreadable, tolerated: int) -> InputError:
    beyond = (
        f" That is more than the {tolerated} that faults.bad_samples allows." if tolerated else ""
    )
    error = InputError(
        f"Cannot read training {sample}.{beyond} Mend or remove it, or raise faults.bad_samples "
        "to train with other samples in the place of such ones."
    )
    error.add_note(sample.trace)
    return error


class Stepper:
    """Takes the steps from `first` on, in order."""

    def __init__(
        self, state: State, dataset: Any, order: Order, choices: Runtime, group: World, first: int
    ) -> None:
        task = state.task
        self.state, self.order, self.choices, self.group = state, order, choices, group
        self.schedule = Schedule(task.config, order.steps_per_epoch)
        self.shares = Shares(order.batch_size, task.group_size, group.size, choices.microbatch)
        self.step = Step(state, self.schedule, choices, group, self.shares)
        self.graph: Graph | None = None
        self.next = first
        self.waited = 0.0
        """Seconds spent waiting for data."""
        self._dataset = dataset
        self._loads: Generator[Load, None, None] | None = None
        self._ahead: deque[Load] = deque()
        self._check_shared_statistics()

    def close(self) -> None:
        if self._loads is not None:
            self._loads.close()
        self._loads = None
        self._ahead.clear()

    def peek(self, ahead: int = 0) -> Load:
        """The load of step `next + ahead`."""
        config, started = self.state.task.config, time.perf_counter()
        if self._loads is None:
            self._loads = self._start_loading()
        while len(self._ahead) <= ahead:
            self._ahead.append(next(self._loads))
        self.waited += time.perf_counter() - started
        if not (loaded := self._ahead[ahead]).microbatches:
            raise too_many_unreadable(loaded.unreadable[-1], config.faults.bad_samples)
        return loaded

    def _start_loading(self) -> Generator[Load, None, None]:
        task, spans = self.state.task, self.shares.of_microbatches(self.group.rank)
        tolerated = task.config.faults.bad_samples
        reader = TrainingReader(self._dataset, collate_of(task), self.order, spans, tolerated)
        # One past the end, since a rehearsal compares two steps.
        steps = range(self.next, self.schedule.total + 2)
        return load(reader, steps, self.choices.workers, pin=self.choices.device.type == "cuda")

    def borrow(self, ahead: int = 0) -> list[Any]:
        """A copy of a coming step's microbatches, on the device."""
        return to_device(copy.deepcopy(self.peek(ahead).microbatches), self.choices.device)

    def take(self) -> tuple[Outcome, list[Unreadable]]:
        while True:
            loaded, exchanges = self.peek(), self.group.exchanges
            try:
                outcome = self._run(to_device(loaded.microbatches, self.choices.device))
                break
            except Exception as error:
                # Once this process has joined a collective of the step, it cannot go back alone.
                alone = self.group.exchanges == exchanges and not self._shares_statistics
                smaller = self.halved(error, possible=alone)
            self.set_microbatch(smaller)  # Out here, the failed pass's memory has been freed.
        self._ahead.popleft()
        self.next += 1
        return outcome, loaded.unreadable

    def _run(self, batches: list[Any]) -> Outcome:
        self.step.prepare(self.next)
        if self.graph is not None and self.graph.fits(batches):
            return self.graph.run(batches)
        return self.step.run(batches)

    def halved(self, error: Exception, possible: bool = True) -> int:
        """The microbatch to try after `error`, which is raised again if that would not help."""
        start, stop = self.shares.of_microbatches(self.group.rank)[0]
        size, group_size = stop - start, self.shares.group_size
        if "Expected more than 1 value per channel" in str(error):
            raise InputError(
                "A forward pass got a single sample, too few for BatchNorm. Raise microbatch or "
                "batch_size, or use fewer processes."
            ) from error
        if not is_out_of_memory(error):
            raise error
        if size == group_size:
            raise RunError(
                f"Out of memory with only {size} sample(s) in a forward pass. Models too large for "
                "one device are not supported; make the model or its inputs smaller."
            ) from error
        smaller = -(-size // group_size // 2) * group_size
        if not possible or self.state.task.config.microbatch != "auto":
            raise RunError(
                f"Out of memory with {size} samples in a forward pass. Give the same command with "
                f"microbatch={smaller}."
            ) from error
        log.warning(
            f"Out of memory with {size} samples in a forward pass; now microbatch={smaller}."
        )
        return smaller

    def set_microbatch(self, microbatch: int | None) -> None:
        if microbatch == self.shares.microbatch:
            return
        self.close()
        self.choices.microbatch, self.choices.cuda_graph, self.graph = microbatch, False, None
        self.shares = replace(self.shares, microbatch=microbatch)
        self.step.divide(self.shares)
        self._check_shared_statistics()
        torch.cuda.empty_cache()

    @property
    def _shares_statistics(self) -> bool:
        return self.state.task.sync_batch_norm and self.group.size > 1

    def _check_shared_statistics(self) -> None:
        passes = {len(self.shares.of_microbatches(rank)) for rank in range(self.group.size)}
        if self._shares_statistics and len(passes) > 1:
            raise InputError(
                "sync_batch_norm needs the same number of forward passes on every process, which "
                f"microbatch={self.shares.microbatch} does not allow. Raise microbatch, or make "
                "batch_size a multiple of the number of processes."
            )
