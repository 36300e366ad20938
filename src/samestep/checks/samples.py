"""Examines the data: whether it reads, repeats, and keeps validation apart from training."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor
from torch.utils._pytree import tree_leaves

from samestep.checks.finding import Verdict, some
from samestep.data.order import shuffle, source_of
from samestep.data.reading import SampleReader, Unreadable
from samestep.engine.diagnosis import non_finite_rows
from samestep.engine.stepper import dataset_of
from samestep.task import Task

_SECONDS = 4.0  # For reading one split.
_MOST = 100_000
_KEY = 0  # One key for all samples, so that two copies of one are augmented alike.


def _read(dataset: Any, seconds: float = _SECONDS) -> Iterator[tuple[int, Any]]:
    """Samples from all over the dataset, for as long as there is time."""
    reader, deadline = SampleReader(dataset), time.monotonic() + seconds
    for index in shuffle(np.arange(min(len(dataset), _MOST)), len(dataset), _KEY).tolist():
        yield index, reader.sample(index, _KEY)
        if time.monotonic() > deadline:
            return


def _arrays(sample: Any) -> list[Tensor]:
    leaves = tree_leaves(sample)
    numeric = [x for x in leaves if isinstance(x, np.ndarray) and x.dtype.kind in "biuf"]
    return [x for x in leaves if isinstance(x, Tensor)] + [torch.tensor(x.copy()) for x in numeric]


def _digest(tensor: Tensor) -> int:
    return xxhash.xxh3_64_intdigest(tensor.detach().flatten().clone().view(torch.uint8).numpy())


def _content(sample: Any) -> list[Any]:
    plain = [repr(x) for x in tree_leaves(sample) if isinstance(x, int | float | str | np.generic)]
    return [*map(_digest, _arrays(sample)), *plain]


def _name(dataset: Any, index: int) -> str:
    return source_of(dataset, index) or f"sample {index}"


class Survey:
    """One pass over as much of each split as time allows."""

    def __init__(self, task: Task) -> None:
        self._task = task
        found = {split: dataset_of(task, split) for split in ("train", "val")}
        self.datasets = {split: dataset for split, dataset in found.items() if dataset is not None}
        self._unreadable: list[str] = []
        self._non_finite: list[str] = []
        self._inputs: dict[str, dict[int, int]] = {}
        self._counts = Counter[str]()
        for split, dataset in self.datasets.items():
            self._inputs[split] = {}
            for index, sample in _read(dataset):
                self._counts[split] += 1
                if isinstance(sample, Unreadable):
                    self._unreadable.append(f"{split} {sample}")
                elif arrays := _arrays(sample):
                    self._inputs[split][index] = _digest(max(arrays, key=Tensor.numel))
                    if non_finite_rows(arrays, 1) is not None:
                        self._non_finite.append(f"{split} {_name(dataset, index)}")

    def reads(self) -> Verdict:
        if self._unreadable:
            tolerated = len(self._unreadable) <= self._task.config.faults.bad_samples
            return "warning" if tolerated else "fault", (
                f"Cannot read {some(self._unreadable, 3)}. Mend or remove them; faults.bad_samples "
                "says how many may be replaced."
            )
        if self._non_finite:
            return "warning", (
                f"{some(self._non_finite)} hold NaN or infinity. Unless the loss masks that out, "
                "their steps will be skipped; mend or remove them."
            )
        counts = (f"{self._counts[s]} of {len(d)} {s}" for s, d in self.datasets.items())
        return "ok", f"Read {' and '.join(counts)} samples."

    def repeats(self) -> Verdict:
        """A second dataset, read in the other order, stands for another worker or another start."""
        for split, dataset in self.datasets.items():
            first = [pair for pair, _ in zip(_read(dataset, _SECONDS / 4), range(32), strict=False)]
            again = SampleReader(dataset_of(self._task, split))
            for index, sample in reversed(first):
                other = again.sample(index, _KEY)
                if not isinstance(sample, Unreadable) and _content(sample) != _content(other):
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
        shared = {index for name, index in _sources(val, queries).items() if name in files}
        # An input that training has many times, such as silence, is no sign of a leak.
        once = {digest for digest, n in Counter(self._inputs["train"].values()).items() if n == 1}
        shared |= {i for i, digest in self._inputs["val"].items() if digest in once} - gallery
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
