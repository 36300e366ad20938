"""Files with their labels, and their division into splits."""

import logging
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from copy import copy

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_digest

from samestep.data.cells import to_numbers
from samestep.data.files import Files
from samestep.data.messages import shorten, some
from samestep.data.strings import (
    Indices,
    Strings,
    composed,
    encode,
    fingerprint,
    folded,
    natural,
    positions,
    tidy,
)
from samestep.data.table_rows import TableRows
from samestep.errors import InputError

log = logging.getLogger(__name__)

SPLIT_NAMES = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validate", "validation", "dev"], "val"),
    **dict.fromkeys(["test", "testing", "eval", "evaluation"], "test"),
}


class Collection:
    """Files, each with a label, a group, a split and a fold, where the data has them.

    `labels`, `groups`, `splits` and `folds` are each None or one string per file. An empty string
    means that the file has none.
    """

    def __init__(
        self,
        files: Files,
        labels: Iterable[str] | None = None,
        groups: Iterable[str] | None = None,
        splits: Iterable[str] | None = None,
        folds: Iterable[str] | None = None,
        rows: TableRows | None = None,
    ) -> None:
        self.files = files
        """The paths."""
        self.labels = None if labels is None else _one_spelling(list(labels))
        """Labels that differ only in letter case or spacing are one label."""
        self.groups = None if groups is None else Strings(map(composed, groups))
        """What must not be divided between splits: a subject, a speaker."""
        self.splits = None if splits is None else split_names(list(splits), self.source)
        """Each is "train", "val" or "test", however the data spells it."""
        self.folds = None if folds is None else Strings(_whole_numbers(list(folds)))
        """The cross-validation folds that came with the data."""
        self.rows = rows
        """Where the labels come from a table: each file's rows in it, with all their columns."""
        for column in (self.labels, self.groups, self.splits, self.folds, rows):
            if column is not None and len(column) != len(files):
                raise ValueError(f"Got {len(column)} values for {len(files)} files")

    def __len__(self) -> int:
        return len(self.files)

    def source(self, index: int) -> str:
        """A file's path, for messages."""
        return str(self.files[index])

    @property
    def fingerprint(self) -> str:
        """A digest of the relative names, the sizes and the labels."""
        labels = self.labels and [label.casefold() for label in self.labels]
        return fingerprint(self.files.fingerprint, labels)

    @property
    def classes(self) -> list[str]:
        """The distinct labels, sorted without regard to case and with `9` before `10`."""
        return sorted(set(self.labels or ()) - {""}, key=natural)

    def targets(self, classes: Sequence[str]) -> NDArray[np.int64]:
        """Each file's place in `classes`, or -1 if it has no label."""
        known = {folded(name): place for place, name in enumerate(classes)}
        if unknown := [label for label in self.classes if folded(label) not in known]:
            raise InputError(
                f"The data in {self.files.root} has labels that are not among the classes: "
                f"{some(unknown)}. The classes are: {some(classes, 20)}. "
                "Correct the labels, or remove those files."
            )
        places = {label: known[folded(label)] for label in self.classes}
        return np.array([places.get(label, -1) for label in self._or("", self.labels)], np.int64)

    def numbers(self) -> NDArray[np.float64]:
        """The labels as numbers, for regression. A missing one is NaN."""
        return to_numbers(self._or("", self.labels), lambda i: f"The label of {self.source(i)}")

    def take(self, indices: Indices) -> "Collection":
        """The files at `indices`, in that order."""
        part, indices = copy(self), positions(indices)
        for name, column in vars(self).items():
            setattr(part, name, None if column is None else column.take(indices))
        return part

    def split(self, name: str) -> "Collection | None":
        """The files of "train", "val" or "test", or None. Without splits all are "train"."""
        chosen = [i for i, split in enumerate(self._or("train", self.splits)) if split == name]
        return self.take(chosen) if chosen else None

    def shared_groups(self) -> list[str]:
        """The groups that have files in more than one split."""
        pairs = set(zip(self._or("", self.groups), self._or("train", self.splits), strict=True))
        counts = Counter(group for group, _ in pairs if group)
        return sorted(group for group, count in counts.items() if count > 1)

    def hold_out(self, fraction: float = 0.2, seed: int = 0, stratify: bool = True) -> "Collection":
        """Make `fraction` of the training groups "val", unless there is such a split already.

        A file without a group is its own. With `stratify`, each class that has two groups is on
        both sides. Where the data has folds, the first is held out.
        """
        if not 0 <= fraction < 1:
            raise InputError(f"The share to hold out must be from 0 to below 1, not {fraction}.")
        splits = self._or("train", self.splits)
        if not fraction or "val" in splits or "train" not in splits:
            return self
        if len(folds := self._given_folds()) > 1:
            return self.fold(0, len(folds))
        strata = self._shuffled_groups(seed, stratify)
        if all(len(groups) == 1 for groups in strata):
            strata = self._shuffled_groups(seed, stratify=False)
        held = []
        for groups in strata:
            held += groups[: min(max(1, round(fraction * len(groups))), len(groups) - 1)]
        if not held:
            log.warning(
                "Nothing is held out for validation: the data is one file or one group. Add "
                "another, or cut a long file in two."
            )
        return self._with_val(index for group in held for index in group)

    def fold(self, index: int, count: int, seed: int = 0, stratify: bool = True) -> "Collection":
        """Divide all but "test" into `count` folds, and make fold `index` (from 0) "val".

        Groups stay whole, and with `stratify` each class is spread evenly. Folds that came with
        the data are used as they are.
        """
        if count < 2 or not 0 <= index < count:
            raise InputError(
                f"There is no fold {index} of {count}: use at least 2 folds, counted from 0."
            )
        if given := self._given_folds():
            if len(given) != count:
                raise InputError(
                    f"The data has {len(given)} folds ({some(given)}), but {count} were asked "
                    f"for. Ask for {len(given)}, or remove the fold column."
                )
            folds = self._or("", self.folds)
            return self._with_val(i for i in self._pool() if folds[i] == given[index])
        groups = [group for groups in self._shuffled_groups(seed, stratify) for group in groups]
        if len(groups) < count:
            what = "groups" if self.groups else "files"
            raise InputError(f"{len(groups)} {what} cannot fill {count} folds. Use fewer folds.")
        return self._with_val(i for group in groups[index::count] for i in group)

    def _or(self, default: str, column: Strings | None) -> list[str]:
        return [default] * len(self) if column is None else list(column)

    def _pool(self) -> list[int]:
        return [i for i, split in enumerate(self._or("train", self.splits)) if split != "test"]

    def _given_folds(self) -> list[str]:
        return sorted(set(self.folds.take(self._pool())) - {""}, key=natural) if self.folds else []

    def _with_val(self, indices: Iterable[int]) -> "Collection":
        splits = ["test" if split == "test" else "train" for split in self._or("", self.splits)]
        for index in indices:
            splits[index] = "val"
        result = copy(self)
        result.splits = Strings(splits)
        return result

    def _shuffled_groups(self, seed: int, stratify: bool) -> list[list[list[int]]]:
        """For each label, its groups in random order, each as the indices of its files.

        The order comes from a hash of each name, so it does not depend on the order of rows.
        Groups with several labels form a stratum of their own.
        """
        names, groups = list(self.files.names), self._or("", self.groups)
        labels = self._or("", self.labels if stratify else None)
        members = defaultdict(list)
        for i in self._pool():
            members[f"group {groups[i]}" if groups[i] else f"file {composed(names[i])}"].append(i)
        strata = defaultdict(list)
        for name in sorted(members, key=lambda name: xxh3_64_digest(encode(f"{seed} {name}"))):
            found = {labels[i].casefold() for i in members[name]}
            strata[found.pop() if len(found) == 1 else ""].append(members[name])
        return [strata[label] for label in sorted(strata)]


