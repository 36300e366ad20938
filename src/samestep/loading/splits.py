"""Asks a task for the data of a split, and refuses what is no dataset."""

import re
from collections.abc import Mapping
from numbers import Integral
from os import PathLike
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset

from samestep.derivation import Stream, derive
from samestep.errors import InputError
from samestep.randomness import host_state, seed_host
from samestep.task import Task, overrides

_FEW = 8  # A longer list is taken to hold samples, where that is in doubt.

Sets = dict[str, Any]
"""The datasets of an evaluation, by name. The name is empty where the task gives just one."""


def dataset_of(task: Task, split: str) -> Any:
    """Seeded alike for every split, so that a random split made in each call is the same one."""
    return dataset_and_draws(task, split)[0]


def sets_of(task: Task, split: str) -> Sets:
    """Any split, "train" too, as an evaluation takes it."""
    if split != "train":
        return dict(dataset_of(task, split))
    check_dataset(dataset := dataset_of(task, split), split)
    return {"": dataset}


def dataset_and_draws(task: Task, split: str) -> tuple[Any, bool]:
    """Also tells whether making it drew from the global generators.

    "train" gives a dataset or a stream. Another split gives `Sets`, perhaps none.
    """
    seed_host(derive(task.config.seed, Stream.DATASET))
    before, given = host_state(), task.dataset(split)
    drew = host_state() != before
    if split == "train" and given is None:
        raise InputError(f'{type(task).__name__}.dataset("train") returned None. Return the data.')
    if split == "train" and is_stream(given):
        return given, drew
    named = given if split != "train" and _are_named_sets(given) else {"": given}
    sets = {name: dataset for name, dataset in named.items() if dataset is not None}
    for name, dataset in sets.items():
        if named is given and not re.fullmatch(r"\w[\w .+-]*", name):
            raise InputError(
                f"dataset({split!r}) names a set {name!r}. That becomes a folder and a part of its "
                "scores' names, so use letters, digits, spaces and _ . + -."
            )
        check_dataset(dataset, split)
        _check_samples(dataset, split, task)
    return given if split == "train" else sets, drew


def is_stream(dataset: Any) -> bool:
    return isinstance(dataset, IterableDataset)


def check_dataset(dataset: Any, split_name: str) -> None:
    if is_stream(dataset):
        raise InputError(
            f"The {split_name} data is an IterableDataset, but an evaluation counts each sample "
            "once, by its index. Return a dataset with __len__ and __getitem__, such as "
            "list(itertools.islice(stream, 1000))."
        )
    if mistake := _mistake(dataset):
        method = "predict_dataset()" if split_name == "predict" else f"dataset({split_name!r})"
        raise InputError(f"{method} returned {mistake}")


def _are_named_sets(value: Any) -> bool:
    if isinstance(value, Dataset) or not (isinstance(value, Mapping) and value):
        return False
    if not isinstance(next(iter(value)), str) or _are_columns(list(value.values())):
        return False
    return all(isinstance(name, str) and not isinstance(x, dict) for name, x in value.items())


def _mistake(value: Any) -> str | None:
    """What was returned in the place of a dataset, and the fix."""
    kind = type(value).__name__
    if isinstance(value, type):
        return f"the class {value.__name__}. Return an instance of it."
    if isinstance(value, DataLoader):
        return (
            "a DataLoader. Return its .dataset; samestep makes the batches, from batch_size, "
            "workers, collate() and sample_weights()."
        )
    if isinstance(value, str | bytes | PathLike):
        return f"the {kind} {value!r}. Return the samples: read them, or wrap it in a dataset."
    if not (hasattr(value, "__len__") and hasattr(value, "__getitem__")):
        return (
            f"a {kind}. Return a map-style dataset, with __len__ and __getitem__; samestep makes "
            "the batches."
        )
    if isinstance(value, Dataset):
        return None
    if hasattr(type(value), "columns") and hasattr(type(value), "iloc"):
        return f'a {kind}, whose items are columns. Return its rows: .to_dict("records").'
    if isinstance(value, Mapping) and not isinstance(next(iter(value), 0), Integral):
        names = ", ".join(map(repr, list(value)[:3])) + (", …" if len(value) > 3 else "")
        if _is_dataset(next(iter(value.values()))):
            return (
                f"a {kind} of datasets ({names}). Return the one for this split, or join them "
                "with torch.utils.data.ConcatDataset or samestep.data.mix."
            )
        return (
            f"a {kind} with the keys {names}, but samples are found by number. If these are "
            "columns, return torch.utils.data.StackDataset(**columns); if they are samples, "
            "list(samples.values())."
        )
    return None


def _check_samples(dataset: Any, split: str, task: Task) -> None:
    """A list is a dataset, so one of datasets or of columns would pass for a few odd samples."""
    if type(dataset) not in (list, tuple) or not dataset:
        return
    returned = f"dataset({split!r}) returned a {type(dataset).__name__} of {len(dataset)}"
    own_collate = overrides(task, "collate")
    if own_collate and len(dataset) >= task.config.batch_size:
        return  # In meta-learning, each sample is a dataset.
    loosely = not own_collate and len(dataset) <= _FEW
    if all(_is_dataset(item, loosely) for item in dataset):
        raise InputError(
            f"{returned} {type(dataset[0]).__name__}s, but a split is one dataset. Return one, or "
            "join them with torch.utils.data.ConcatDataset."
        )
    if not own_collate and _are_columns(dataset):
        raise InputError(
            f"{returned} arrays, which would be read as {len(dataset)} samples. If they are "
            "inputs and labels, return torch.utils.data.StackDataset(inputs, labels)."
        )


def _is_dataset(value: Any, loosely: bool = True) -> bool:
    """`loosely`, anything with items counts, unless the default collate takes it for a sample."""
    if isinstance(value, Dataset | DataLoader) or hasattr(type(value), "__getitems__"):
        return True
    is_sample = isinstance(value, Tensor | np.ndarray | Mapping | list | tuple | str | bytes)
    return loosely and not is_sample and hasattr(value, "__len__") and hasattr(value, "__getitem__")


def _are_columns(items: list[Any] | tuple[Any, ...]) -> bool:
    """Arrays of one length that do not stack."""
    if len(items) > _FEW or not all(isinstance(x, Tensor | np.ndarray) and x.ndim for x in items):
        return False
    return len({len(x) for x in items}) == 1 and len({x.shape for x in items}) > 1
