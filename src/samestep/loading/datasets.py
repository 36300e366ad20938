"""What the engine asks of a task's dataset. `Task.dataset` describes the optional members."""

from collections.abc import Callable
from typing import Any

from torch.utils.data import IterableDataset

from samestep.errors import InputError
from samestep.loading.order import Order
from samestep.randomness import Stream, derive, seed_host
from samestep.task import Task


def dataset_of(task: Task, split: str) -> Any:
    """Seeded alike for every split, so that a random split made in each call is the same one."""
    seed_host(derive(task.config.seed, Stream.DATASET))
    dataset = task.dataset(split)
    if dataset is not None:
        check_dataset(dataset, split)
    elif split == "train":
        raise InputError(f'{type(task).__name__}.dataset("train") returned None. Return the data.')
    return dataset


def check_dataset(dataset: Any, split_name: str) -> None:
    if isinstance(dataset, IterableDataset):
        raise InputError(
            f"The {split_name} data is an IterableDataset. A stream cannot be entered at a given "
            "step, so it could not resume exactly. Return a dataset with __len__ and __getitem__."
        )
    if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        raise InputError(
            f"dataset({split_name!r}) returned a {type(dataset).__name__}. Return a map-style "
            "dataset, with __len__ and __getitem__; samestep makes the batches."
        )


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
