"""What `predict` writes: answers as CSV, and a name for each input."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

import samestep
from samestep.data import Collection, write_csv

_OWN_COLUMNS = {"path", "label", "true_label", "fold", "attention", "baseline"}


def write_labels(
    out: Path,
    paths: Sequence[str],
    probabilities: Iterable[Tensor],
    classes: Sequence[str],
    more: Mapping[str, Sequence[Any]],
    name: Callable[[np.ndarray], str] | None = None,
) -> None:
    """Write the columns `path`, `label`, one probability for each class, then `more`.

    A probability's column has its class's name, with `p_` in front where that name is taken.
    `name` gives the label of some probabilities, which is otherwise the likeliest class.
    """
    taken = {"path", "label", *more}
    header = ["path", "label", *(f"p_{c}" if c in taken else c for c in classes), *more]
    columns = zip(
        paths, (row.float().numpy() for row in probabilities), *more.values(), strict=True
    )
    rows = (
        [path, name(p) if name else classes[p.argmax()], *p, *rest] for path, p, *rest in columns
    )
    write_csv(out, header, rows)


def table_columns(files: Collection, has_subjects: bool = False) -> dict[str, list[str]]:
    """The table's columns that predictions keep: all but those of paths, labels, splits and folds.

    One that has the name of a column of predictions gets `table_` in front.
    has_subjects: the predictions have their own column of groups, called subject.
    """
    if (rows := files.rows) is None:
        return {}
    roles = ("start", "end") if has_subjects else ("group", "start", "end")
    taken = _OWN_COLUMNS | {"subject"} if has_subjects else _OWN_COLUMNS
    columns = {}
    for name in [rows.used[role] for role in roles if role in rows.used] + rows.others:
        with suppress(samestep.InputError):  # Two columns of that name, say.
            columns[f"table_{name}" if name.casefold() in taken else name] = rows[name]
    return columns


def output_names(
    inputs: Iterable[Path], stem: Callable[[str], str] = lambda name: Path(name).stem
) -> list[str]:
    """Each file's stem; its whole name where stems collide; its folders too where names do."""
    files = [Path(os.path.abspath(file)) for file in inputs]
    top = os.path.commonpath([file.parent for file in files])
    choices = [[file.relative_to(top).as_posix(), file.name, stem(file.name)] for file in files]
    while True:
        # Some file systems ignore case.
        counts = Counter(names[-1].casefold() for names in choices)
        clashing = [n for n in choices if counts[n[-1].casefold()] > 1 and len(n) > 1]
        if not clashing:
            return [names[-1] for names in choices]
        for names in clashing:
            names.pop()
