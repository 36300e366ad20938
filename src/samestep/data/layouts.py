"""The ways in which labelled files are laid out: folders, and tables that list them."""

import logging
import os
from collections.abc import Callable
from pathlib import Path

import numpy as np

from samestep.data.cells import is_missing
from samestep.data.collection import SPLIT_NAMES, Collection, split_names
from samestep.data.files import Files, Kind, is_clutter, list_folder, nothing_found
from samestep.data.kinds import KindFilter
from samestep.data.locating import locate
from samestep.data.messages import some
from samestep.data.strings import StrPath, folded
from samestep.data.tables import Table, read_table
from samestep.errors import InputError

log = logging.getLogger(__name__)

USUAL_COLUMNS = {
    "path": (
        "path file filename filepath files paths wav_path audio_path video_path image_path "
        "wav audio video image scan volume fname"
    ),
    "label": "label labels class class_name category target",
    "group": (
        "subject subject_id participant_id participant patient patient_id speaker speaker_id group"
    ),
    "split": "split",
    "fold": "fold",
}
# In a medical study, "group" is the diagnosis.
VOLUME_COLUMNS = USUAL_COLUMNS | {
    "label": USUAL_COLUMNS["label"] + " diagnosis dx group",
    "group": USUAL_COLUMNS["group"].removesuffix(" group") + " ptid subj",
}

Select = Callable[[Files], Files]
Columns = dict[str, list[str]]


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
) -> Collection:
    """The files that `data` holds or lists, with their labels and splits.

    `data` is a flat folder, a folder of class folders, a folder with `train`, `val` and `test`
    folders or tables (beside which nothing else is read), or a label table. `kind` is as for
    `find_files`. `path`, `label`, `group`, `split` and `fold` name a table's columns, which are
    otherwise found by their usual names. `select` may edit a folder's files before they are
    labelled. Where some files have labels, the others are reported and skipped, unless
    `keep_unlabelled`.
    """
    data = Path(os.path.expanduser(data))
    named = {"path": path, "label": label, "group": group, "split": split, "fold": fold}
    if not os.path.isdir(data):
        files, columns = _from_tables({data: None}, kind, named)
    else:
        root = _unwrapped(data)
        folders, tables = _split_entries(root)
        if "train" in tables.values() and not folders:
            files, columns = _from_tables(dict(tables), kind, named)
        else:
            files, columns = _from_folders(root, folders, kind, select)
            if "label" not in columns and (beside := _tables_in(root)):
                hint = f"If {beside[0].name} holds the labels, use data={beside[0]}."
                log.warning("%s has no class folders. %s", root, hint)
            if unused := [repr(name) for name in named.values() if name]:
                log.warning("%s is a folder, so it has no column %s.", data, " or ".join(unused))

    collection = Collection(files, *map(columns.get, ("label", "group", "split", "fold")))
    labels = columns.get("label", [])
    if keep_unlabelled or all(labels):
        return collection
    unlabelled = [name for name, label in zip(files.names, labels, strict=True) if not label]
    if len(unlabelled) == len(files):
        raise InputError(f"Every label in {data} is missing. Fill them in, or name another column.")
    share = f"{len(unlabelled)} of {len(files)}"
    log.warning("Skipped %s files for want of a label: %s.", share, some(unlabelled))
    return collection.take([i for i, label in enumerate(labels) if label])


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
    return [Path(e) for e in _entries(folder) if e.name.lower().endswith((".csv", ".tsv", ".xlsx"))]


def _split_of(name: str) -> str | None:
    """The split that a name such as `Train` or Kinetics's `val_video` stands for."""
    first, _, rest = folded(name).replace("-", "_").replace(" ", "_").partition("_")
    usual = rest.removesuffix("s") in ("", "video", "audio", "image", "data", "set")
    return SPLIT_NAMES.get(first) if usual else None


def _unwrapped(folder: Path) -> Path:
    """Look through the single folder that unpacking an archive leaves around the splits."""
    inside = _subfolders(folder)
    if len(inside) == 1 and not _split_of(inside[0]) and _split_entries(folder / inside[0])[0]:
        return folder / inside[0]
    return folder


def _split_entries(root: Path) -> tuple[dict[str, str], dict[Path, str]]:
    """The folders and the tables in `root` that are named after splits."""
    inside = _subfolders(root)
    folders = {name: split for name in inside if (split := _split_of(name))}
    if len(folders) == 1 < len(inside) and not _subfolders(root / next(iter(folders))):
        # Among `bus` and `car`, a `train` that holds files is a class.
        folders = {}
    tables = {table: split for table in _tables_in(root) if (split := _split_of(table.stem))}
    used = folders or {table.name: split for table, split in tables.items()}
    if len(set(used.values())) < len(used):
        raise InputError(
            f"{root} has two names for one split among {some(used)}. Keep one for each of "
            "train, val and test."
        )
    return folders, tables


def _from_folders(
    root: Path, folders: dict[str, str], kind: Kind, select: Select | None
) -> tuple[Files, Columns]:
    if folders:
        parts = {name: list_folder(root / name, kind) for name in folders}
        names = (f"{folder}/{name}" for folder, part in parts.items() for name in part.names)
        files = Files(root, names, np.concatenate([part.sizes for part in parts.values()]))
        if ignored := [name for name in _subfolders(root) if name not in folders]:
            log.info("Reading %s in %s, and not %s.", some(folders), root, some(ignored))
    else:
        files = list_folder(root, kind)
    if files and select:
        files = select(files)
    if not files:
        raise nothing_found(some([root / name for name in folders] or [root]), kind)

    places = [name.split("/")[:-1] for name in files.names]
    columns = {"split": [folders[place.pop(0)] for place in places]} if folders else {}
    if labels := _class_folders(places):
        columns["label"] = labels
    return files, columns


