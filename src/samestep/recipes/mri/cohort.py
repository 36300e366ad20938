"""Listing the scans, with the label and the subject of each."""

import logging
import re
from pathlib import Path

import samestep
from samestep.data import Collection, Files, Table, is_missing, read_collection, read_table
from samestep.recipes.common.errors import some_of
from samestep.recipes.mri.scans import one_per_scan
from samestep.recipes.mri.settings import Config

log = logging.getLogger(__name__)

_BIDS_SUBJECT = re.compile(r"(?:^|[/_])(sub-[A-Za-z0-9+]+)(?=[/_.]|$)")


def read_cohort(config: Config) -> Collection:
    """The labelled scans of `config.data`. Every one has a subject, as its group."""
    data = config.data.expanduser()
    participants = data / "participants.tsv" if data.is_dir() else data
    if participants.name == "participants.tsv" and any(participants.parent.glob("sub-*/")):
        return _from_bids(participants, config)
    found = read_collection(
        data,
        "volume",
        path=config.path_column,
        label=config.label,
        group=config.subject_column,
        select=one_per_scan,
    )
    if found.labels is None:
        raise samestep.InputError(
            f"{data} gives no labels. In a table, name their column with label=NAME. "
            "A folder needs a subfolder for each class, or BIDS's participants.tsv."
        )
    given = found.groups or [""] * len(found)
    scans = zip(found.files.names, found.labels, given, strict=True)
    subjects = [subject or _subject_in_path(name, label, data) for name, label, subject in scans]
    if alone := sum(a == b for a, b in zip(subjects, found.files.names, strict=True)):
        log.info("%d scans name no subject, so each counts as a subject of its own.", alone)
    return Collection(found.files, found.labels, subjects, found.splits, found.folds)


def bids_scans(root: Path, modality: str) -> list[str]:
    """The anatomical scans of a BIDS tree, relative to it."""
    ending = re.compile(rf"sub-.*_{re.escape(modality)}\.nii(\.gz)?")
    places = (path for level in ("", "ses-*/") for path in root.glob(f"sub-*/{level}anat/*"))
    return sorted(p.relative_to(root).as_posix() for p in places if ending.fullmatch(p.name))


def _subject_in_path(name: str, label: str, data: Path) -> str:
    """`sub-01` anywhere in the name, else the folder below the class's, else the whole name."""
    if match := _BIDS_SUBJECT.search(name):
        return match[1]
    folders = name.split("/")[:-1]
    if data.is_dir() and label in folders[:-1]:
        return folders[folders.index(label) + 1]
    return name


def _from_bids(participants: Path, config: Config) -> Collection:
    root = participants.parent
    names = bids_scans(root, config.modality)
    if not names:
        raise samestep.InputError(
            f"{root} has no scan named sub-*/[ses-*/]anat/*_{config.modality}.nii[.gz]. "
            "Choose another ending with modality=, such as modality=T2w."
        )
    table = read_table(participants, ["participant_id"])
    column = config.label or table.find("label", "class", "diagnosis", "group")
    if column is None:
        raise samestep.InputError(
            f"Say which column of {participants} to learn, with label=NAME. "
            f"Its columns are: {', '.join(table.columns)}."
        )
    labels, rows = table[column], _participant_rows(table)
    labelled = {subject for subject, row in rows.items() if not is_missing(labels[row])}
    subjects = {name: name.partition("/")[0] for name in names}
    if unlabelled := some_of(sorted(set(subjects.values()) - labelled)):
        log.warning("Skipped subjects without a %r in %s: %s.", column, table.path, unlabelled)
    if unscanned := sorted(labelled - set(subjects.values())):
        log.warning("Skipped subjects without a %s scan: %s.", config.modality, some_of(unscanned))
    subjects = {name: subject for name, subject in subjects.items() if subject in labelled}
    if not subjects:
        raise samestep.InputError(
            f"No subject in {root} has both a scan and a {column!r}. "
            "Each participant_id must be exactly the name of a sub-* folder."
        )

    def cells(name: str) -> list[str] | None:
        values = table[name] if table.find(name) else None
        return values and [values[rows[subject]] for subject in subjects.values()]

    return Collection(
        Files(root, subjects), cells(column), subjects.values(), cells("split"), cells("fold")
    )


def _participant_rows(table: Table) -> dict[str, int]:
    rows: dict[str, int] = {}
    for row, name in enumerate(table["participant_id"]):
        subject = "sub-" + name.removeprefix("sub-")
        if name and rows.setdefault(subject, row) != row:
            raise samestep.InputError(
                f"{table.source(row)} lists {subject} a second time. Keep one row for each "
                "participant, or give a label table with one row for each scan."
            )
    return rows
