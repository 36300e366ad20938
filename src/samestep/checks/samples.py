"""Examines the data: whether it reads, and keeps validation apart from training."""

import os
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from samestep.checks.diagnosis import non_finite_rows
from samestep.checks.finding import Verdict
from samestep.data.messages import some
from samestep.data.sampling.views import source_of, unaugmented
from samestep.derivation import shuffle
from samestep.engine.probing import (
    GENERATED_ALIKE,
    arrays_in,
    begin_alike,
    input_digest,
)
from samestep.errors import InputError
from samestep.loading.reading import SampleReader, Unreadable
from samestep.loading.splits import Sets, dataset_and_draws, dataset_of, is_stream
from samestep.loading.stream_feed import feed_of
from samestep.task import Task

_SECONDS = 4.0  # For reading one split.
_MOST = 100_000
_KEY = 0  # One key for all samples, so that two copies of one are augmented alike.


def scattered(dataset: Any, most: int) -> list[int]:
    """Indices from all over the dataset."""
    return shuffle(np.arange(min(len(dataset), most)), len(dataset), _KEY).tolist()


def _read(dataset: Any) -> Iterator[tuple[int, Any]]:
    """Samples for as long as there is time."""
    reader, deadline = SampleReader(dataset), time.monotonic() + _SECONDS
    for index in scattered(dataset, _MOST):
        yield index, reader.sample(index, _KEY)
        if time.monotonic() > deadline:
            return


def name_of(dataset: Any, index: int) -> str:
    return source_of(dataset, index) or f"sample {index}"


def labelled(train: Any, val: Sets) -> dict[str, Any]:
    """The datasets that are read by index, under the names by which a finding calls them."""
    sets = {f"val {name}".strip(): dataset for name, dataset in val.items()}
    return sets if is_stream(train) else {"train": train} | sets


class DataChecks:
    """The checks of a task's data. `reads` comes first, and covers as much as time allows."""

    def __init__(self, task: Task) -> None:
        """Makes the datasets, and refuses what a run would: too large a batch, say."""
        train, (val, self._drew) = dataset_of(task, "train"), dataset_and_draws(task, "val")
        feed_of(task, train)
        if not all(map(len, val.values())):
            raise InputError("The validation set is empty. Without one, dataset() returns None.")
        self._task = task
        self.stream, self.datasets = train if is_stream(train) else None, labelled(train, val)
        self._inputs: dict[str, dict[int, int]] = {split: {} for split in self.datasets}
        """A digest of the input of each sample that was read."""

    def reads(self) -> Verdict:
        task, unreadable, non_finite, counts = self._task, [], [], Counter[str]()
        for split, dataset in self.datasets.items():
            for index, sample in _read(unaugmented(dataset)):
                counts[split] += 1
                if isinstance(sample, Unreadable):
                    unreadable.append(f"{split} {sample}")
                elif (digest := input_digest(sample)) is not None:
                    self._inputs[split][index] = digest
                    if non_finite_rows(arrays_in(sample), 1) is not None:
                        non_finite.append(f"{split} {name_of(dataset, index)}")
        if unreadable:
            tolerated = len(unreadable) <= task.config.faults.bad_samples
            return "warning" if tolerated else "fault", (
                f"Cannot read {some(unreadable, 3)}. Fix or remove them; faults.bad_samples says "
                "how many may be replaced."
            )
        if non_finite:
            return "warning", (
                f"There is NaN or infinity in {some(non_finite)}. Unless the loss masks that out, "
                "their steps will be skipped; fix or remove them."
            )
        read = (f"{counts[s]} of {len(d)} {s}" for s, d in self.datasets.items())
        return "ok", f"Read {' and '.join(read)} samples."

    def overlap(self) -> Verdict:
        if not (verdicts := [self._overlap(split) for split in self.datasets if split != "train"]):
            return "ok", "There is no validation data."
        return next((verdict for verdict in verdicts if verdict[0] != "ok"), verdicts[0])

    def _overlap(self, split: str) -> Verdict:
        train, val = self.datasets["train"], self.datasets[split]
        gallery = {int(index) for index in getattr(val, "gallery", ())}
        queries = [index for index in range(min(len(val), _MOST)) if index not in gallery]
        files = _sources(train, range(min(len(train), _MOST * 10)))
        shared = {
            i for name, i in _sources(val, queries).items() if name in files and _is_file(name)
        }
        # An input that training has many times, such as silence, is no sign of a leak.
        once = {value for value, n in Counter(self._inputs["train"].values()).items() if n == 1}
        shared |= {i for i, value in self._inputs[split].items() if value in once} - gallery
        if not shared:
            return "ok", "No validation sample was found in the training data."
        fix = (
            "Take them out of one split, or list them in the dataset's `gallery` if they are a "
            "probe's references."
        )
        if self._drew and begin_alike(train, val, workers=0):
            fix = GENERATED_ALIKE
        return "fault", (
            f"{len(shared)} validation{split.removeprefix('val')} sample(s) are also in the "
            f"training data: {some([name_of(val, i) for i in sorted(shared)])}. The scores would "
            f"flatter the model. {fix}"
        )


def _sources(dataset: Any, indices: Sequence[int]) -> dict[str, int]:
    """Empty when all samples name one file, which then says nothing about any of them."""
    if not indices or source_of(dataset, indices[0]) is None:
        return {}
    found = {str(source_of(dataset, index)): index for index in indices}
    return found if len(found) > 1 else {}


def _is_file(name: str) -> bool:
    """A bare 0001.jpg may stand for one file in train/ and another in val/."""
    return bool(os.path.dirname(name)) or os.path.exists(name)
