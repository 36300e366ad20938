"""What datasets of labelled files have in common."""

from collections.abc import Container, Sequence
from typing import Any

import numpy as np
from torch.utils.data import default_collate

from samestep.data import Collection


class LabelledFiles:
    """The base of a dataset with one sample for each file of a collection."""

    def __init__(self, collection: Collection, classes: Sequence[str] | None) -> None:
        self.collection = collection
        self.targets = None if classes is None else collection.targets(classes)

    def __len__(self) -> int:
        return len(self.collection)

    def source(self, index: int) -> str:
        return self.collection.source(index)

    def target(self, index: int) -> dict[str, int]:
        """With `classes`, the label's place among them as "target"."""
        return {} if self.targets is None else {"target": int(self.targets[index])}

    def describe(self, index: int) -> dict[str, Any]:
        """A sample's "path", its "label", which is "" for none, and its `target`."""
        label = self.collection.labels[index] if self.collection.labels else ""
        return {"path": self.source(index), "label": label, **self.target(index)}

    def labelled(self) -> np.ndarray:
        """The indices of the files that have a label."""
        return np.flatnonzero([bool(label) for label in self.collection.labels or ()])


def collate(samples: list[dict[str, Any]], ragged: Container[str]) -> dict[str, Any]:
    """Stack each entry, except that those which may differ in length stay lists."""
    columns = {key: [sample[key] for sample in samples] for key in samples[0]}
    return {k: v if k in ragged else default_collate(v) for k, v in columns.items()}
