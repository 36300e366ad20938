"""The tables and split lists inside a folder of files. Each is used, or named as unused."""

import logging
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from samestep.data.annotations import Annotation, Columns, NamesNoFiles, Rows, Wanted
from samestep.data.cells import is_missing
from samestep.data.collection import SPLIT_NAMES
from samestep.data.files import Files
from samestep.data.locating import Finder
from samestep.data.messages import some
from samestep.data.strings import folded
from samestep.errors import InputError

log = logging.getLogger(__name__)

MAX_TABLES = 32

_SPLIT_IN_NAME = re.compile(
    rf"(|.*[\W_])({'|'.join(SPLIT_NAMES)})"
    r"([\W_]?(list|set|split|file|data|video|audio|image|label|answer|annotation)s?)*"
)
_NUMBERED_PART = re.compile(r"(.*[\W_])?(fold|part|shard|chunk|batch|split|subset)[\W_]?\d+")


def split_in(name: str) -> tuple[str, str | None]:
    """`v1-testing_list` as `("v1-", "test")`: what its fellows share, and its split."""
    match = _SPLIT_IN_NAME.fullmatch(folded(name))
    return (match[1], SPLIT_NAMES[match[2]]) if match else (name, None)


def are_parts(folders: Sequence[str]) -> bool:
    """Whether folders such as `fold1` or `set.dev_audio` only divide the data."""
    return all(split_in(n)[1] or _NUMBERED_PART.fullmatch(folded(n)) for n in set(folders) - {""})


def name_unused(paths: Sequence[Path]) -> None:
    """Warn of tables and lists that could have been used, and say how."""
    lists = [path for path in paths if path.suffix.lower() == ".txt"]
    if tables := [path for path in paths if path not in lists]:
        log.warning(
            "Not used: %s. To use one, name it with data=, and its column with label=.",
            some(tables, 8),
        )
    if lists:
        log.warning(
            "Not used: %s. To use split lists, keep one for each split, named like train.txt, "
            "val.txt and test.txt, with a file's path on each line.",
            some(lists, 8),
        )


@dataclass(frozen=True)
class _Found:
    """An annotation, and for each of its rows a file's place in the listing, or -1."""

    annotation: Annotation
    places: np.ndarray

    def count(self, role: str = "path") -> int:
        """How many files it gives a `role`."""
        cells = self.annotation.columns.get(role, ())
        rows = zip(self.places.tolist(), cells, strict=False)
        return len({place for place, cell in rows if place >= 0 and not is_missing(cell)})


class _Family:
    """One table, or one for each split under names that differ only in the split."""

    def __init__(self, members: list[_Found]) -> None:
        best: dict[str | None, _Found] = {}
        for one in sorted(members, key=lambda one: (-one.count("label"), -one.count())):
            best.setdefault(one.annotation.split, one)
        self.members = [one for one in members if one is best[one.annotation.split]]
        self.rows = Rows([one.annotation for one in self.members])
        self.named, self.labelled = (
            sum(one.count(role) for one in self.members) for role in ("path", "label")
        )
        self.has_splits = None not in best or self.rows.has("split")
        self.has_training = "train" in best or self.rows.has("split")
        # Events need no label, and several labels may have a column each.
        is_open = members[0].annotation.wanted.keep_repeats
        self.describes_files = is_open or self.rows.has("group") or self.rows.has("fold")
        self.depth = len(members[0].annotation.path.parts)

    def read(self, files: Files) -> Columns:
        """Its columns with a cell for each of `files`, and "listed", which is empty for no row."""
        places = np.concatenate([one.places for one in self.members]).tolist()
        names, cells = list(files.names), self.rows.cells("path")
        named = [cell if at < 0 else names[at] for at, cell in zip(places, cells, strict=True)]
        for part in self.rows.parts:
            part.describe()
        kept, columns = self.rows.usable(Files(files.root, named, np.minimum(places, 0)), False)
        row_of = {name: row for row, name in enumerate(kept.names)}
        rows = [row_of.get(name, -1) for name in names]
        columns["listed"] = ["yes"] * len(kept)
        return {
            role: [cells[row] if row >= 0 else "" for row in rows]
            for role, cells in columns.items()
        }


