"""Finding photos and their labels: FreiHAND's layout, or a JSON file beside each photo."""

import logging
import os
import re
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

import samestep
from samestep.data import Files, Prepared, find_files, fingerprint, prepare, read_json
from samestep.recipes.common.errors import some_of
from samestep.recipes.hand.labels import as_label, read_list
from samestep.recipes.hand.photos import Photos, checked, is_number

log = logging.getLogger(__name__)

VERSIONS = 4
"""FreiHAND shows each training sample on this many backgrounds."""

MAX_SIDECAR_BYTES = 16 * 2**20


# What a split's list file or folder may be called. The first is FreiHAND's own name.
_NAMES = {
    "train": ("training", "train"),
    "val": ("evaluation", "eval", "val", "valid", "validation"),
    "test": ("test",),
}
_LAYOUTS = (
    "data= must be a folder in FreiHAND's layout (training/rgb/, training_K.json and "
    "training_xyz.json), or photos that each have a JSON file of the same name with K and xyz."
)


@dataclass(frozen=True)
class Split:
    """One split's place in the data. Calling it reads the photos' labels."""

    source: Path
    """A JSON list of photos, or their folder."""
    lists: tuple[Path, Path | None, Path | None] | None = None
    """In FreiHAND's layout: the files of cameras, joints and meshes."""

    def __call__(self) -> Photos:
        if self.lists:
            return _read_freihand(self.source, *self.lists)
        return _read_sidecars(self.source, self.files())

    def files(self) -> Files:
        is_folder = self.source.is_dir()
        return find_files(self.source, "image") if is_folder else _listed_files(self.source)


def find_splits(data: Path) -> dict[str, Split]:
    """Those of "train", "val" and "test" that `data` has. Undivided is "train"."""
    if not data.exists():
        raise samestep.InputError(f"{data} does not exist. {_LAYOUTS}")
    found = {split: _find_split(data, names) for split, names in _NAMES.items() if data.is_dir()}
    return {name: split for name, split in found.items() if split} or {"train": Split(data)}


def _find_split(data: Path, names: tuple[str, ...]) -> Split | None:
    entries = {path.name.casefold(): path for path in sorted(data.iterdir())}
    # FreiHAND's evaluation labels are a second download, which unpacks to <name>_eval.
    downloads = [path for name, path in entries.items() if name.startswith("freihand")]
    homes = [data, *downloads, Path(f"{os.path.abspath(data)}_eval")]

    def locate(ending: str) -> Path | None:
        return next(filter(Path.exists, (home / (names[0] + ending) for home in homes)), None)

    if cameras := locate("_K.json"):
        images = locate("/rgb") or cameras.parent / names[0] / "rgb"
        return Split(images, (cameras, locate("_xyz.json"), locate("_verts.json")))
    for name in names:
        if f"{name}.json" in entries:
            return Split(entries[f"{name}.json"])
        if name in entries and entries[name].is_dir():
            return Split(entries[name])
    return None


def _read_freihand(images: Path, cameras: Path, joints: Path | None, meshes: Path | None) -> Photos:
    files = find_files(images, "image")
    stems = [PurePosixPath(name).stem for name in files.names]
    for name, stem in zip(files.names, stems, strict=True):
        if not is_number(stem):
            raise samestep.InputError(
                f"{images / name} has no labels: photos here are named by their number in "
                f"{cameras.name}, as in 00000012.jpg. Rename or remove it."
            )
    numbers = np.array([int(stem) for stem in stems])
    order = np.argsort(numbers, kind="stable")
    files, numbers = files.take(order), numbers[order]
    if len(twice := np.flatnonzero(np.diff(numbers) == 0)):
        raise samestep.InputError(
            f"{files[twice[0]]} and {files[twice[0] + 1]} have the same number. Remove one."
        )
    matrices = _prepare_list(cameras, "K")[0]
    count = len(matrices)
    if numbers[-1] >= count * (VERSIONS if cameras.name.startswith("training") else 1):
        raise samestep.InputError(
            f"{files[-1]} has no labels: {cameras} has {count:,} entries, and only training "
            f"photos repeat them, up to {VERSIONS} times. Use the complete label files."
        )
    if absent := [str(row) for row in np.setdiff1d(np.arange(count), numbers % count)]:
        log.warning(
            f"Skipped {len(absent):,} of the {count:,} entries in {cameras}, which have no photo "
            f"in {images}: {some_of(absent)}."
        )
    positions = _prepare_list(joints, "xyz", count)[0] if joints else None
    stack = _prepare_list(meshes, "vertices", count) if meshes and joints else None
    digest = stack.meta(0)["digest"] if stack else ""
    return checked(Photos(files, numbers % count, matrices, positions, stack, digest), joints)


