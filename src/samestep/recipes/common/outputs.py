"""The files that `predict` writes: embeddings as .npz, and a classifier's answers as CSV."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from samestep.data import write_csv


def write_embeddings(out: Path, paths: Sequence[str], embeddings: Tensor, **more: Any) -> None:
    """Write `embeddings` (files, width) as float32, `paths` and `more`. It loads without pickle."""
    arrays: dict[str, Any] = {name: np.asarray(column) for name, column in more.items()}
    arrays["paths"] = np.array([str(path) for path in paths], dtype=str)
    arrays["embeddings"] = embeddings.float().numpy()
    with out.open("wb") as file:  # given a name, NumPy would append ".npz" to it
        np.savez(file, **arrays)


def write_labels(
    out: Path,
    paths: Sequence[str],
    probabilities: Tensor,
    classes: Sequence[str],
    more: Mapping[str, Sequence[Any]] | None = None,
) -> None:
    """Write the columns `path`, `label`, one probability for each class, then `more`.

    A probability's column has its class's name, with `p_` in front where that name is taken.
    """
    more = more or {}
    taken = {"path", "label", *more}
    header = ["path", "label", *(f"p_{c}" if c in taken else c for c in classes), *more]
    columns = zip(paths, probabilities.float().numpy(), *more.values(), strict=True)
    rows = ([path, classes[p.argmax()], *p, *rest] for path, p, *rest in columns)
    write_csv(out, header, rows)
