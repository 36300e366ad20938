"""The scans of a BIDS tree, with their labels from participants.tsv."""

import logging
import re
from collections import Counter
from pathlib import Path

import samestep
from samestep.data import Collection, Files, Table, TableRows, is_missing, read_table
from samestep.recipes.common.errors import some_of
from samestep.recipes.mri.settings import Config

log = logging.getLogger(__name__)

OTHER_PART = re.compile(r"_part-(phase|real|imag)_")
"""The parts of a complex image other than its magnitude, which alone shows the anatomy."""

_SCAN = re.compile(r"sub-.*_([^_]+)\.nii(\.gz)?")
_TABLE = re.compile(r"[^.~].*\.(csv|tsv|xlsx)|.*(train|val|test|split|fold).*\.(txt|json)", re.I)


def participants_table(data: Path) -> Path | None:
    """The participants.tsv of the BIDS tree that `data` names, if it names one."""
    table = data / "participants.tsv" if data.is_dir() else data
    return table if table.name == "participants.tsv" and any(table.parent.glob("sub-*/")) else None


def find_scans(root: Path, modality: str) -> list[str]:
    """The anatomical scans of that modality, relative to `root`. The others are named."""
    scans, parts, others = _sorted_out(root, modality)
    if parts:
        example = OTHER_PART.findall(parts[0])[0]
        log.warning(
            f"Skipped {len(parts):,} phase, real or imaginary images: {some_of(parts)}. "
            f"modality=part-{example}_{modality} reads such images instead."
        )
    if kinds := Counter(_SCAN.sub(r"\1", name.rpartition("/")[2]) for name in others):
        listed = some_of([f"{kind} ({count:,})" for kind, count in kinds.most_common()])
        log.info(f"Reading modality={modality}, and not {len(others):,} other scans: {listed}.")
    return scans


def other_parts(data: Path, modality: str) -> list[str]:
    """The phase, real and imaginary images that are left out of `data`, if it is a BIDS tree."""
    table = participants_table(data)
    return _sorted_out(table.parent, modality)[1] if table else []


def _sorted_out(root: Path, modality: str) -> tuple[list[str], list[str], list[str]]:
    """The scans to read, their other parts, and the scans of other modalities."""
    ending = re.compile(rf"sub-.*_{re.escape(modality)}\.nii(\.gz)?")
    places = (path for level in ("", "ses-*/") for path in root.glob(f"sub-*/{level}anat/*"))
    scans, parts, others = [], [], []
    for name in sorted(p.relative_to(root).as_posix() for p in places if _SCAN.fullmatch(p.name)):
        file = name.rpartition("/")[2]
        if not ending.fullmatch(file):
            others.append(name)
        elif OTHER_PART.search(file) and not OTHER_PART.search(f"_{modality}"):
            parts.append(name)
        else:
            scans.append(name)
    return scans, parts, others


def read_bids(participants: Path, config: Config) -> Collection:
    root = participants.parent
    names = find_scans(root, config.modality)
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
    _name_other_tables(root)
    labels, rows = table[column], _participant_rows(table)
    log.info(f"{table.path}: label from {column!r}.")
    labelled = {subject for subject, row in rows.items() if not is_missing(labels[row])}
    subjects = {name: name.partition("/")[0] for name in names}
    for skipped, lack in (
        (set(subjects.values()) - labelled, f"a {column!r} in {table.path}"),
        (labelled - set(subjects.values()), f"a {config.modality} scan"),
    ):
        if listed := some_of(sorted(skipped)):
            log.warning(f"Skipped {len(skipped):,} subjects without {lack}: {listed}.")
    subjects = {name: subject for name, subject in subjects.items() if subject in labelled}
    if not subjects:
        raise samestep.InputError(
            f"No subject in {root} has both a scan and a {column!r}. "
            "Each participant_id must be exactly the name of a sub-* folder."
        )

    def cells(name: str) -> list[str] | None:
        values = table[name] if table.find(name) else None
        return values and [values[rows[subject]] for subject in subjects.values()]

    used = {"group": "participant_id", "label": column, "split": "split", "fold": "fold"}
    own = TableRows(table, ([rows[subject]] for subject in subjects.values()), used)
    files, people = Files(root, subjects), subjects.values()
    return Collection(files, cells(column), people, cells("split"), cells("fold"), own)


def _name_other_tables(root: Path) -> None:
    """Tables of visits and tests, and any table or split list that was put beside the others."""
    beside = (
        path
        for path in root.iterdir()
        if not path.name.startswith(("participants.tsv", "task-")) and _TABLE.fullmatch(path.name)
    )
    found = [*beside, *root.glob("phenotype/*.tsv"), *root.glob("sub-*/sub-*_sessions.tsv")]
    if names := sorted(path.relative_to(root).as_posix() for path in found):
        log.warning(
            f"Not used in {root}: {some_of(names)}. Labels and splits come from the columns of "
            "participants.tsv. Add others there, or give data= a table with a row for each scan."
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
