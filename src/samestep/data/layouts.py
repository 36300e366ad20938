"""The ways in which labelled files are laid out: folders, and tables that list them."""

import logging
import os
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np

from samestep.data.annotations import Annotation, Columns, Rows, Wanted
from samestep.data.collection import SPLIT_NAMES, Collection
from samestep.data.discovery import annotate, name_unused, split_in
from samestep.data.files import Files, Kind, is_clutter, is_table, nothing_found, survey
from samestep.data.locating import Finder, download_around, files_near, locate
from samestep.data.messages import some
from samestep.data.strings import StrPath, folded
from samestep.errors import InputError

log = logging.getLogger(__name__)

Select = Callable[[Files], Files]
_Listing = tuple[Files, Columns, Rows | None]


def read_collection(
    data: StrPath,
    kind: Kind = None,
    *,
    path: str | None = None,
    label: str | None = None,
    group: str | None = None,
    split: str | None = None,
    fold: str | None = None,
    select: Select | None = None,
    keep_unlabelled: bool = False,
    keep_ungrouped: bool = False,
    tables: bool = True,
    keep_repeats: bool = False,
) -> Collection:
    """The files that `data` holds or lists, with their labels and splits.

    `data` is a flat folder, a folder of class folders, a folder with `train`, `val` and `test`
    folders or tables, or a label table. `kind` is as for `find_files`. The tables and split lists
    among a folder's files of that kind are used or named as unused; without `tables`, only the
    subfolders count. `path`, `label`, `group`, `split` and `fold` name a table's columns, which
    are otherwise found by their usual names. `select` may edit a folder's files before they are
    labelled. Where some files have labels, the others are reported and skipped, unless
    `keep_unlabelled`. A blank in a column of groups is refused, unless `keep_ungrouped`. With
    `keep_repeats`, a file may have several rows with different labels and times, which the
    collection's `rows` then hold.
    """
    data = Path(os.path.expanduser(data))
    named = {"path": path, "label": label, "group": group, "split": split, "fold": fold}
    wanted = Wanted(kind, keep_ungrouped, keep_repeats, **named)
    if not os.path.isdir(data):
        files, columns, rows = _from_tables({data: None}, kind, wanted)
    else:
        root = _unwrapped(data)
        folders = _split_folders(root)
        listed = _split_tables(root) if tables and not folders else {}
        if "train" in listed.values():
            files, columns, rows = _from_tables(dict(listed), kind, wanted)
        else:
            files, columns, rows = _from_folders(root, folders, kind, select, wanted, tables)

    collection = Collection(
        files,
        labels=columns.get("label"),
        groups=columns.get("group"),
        splits=columns.get("split"),
        folds=columns.get("fold"),
        rows=rows.of_files(columns) if rows else None,
    )
    labels = columns.get("label", [])
    if keep_unlabelled or all(labels):
        return collection
    if not any(labels):
        raise InputError(f"Every label in {data} is missing. Fill them in, or name another column.")
    _name_unlabelled(collection, labels)
    return collection.take([i for i, label in enumerate(labels) if label])


def _name_unlabelled(collection: Collection, labels: list[str]) -> None:
    rows = [row for row, label in enumerate(labels) if not label]
    share = f"{len(rows)} of {len(labels)} files"
    if collection.splits:
        lost, sizes = Counter(collection.splits.take(rows)), Counter(collection.splits)
        parts = (f"{'all' if n == sizes[name] else n} of {name}" for name, n in lost.items())
        share += f" ({', '.join(parts)})"
    names = some(collection.files.names.take(rows))
    log.warning("Skipped %s for want of a label: %s.", share, names)


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return sorted((e for e in entries if not is_clutter(e.name)), key=lambda e: e.name)
    except OSError as error:
        raise InputError(f"The folder {folder} cannot be read: {error.strerror}.") from error


def _subfolders(folder: Path) -> list[str]:
    entries = _entries(folder)
    return [e.name for e in entries if (os.path.isdir(e) if e.is_symlink() else e.is_dir())]


def _tables_in(folder: Path) -> list[Path]:
    return [Path(e) for e in _entries(folder) if is_table(e.name) and e.is_file()]


def _split_of(name: str) -> str | None:
    """The split that a name such as `Train` or Kinetics's `val_video` stands for."""
    first, _, rest = folded(name).replace("-", "_").replace(" ", "_").partition("_")
    usual = rest.removesuffix("s") in ("", "video", "audio", "image", "data", "set")
    return SPLIT_NAMES.get(first) if usual else None


def _unwrapped(folder: Path) -> Path:
    """Look through the single folder that unpacking an archive leaves around the splits."""
    inside = _subfolders(folder)
    if len(inside) == 1 and not _split_of(inside[0]) and _split_folders(folder / inside[0]):
        return folder / inside[0]
    return folder


def _split_folders(root: Path) -> dict[str, str]:
    inside = _subfolders(root)
    folders = {name: split for name in inside if (split := _split_of(name))}
    if len(folders) == 1 < len(inside) and not _subfolders(root / next(iter(folders))):
        # Among `bus` and `car`, a `train` that holds files is a class.
        return {}
    _refuse_two_names(root, folders)
    return folders


def _split_tables(root: Path) -> dict[Path, str]:
    found = [path for path in _tables_in(root) if path.suffix.lower() in (".csv", ".tsv", ".xlsx")]
    tables = {table: split for table in found if (split := _split_of(table.stem))}
    _refuse_two_names(root, {table.name: split for table, split in tables.items()})
    return tables


