"""Finds out whether the readers of a stream share it out, or each read the same samples."""

import logging
from contextlib import closing
from dataclasses import replace
from itertools import combinations, islice, takewhile
from typing import Any, NamedTuple

from samestep.cluster.world import World
from samestep.engine.probing import content
from samestep.errors import InputError
from samestep.loading.streams import BEGINNING, StreamReader

log = logging.getLogger(__name__)

Contents = list[list[Any]]
"""For each sample, something to compare for each of its parts."""

_SAMPLES = 16
_FIXES = {
    "data workers": "by torch.utils.data.get_worker_info(), or set workers=1",
    "processes": (
        "in dataset(), by torch.distributed.get_rank() and get_world_size() where it "
        "is_initialized()"
    ),
}


class Repetition(NamedTuple):
    """Readers that begin alike. It is not certain if only a part, such as the labels, agrees."""

    readers: str
    is_certain: bool

    def __str__(self) -> str:
        verb = "all read" if self.is_certain else "seem to read, with other augmentations,"
        return (
            f"The {self.readers} {verb} the same samples of the stream. Let each take its share "
            f"{_FIXES[self.readers]}."
        )


def require_distinct_readers(reader: StreamReader, world: World) -> None:
    if world.size == 1 and reader.workers < 2:
        return
    own = first_samples(reader)
    by_rank = world.all_gather(own[0])
    if found := repetition("data workers", own) or repetition("processes", by_rank):
        if found.is_certain:
            raise InputError(str(found))
        log.warning(found)


def first_samples(reader: StreamReader) -> list[Contents]:
    """A few from each of a rank's workers."""
    workers = max(1, reader.workers)
    with closing(probe(reader, 1).read(BEGINNING)) as batches:
        first = takewhile(lambda each: each[1]["epoch"] == 0, islice(batches, _SAMPLES * workers))
        samples = [batch.microbatches[0][0] for batch, _ in first]
    return [samples[worker::workers] for worker in range(workers)]


def probe(reader: StreamReader, rows: int) -> StreamReader:
    """The same reader, but its batches are the `Contents` of so many samples."""
    return replace(reader, collate=_contents, spans=[(0, rows)], pin=False)


def repetition(readers: str, readings: list[Contents]) -> Repetition | None:
    """A part that is the same in every sample is no sign."""
    parts = [[p for p in zip(*each, strict=False) if len(set(p)) > 1] for each in readings]
    pairs = list(combinations(filter(None, parts), 2))
    if any(one == other for one, other in pairs):
        return Repetition(readers, is_certain=True)
    if any(len(part) == _SAMPLES and part in other for one, other in pairs for part in one):
        return Repetition(readers, is_certain=False)
    return None


def _contents(samples: list[Any]) -> Contents:
    return [content(sample) for sample in samples]
