"""Which photos a run trains on, validates on and tests on."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

import samestep
from samestep.data import fingerprint
from samestep.recipes.common.errors import some_of
from samestep.recipes.common.splits.division import Division
from samestep.recipes.common.splits.record import is_other_data, trained_run
from samestep.recipes.hand.groups import read_groups
from samestep.recipes.hand.layouts import find_splits
from samestep.recipes.hand.photos import Photos


def training_photos(folder: Path) -> Photos:
    read = find_splits(folder).get("train")
    photos = read() if read else None
    if photos is None or photos.joints is None:
        raise samestep.InputError(
            f"{folder} has no training photos with joints. FreiHAND keeps them in training/rgb/, "
            "training_K.json and training_xyz.json; a JSON file beside a photo, as K and xyz."
        )
    return photos


def photos_of(task: samestep.Task, split: str) -> Photos | None:
    config = task.config
    if split == "train":
        return _part(task, training_photos(config.data), "train")
    splits = find_splits(config.data)
    if split == "test":
        read = splits.get("test") or splits.get("val")
        return read() if read else None
    if "val" in splits and not config.holdout:
        return splits["val"]()
    photos = splits["train"]() if "train" in splits else None
    held = _part(task, photos, "val") if photos and photos.joints is not None else photos
    # Where the run never saw this data, its evaluation set comes first.
    read = splits.get("val") or splits.get("test")
    if read and len(held or ()) == len(photos or ()):
        return read()
    if photos and not held and trained_run(task) and is_other_data(task, photos.fingerprint):
        skipped = f" Skipped for their labels: {some_of(photos.without_hand)}."
        raise samestep.InputError(
            f"The run trained on all {len(photos):,} hands in {config.data}."
            f"{skipped * bool(photos.without_hand)} Name other data, or give --split train."
        )
    return held


def sizes_apart(config: Any) -> dict[str, int]:
    """How many photos outside the training folder `photos_of` takes for each split."""
    splits, sizes = find_splits(config.data), {}
    if config.holdout and "val" in splits:
        splits.setdefault("test", splits.pop("val"))
    for name in splits.keys() - {"train"}:
        with suppress(samestep.InputError):  # It is refused if it is ever read.
            sizes[name] = len(splits[name].files())
    return sizes


def _part(task: samestep.Task, photos: Photos, split: str) -> Photos:
    """The training photos that are in "train", or held out as "val"."""
    division = divide(photos, task.config)
    training = photos.take(np.flatnonzero([own == "train" for own in division.splits]))
    if is_other_data(task, photos.fingerprint):
        division = replace(division, splits=[None] * len(photos))
    run = trained_run(task)
    splits = division.kept(run, training.fingerprint, "photos") if run else division.splits
    return photos.take(np.flatnonzero([own in (split, None) for own in splits]))


def divide(photos: Photos, config: Any) -> Division:
    """Hold a share out as "val". A sample is known by its joints, so its versions stay together."""
    assert photos.joints is not None
    groups, share = _groups_of(photos, config), config.holdout
    unit_of = np.unique(groups, return_inverse=True)[1] if groups else photos.sample_numbers()
    numbers = np.unique(unit_of)
    count = min(max(round(share * len(numbers)), 1), len(numbers) - 1) if share else 0
    # The same for every seed, so that runs can be compared.
    held = np.isin(unit_of, np.random.RandomState(0).permutation(numbers)[:count])
    splits = ["val" if is_held else "train" for is_held in held]
    digests = [fingerprint(joints)[:16] for joints in photos.joints[photos.rows]]
    return Division(photos.files, groups or photos.files.names, None, splits, digests)


def _groups_of(photos: Photos, config: Any) -> list[str] | None:
    """Other data than the run's need not have any."""
    try:
        return read_groups(photos, config.groups) if config.groups else None
    except samestep.InputError:
        if config.trained_on in (None, photos.fingerprint):
            raise
        return None
