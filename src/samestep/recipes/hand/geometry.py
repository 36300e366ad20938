"""The joints of a hand, and the crop: a virtual camera turned towards it.

Points are in metres, with x right, y down and z forward. Pixels are (x, y), and the centre of the
top left pixel is (0, 0). One orthogonal matrix moves the points and the picture alike, so the 2D
and 3D labels of a crop agree whatever its angle, mirroring and focal lengths.
"""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

import samestep
from samestep.recipes.hand import warping

if TYPE_CHECKING:
    from PIL.Image import Image

JOINTS = 21
"""FreiHAND's order: the wrist, then four for each finger from base to tip, thumb first."""
WRIST = 0
ROOT = 9
"""The base of the middle finger. Predictions are relative to it."""

FINGERS = tuple((WRIST, *range(base, base + 4)) for base in range(1, JOINTS, 4))
"""Each finger's chain of joints, from the wrist."""

Box = tuple[np.ndarray, np.ndarray]
"""A centre and a size, each (x, y) in pixels."""


def project(points: np.ndarray, intrinsics: np.ndarray) -> np.ndarray:
    """Map (n, 3) points to (n, 2) pixels. Points that are not in front of the camera give NaN."""
    rays = points @ intrinsics.T
    return rays[:, :2] / np.where(rays[:, 2:] > 0, rays[:, 2:], np.nan)


def inside(pixels: np.ndarray, size: tuple[float, float] | np.ndarray) -> np.ndarray:
    """Which of (n, 2) pixels lie strictly inside a picture of (width, height)."""
    return np.logical_and.reduce((pixels > 0) & (pixels < size), axis=1)


def pinhole(fx: float, fy: float, cx: float, cy: float) -> np.ndarray:
    return np.array([[fx, 0, cx], [0, fy, cy], [0, 0, 1]], dtype=np.float64)


def warp_pixels(pixels: np.ndarray, homography: np.ndarray) -> np.ndarray:
    """Map (n, 2) pixels to another view."""
    points = np.ones((len(pixels), 3))
    points[:, :2] = pixels
    return project(points, homography)


def _rotation_onto_z(ray: np.ndarray) -> np.ndarray:
    """The shortest one. This form of Rodrigues' formula also holds for a ray along z."""
    x, y, z = ray / np.linalg.norm(ray)
    cross = np.array([[0, 0, -x], [0, 0, -y], [x, y, 0]])
    return np.eye(3) + cross + cross @ cross / (1 + z)


@dataclass(frozen=True)
class Crop:
    """A square view from the same place as the photo's camera."""

    rotation: np.ndarray
    """(3, 3), from the photo's axes to the crop's. It includes the mirroring, if any."""
    intrinsics: np.ndarray
    """(3, 3), of the virtual camera."""
    homography: np.ndarray
    """(3, 3), from the photo's pixels to the crop's."""
    side: int

    @classmethod
    def facing(
        cls, camera: np.ndarray, box: Box, side: int, angle: float = 0.0, mirror: bool = False
    ) -> "Crop":
        """The crop of `side` pixels that `box` fills, then rolled by `angle` radians.

        `camera` is the photo's intrinsics, and the box is in its pixels.
        """
        centre, size = box
        to_rays = np.linalg.inv(camera)
        turn = _rotation_onto_z(to_rays @ (*centre, 1))
        corners = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]]) / 2 * size + centre
        extent = np.ptp(warp_pixels(corners, camera @ turn @ to_rays), axis=0).max()
        if not extent > 0:
            raise samestep.InputError(
                f"No camera can face a box of {size[0]:.0f} × {size[1]:.0f} pixels at a focal "
                f"length of {camera[0, 0]:g}. Give the box and the intrinsics in pixels."
            )
        zoom = side / extent
        intrinsics = pinhole(camera[0, 0] * zoom, camera[1, 1] * zoom, side / 2, side / 2)
        cos, sin = math.cos(angle), math.sin(angle)
        rotation = np.array([[cos, -sin, 0], [sin, cos, 0], [0, 0, 1]]) @ turn
        if mirror:
            rotation[0] *= -1
        return cls(rotation, intrinsics, intrinsics @ rotation @ to_rays, side)

    def picture(self, image: "Image", warp: warping.Warp = warping.warp) -> np.ndarray:
        """The crop's (side, side, 3) uint8 view of an RGB photo: bilinear, black outside it."""
        # Pillow puts the centre of the top left pixel at (0.5, 0.5).
        shift = pinhole(1, 1, 0.5, 0.5)
        back = shift @ np.linalg.inv(shift @ self.homography)
        centre, beside = warp_pixels(self.side / 2 + np.array([[0, 0], [1, 0]]), back)
        # Bilinear sampling alone would alias a large photo.
        if (factor := min(int(math.dist(centre, beside)), *image.size)) > 1:
            image = image.reduce(factor)
            back[:2] /= factor
        return warp(image, (back / back[2, 2]).ravel()[:8].tolist(), self.side)
