"""Examines a training stream: whether it resumes, and whether its readers share it out."""

import json
from collections import Counter
from contextlib import closing
from dataclasses import replace
from itertools import islice
from typing import Any

from samestep._torch import as_if_rank
from samestep.checks.finding import Verdict
from samestep.checks.resuming import as_read_back
from samestep.engine.devices import count_processes
from samestep.engine.stream_probing import first_samples, probe, repetition
from samestep.loading.stream_feed import StreamFeed
from samestep.loading.streams import BEGINNING, Place, StreamReader, has_state
from samestep.task import Task

_BATCHES, _MOST_ROWS = 12, 16
_STOPS = (2, 7)


class StreamChecks:
    """The checks of a stream, read with the workers that the run would have."""

    def __init__(self, task: Task, stream: Any) -> None:
        feed = StreamFeed(task, stream)
        self._task, self._stream = task, stream
        self._reader = feed.reader(feed.take_up(0, {}, workers=1))

    def round_trip(self) -> Verdict:
        reader = probe(self._reader, rows := min(self._task.config.batch_size, _MOST_ROWS))
        straight, places = _read(reader, BEGINNING, _BATCHES)
        if _read(reader, BEGINNING, _BATCHES)[0] != straight:
            return "fault", (
                "The stream gives other samples each time that it is read, so no two runs agree. "
                "Seed its shuffling, and sort its files."
            )
        for stop in _STOPS:
            place, wanted = as_read_back(places[stop - 1]), straight[stop * rows :]
            if (resumed := _read(reader, place, _BATCHES - stop)[0]) != wanted:
                lost = (Counter(wanted) - Counter(resumed)).total()
                return "warning", (
                    f"A resume is not exact: of the {len(wanted)} samples after a stop, {lost} "
                    "were replaced by others, and the rest may come in another order. The stream's "
                    "state_dict() must hold all that it has in hand, a shuffle buffer too."
                )
        if not (has_state(self._stream) or has_state(iter(self._stream))):
            return "warning", (
                "A resume is exact, but reads the stream again from the start of its epoch. To go "
                "straight on, give the stream state_dict() and load_state_dict(state)."
            )
        return "ok", "The stream goes on after a stop with the same samples."

    def sharing(self) -> Verdict:
        if found := repetition("data workers", first_samples(self._reader)):
            return "fault" if found.is_certain else "warning", str(found)
        by_rank = []
        for rank in range(2):
            key = StreamFeed(self._task, self._stream, rank).key
            with as_if_rank(rank, 2):
                by_rank += first_samples(replace(self._reader, key=key, workers=0))
        if found := repetition("processes", by_rank):
            config = self._task.config
            is_alone = count_processes(config) == config.slurm.nodes == 1 >= config.slurm.gpus
            return "fault" if found.is_certain and not is_alone else "warning", str(found)
        return "ok", "Each data worker and each process reads other samples."


def _read(reader: StreamReader, place: Place, count: int) -> tuple[list[str], list[Place]]:
    """The samples of so many batches, and the place after each."""
    with closing(reader.read(place)) as batches:
        read = list(islice(batches, count))
    samples = [json.dumps(sample) for batch, _ in read for sample in batch.microbatches[0]]
    return samples, [after for _, after in read]
