"""The training batches of one rank, by step, from a stream."""

from collections.abc import Generator, Mapping
from contextlib import closing
from functools import partial
from typing import Any

from samestep.derivation import Stream, derive
from samestep.errors import InputError
from samestep.loading.feed import Feed, Gather
from samestep.loading.loader import collate_of
from samestep.loading.reading import LocalBatch
from samestep.loading.splits import dataset_of, is_stream
from samestep.loading.streams import BEGINNING, Place, StreamReader
from samestep.settings import Config, flatten
from samestep.task import Task, overrides

_DURATIONS = (
    *("schedule.warmup", "schedule.decay", "stop_after", "log.every"),
    *("evaluate.every", "checkpoint.every", "checkpoint.keep_every"),
)
_OF_A_SCHEDULE = {"step": ("schedule.milestones",), "plateau": ("schedule.every",)}


def feed_of(task: Task, dataset: Any, rank: int = 0, ranks: int = 1) -> Feed:
    return (StreamFeed if is_stream(dataset) else Feed)(task, dataset, rank, ranks)


class StreamFeed(Feed):
    """A feed that cannot compute a step's batch, and so keeps the places after the latest steps."""

    def __init__(self, task: Task, dataset: Any, rank: int = 0, ranks: int = 1) -> None:
        super().__init__(task, dataset, rank, ranks)
        self._places: dict[int, Place] = {0: BEGINNING}
        self.key = derive(task.config.seed, Stream.ITERABLE, rank)

    def _count_an_epoch(self) -> int:
        """The whole run, since nobody knows when a stream ends."""
        _refuse_epochs(config := self._task.config)
        if overrides(self._task, "sample_weights") and self._task.sample_weights() is not None:
            raise InputError("A stream cannot be drawn from by sample_weights(). Remove that.")
        if config.optimizer.passes:
            raise InputError(
                "A stream gives each number of processes other samples, so optimizer.passes cannot "
                "keep the bits. Set optimizer.passes=null, or read it with samestep.data.Shards."
            )
        return config.steps

    def epochs_after(self, step: int) -> float:
        """Only whole ones can be counted."""
        return float(self._places[step]["epoch"])

    def take_up(self, step: int, saved: Mapping[str, Any], workers: int) -> int:
        """By itself a stream gets at most one worker, since each reads all of it unless told."""
        asked = self._task.config.workers
        if "stream" not in saved:
            return min(workers, 1) if asked == "auto" else asked
        places, workers = saved["stream"]["places"], saved["stream"]["workers"]
        if len(places) != self.split.processes or asked not in ("auto", workers):
            raise InputError(
                "A stream goes on only with the readers that began it. Give "
                f"processes={len(places)} workers={workers}, or start another run with init_from."
            )
        self._places[step] = places[self._rank]
        return workers

    def state_dict(self, step: int, gather: Gather = lambda own: [own]) -> dict[str, Any]:
        return {"stream": {"workers": self._workers, "places": gather(self._places[step])}}

    def pop(self, step: int) -> LocalBatch:
        batch = super().pop(step)
        # The step may be tried again in smaller parts.
        self._places = {n: place for n, place in self._places.items() if n == 0 or n >= step - 1}
        return batch

    def reader(self, workers: int) -> StreamReader:
        task, spans = self._task, self.split.of_microbatches(self._rank)
        make = partial(dataset_of, task, "train")
        return StreamReader(make, collate_of(task), spans, self.key, workers, self._pin)

    def _start(self, step: int) -> Generator[LocalBatch, None, None]:
        self._coming = range(step, 2**62)
        known = max(number for number in self._places if number < step)
        return self._batches(known, step)

    def _batches(self, known: int, first: int) -> Generator[LocalBatch, None, None]:
        with closing(self.reader(self._workers).read(self._places[known])) as batches:
            for number, (batch, place) in enumerate(batches, known + 1):
                self._places[number] = place
                if number >= first:
                    yield batch


def _refuse_epochs(config: Config) -> None:
    values, names = flatten(config), (*_DURATIONS, *_OF_A_SCHEDULE.get(config.schedule.name, ()))
    in_epochs = ["epochs"] * (config.steps is None) + [n for n in names if "ep" in str(values[n])]
    if in_epochs:
        name = in_epochs[0]
        raise InputError(
            f"The training data is a stream (an IterableDataset), whose epochs cannot be counted "
            f"beforehand, but {name}={values[name]}. Give "
            + ("steps= instead." if name == "epochs" else "a number of steps or a percentage.")
        )
