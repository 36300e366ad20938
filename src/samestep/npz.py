"""The default file of predictions."""

import os
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from samestep.nested import entries


def write_rows(rows: Mapping[str, Any], indices: Sequence[int], out: Path) -> None:
    arrays = _as_arrays("", rows)
    name = "indices"
    while name in arrays:
        name = f"_{name}"
    # `np.savez` would take an array called "file" for its own argument.
    with zipfile.ZipFile(out, "w") as archive:
        for key, array in {name: np.asarray(indices), **arrays}.items():
            with archive.open(f"{key}.npy", "w", force_zip64=True) as file:
                np.lib.format.write_array(file, array)


def _as_arrays(name: str, value: Any) -> dict[str, np.ndarray]:
    """Arrays that load without pickle."""
    if isinstance(value, list | tuple):
        value = [os.fspath(item) if isinstance(item, os.PathLike) else item for item in value]
        if all(map(np.isscalar, value)):
            return {name: np.asarray(value)}
    parts = value if isinstance(value, Mapping) else entries(value)
    if isinstance(value, Mapping | list) or (parts and not hasattr(value, "__array__")):
        named = ((f"{name}/{key}" if name else str(key), item) for key, item in parts.items())
        return {key: array for item in named for key, array in _as_arrays(*item).items()}
    return {} if value is None else {name: np.asarray(value)}
