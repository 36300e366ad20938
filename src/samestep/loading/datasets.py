"""What the engine asks of a task's dataset. `Task.dataset` describes the optional members."""

from bisect import bisect_right
from collections.abc import Callable
from typing import Any

from torch.utils.data import ConcatDataset, Subset

from samestep.loading.order import Order
from samestep.task import Task


def holders_in(dataset: Any) -> list[Any]:
    """The datasets inside any Subset and ConcatDataset."""
    if type(dataset) is ConcatDataset:
        return [holder for part in dataset.datasets for holder in holders_in(part)]
    return holders_in(dataset.dataset) if type(dataset) is Subset else [dataset]


def holder_of(dataset: Any, index: int) -> tuple[Any, int]:
    """The one of those that has this sample, and its index there."""
    if type(dataset) is Subset:
        return holder_of(dataset.dataset, int(dataset.indices[index]))
    if type(dataset) is ConcatDataset:
        part = bisect_right(dataset.cumulative_sizes, index := index % len(dataset))
        before = dataset.cumulative_sizes[part - 1] if part else 0
        return holder_of(dataset.datasets[part], index - before)
    return dataset, index


def identity_of(dataset: Any) -> tuple[int, str | None]:
    """What a resume compares: the length, and the fingerprint where there is one."""
    found = getattr(dataset, "fingerprint", None)
    return len(dataset), None if found is None else str(found() if callable(found) else found)


def order_of(task: Task, dataset: Any) -> Order:
    return Order(len(dataset), task.config.batch_size, task.config.seed, task.sample_weights())


def source_of(dataset: Any, index: int) -> str | None:
    """The name of a sample's file, where the dataset tells."""
    source: Callable[[int], Any] | None = getattr(dataset, "source", None)
    if callable(source):
        return str(source(index))
    if hasattr(dataset, "indices") and hasattr(dataset, "dataset"):  # a Subset
        return source_of(dataset.dataset, int(dataset.indices[index]))
    for name in ("samples", "paths", "files"):  # torchvision's folders, and the usual names
        entries = getattr(dataset, name, None)
        if isinstance(entries, list | tuple) and len(entries) == len(dataset):
            entry = entries[index]
            entry = entry[0] if isinstance(entry, tuple) and entry else entry
            if isinstance(entry, str) or hasattr(entry, "__fspath__"):
                return str(entry)
    return None
