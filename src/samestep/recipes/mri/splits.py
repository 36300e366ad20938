"""Dividing subjects between training, validation and test."""

import copy
import logging
from collections.abc import Sequence

import samestep
from samestep.data import Collection, Strings, fingerprint
from samestep.recipes.common.errors import some_of
from samestep.recipes.common.splits.folds import fold_splits, given_splits
from samestep.recipes.mri.settings import Config

log = logging.getLogger(__name__)


def cohort_fingerprint(cohort: Collection) -> str:
    """Changes with anything in the data that `divide` depends on."""
    return fingerprint(cohort.fingerprint, cohort.groups, cohort.splits, cohort.folds)


def divide(cohort: Collection, config: Config) -> list[str]:
    """Each scan's split. In a cross-validation, the data's own test scans get none: "".

    Splits and folds that come with the data are kept. Otherwise subjects go 80/10/10.
    """
    splits = given_splits(cohort)
    _refuse_shared(cohort, cohort.splits, "split")
    if config.fold is not None:
        _refuse_shared(cohort, cohort.folds, "fold")
        splits = fold_splits(cohort, config, config.split_seed, stratify=not config.regression)
    if "val" not in splits:
        splits = _hold_out(cohort, splits, "val", 1 / 8 if "test" in splits else 1 / 10, config)
    if cohort.splits is None and config.fold is None:
        splits = _hold_out(cohort, splits, "test", 1 / 9, config)
    return splits


def name_unused(cohort: Collection, config: Config) -> None:
    """What the data says of splits and folds that this run does not follow."""
    rows = list(zip(cohort.files.names, given_splits(cohort), strict=True))
    if config.fold is None:
        if any(cohort.folds or ()):
            log.info("The data's folds are not used. samestep mri cross-validate uses them.")
        return
    if tests := [name for name, split in rows if split == "test"]:
        log.info(f"The data's {len(tests):,} test scans stay out of every fold: {some_of(tests)}.")
    folds = zip(rows, cohort.folds if cohort.folds and any(cohort.folds) else (), strict=False)
    if unfolded := [name for (name, split), fold in folds if split != "test" and not fold]:
        log.warning(
            f"{len(unfolded):,} scans have no fold, so they are never tested: {some_of(unfolded)}."
        )


def as_given(cohort: Collection) -> Sequence[str | None]:
    """The splits of other data than the run's. Without a column, a scan is in any split."""
    _refuse_shared(cohort, cohort.splits, "split")
    return list(cohort.splits or [None] * len(cohort))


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
    held = {index for index, split in zip(pool, given_splits(part), strict=True) if split == "val"}
    return [name if index in held else split for index, split in enumerate(splits)]
