"""The datasets: photos with labels, and photos that a user wants predictions for."""

from pathlib import Path
from typing import Any

import numpy as np

import samestep
from samestep.data import Files, read_json
from samestep.recipes.common.datasets import FileDataset
from samestep.recipes.common.images import read_image
from samestep.recipes.hand import samples
from samestep.recipes.hand.camera import assumed_intrinsics, inside, project
from samestep.recipes.hand.labels import as_label
from samestep.recipes.hand.layouts import MAX_SIDECAR_BYTES, Photos


class Crops(FileDataset):
    """A dataset of crops with their photos' labels, if any: random with `augment`, else upright."""

    def __init__(
        self, photos: Photos, side: int, mesh: bool, augment: samples.Augment | None = None
    ) -> None:
        super().__init__(photos.files)
        self.photos, self.side, self.mesh, self.augment = photos, side, mesh, augment
        self.fingerprint = photos.fingerprint

    def for_evaluation(self) -> "Crops":
        return Crops(self.photos, self.side, self.mesh)

    def __getitem__(self, index: int) -> dict[str, Any]:
        photo = read_image(self.files[index])
        size = samples.size_of(photo)
        camera, joints, vertices = self.photos.labels(index)
        if joints is None:
            return samples.inputs(photo, samples.plain_crop(camera, None, size, self.side))
        pixels = project(joints, camera)
        box = samples.box_around(pixels, size)
        if self.augment is None:
            crop = samples.plain_crop(camera, box, size, self.side)
        else:
            crop = samples.random_crop(camera, box, size, self.side, self.augment)
        labels = samples.targets(
            crop, inside(pixels, size), joints, vertices if self.mesh else None
        )
        return samples.inputs(photo, crop) | labels


def hold_out(photos: Photos, share: float) -> tuple[Photos, Photos]:
    """The photos to train on and to validate on. All versions of a sample stay together."""
    sample_of = photos.sample_numbers()
    numbers = np.unique(sample_of)
    count = min(max(round(share * len(numbers)), 1), len(numbers) - 1) if share else 0
    # The same for every seed, so that runs can be compared.
    held = np.isin(sample_of, np.random.RandomState(0).permutation(numbers)[:count])
    return photos.take(np.flatnonzero(~held)), photos.take(np.flatnonzero(held))


def evenly_spaced(count: int, limit: int) -> np.ndarray:
    """At most `limit` evenly spaced indices below `count`."""
    return np.linspace(0, count - 1, min(count, limit)).round().astype(int)


def check_joints_are_in_view(photos: Photos) -> None:
    """Refuse cameras that belong to other photos, as after resizing the photos alone."""
    shares = []
    for index in evenly_spaced(len(photos), 16):
        camera, joints, _ = photos.labels(index)
        assert joints is not None
        try:
            size = samples.size_of(read_image(photos.files[index]))
        except samestep.InputError:
            continue  # training names it
        shares.append(inside(project(joints, camera), size).mean())
    if shares and np.mean(shares) < 0.25:
        raise samestep.InputError(
            f"Only {np.mean(shares):.0%} of the joints fall inside their photos in "
            f"{photos.files.root}. If the photos were resized or cropped, change K to match."
        )


class NewPhotos(FileDataset):
    """The dataset of `predict`. A box or camera that is not given may be in a photo's JSON file."""

    def __init__(self, files: Files, side: int, box: Any, camera: np.ndarray | None) -> None:
        super().__init__(files)
        self.side, self.box, self.camera = side, box, camera

    def __getitem__(self, index: int) -> dict[str, Any]:
        path = self.files[index]
        photo = read_image(path)
        size = samples.size_of(photo)
        corners, camera = self._framing(path)
        box = None if corners is None else _as_box(corners, size, path)
        known = {"has_box": box is not None, "has_intrinsics": camera is not None}
        camera = assumed_intrinsics(size) if camera is None else camera.astype(float)
        return samples.inputs(photo, samples.plain_crop(camera, box, size, self.side)) | known

    def _framing(self, path: Path) -> tuple[Any, np.ndarray | None]:
        sidecar = path.with_suffix(".json")
        content = read_json(sidecar, MAX_SIDECAR_BYTES) if sidecar.is_file() else None
        beside = content if isinstance(content, dict) else {}
        camera = self.camera
        if camera is None and beside.get("K") is not None:
            camera = as_label(beside["K"], "K", sidecar)
        return self.box or beside.get("box"), camera


def _as_box(corners: Any, size: np.ndarray, path: Path) -> samples.Box:
    try:
        low, high = np.array(corners, dtype=float).reshape(2, 2)
    except (TypeError, ValueError, OverflowError):
        low = high = np.zeros(2)
    with np.errstate(all="ignore"):
        centre, extent = (low + high) / 2, high - low
    if not ((extent >= 2).all() and inside(centre[None], size)[0]):
        raise samestep.InputError(
            f"The box {str(corners)[:80]} does not lie on {path}, which is {size[0]:.0f} × "
            f"{size[1]:.0f} when upright. Give [left, top, right, bottom] in pixels."
        )
    return centre, extent
