"""Datasets with one sample for each file."""

from collections.abc import Callable
from typing import Any

import numpy as np

from samestep.data import Collection, Files

Encode = Callable[[Collection], np.ndarray]
"""From files to the target of each."""


class FileDataset:
    def __init__(self, files: Files) -> None:
        self.files = files

    def __len__(self) -> int:
        return len(self.files)

    def source(self, index: int) -> str:
        return str(self.files[index])


class LabelledFiles(FileDataset):
    """A dataset of a collection's files, any of which may have a label."""

    def __init__(self, collection: Collection, encode: Encode | None) -> None:
        super().__init__(collection.files)
        self.collection = collection
        self.targets = encode and encode(collection)

    def target(self, index: int) -> dict[str, Any]:
        """With `encode`, what the network should answer, as "target"."""
        if self.targets is None:
            return {}
        return {
            "target": self.targets[index] if self.targets.ndim > 1 else int(self.targets[index])
        }

    def describe(self, index: int) -> dict[str, Any]:
        """A sample's "path", its "label", which is "" for none, and any `target` and "group"."""
        labels, groups = self.collection.labels, self.collection.groups
        sample = {"path": self.source(index), "label": labels[index] if labels else ""}
        if groups and self.targets is not None:
            sample["group"] = groups[index]
        return sample | self.target(index)

    def labelled(self) -> np.ndarray:
        """The indices of the files that have a label."""
        return np.flatnonzero([bool(label) for label in self.collection.labels or ()])


class TrainingFiles(FileDataset):
    """The training set: a `whole.random_part` of each file. Evaluation reads whole files."""

    def __init__(self, whole: Any) -> None:
        super().__init__(whole.files)
        self.whole = self.evaluation = whole
        self.fingerprint = whole.collection.fingerprint
        self.if_slow = getattr(whole, "if_slow", None)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self.whole.random_part(index) | self.whole.target(index)

    def for_evaluation(self) -> Any:
        return self.evaluation