def _class_folders(places: list[list[str]]) -> list[str] | None:
    """Each file's folder at the first level where the folders differ, if they ever do."""
    for depth in range(max(map(len, places))):
        labels = [place[depth] if depth < len(place) else "" for place in places]
        if len(set(labels) - {""}) > 1:
            return labels
    return None


def _from_tables(
    paths: dict[Path, str | None], kind: Kind, named: dict[str, str | None]
) -> tuple[Files, Columns]:
    """The rows of one table, or of one table for each split."""
    usual = VOLUME_COLUMNS if "volume" in KindFilter(kind).names else USUAL_COLUMNS
    expect = [*filter(None, named.values()), *" ".join(usual.values()).split()]
    parts, origins = [], []
    for path, split in paths.items():
        table = read_table(path, expect)
        part = _read_columns(table, named, usual)
        if split:
            part["split"] = [split] * len(table)
        parts.append(part)
        origins += [(table, row) for row in range(len(table))]
    columns = {
        role: [cell for part in parts for cell in part.get(role, [""] * len(part["path"]))]
        for role in USUAL_COLUMNS
        if any(role in part for part in parts)
    }

    def source(row: int) -> str:
        return origins[row][0].source(origins[row][1])

    first = next(iter(paths))
    files = locate(columns.pop("path"), first.parent, kind, source)
    rows = _usable_rows(files, columns, source)
    columns = {role: [cells[row] for row in rows] for role, cells in columns.items()}
    if "split" in columns:
        columns["split"] = list(split_names(columns["split"], lambda at: source(rows[at])))
    return files.take(rows), columns


def _read_columns(table: Table, named: dict[str, str | None], usual: dict[str, str]) -> Columns:
    if not len(table):
        raise InputError(f"{table.path} has a header ({some(table.columns)}) but no rows.")
    chosen = {role: name for role, name in named.items() if name}
    for role, names in usual.items():
        taken = {table.find(name) for name in chosen.values()}
        free = (name for name in names.split() if table.find(name) not in taken)
        if role not in chosen and (found := table.find(*free)):
            chosen[role] = found
    if "path" not in chosen:
        chosen["path"] = _column_of_files(table)
    if "label" not in chosen and len(table.columns) > len(chosen):
        others = f"Its columns are: {some(table.columns, 30)}."
        log.warning("%s has no column 'label', so its files have no labels. %s", table.path, others)
    columns = {role: table[name] for role, name in chosen.items()}
    log.info("%s: %s.", table.path, ", ".join(f"{role} from {n!r}" for role, n in chosen.items()))
    return {
        role: cells if role == "path" else ["" if is_missing(cell) else cell for cell in cells]
        for role, cells in columns.items()
    }


def _column_of_files(table: Table) -> str:
    """The one column, whatever its name, whose first cells name files that exist."""

    def names_files(cells: list[str]) -> bool:
        return any(os.path.isfile(table.path.parent / cell.replace("\\", "/")) for cell in cells)

    if names_files(table.columns):
        raise InputError(f"{table.path} has no header. Add a first line such as: path,label")
    found = [name for name in table.columns[:100] if name and names_files(table[name][:20])]
    if len(found) != 1:
        raise InputError(
            f"{table.path}: cannot tell which column names the files. Its columns are: "
            f"{some(table.columns, 30)}. Call that column 'path'."
        )
    return found[0]


def _usable_rows(files: Files, columns: Columns, source: Callable[[int], str]) -> list[int]:
    """The rows that name a file, for the first time, and have a split if the table has any."""
    if not any(columns.get("split", ())):
        columns.pop("split", None)
    first: dict[str, int] = {}
    absent, unsplit, repeated = [], [], []
    for row, (name, size) in enumerate(zip(files.names, files.sizes.tolist(), strict=True)):
        if size < 0:
            absent.append(row)
        elif "split" in columns and not columns["split"][row]:
            unsplit.append(row)
        elif first.setdefault(name, row) != row:
            repeated.append(row)
            for role, cells in columns.items():
                if folded(cells[row]) != folded(cells[first[name]]):
                    raise InputError(
                        f"{source(row)} gives {name} the {role} {cells[row]!r}, but "
                        f"{source(first[name])} gives it {cells[first[name]]!r}. Keep one row."
                    )

    def listed(rows: list[int]) -> str:
        shown = [f"{files.names[row] or 'no path'} ({source(row)})" for row in rows[:5]]
        return some(shown + [""] * (len(rows) - len(shown)))

    if len(absent) > len(files) / 2 or not first:
        raise InputError(
            f"{len(absent):,} of {len(files):,} rows name a file that does not exist: "
            f"{listed(absent)}. Paths must be absolute, or relative to the table's folder."
        )
    for rows, why in (
        (absent, "the file does not exist"),
        (unsplit, "the split is empty"),
        (repeated, "the file is listed already"),
    ):
        if rows:
            share = f"{len(rows)} of {len(files)}"
            log.warning("Skipped %s rows because %s: %s.", share, why, listed(rows))
    return list(first.values())
