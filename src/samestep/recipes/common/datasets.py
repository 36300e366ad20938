"""The base classes of datasets with one sample for each file."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from samestep.data import Collection, Files


class FileDataset:
    """A dataset with one sample for each file. A subclass gives `__getitem__`."""

    def __init__(self, files: Files) -> None:
        self.files = files

    def __len__(self) -> int:
        return len(self.files)

    def source(self, index: int) -> str:
        return str(self.files[index])


class LabelledFiles(FileDataset):
    """A dataset of a collection's files, any of which may have a label."""

    def __init__(self, collection: Collection, classes: Sequence[str] | None) -> None:
        super().__init__(collection.files)
        self.collection = collection
        self.targets = None if classes is None else collection.targets(classes)

    def target(self, index: int) -> dict[str, int]:
        """With `classes`, the label's index among them as "target"."""
        return {} if self.targets is None else {"target": int(self.targets[index])}

    def describe(self, index: int) -> dict[str, Any]:
        """A sample's "path", its "label", which is "" for none, and its `target`."""
        label = self.collection.labels[index] if self.collection.labels else ""
        return {"path": self.source(index), "label": label, **self.target(index)}

    def labelled(self) -> np.ndarray:
        """The indices of the files that have a label."""
        return np.flatnonzero([bool(label) for label in self.collection.labels or ()])


class TrainingFiles(FileDataset):
    """A training set of random parts of `whole`'s files. `evaluation`, or `whole`, scores them."""

    def __init__(self, whole: Any, evaluation: Any = None) -> None:
        super().__init__(whole.files)
        self.whole, self._evaluation = whole, evaluation
        self.fingerprint = whole.collection.fingerprint

    def for_evaluation(self) -> Any:
        return self._evaluation or self.whole
