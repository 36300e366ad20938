"""Examines the data: whether it reads, repeats, and keeps validation apart from training."""

import os
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from samestep._torch import tree_leaves
from samestep.checks.diagnosis import non_finite_rows
from samestep.checks.finding import Verdict
from samestep.data.messages import some
from samestep.engine.step.attributes import digest
from samestep.loading.datasets import dataset_of, order_of, source_of
from samestep.loading.order import BatchSplit, shuffle
from samestep.loading.reading import SampleReader, Unreadable
from samestep.task import Task

_SECONDS = 4.0  # For reading one split.
_MOST = 100_000
_REPEATED = 32
_KEY = 0  # One key for all samples, so that two copies of one are augmented alike.


def _read(dataset: Any, seconds: float = _SECONDS) -> Iterator[tuple[int, Any]]:
    """Samples from all over the dataset, for as long as there is time."""
    reader, deadline = SampleReader(dataset), time.monotonic() + seconds
    for index in shuffle(np.arange(min(len(dataset), _MOST)), len(dataset), _KEY).tolist():
        yield index, reader.sample(index, _KEY)
        if time.monotonic() > deadline:
            return


def _unaugmented(dataset: Any) -> Any:
    return dataset.for_evaluation() if hasattr(dataset, "for_evaluation") else dataset


def _arrays(sample: Any) -> list[Tensor]:
    leaves = tree_leaves(sample)
    numeric = [x for x in leaves if isinstance(x, np.ndarray) and x.dtype.kind in "biuf"]
    return [x for x in leaves if isinstance(x, Tensor)] + [torch.tensor(x.copy()) for x in numeric]


def _content(sample: Any) -> list[Any]:
    if isinstance(sample, Unreadable):
        return []
    plain = [repr(x) for x in tree_leaves(sample) if isinstance(x, int | float | str | np.generic)]
    return [*map(digest, _arrays(sample)), *plain]


def _name(dataset: Any, index: int) -> str:
    return source_of(dataset, index) or f"sample {index}"


class DataChecks:
    """The checks of a task's data. `reads` comes first, and covers as much as time allows."""

    def __init__(self, task: Task) -> None:
        self._task = task
        self.datasets: dict[str, Any] = {}
        self._inputs: dict[str, dict[int, int]] = {"train": {}, "val": {}}
        """A digest of the largest array of each sample that was read."""

    def reads(self) -> Verdict:
        task, unreadable, non_finite, counts = self._task, [], [], Counter[str]()
        found = {split: dataset_of(task, split) for split in self._inputs}
        self.datasets = {split: dataset for split, dataset in found.items() if dataset is not None}
        # These refuse what a run would: too large a batch, bad weights, or broken groups.
        BatchSplit(order_of(task, found["train"]).batch_size, task.group_size)
        if found["val"] is not None and not len(found["val"]):
            return "fault", "The validation set is empty. Without one, dataset() returns None."
        for split, dataset in self.datasets.items():
            for index, sample in _read(_unaugmented(dataset)):
                counts[split] += 1
                if isinstance(sample, Unreadable):
                    unreadable.append(f"{split} {sample}")
                elif arrays := _arrays(sample):
                    self._inputs[split][index] = digest(max(arrays, key=Tensor.numel))
                    if non_finite_rows(arrays, 1) is not None:
                        non_finite.append(f"{split} {_name(dataset, index)}")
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

    def repeats(self) -> Verdict:
        """A second dataset, read in the other order, stands for another worker or another start."""
        for split, dataset in self.datasets.items():
            first = [(i, _content(x)) for i, x in islice(_read(dataset, _SECONDS / 4), _REPEATED)]
            again = SampleReader(dataset_of(self._task, split))
            for index, content in reversed(first):
                if content != _content(again.sample(index, _KEY)):
                    return "fault", (
                        f"{split} {_name(dataset, index)} differs between two reads at the same "
                        "position, so a resume would see other data. Draw only from the global "
                        "random generators, keep no counter or clock in the dataset, and sort "
                        "file listings."
                    )
        return "ok", "The same position gives the same sample."

    def overlap(self) -> Verdict:
        if "val" not in self.datasets:
            return "ok", "There is no validation data."
        train, val = self.datasets["train"], self.datasets["val"]
        gallery = {int(index) for index in getattr(val, "gallery", ())}
        queries = [index for index in range(min(len(val), _MOST)) if index not in gallery]
        files = _sources(train, range(min(len(train), _MOST * 10)))
        shared = {
            i for name, i in _sources(val, queries).items() if name in files and _is_file(name)
        }
        # An input that training has many times, such as silence, is no sign of a leak.
        once = {value for value, n in Counter(self._inputs["train"].values()).items() if n == 1}
        shared |= {i for i, value in self._inputs["val"].items() if value in once} - gallery
        if shared:
            return "fault", (
                f"{len(shared)} validation sample(s) are also in the training data: "
                f"{some([_name(val, i) for i in sorted(shared)])}. The scores would flatter the "
                "model. Take them out of one split, or list them in the dataset's `gallery` if "
                "they are a probe's references."
            )
        return "ok", "No validation sample was found in the training data."


def _sources(dataset: Any, indices: Sequence[int]) -> dict[str, int]:
    """Empty when all samples name one file, which then says nothing about any of them."""
    if not indices or source_of(dataset, indices[0]) is None:
        return {}
    found = {str(source_of(dataset, index)): index for index in indices}
    return found if len(found) > 1 else {}


def _is_file(name: str) -> bool:
    """A bare 0001.jpg may stand for one file in train/ and another in val/."""
    return bool(os.path.dirname(name)) or os.path.exists(name)