def _refuse_two_names(root: Path, splits: dict[str, str]) -> None:
    if len(set(splits.values())) < len(splits):
        raise InputError(
            f"{root} has two names for one split among {some(splits)}. Keep one for each of "
            "train, val and test."
        )


def _from_folders(
    root: Path,
    folders: dict[str, str],
    kind: Kind,
    select: Select | None,
    wanted: Wanted,
    use_tables: bool,
) -> _Listing:
    def selected(files: Files) -> Files:
        return select(files) if files and select else files

    files, tables = _in_split_folders(root, folders, kind) if folders else survey(root, kind)
    if folders:
        with suppress(InputError):  # What lies beside the splits need not be readable.
            beside, more = survey(root, kind, without=folders)
            tables += more
            _name_left_out(selected(beside), f"beside {some(folders)} in {root}")
    elif tables and not files and (above := download_around(root)):
        inside = os.path.basename(os.path.abspath(root))
        files, tables = survey(above, kind)[0], [f"{inside}/{name}" for name in tables]
    if not (files := selected(files)):
        raise nothing_found(some([root / name for name in folders] or [root]), kind)

    places = [name.split("/")[:-1] for name in files.names]
    columns = {"split": [folders[place.pop(0)] for place in places]} if folders else {}
    if folders:
        log.info("%s: split from the folders %s.", root, some(folders))
    if labels := _class_folders(places):
        columns["label"] = labels
    if not kind:  # Any file may then be a sample, a table too.
        name_unused(_tables_in(root))
    if tables and not use_tables:
        log.info("Only the folders of %s count, and not %s.", root, some(tables))
    columns, rows = annotate(files, columns, tables if use_tables else [], folders, wanted)
    if not all(columns.get("split", ())):
        kept = [index for index, split in enumerate(columns["split"]) if split]
        files = files.take(kept)
        columns = {role: [cells[i] for i in kept] for role, cells in columns.items()}
    return files, columns, rows


def _in_split_folders(root: Path, folders: dict[str, str], kind: Kind) -> tuple[Files, list[str]]:
    parts = {name: survey(root / name, kind) for name in folders}
    names = (f"{folder}/{name}" for folder, (part, _) in parts.items() for name in part.names)
    sizes = np.concatenate([part.sizes for part, _ in parts.values()])
    tables = [f"{folder}/{name}" for folder, (_, found) in parts.items() for name in found]
    return Files(root, names, sizes), tables


def _name_left_out(files: Files, where: str) -> None:
    if files:
        log.warning("Skipped %s files %s: %s.", f"{len(files):,}", where, some(files.names))


def _class_folders(places: list[list[str]]) -> list[str] | None:
    """Each file's folder at the first level where the folders differ, if they ever do."""
    for depth in range(max(map(len, places))):
        labels = [place[depth] if depth < len(place) else "" for place in places]
        if len(set(labels) - {""}) > 1:
            return labels
    return None


def _from_tables(paths: dict[Path, str | None], kind: Kind, wanted: Wanted) -> _Listing:
    """The rows of one table, or of one table for each split."""
    first = next(iter(paths))
    folder, near = first.parent, cache(lambda: Finder(files_near(first.parent, kind)).within())
    tests = [
        lambda cell: os.path.isfile(folder / cell.replace("\\", "/")),
        lambda cell: near().exists(cell),
    ]
    rows = Rows([Annotation(path, split, wanted, tests) for path, split in paths.items()])
    rows.require(wanted.named.values())
    for part in rows.parts:
        part.describe()
        has_others = len(part.table.columns) > len(part.headers)
        if has_others and not (rows.has("label") or wanted.keep_repeats):
            others = f"Its columns are: {some(part.table.columns, 30)}."
            log.warning(
                "%s has no column 'label', so its files have no labels. %s", part.path, others
            )
    with suppress(InputError):  # The table's folder need not be readable.
        _name_tables_beside(paths)
    named = locate(rows.cells("path"), folder, kind, rows.source)
    files, columns = rows.usable(named, most_exist=True)
    _name_left_out(_unlisted(named), f"that have no row in {rows}")
    return files, columns, rows


def _name_tables_beside(used: dict[Path, str | None]) -> None:
    first = next(iter(used))
    beside = [path for path in _tables_in(first.parent) if path not in used]
    # Beside a table that the user named, only the lists of splits belong to the data.
    lists = [path for path in beside if split_in(path.stem)[1]]
    if used[first]:
        name_unused(beside)
    elif lists:
        names = some([path.name for path in lists])
        log.warning("Not used: %s. To use them too, give data=%s.", names, first.parent)


def _unlisted(files: Files) -> Files:
    """The other files with the same suffixes in the folders of `files`."""
    listed = defaultdict(set)
    for name in files.names:
        folder, slash, last = name.rpartition("/")
        listed[folder + slash].add(last)
    names = []
    for folder, known in listed.items():
        with suppress(OSError, ValueError):
            if others := set(os.listdir(files.root / folder)) - known:
                suffixes = {os.path.splitext(name)[1].lower() for name in known} - {""}
                alike = (n for n in others if os.path.splitext(n)[1].lower() in suffixes)
                names += sorted(folder + name for name in alike if not is_clutter(name))
    return Files(files.root, names, [0] * len(names))