def _prepare_list(path: Path, kind: str, count: int | None = None) -> Prepared:
    def read(path: Path) -> tuple[np.ndarray, dict[str, Any]]:
        labels = read_list(path, kind)
        return labels, {"digest": fingerprint(labels)}

    prepared = prepare([path], read, name="hand labels", settings={"version": 1, "kind": kind})
    if count is not None and len(prepared[0]) != count:
        raise samestep.InputError(
            f"{path} has {len(prepared[0]):,} entries, but there are {count:,} camera matrices. "
            "Each label file must have one entry for each sample."
        )
    return prepared


def _listed_files(listing: Path) -> Files:
    """The photos that a JSON list names, also when it was written before they were moved."""
    names = read_json(listing) if listing.suffix.lower() == ".json" else None
    if not (names and isinstance(names, list) and all(map(_is_path, names))):
        raise samestep.InputError(f"{listing} is not a JSON list of paths to photos. {_LAYOUTS}")
    root = Path(os.path.abspath(listing.parent))
    paths = [PurePosixPath(name.replace("\\", "/")).parts for name in names]
    for dropped in range(min(map(len, paths))):
        moved = [root.joinpath(*parts[dropped:]) for parts in paths]
        if any(map(os.path.exists, moved)):
            names = [(p.relative_to(root) if p.is_relative_to(root) else p) for p in moved]
            return Files(root, [name.as_posix() for name in names])
    raise samestep.InputError(
        f"None of the photos in {listing} exists, such as {names[0]}. "
        "Give paths that are absolute, or relative to the list's folder."
    )


def _is_path(name: Any) -> bool:
    """JSON can hold characters that no file's name can, and a photo's path ends in its name."""
    return isinstance(name, str) and not re.search(r"^\Z|[\0\ud800-\udfff]|[./\\]$", name)


def _read_sidecars(where: Path, listed: Files) -> Photos:
    sidecars = [file.with_suffix(".json") for file in listed]
    if not any(map(os.path.exists, sidecars)):
        raise samestep.InputError(f"Found no labels for the photos of {where}. {_LAYOUTS}")
    prepared = prepare(sidecars, _read_sidecar, name="hand labels", settings={"version": 1})
    files, prepared = listed.take(prepared.readable), prepared.take(prepared.readable)
    cameras, joints, digests = [], [], []
    for index, file in enumerate(files):
        meta = prepared.meta(index)
        if meta["has"] != prepared.meta(0)["has"]:
            raise samestep.InputError(
                f"{file.with_suffix('.json')} has {meta['has']}, but "
                f"{files[0].with_suffix('.json')} has {prepared.meta(0)['has']}. "
                "Give every photo the same kinds of label."
            )
        cameras.append(np.array(meta["K"], dtype=np.float32))
        joints.append(np.array(meta["xyz"], dtype=np.float32))
        digests.append(meta["digest"])
    positions = np.stack(joints) if joints[0].size else None
    meshes = prepared if prepared[0].size else None
    rows = np.arange(len(files))
    photos = Photos(files, rows, np.stack(cameras), positions, meshes, fingerprint(digests))
    return checked(replace(photos, listed=listed.names), where)


def _read_sidecar(path: Path) -> tuple[np.ndarray, dict[str, Any]]:
    """The vertices, and the small labels as a dict. "uv" is not read: it follows from the rest."""
    content = read_json(path, MAX_SIDECAR_BYTES)
    if not isinstance(content, dict) or "K" not in content:
        raise samestep.InputError(f'{path} must hold an object with "K", the camera matrix.')
    camera, joints, vertices = as_label(content["K"], "K", path), np.zeros(0), np.zeros(0)
    has = "no joints"
    if content.get("xyz") is not None:
        joints, has = as_label(content["xyz"], "xyz", path), "joints and no vertices"
        if content.get("vertices") not in (None, []):
            vertices = as_label(content["vertices"], "vertices", path)
            has = f"joints and {len(vertices)} vertices"
    return vertices, {"K": camera, "xyz": joints, "has": has, "digest": fingerprint(vertices)}
