"""Whose hand each photo shows, so that validation can be on other people than training."""

import os
from pathlib import Path, PurePosixPath

import samestep
from samestep.data import is_missing, read_collection, read_json
from samestep.recipes.common.errors import some_of
from samestep.recipes.hand.layouts import MAX_SIDECAR_BYTES
from samestep.recipes.hand.photos import Photos

_TABLES = (".csv", ".tsv", ".xlsx")


def is_table(groups: str) -> bool:
    return groups.lower().endswith(_TABLES)


def read_groups(photos: Photos, groups: str) -> list[str]:
    """groups: the setting. A sample's versions all get the first group that one of them has."""
    if is_table(groups):
        own, fix = _from_table(photos, Path(groups)), "Give each photo a row with its subject."
    elif groups == "folder":
        own, fix = [str(PurePosixPath(name).parent) for name in photos.files.names], ""
    else:
        own = [_from_sidecar(file.with_suffix(".json"), groups) for file in photos.files]
        fix = "Give a key that each photo's JSON file has, folder, or a table of path and subject."
    samples = photos.sample_numbers().tolist()
    known = {sample: name for sample, name in zip(samples[::-1], own[::-1], strict=True) if name}
    if lacking := [n for n, s in zip(photos.files.names, samples, strict=True) if s not in known]:
        raise samestep.InputError(
            f"groups={groups} gives no group to {len(lacking):,} of {len(photos):,} photos: "
            f"{some_of(lacking)}. {fix}"
        )
    if len(set(known.values())) < 2:
        raise samestep.InputError(
            f"groups={groups} puts all training photos in one group, so none can be held out. "
            "Name other groups, or leave the setting out."
        )
    return [known[sample] for sample in samples]


def _from_sidecar(path: Path, key: str) -> str:
    value = read_json(path, MAX_SIDECAR_BYTES).get(key) if path.is_file() else None
    return "" if value is None or is_missing(str(value)) else str(value)


def _from_table(photos: Photos, table: Path) -> list[str]:
    listed = read_collection(table, "image", keep_repeats=True, keep_unlabelled=True)
    if listed.groups is None:
        raise samestep.InputError(f"{table} has no column of groups. Call it subject, or group.")
    groups = dict(zip(map(os.path.abspath, listed.files), listed.groups, strict=True))
    return [groups.get(os.path.abspath(file), "") for file in photos.files]