def split_names(cells: list[str], source: Callable[[int], str]) -> Strings:
    """Each cell as "train", "val" or "test"."""
    names = {}
    for cell in dict.fromkeys(cells):
        if folded(cell) not in SPLIT_NAMES:
            raise InputError(
                f"{source(cells.index(cell))}: the split {shorten(cell)!r} is not known. "
                "Use train, val or test."
            )
        names[cell] = SPLIT_NAMES[folded(cell)]
    return Strings(map(names.__getitem__, cells))


def _whole_numbers(cells: list[str]) -> list[str]:
    """`1.0` as `1`, if all are whole numbers: one empty cell makes pandas write floats."""
    if all(re.fullmatch(r"(-?\d+([.,]00?)?)?", cell) for cell in set(cells)):
        return [cell.partition(".")[0].partition(",")[0] for cell in cells]
    return cells


def _as_text(labels: list[str]) -> list[str]:
    """A folder from an old archive may have a name that is not UTF-8, and no file can hold that."""
    odd = sorted(label for label in set(labels) if re.search("[\udc80-\udcff]", label))
    if not odd:
        return labels
    text = {label: os.fsencode(label).decode("cp1252", "backslashreplace") for label in odd}
    log.warning("Labels that are not UTF-8 are read as Windows-1252: %s.", some(text.values()))
    return [text.get(label, label) for label in labels]


def _one_spelling(labels: list[str]) -> Strings:
    """Each label in the most common of its spellings."""
    labels = _as_text(_whole_numbers(labels))
    counts = Counter(labels)
    spellings: dict[str, Counter[str]] = defaultdict(Counter)
    for label in sorted(counts):
        spellings[folded(label)][tidy(label)] += counts[label]
    if merged := [" = ".join(forms) for forms in spellings.values() if len(forms) > 1]:
        log.warning("Labels that differ only in letter case are one class: %s.", some(merged))
    chosen = {label: spellings[folded(label)].most_common(1)[0][0] for label in counts}
    return Strings(map(chosen.__getitem__, labels))