def annotate(
    files: Files, columns: Columns, tables: list[str], folders: Mapping[str, str], wanted: Wanted
) -> tuple[Columns, Rows | None]:
    """The `columns` that the folders give with what the `tables` add, and the table of "rows".

    folders: the split of each split folder. A file that is to be left out gets no split.
    """
    found, unused = _examine(files, tables, folders, wanted)
    families = [_Family(members) for members in found.values()]
    chosen = _choose(families)
    if chosen:
        Rows([part for family in chosen for part in family.rows.parts]).require(
            wanted.named.values()
        )
    columns, by_folders, rows = dict(columns), "label" in columns, None
    if by_folders and (are_parts(columns["label"]) or "label" in wanted.named):
        by_folders = not any(family.labelled for family in chosen)
        columns["label"] = columns["label"] if by_folders else [""] * len(files)
    for family in chosen:
        try:
            given = family.read(files)
        except InputError as error:
            # Going on without its splits or groups could put test files into training.
            if family.has_splits or family.rows.has("group") or wanted.named:
                raise InputError(
                    f"{error} Or give tables=false to read the folders alone."
                ) from error
            log.warning("%s is not used. %s", family.rows, error)
            continue
        if "split" in given and folders:  # A list may only take a file out of training.
            pairs = zip(columns["split"], given["split"], strict=True)
            columns["split"] = [new if old == "train" and new else old for old, new in pairs]
        elif "split" in given:
            _add_splits(
                files, columns, given["split"], family, family.labelled > 0 and not by_folders
            )
        _add_labels(files, columns, given, family, by_folders)
        for role in {"group", "fold"} & set(given):
            columns.setdefault(role, given[role])
        if rows is None or family.labelled:
            columns["rows"], rows = given["rows"], family.rows
    used = [part for family in chosen for part in family.rows.parts]
    rest = [one.annotation for members in found.values() for one in members]
    name_unused([one.path for one in rest if one not in used] + unused)
    absent = [name for name in wanted.named.values() if not any(p.table.find(name) for p in used)]
    if absent:
        names = " or ".join(map(repr, absent))
        log.warning("%s has no column %s in any table that names its files.", files.root, names)
    if by_folders:
        _describe_class_folders(files.root, columns["label"])
    return {role: cells for role, cells in columns.items() if any(cells) or role == "split"}, rows


def _examine(
    files: Files, tables: list[str], folders: Mapping[str, str], wanted: Wanted
) -> tuple[dict[object, list[_Found]], list[Path]]:
    """The tables that name some of `files`, by family; and those that were not opened."""
    finder, found, idle, failed = Finder(files), defaultdict(list), [], []
    folder_of = {split: f"{name}/" for name, split in folders.items()}
    tables = sorted(tables, key=lambda name: (name.count("/"), not split_in(Path(name).stem)[1]))
    for name in tables[:MAX_TABLES]:
        path, base = files.root / name, name[: name.rfind("/") + 1]
        stem, split = split_in(path.stem)
        family: object = (base, stem) if split else name
        top, _, below = name.partition("/")
        if top in folders and not split:  # As train/metadata.csv and test/metadata.csv.
            family, split = ("*/", below.rpartition(".")[0]), folders[top]
        within = finder.within(base, folder_of.get(split or "", ""))
        try:
            annotation = Annotation(path, split, wanted, [within.exists])
            one = _Found(annotation, within.places(annotation.columns["path"], annotation.source))
        except NamesNoFiles:
            idle.append(path)
        except InputError as error:
            failed.append((family, split, error))
        else:
            # A table of the classes by number would fit the first of 0.wav, 1.wav, …
            by_chance = not split and annotation.is_guessed and one.count() < len(files) / 2
            if one.count() and not (by_chance and "".join(annotation.columns["path"]).isdigit()):
                found[family].append(one)
            else:
                idle.append(path)
    for family, split, cause in failed:
        # With its fellows in use, its files would be trained on.
        if family in found and all(one.annotation.split != split for one in found[family]):
            raise cause
        log.warning("Not used: %s", cause)
    if lists := [path for path in idle if split_in(path.stem)[1]]:
        log.warning(
            "Not used, because no column holds the names of the files: %s. To use such a list, "
            "give it a header and a column 'path', or only a file's path on each line.",
            some(lists, 8),
        )
    if others := [path for path in idle if path not in lists]:
        log.info("Not used, because they are not about these files: %s.", some(others, 8))
    return found, [files.root / name for name in tables[MAX_TABLES:]]


