"""Dividing subjects between training, validation and test."""

import copy
import logging
from collections.abc import Sequence
from pathlib import Path

import samestep
from samestep.data import Collection, Strings, fingerprint, read_table, write_csv
from samestep.recipes.mri.cohort import some_of
from samestep.recipes.mri.settings import Config

log = logging.getLogger(__name__)


def cohort_fingerprint(cohort: Collection) -> str:
    """Changes with anything in the data that `divide` depends on."""
    return fingerprint(cohort.fingerprint, cohort.groups, cohort.splits, cohort.folds)


def fold_count(cohort: Collection, config: Config) -> int:
    given = zip(cohort.folds or (), _given_splits(cohort), strict=False)
    return len({fold for fold, split in given if fold and split != "test"}) or config.folds


def divide(cohort: Collection, config: Config) -> list[str]:
    """Each scan's split. In a cross-validation, the data's own test scans get none: "".

    Splits and folds that come with the data are kept. Otherwise subjects go 80/10/10.
    """
    splits = _given_splits(cohort)
    _refuse_shared(cohort, cohort.splits, "split")
    if config.fold is not None:
        _refuse_shared(cohort, cohort.folds, "fold")
        count, stratify = fold_count(cohort, config), not config.regression
        folded = cohort.fold(config.fold, count, config.split_seed, stratify)
        names = {"train": "train", "val": "test", "test": ""}
        splits = [names[split] for split in _given_splits(folded)]
    if "val" not in splits:
        splits = _hold_out(cohort, splits, "val", 1 / 8 if "test" in splits else 1 / 10, config)
    if cohort.splits is None and config.fold is None:
        splits = _hold_out(cohort, splits, "test", 1 / 9, config)
    return splits


def save(path: Path, cohort: Collection, splits: Sequence[str], digests: Sequence[str]) -> None:
    columns = cohort.files, cohort.groups or (), cohort.labels or (), splits, digests
    rows = [row for row in zip(*columns, strict=True) if row[3]]
    write_csv(path, ["path", "subject", "label", "split", "digest"], rows)


def from_saved(path: Path, cohort: Collection, digests: Sequence[str]) -> list[str | None]:
    """The splits of other data than the run's. None is a scan that belongs to any split asked for.

    Subjects that the run knows stay where its saved split put them, so that a study which has grown
    or been renamed cannot move a training subject into the test.
    """
    saved = read_table(path, ["path", "subject", "split"])
    by_name = dict(zip(saved["subject"], saved["split"], strict=True))
    by_content = dict(zip(saved["digest"], saved["split"], strict=True))
    subjects = list(cohort.groups or ())
    scans = zip(subjects, digests, strict=True)
    known = {subject: by_content[d] for subject, d in scans if d and d in by_content}
    trained = sorted({subject for subject in subjects if by_name.get(subject) == "train"})
    if known:
        known = {subject: by_name[subject] for subject in subjects if subject in by_name} | known
        log.warning(
            "%d subjects are known from %s and keep their split; the run trained on %d of them.",
            len(known),
            path,
            list(known.values()).count("train"),
        )
    elif trained:
        # With no scan in common this is another study, and every BIDS tree has a sub-01.
        log.warning(
            "The run trained on other scans of subjects named %s. If those are the same people, "
            "these scores are too high.",
            some_of(trained),
        )
    _refuse_shared(cohort, cohort.splits, "split")
    given = cohort.splits or [None] * len(cohort)
    return [known.get(subject, split) for subject, split in zip(subjects, given, strict=True)]


def warn_of_copies(
    cohort: Collection, splits: Sequence[str | None], digests: Sequence[str]
) -> None:
    first: dict[str, int] = {}
    copies = [
        f"{cohort.files.names[index]} = {cohort.files.names[original]}"
        for index, digest in enumerate(digests)
        if digest and splits[original := first.setdefault(digest, index)] != splits[index]
    ]
    if copies:
        log.warning(
            "The same scan is in two splits, which inflates the scores: %s. "
            "Remove the copies, or give them one subject.",
            some_of(copies),
        )


def _given_splits(cohort: Collection) -> list[str]:
    return list(cohort.splits or ["train"] * len(cohort))


def _refuse_shared(cohort: Collection, sides: Strings | None, what: str) -> None:
    """`sides` is the cohort's column of splits or of folds."""
    divided = copy.copy(cohort)
    divided.splits = sides
    if shared := divided.shared_groups():
        scans = zip(cohort.groups or (), sides or (), strict=True)
        shared[0] += f" ({' and '.join(sorted({at for s, at in scans if s == shared[0]}))})"
        raise samestep.InputError(
            f"Subjects are in more than one {what}: {some_of(shared)}. A model would be scored on "
            f"people that it trained on. Put all scans of a subject in one {what}."
        )


def _hold_out(
    cohort: Collection, splits: list[str], name: str, share: float, config: Config
) -> list[str]:
    """Move a share of the training subjects to the split `name`, if enough remain."""
    pool = [index for index, split in enumerate(splits) if split == "train"]
    part = cohort.take(pool)
    part = Collection(part.files, part.labels, part.groups)
    part = part.hold_out(share, config.split_seed, stratify=not config.regression)
    left = part.split("train")
    if left and len(left.classes) < 2:
        return splits
    held = {index for index, split in zip(pool, _given_splits(part), strict=True) if split == "val"}
    return [name if index in held else split for index, split in enumerate(splits)]
