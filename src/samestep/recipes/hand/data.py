"""The datasets: from a photo and its labels, if any, to what the network sees and should answer."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

import samestep
from samestep.data import Files, read_json
from samestep.recipes.common.corrections import Corrections
from samestep.recipes.common.datasets import FileDataset
from samestep.recipes.common.media.images import grey_scales, read_picture
from samestep.recipes.hand import warping
from samestep.recipes.hand.geometry import ROOT, WRIST, Box, Crop, inside, pinhole, project
from samestep.recipes.hand.labels import as_label
from samestep.recipes.hand.layouts import MAX_SIDECAR_BYTES
from samestep.recipes.hand.photos import Photos

if TYPE_CHECKING:
    from PIL.Image import Image

MARGIN = 1.25
"""Outside training, a crop is this much larger than the box around the joints."""

_JPEG = (".jpg", ".jpeg")


class Augment(samestep.Group):
    """The settings of the random crops and colour changes."""

    shift: Annotated[float, Field(ge=0, le=1)] = 0.1
    """The crop's centre moves along each axis by up to this share of the hand's width."""
    margin: Annotated[float, Field(ge=1, le=4)] = 1.5
    """The crop is between 1 and this many times the size of the hand."""
    rotation: Annotated[float, Field(ge=0, le=180)] = 180.0
    """The crop turns by up to this many degrees, either way."""
    mirror: bool = True
    """Mirror half of the crops, so that the model learns left and right hands."""
    colour: Annotated[float, Field(ge=0, le=2)] = 1.0
    """The strength of the changes in channel gain, contrast and brightness. 0 is none."""


class Crops(FileDataset):
    """A dataset of crops with their photos' labels, if any: random with `augment`, else upright."""

    def __init__(
        self, photos: Photos, side: int, mesh: bool, augment: Augment | None = None
    ) -> None:
        super().__init__(photos.files)
        self.photos, self.side, self.mesh, self.augment = photos, side, mesh, augment
        self.fingerprint = photos.fingerprint
        self._warp = warping.warp if augment is None else warping.warp_for_training()

    def for_evaluation(self) -> "Crops":
        return Crops(self.photos, self.side, self.mesh)

    def __getitem__(self, index: int) -> dict[str, Any]:
        photo = read_picture(self.files[index])
        size = size_of(photo)
        camera, joints, vertices = self.photos.labels(index)
        if joints is None:
            return inputs(photo, plain_crop(camera, None, size, self.side))
        pixels = project(joints, camera)
        box = box_around(pixels, size)
        if self.augment is None:
            crop = plain_crop(camera, box, size, self.side)
        else:
            crop = random_crop(camera, box, size, self.side, self.augment)
        labels = targets(crop, inside(pixels, size), joints, vertices if self.mesh else None)
        return inputs(photo, crop, self._warp) | labels


def check_grey(files: Files) -> Corrections:
    """Name the photos of deep grey that lose their contrast. A JPEG is never one."""
    others = [i for i, name in enumerate(files.names) if not name.lower().endswith(_JPEG)]
    scales = grey_scales(files.take(others), lambda path: [path])
    names = [name for name, scale in scales.items() if scale.is_corrected]
    return {"photos of deep grey are scaled by their bit depth": names}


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
            size = size_of(read_picture(photos.files[index]))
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
        photo = read_picture(path)
        size = size_of(photo)
        sidecar = path.with_suffix(".json")
        content = read_json(sidecar, MAX_SIDECAR_BYTES) if sidecar.is_file() else None
        beside = content if isinstance(content, dict) else {}
        corners, camera = self.box or beside.get("box"), self.camera
        if camera is None and beside.get("K") is not None:
            camera = as_label(beside["K"], "K", sidecar).astype(float)
        box = None if corners is None else _as_box(corners, size, path)
        known = {"has_box": box is not None, "has_intrinsics": camera is not None}
        if camera is None:  # centred, with a normal lens: 53° across the longer side
            camera = pinhole(max(size), max(size), *size / 2)
        return inputs(photo, plain_crop(camera, box, size, self.side)) | known


def _as_box(corners: Any, size: np.ndarray, path: Path) -> Box:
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


def size_of(photo: "Image") -> np.ndarray:
    return np.array(photo.size, dtype=float)


def box_around(pixels: np.ndarray, size: np.ndarray) -> Box | None:
    """The tight box of the pixels inside a photo, or None if they span next to nothing."""
    pixels = pixels[inside(pixels, size)]
    if len(pixels) == 0:
        return None
    low, high = pixels.min(axis=0), pixels.max(axis=0)
    return None if max(extent := high - low) < 2 else ((low + high) / 2, extent)


def plain_crop(camera: np.ndarray, box: Box | None, size: np.ndarray, side: int) -> Crop:
    """The upright crop of a hand's box or, without one, of the whole photo."""
    return Crop.facing(camera, (box[0], box[1] * MARGIN) if box else (size / 2, size), side)


def random_crop(
    camera: np.ndarray, box: Box | None, size: np.ndarray, side: int, augment: Augment
) -> Crop:
    """A training crop, drawn from NumPy's global generator."""
    centre, extent = box or (size / 2, size)
    centre = (centre + np.random.uniform(-1, 1, 2) * augment.shift * extent[0]).clip(0, size)
    extent = extent * np.random.uniform(1, augment.margin)
    angle = math.radians(np.random.uniform(-1, 1) * augment.rotation)
    mirror = augment.mirror and np.random.random() < 0.5
    return Crop.facing(camera, (centre, extent), side, angle, mirror)


def inputs(photo: "Image", crop: Crop, warp: warping.Warp = warping.warp) -> dict[str, Any]:
    """The uint8 "image" (side, side, 3), and the matrices that lead back to the photo."""
    return {
        "image": crop.picture(photo, warp),
        "rotation": crop.rotation.astype(np.float32),
        "homography": crop.homography.astype(np.float32),
    }


def targets(
    crop: Crop, seen: np.ndarray, joints: np.ndarray, vertices: np.ndarray | None
) -> dict[str, Any]:
    """The labels in the crop, as `SimpleHand` gives them, with their masks.

    `seen` says which joints are inside the photo. "uv_mask" (21,) is 1 for those that are inside
    the crop too, and "xyz_mask" is 1 unless that leaves out both the wrist and the root.
    """
    turned = joints @ crop.rotation.T
    pixels = project(turned, crop.intrinsics)
    seen = seen & inside(pixels, (crop.side, crop.side))
    labels = {
        "uv": np.where(seen[:, None], pixels / crop.side, 0),
        "uv_mask": seen,
        "xyz_mask": seen[WRIST] | seen[ROOT],
        "joints": turned - turned[ROOT],
    }
    if vertices is not None:
        labels["vertices"] = vertices @ crop.rotation.T - turned[ROOT]
    return {name: np.asarray(value, dtype=np.float32) for name, value in labels.items()}


def change_colours(images: Tensor, rng: samestep.Rng, strength: float) -> Tensor:
    """Random channel gains, contrast and brightness for (batch, side, side, 3) of 0 to 255."""
    gain = 1 + strength * rng.uniform(-0.4, 0.4, (1, 1, 3))
    contrast = 1 + strength * rng.uniform(-0.2, 0.2, (1, 1, 1))
    brightness = 255 * strength * rng.uniform(-0.4, 0.1, (1, 1, 1))
    return torch.addcmul(brightness, (images * gain).clamp_(max=255), contrast).clamp_(0, 255)
