"""From a photo and its labels to what the network sees and should answer."""

import math
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

import samestep
from samestep.recipes.hand.camera import Crop, inside, project
from samestep.recipes.hand.skeleton import ROOT, WRIST

MARGIN = 1.25
"""Outside training, a crop is this much larger than the box around the joints."""

Box = tuple[np.ndarray, np.ndarray]
"""A centre and a size, each (x, y) in pixels."""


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


def size_of(photo: np.ndarray) -> np.ndarray:
    return np.array(photo.shape[1::-1], dtype=float)


def box_around(pixels: np.ndarray, size: np.ndarray) -> Box | None:
    """The tight box of the pixels inside a photo, or None if they span next to nothing."""
    pixels = pixels[inside(pixels, size)]
    if len(pixels) == 0 or np.ptp(pixels, axis=0).max() < 2:
        return None
    return (pixels.min(axis=0) + pixels.max(axis=0)) / 2, np.ptp(pixels, axis=0)


def plain_crop(camera: np.ndarray, box: Box | None, size: np.ndarray, side: int) -> Crop:
    """The upright crop of a hand's box or, without one, of the whole photo."""
    centre, extent = (size / 2, size) if box is None else (box[0], box[1] * MARGIN)
    return Crop.facing(camera, centre, extent, side)


def random_crop(
    camera: np.ndarray, box: Box | None, size: np.ndarray, side: int, augment: Augment
) -> Crop:
    """A training crop, drawn from NumPy's global generator."""
    centre, extent = box or (size / 2, size)
    centre = (centre + np.random.uniform(-1, 1, 2) * augment.shift * extent[0]).clip(0, size)
    extent = extent * np.random.uniform(1, augment.margin)
    angle = math.radians(np.random.uniform(-1, 1) * augment.rotation)
    mirror = augment.mirror and np.random.random() < 0.5
    return Crop.facing(camera, centre, extent, side, angle, mirror)


def inputs(photo: np.ndarray, crop: Crop) -> dict[str, Any]:
    """The uint8 "image" (side, side, 3), and the matrices that lead back to the photo."""
    return {
        "image": crop.picture(photo),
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
