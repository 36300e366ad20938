"""The files that `predict` writes: embeddings as .npz, and a classifier's answers as CSV."""

import csv
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"[+-]?\d+(\.\d+)?")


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


def write_csv(out: Path, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Write UTF-8 CSV. Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    with out.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file:
        writer = csv.writer(file)
        writer.writerow(map(_cell, header))
        writer.writerows(map(_cell, row) for row in rows)


def _cell(value: Any) -> str:
    if isinstance(value, float | np.floating):
        return f"{value:.6g}"
    text = "" if value is None else str(value)
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text
