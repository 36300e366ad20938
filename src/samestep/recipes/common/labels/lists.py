"""Several labels for a file: in one cell, in several rows, or in a column each."""

import logging
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from copy import copy

import numpy as np

import samestep
from samestep.data import Collection, Strings, TableRows, is_missing
from samestep.recipes.common.errors import some_of

log = logging.getLogger(__name__)

SEPARATOR = "; "

_MARKS = dict.fromkeys(["true", "yes", "y", "x"], True) | dict.fromkeys(["false", "no", "n"], False)
_QUOTED = re.compile(r"""(['"])(.+?)\1(?=\s*(?:[,\])}]|\s['"]|$))""")


def read_label_lists(files: Collection, classes: Sequence[str]) -> Collection:
    """`files`, each with all its labels as one: sorted, and between semicolons.

    classes: where each has a column, the columns to read. Without any, all of yes and no.
    """
    rows = files.rows
    if rows and "label" in rows.used:
        files, column = with_a_row(files), rows.table[rows.used["label"]]
        assert files.rows is not None
        cells = [[column[row] for row in files.rows.of(index)] for index in range(len(files))]
    elif rows and (columns := _label_columns(files, rows, classes)):
        # Predictions repeat the other columns, and these are their true labels.
        rows.used |= {f"label {name}": name for name in columns}
        lists = (
            np.compress(own, list(columns)).tolist() for own in zip(*columns.values(), strict=True)
        )
        return with_a_row(joined(files, lists))
    else:
        files = files.take([i for i, label in enumerate(files.labels or ()) if label])
        cells = [[label] for label in files.labels or ()]
    return joined(files, _split(cells))


def with_a_row(files: Collection) -> Collection:
    """A row without a label says that a file has none. Without a row, nothing is known."""
    assert files.rows is not None
    listed = np.array([bool(files.rows.of(index)) for index in range(len(files))])
    if names := list(files.files.names.take(np.flatnonzero(~listed))):
        log.warning(
            f"Skipped {len(names):,} files that have no row: {some_of(names)}. A row with a path "
            "alone says that a file holds none of the classes."
        )
    return files.take(np.flatnonzero(listed))


def joined(files: Collection, lists: Iterable[Iterable[str]]) -> Collection:
    """`files` with each one's list as its label, every class in one spelling."""
    owners, parts = _as_collection(files, lists)
    classes = parts.classes
    own: list[set[int]] = [set() for _ in range(len(files))]
    for owner, target in zip(owners, parts.targets(classes).tolist(), strict=True):
        own[owner].add(target)
    files = copy(files)
    names = [name.replace(";", ",") for name in classes]
    files.labels = Strings(SEPARATOR.join(names[c] for c in sorted(one)) for one in own)
    return files


def single_labels(files: Collection) -> tuple[list[int], Collection]:
    """The inverse of `joined`: for each label its file's index, and the labels as a collection."""
    return _as_collection(files, (label.split(SEPARATOR) for label in files.labels or ()))


def _as_collection(
    files: Collection, lists: Iterable[Iterable[str]]
) -> tuple[list[int], Collection]:
    pairs = [(i, name) for i, own in enumerate(lists) for name in own if not is_missing(name)]
    owners = [owner for owner, _ in pairs]
    return owners, Collection(files.files.take(owners), (name for _, name in pairs))


def _split(cells: list[list[str]]) -> list[list[str]]:
    """A class's name may hold a comma, so commas divide only where nothing else does."""
    has_rows = any(len(set(own)) > 1 for own in cells)
    has_marks = any(re.search(r"[;|\n]", cell) for own in cells for cell in own)
    divider = re.compile(r"[;|\n]" if has_marks or has_rows else ",")

    def parts(cell: str) -> list[str]:
        if not re.fullmatch(r"\[.*\]", cell, re.DOTALL):
            return divider.split(cell)
        return [name for _, name in _QUOTED.findall(cell)] or re.split(r"[,;|]", cell[1:-1])

    return [[part.strip() for cell in own for part in parts(cell)] for own in cells]


def _mark(cell: str) -> bool | None:
    """Whether a cell says yes. None if it says neither that nor no."""
    with suppress(ValueError):
        return {0.0: False, 1.0: True}.get(float(cell.replace(",", ".") or 0))
    return _MARKS.get(cell.casefold())


def _label_columns(
    files: Collection, rows: TableRows, classes: Sequence[str]
) -> dict[str, list[bool]]:
    """For each class's column, whether each file has that class."""
    if files.labels and classes and not rows.table.find(*classes):
        return {}  # The classes are folders.
    columns = {}
    for name in [rows.table.find(name) or name for name in classes] or rows.others:
        cells = rows[name]
        marks = list(map(_mark, cells))
        odd, filled = marks.count(None), len(cells) - cells.count("")
        if not classes and odd >= filled / 2:
            continue
        if odd:
            index = marks.index(None)
            raise samestep.InputError(
                f"{rows.table.source(rows.of(index)[0])}: {cells[index][:40]!r} in the column "
                f"{name!r} is neither yes nor no. Write 1 or 0, or choose the columns with "
                "classes=."
            )
        columns[name] = list(map(bool, marks))
    names = list(columns)
    if unknown := [
        name for name in names if any(cell and is_missing(cell) for cell in rows.table[name])
    ]:
        log.warning(f"Cells such as n/a count as no, in the columns {some_of(unknown)}.")
    if names and not classes:
        others = [name for name in rows.others if name not in names]
        rest = f", but not {some_of(others)}" if others else ""
        log.info(f"These columns are the classes: {some_of(names)}{rest}. classes= chooses others.")
    return columns
