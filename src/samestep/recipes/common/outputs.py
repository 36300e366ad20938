"""What `predict` writes: answers as CSV, and a name for each input."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from samestep.data import write_csv


def write_labels(
    out: Path,
    paths: Sequence[str],
    probabilities: Iterable[Tensor],
    classes: Sequence[str],
    more: Mapping[str, Sequence[Any]],
) -> None:
    """Write the columns `path`, `label`, one probability for each class, then `more`.

    A probability's column has its class's name, with `p_` in front where that name is taken.
    """
    taken = {"path", "label", *more}
    header = ["path", "label", *(f"p_{c}" if c in taken else c for c in classes), *more]
    columns = zip(
        paths, (row.float().numpy() for row in probabilities), *more.values(), strict=True
    )
    rows = ([path, classes[p.argmax()], *p, *rest] for path, p, *rest in columns)
    write_csv(out, header, rows)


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
