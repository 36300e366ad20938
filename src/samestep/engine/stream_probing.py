"""Finds out whether the readers of a stream share it out, or each read the same samples."""

from contextlib import closing
from dataclasses import replace
from itertools import combinations, islice
from typing import Any

from samestep.cluster.world import World
from samestep.engine.probing import content
from samestep.errors import InputError
from samestep.loading.streams import BEGINNING, StreamReader

Contents = list[list[Any]]

_SAMPLES = 4

WORKERS_ALIKE = (
    "The data workers all read the same samples of the stream. Let each take its share, by "
    "torch.utils.data.get_worker_info(), or set workers=1."
)
PROCESSES_ALIKE = (
    "Several processes all read the same samples of the stream. Let each take its share in "
    "dataset(), by torch.distributed.get_rank() and get_world_size() where it is_initialized()."
)


def require_distinct_readers(reader: StreamReader, world: World) -> None:
    if world.size == 1 and reader.workers < 2:
        return
    own = first_samples(reader)
    if any_alike(own):
        raise InputError(WORKERS_ALIKE)
    if any_alike(world.all_gather(own[0])):
        raise InputError(PROCESSES_ALIKE)


def first_samples(reader: StreamReader) -> list[Contents]:
    """A few from each of a rank's workers."""
    with closing(probe(reader, _SAMPLES).read(BEGINNING)) as batches:
        first = list(islice(batches, max(1, reader.workers)))
    return [batch.microbatches[0] for batch, place in first if place["epoch"] == 0]


def probe(reader: StreamReader, rows: int) -> StreamReader:
    """The same reader, but its batches are the `Contents` of so many samples."""
    return replace(reader, collate=_contents, spans=[(0, rows)], pin=False)


def any_alike(readings: list[Contents]) -> bool:
    """Samples that are all the same, or that cannot be told apart, are no sign."""
    telling = [each for each in readings if any(sample != each[0] for sample in each)]
    return any(one == other for one, other in combinations(telling, 2))


def _contents(samples: list[Any]) -> Contents:
    return [content(sample) for sample in samples]
