"""Reads the samples of one batch and collates them. This is what runs in a data worker."""

import bdb
import traceback
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from torch.utils.data import default_collate

from samestep.data.sampling.views import has_packs, holders_in, holders_of, source_of
from samestep.derivation import GOLDEN, Stream, derive
from samestep.errors import InputError
from samestep.loading.batched import BatchedReads
from samestep.loading.division import Span, split
from samestep.loading.order import Order
from samestep.loading.references import WIDTH
from samestep.loading.seeding import Seeder, lent
from samestep.randomness import seed_host

Collate = Callable[[list[Any]], Any]

_ATTEMPTS = 200  # Replacements tried for one place in a batch.


class Unreadable(NamedTuple):
    """A sample that could not be read, and why."""

    sample: int
    source: str | None
    cause: str
    trace: str

    def __str__(self) -> str:
        return f"sample {self.sample}{f' ({self.source})' if self.source else ''}: {self.cause}"


class LocalBatch(NamedTuple):
    """One rank's part of a batch. `indices` are those read, in order over `microbatches`."""

    microbatches: list[Any]
    sizes: list[int]
    indices: list[int]
    unreadable: list[Unreadable]


class SampleReader:
    """A dataset whose samples are read under a given seed."""

    def __init__(self, dataset: Any) -> None:
        self.dataset, self._seed = dataset, Seeder(dataset)
        self._distant: dict[int, list[Any]] = {}

    def sample(self, index: int, key: int) -> Any:
        """The sample with the randomness of `key`, or an `Unreadable` that says why not."""
        self._seed(key)
        try:
            if self._may_lend and (generators := self._distant_generators(index)):
                with lent(generators, key):
                    return self.dataset[index]
            return self.dataset[index]
        except (MemoryError, ImportError, bdb.BdbQuit):
            raise  # Not this sample's fault.
        except Exception as error:
            return Unreadable(
                index, source_of(self.dataset, index), _cause(error), traceback.format_exc()
            )

    # Generators are looked for where the reading is done: a spawned worker has its own globals.

    @cached_property
    def _may_lend(self) -> bool:
        holders = holders_in(self.dataset)
        return len(holders) > WIDTH or bool(self._seed.distant(holders))

    def _distant_generators(self, index: int) -> list[Any]:
        """Only those of the parts that hold the item, since a dataset may join thousands."""
        parts = {id(part): part for part in holders_of(self.dataset, index)}
        for name in parts.keys() - self._distant.keys():
            self._distant[name] = self._seed.distant(parts[name])
        return list({id(x): x for name in parts for x in self._distant[name]}.values())


class _BatchReader(SampleReader):
    """A reader that collates its samples into microbatches."""

    def __init__(self, dataset: Any, collate: Collate) -> None:
        super().__init__(dataset)
        self._collate = collate
        if collate is default_collate and has_packs(dataset):
            raise InputError(
                "An item of samestep.data.pack is a list of samples, and such lists do not stack. "
                "Give the task a method collate(self, samples) that joins each list into one row."
            )

    def _together(self, indices: Sequence[int]) -> list[tuple[int, Any]] | None:
        """Each index with its sample, if the dataset can give them all in one call."""
        samples = self._batched.samples(indices) if self._batched else None
        return None if samples is None else list(zip(indices, samples, strict=True))

    @cached_property
    def _batched(self) -> BatchedReads | None:
        """None for a dataset that has generators of its own, since it evidently draws."""
        reads = BatchedReads(self.dataset)
        holders = holders_in(self.dataset) if reads.is_possible else []
        draws = self._seed.has_stored or any(map(self._seed.distant, holders))
        return reads if reads.is_possible and not draws else None

    def collated(self, samples: list[Any], key: int) -> Any:
        seed_host(key)
        if not self._collates_generators:
            return self._collate(samples)
        with lent(self._collates_generators, key):
            return self._collate(samples)

    @cached_property
    def _collates_generators(self) -> list[Any]:
        return self._seed.distant(self._collate)

    def _batch(
        self, read: list[tuple[int, Any]], spans: list[Span], bad: list[Unreadable], key: int
    ) -> LocalBatch:
        batches, rows = [], iter(read)
        for start, stop in spans:
            samples = [row[1] for row in islice(rows, stop - start)]
            batches.append(self.collated(samples, derive(key, Stream.COLLATE, start)))
        return LocalBatch(
            batches, [stop - start for start, stop in spans], [row[0] for row in read], bad
        )


def _cause(error: Exception) -> str:
    if isinstance(error, InputError):
        return str(error)
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__}: {error} (raised at {Path(frame.filename).name}:{frame.lineno})"


class TrainingReader(_BatchReader):
    """A function from a step to the `spans` of its batch. Unreadable samples are replaced."""

    def __init__(
        self, dataset: Any, collate: Collate, order: Order, spans: list[Span], tolerated: int
    ) -> None:
        super().__init__(dataset, collate)
        self._order, self._spans = order, spans
        self._rows = [row for span in spans for row in range(*span)]
        self._attempts = _ATTEMPTS if tolerated else 1

    def __call__(self, step: int) -> LocalBatch:
        key = derive(self._order.seed, Stream.SAMPLE, step)
        indices = self._order.indices(step)
        if read := self._together([indices[row] for row in self._rows]):
            return self._batch(read, self._spans, [], key)
        read, bad = self._seed.sparingly(lambda: self._read(step, indices, key))
        return self._batch(read, self._spans if read else [], bad, key)

    def _read(
        self, step: int, indices: list[int], step_key: int
    ) -> tuple[list[tuple[int, Any]], list[Unreadable]]:
        """Gives no samples at all if some place cannot be filled."""
        read, bad = [], []
        for row in self._rows:
            index, key = indices[row], (step_key + row * GOLDEN) % 2**63
            attempt = 0
            while isinstance(sample := self.sample(index, key), Unreadable):
                bad.append(sample)
                index, attempt = self._order.replacement(step, row, attempt), attempt + 1
                if attempt == self._attempts:
                    return [], bad
            read.append((index, sample))
        return read, bad


class EvaluationReader(_BatchReader):
    """A function from a batch's number to that batch. Unreadable samples are left out.

    The batches do not depend on the number of processes, so neither do the scores.
    """

    def __init__(
        self,
        dataset: Any,
        collate: Collate,
        indices: Sequence[int],
        batch_size: int,
        microbatch: int | None,
        seed: int,
    ) -> None:
        super().__init__(dataset, collate)
        self._indices, self._batch_size, self._key = (
            indices,
            batch_size,
            derive(seed, Stream.EVALUATION),
        )
        self._microbatch = microbatch or batch_size

    def __call__(self, number: int) -> LocalBatch:
        indices = self._indices[number * self._batch_size : (number + 1) * self._batch_size]
        samples = self._together(indices) or [
            (index, self.sample(index, derive(self._key, index))) for index in indices
        ]
        bad = [sample for _, sample in samples if isinstance(sample, Unreadable)]
        read = [row for row in samples if not isinstance(row[1], Unreadable)]
        spans = split((0, len(read)), -(-len(read) // self._microbatch))
        return self._batch(read, spans, bad, derive(self._key, number))
