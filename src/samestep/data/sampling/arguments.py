"""Checks what a user gives to `mix`, `by_length`, `pack` and `fold`."""

import sys
from collections.abc import Mapping
from os import PathLike
from typing import Any

import numpy as np

from samestep.errors import InputError


def length_of(dataset: Any, what: str) -> int:
    """Refuses what has no samples by index. `what` names it, as "Source 1 of mix"."""
    stream = getattr(sys.modules.get("torch.utils.data"), "IterableDataset", ())
    has_items = all(hasattr(type(dataset), name) for name in ("__len__", "__getitem__"))
    has_names = isinstance(dataset, Mapping) and 0 not in dataset
    if not has_items or has_names or isinstance(dataset, (stream, str, bytes, PathLike)):
        kind = "IterableDataset" if isinstance(dataset, stream) else type(dataset).__name__
        raise InputError(
            f"{what} is of type {kind}, which has no samples by index. Give it a map-style "
            "dataset, with __len__ and __getitem__."
        )
    if not len(dataset):
        raise InputError(f"{what} is empty. Check its path, or leave it out.")
    return len(dataset)


def one_each(values: Any, count: int, what: str, of: str = "samples") -> np.ndarray:
    """`values` as an array of `count`."""
    try:
        array = np.array(values.cpu().numpy() if hasattr(values, "cpu") else values)
    except ValueError:  # Rows of several lengths.
        array = np.array(None)
    if array.shape != (count,):
        found = len(array) if array.ndim == 1 else f"a {type(values).__name__} of another shape"
        raise InputError(
            f"{what} must be a list with one for each of the {count} {of}, not {found}."
        )
    return array


def amounts(values: Any, count: int, what: str, of: str = "samples") -> np.ndarray:
    """`one_each`, for numbers that are finite and not negative."""
    array = one_each(values, count, what, of)
    if array.dtype.kind not in "iuf":
        raise InputError(f"{what} must be numbers, not {array[:3].tolist()}.")
    if (wrong := ~np.isfinite(array) | (array < 0)).any():
        at = wrong.argmax()
        raise InputError(f"{what} must be finite and not negative, but number {at} is {array[at]}.")
    return array


def whole(value: Any, least: int, what: str) -> int:
    if not isinstance(value, int | np.integer) or value < least:
        raise InputError(f"{what} must be a whole number from {least} up, not {value!r}.")
    return int(value)
