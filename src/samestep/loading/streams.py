"""Reads an `IterableDataset` in batches, and tells after each where the stream stands."""

import copy
import warnings
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import count, islice
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info

from samestep.derivation import Stream, derive
from samestep.errors import InputError, RunError, require
from samestep.loading.division import Span
from samestep.loading.handover import Outbox, Undelivered
from samestep.loading.loader import end_workers, next_batch, on_one_thread, start, worker_options
from samestep.loading.reading import Collate, LocalBatch
from samestep.randomness import seed_host

Place = dict[str, Any]
"""The number of the epoch, and the loader's state within it."""

BEGINNING: Place = {"epoch": 0, "loader": {}}


@dataclass(frozen=True)
class StreamReader:
    """One rank's endless batches. A stream that ends is made anew, for the next epoch."""

    make: Callable[[], Any]
    collate: Collate
    spans: list[Span]
    key: int
    workers: int
    pin: bool = False

    def read(self, place: Place) -> Generator[tuple[LocalBatch, Place], None, None]:
        """Each batch that follows `place`, with the place after it."""
        state = place["loader"]
        for epoch in count(place["epoch"]):
            is_empty = not state
            with closing(self._epoch(epoch, state)) as batches:
                for batch, state in batches:
                    is_empty = False
                    yield batch, {"epoch": epoch, "loader": state}
            if is_empty:
                raise InputError(
                    f"The training stream ends before it has given {_rows(self.spans)} samples to "
                    "any data worker of this process. Give each process a share of the data, or "
                    "lower batch_size or workers."
                )
            state = {}

    def _epoch(self, epoch: int, state: Any) -> Generator[tuple[LocalBatch, Any], None, None]:
        stream = self.make()
        if hasattr(stream, "set_epoch"):
            stream.set_epoch(epoch)
        source = _Batches(stream, self.collate, self.spans, derive(self.key, epoch))
        kind = require("torchdata.stateful_dataloader", "streams").StatefulDataLoader
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "'set_vital' is deprecated")  # torchdata's own call.
            loader = kind(source, **worker_options(self.workers, self.pin))
        loader.load_state_dict(copy.deepcopy(state))
        iterator = start(loader) if self.workers else iter(loader)
        batches = (
            iterator if self.workers else iter(lambda: on_one_thread(next, iterator, None), None)
        )
        try:
            while True:
                try:
                    batch = next_batch(batches)
                except StopIteration:
                    return
                if isinstance(batch, Undelivered):
                    raise RunError(
                        f"A data worker could not hand over its batch ({batch.cause}). A batch "
                        "must be picklable, and a few must fit in /dev/shm."
                    )
                yield batch, copy.deepcopy(loader.state_dict())
        finally:
            if self.workers:
                end_workers(iterator)


def has_state(value: Any) -> bool:
    return all(callable(getattr(value, name, None)) for name in ("state_dict", "load_state_dict"))


class _Batches(IterableDataset):
    """A worker's whole batches, each read under its own seed.

    The state is that of the stream or its iterator. Without one, earlier batches are read again.
    """

    def __init__(self, stream: Any, collate: Collate, spans: list[Span], key: int) -> None:
        self._stream, self._collate, self._spans, self._key = stream, collate, spans, key
        self._state: dict[str, Any] = {"batches": 0, "ended": False}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._state = copy.deepcopy(state)

    def state_dict(self) -> dict[str, Any]:
        return copy.deepcopy(self._state)

    def __iter__(self) -> Iterator[Any]:
        worker, state = get_worker_info(), self._state
        if state["ended"]:  # Its own state may be back at the beginning by now.
            return
        key, rows = derive(self._key, worker.id if worker else 0), _rows(self._spans)
        seed_host(key)
        if "stream" in state:
            self._stream.load_state_dict(state["stream"])
        samples = iter(self._stream)
        if "iterator" in state:
            samples.load_state_dict(state["iterator"])
        holders = {"stream": self._stream, "iterator": samples is not self._stream and samples}
        holders = {name: holder for name, holder in holders.items() if has_state(holder)}
        outbox = Outbox()
        for number in count(state["batches"] if holders else 0):
            seed_host(own := derive(key, number))
            if len(read := list(islice(samples, rows))) < rows:
                break
            if number >= state["batches"]:
                state |= {name: holder.state_dict() for name, holder in holders.items()}
                state["batches"], batch = number + 1, self._collated(read, own)
                yield outbox.pack(batch) if worker else batch
        state["ended"] = True

    def _collated(self, samples: list[Any], key: int) -> LocalBatch:
        microbatches, first = [], self._spans[0][0]
        for begin, end in self._spans:
            seed_host(derive(key, Stream.COLLATE, begin))
            microbatches.append(self._collate(samples[begin - first : end - first]))
        return LocalBatch(microbatches, [end - begin for begin, end in self._spans], [], [])


def _rows(spans: list[Span]) -> int:
    return spans[-1][1] - spans[0][0]