def _choose(families: list[_Family]) -> list[_Family]:
    """The one that gives the splits and the one that gives the labels, which may be the same."""

    def best(among: list[_Family], rank: Callable[[_Family], tuple[int, ...]]) -> list[_Family]:
        top = [family for family in among if rank(family) == max(map(rank, among))]
        return top if len(top) == 1 else []  # Of equals, such as fold1_… and fold2_…, none.

    splits = best(
        [family for family in families if family.has_splits],
        lambda one: (one.has_training, one.named, one.labelled, -one.depth),
    )
    labels = best(
        [family for family in families if family.labelled or family.describes_files],
        lambda one: (one.labelled, one in splits, one.named, -one.depth),
    )
    return list(dict.fromkeys(splits + labels))


def _add_splits(
    files: Files, columns: Columns, splits: list[str], family: _Family, gives_labels: bool
) -> None:
    if "split" in columns:
        log.warning("The splits of %s are not used, since those named above are.", family.rows)
        return
    if all(split in ("val", "test") for split in splits):
        log.warning("The splits of %s are not used: they leave nothing to train on.", family.rows)
        return
    # Where the tables give the labels, a file without a row can still be pre-trained on.
    rest = "" if "train" in splits and not gives_labels else "train"
    columns["split"] = [split or rest for split in splits]
    if unlisted := [name for name, split in zip(files.names, splits, strict=True) if not split]:
        if not rest:
            share = f"{len(unlisted):,} of {len(files):,}"
            log.warning("Skipped %s files that are in no list: %s.", share, some(unlisted))
        elif not gives_labels:
            log.info("The %s files that are in no list are for training.", f"{len(unlisted):,}")


def _add_labels(
    files: Files, columns: Columns, given: Columns, family: _Family, by_folders: bool
) -> None:
    own, listed = columns.get("label", [""] * len(files)), given["listed"]
    if by_folders and family.labelled:
        pairs = {pair for pair in zip(own, given["label"], strict=True) if all(pair)}
        if any(len(set(side)) < len(pairs) for side in zip(*pairs, strict=True)):
            part = next(part for part in family.rows.parts if "label" in part.headers)
            log.warning(
                "The labels in %s are not used, and differ from the class folders. To use them, "
                "give label=%s.",
                *(family.rows, part.headers["label"] if part.has_header else "label"),
            )
    elif family.labelled:
        columns["label"] = [old or new for old, new in zip(own, given["label"], strict=True)]
        if rowless := [name for name, row in zip(files.names, listed, strict=True) if not row]:
            share = f"{len(rowless):,} of {len(files):,}"
            log.warning("%s files have no row in %s: %s.", share, family.rows, some(rowless))
    elif by_folders:
        named = {label for label, row in zip(own, listed, strict=True) if row}
        if extras := {label for label in set(own) - named if label.startswith("_")}:
            log.warning(
                "Not a class, since it begins with _ and is in no list: %s.", some(sorted(extras))
            )
            columns["label"] = ["" if label in extras else label for label in own]


def _describe_class_folders(root: Path, labels: list[str]) -> None:
    log.info("%s: label from the names of the folders.", root)
    if are_parts(labels):
        log.warning(
            "The folders %s look like parts of the data, but are taken as its classes. If a table "
            "holds the labels, name it with data= and its column with label=.",
            some(sorted(set(labels) - {""})),
        )
