"""Listing the scans, with the label and the subject of each."""

import logging
import re
from contextlib import suppress
from pathlib import Path

import samestep
from samestep.data import Collection, read_collection
from samestep.recipes.common.errors import some_of
from samestep.recipes.common.splits.folds import with_named_folds
from samestep.recipes.mri import bids
from samestep.recipes.mri.scans import one_per_scan
from samestep.recipes.mri.settings import Config
from samestep.recipes.mri.splits import cohort_fingerprint

log = logging.getLogger(__name__)

_BIDS_SUBJECT = re.compile(r"(?:^|[/_])(sub-[A-Za-z0-9+]+)(?=[/_.]|$)")


def read_cohort(config: Config) -> Collection:
    """The labelled scans of `config.data`. Every one has a subject, as its group."""
    return with_named_folds(_labelled(config), config)


def _labelled(config: Config) -> Collection:
    data = config.data.expanduser()
    if participants := bids.participants_table(data):
        return bids.read_bids(participants, config)
    cohort = _read(config, config.tables)
    may_be_old = data.is_dir() and not isinstance(config.folds, str)
    if may_be_old and config.trained_on not in (None, cohort_fingerprint(cohort)):
        with suppress(samestep.InputError):  # samestep 0.1 read a folder without its tables.
            if cohort_fingerprint(plain := _read(config, tables=False)) == config.trained_on:
                log.warning("The run began without the tables named above, and keeps its split.")
                return plain
    return cohort


def _read(config: Config, tables: bool) -> Collection:
    data = config.data.expanduser()
    found = read_collection(
        data,
        "volume",
        path=config.path_column,
        label=config.label,
        group=config.subject_column,
        select=one_per_scan,
        keep_ungrouped=True,
        tables=tables,
    )
    if found.labels is None:
        raise samestep.InputError(
            f"{data} gives no labels. In a table, name their column with label=NAME. "
            "A folder needs a subfolder for each class, or BIDS's participants.tsv."
        )
    names = found.files.names
    parts = [name for name in names if bids.OTHER_PART.search(name)]
    if 0 < len(parts) < len(names):
        log.warning(
            f"{len(parts):,} of {len(names):,} scans are named as phase, real or imaginary images, "
            f"and are trained on or scored like the others: {some_of(parts)}. Leave them out."
        )
    subjects = _subjects(found, config)
    return Collection(found.files, found.labels, subjects, found.splits, found.folds, found.rows)


def _subjects(found: Collection, config: Config) -> list[str]:
    data, names = config.data.expanduser(), found.files.names
    given = list(found.groups or [""] * len(found))
    scans = zip(names, found.labels or (), strict=True)
    in_path = [_subject_in_path(name, label, data) for name, label in scans]
    # A path can stand in for a blank if it names people as the column does.
    agree = all(own in ("", other) for own, other in zip(given, in_path, strict=True))
    rows = zip(names, given, in_path, strict=True)
    blank = [name for name, own, other in rows if not own and (other == name or not agree)]
    if blank and (any(given) or (found.groups and config.subject_column)):
        problem = (
            f"In {data}, {len(blank):,} of {len(names):,} scans have a blank for their subject, so "
            f"one person could be both trained on and scored: {some_of(blank)}. Write the subject "
            "in every row."
        )
        if config.trained_on is None:
            raise samestep.InputError(problem)
        log.warning(problem)  # A run that has begun keeps its split, and can be evaluated.
    subjects = [own or other for own, other in zip(given, in_path, strict=True)]
    if alone := sum(a == b for a, b in zip(subjects, names, strict=True)):
        log.info("%d scans name no subject, so each counts as a subject of its own.", alone)
    return subjects


def _subject_in_path(name: str, label: str, data: Path) -> str:
    """`sub-01` anywhere in the name, else the folder below the class's, else the whole name."""
    if match := _BIDS_SUBJECT.search(name):
        return match[1]
    folders = name.split("/")[:-1]
    if data.is_dir() and label in folders[:-1]:
        return folders[folders.index(label) + 1]
    return name
