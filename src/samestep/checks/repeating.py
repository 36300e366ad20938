"""Reads the same samples in workers, here and after a restart, and compares what comes."""

import copy
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from samestep.checks.finding import Verdict, explain
from samestep.checks.samples import labelled, name_of, scattered
from samestep.checks.sandbox import with_data
from samestep.derivation import Stream, derive
from samestep.engine.probing import FOLLOWS_CLOCK, content, follows_clock
from samestep.engine.runtime import single_process_runtime
from samestep.errors import RunError
from samestep.loading.loader import collate_of, load
from samestep.loading.reading import Collate, EvaluationReader, LocalBatch, Unreadable
from samestep.loading.splits import dataset_of, is_stream
from samestep.task import Task, overrides

_BATCHES, _SECONDS = 16, 1.0  # For one split.
_WORKERS = 2
_TRIES = 8  # A collate may draw and leave most batches alone.


class Reading(NamedTuple):
    """What one small batch held."""

    samples: dict[int, list[Any]]
    """The content at each index that could be read."""
    collated: list[Any]
    unreadable: list[Unreadable]


Readings = dict[tuple[str, int], Reading]
"""By split, and by the batch's number."""

Reread = Callable[[list[tuple[str, int]]], Readings]
"""Does `read_again` in a new interpreter, or raises a `RunError` with that one's error."""


class RepeatChecks:
    """The check that a position gives the same data everywhere.

    The workers read at once. As in a run, they are forked before this process has read anything.
    """

    def __init__(self, task: Task, datasets: dict[str, Any], restarted: Reread | None) -> None:
        self._task, self._datasets, self._restarted = task, datasets, restarted
        self._in_workers: Readings = {}
        self._workers_error: Exception | None = None
        if task.config.workers != 0:
            try:
                self._in_workers = self._read(_WORKERS)
            except Exception as error:
                self._workers_error = error

    def _read(self, workers: int) -> Readings:
        readings = {}
        for split, dataset in self._datasets.items():
            numbers = range(min(_BATCHES, -(-len(dataset) // _batch_size(self._task))))
            with closing(load(_reader(self._task, dataset), numbers, workers, pin=False)) as read:
                for number, batch in enumerate(_briefly(read)):
                    readings[split, number] = _reading(batch)
        return readings

    def repeats(self) -> Verdict:
        task, train = self._task, self._datasets.get("train")
        here = self._read(workers=0)
        if what := self._difference(here, read_again(task, list(here))):
            return "fault", (
                f"{what} differs between two reads at the same position, so a resume would see "
                "other data. Draw only from the global random generators, keep no counter or "
                "clock, sort file listings, and copy a stored sample before changing it."
            )
        if what := self._difference(here, self._in_workers):
            return "fault", (
                f"{what} is not the same in a data worker. Open files and connections in the "
                "process that reads them, and make no use of get_worker_info(); or set workers=0."
            )
        if train is not None and follows_clock(task, train, workers=0):
            return "fault", FOLLOWS_CLOCK
        return self._after_a_restart(here) or self._lesser_findings()

    def _after_a_restart(self, here: Readings) -> Verdict | None:
        try:
            restarted = self._restarted(list(here)) if self._restarted else {}
        except RunError as error:
            return "warning", (
                f"A new Python process cannot read the data, as a resume must: {error}. Let the "
                "task's own file set up all that it needs."
            )
        if what := self._difference(here, restarted):
            return "fault", (
                f"{what} differs in a new Python process, so a resume would see other data. Sort "
                "whatever comes from a set, do without hash(), and seed what is drawn on import."
            )
        return None

    def _lesser_findings(self) -> Verdict:
        task, train = self._task, self._datasets.get("train")
        if self._workers_error is not None:
            has_workers = single_process_runtime(task, {}).workers > 0
            return "fault" if has_workers else "warning", (
                f"Data workers fail. {explain(self._workers_error, 'Fix that, or set workers=0.')}"
            )
        if train is not None and collates_randomly(task, train):
            return "warning", (
                "collate draws random numbers. A resume is exact, but the draws change with "
                "microbatch and the number of processes. To avoid that, draw them in the "
                "dataset's __getitem__."
            )
        return "ok", "The same position gives the same sample."

    def _difference(self, these: Readings, those: Readings) -> str | None:
        """Names the first thing that differs. A sample that differs explains its batch."""
        pairs = [(place[0], these[place], those[place]) for place in these if place in those]
        for split, this, that in pairs:
            for index in this.samples | that.samples:
                if this.samples.get(index) != that.samples.get(index):
                    failed = (x for x in this.unreadable + that.unreadable if x.sample == index)
                    causes = "".join(f", which once gave {x.cause}," for x in failed)
                    return f"{split} {name_of(self._datasets[split], index)}{causes}"
        if any(this.collated != that.collated for _, this, that in pairs):
            return "What collate makes"
        return None


def read_again(task: Task, places: list[tuple[str, int]]) -> Readings:
    """From a new task and new datasets, in the other order."""
    task, train, val = with_data(type(task), task.config)
    readers = {split: _reader(task, dataset) for split, dataset in labelled(train, val).items()}
    readings = {}
    for split, number in reversed(places):
        (batch,) = load(readers[split], [number], workers=0, pin=False)
        readings[split, number] = _reading(batch)
    return readings


def collates_randomly(task: Task, dataset: Any) -> bool:
    if not overrides(task, "collate"):
        return False
    reader = EvaluationReader(dataset, task.collate, [], 1, None, 0)
    count = 2 * _batch_size(task)
    if is_stream(dataset):
        read: Iterable[Any] = islice(dataset_of(task, "train"), count)
    else:
        read = (reader.sample(index, 0) for index in scattered(dataset, count))
    samples = [sample for sample in read if not isinstance(sample, Unreadable)]
    with suppress(Exception):  # The step will show that.
        keys = (derive(Stream.COLLATE, number) for number in range(_TRIES))
        tries = [content(reader.collated(copy.deepcopy(samples), key)) for key in keys]
        return any(each != tries[0] for each in tries)
    return False


def _batch_size(task: Task) -> int:
    return max(2, task.group_size)


def _reader(task: Task, dataset: Any) -> EvaluationReader:
    size = _batch_size(task)
    indices = scattered(dataset, _BATCHES * size)
    return EvaluationReader(dataset, partial(_contents, collate_of(task)), indices, size, None, 0)


def _contents(collate: Collate, samples: list[Any]) -> tuple[list[Any], list[Any]]:
    """Of each sample, and of their batch. A collate that fails is left for the step to show."""
    each, collated = [content(sample) for sample in samples], []
    with suppress(Exception):
        collated = content(collate(samples))
    return each, collated


def _reading(batch: LocalBatch) -> Reading:
    each, collated = batch.microbatches[0] if batch.microbatches else ([], [])
    return Reading(dict(zip(batch.indices, each, strict=True)), collated, batch.unreadable)


def _briefly(batches: Iterable[LocalBatch]) -> Iterator[LocalBatch]:
    """One from each worker, and then for as long as there is time."""
    deadline = time.monotonic() + _SECONDS
    for count, batch in enumerate(batches, 1):
        yield batch
        if count >= _WORKERS and time.monotonic() > deadline:
            return
