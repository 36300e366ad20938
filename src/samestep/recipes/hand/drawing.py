"""Skeletons and meshes as pictures."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

import samestep
from samestep.recipes.hand.geometry import FINGERS, pinhole, project

if TYPE_CHECKING:
    from PIL.Image import Image

SKIN = np.array([240, 185, 155])
_FINGER_COLOURS = ("#ff4b4b", "#ffd23c", "#4be15a", "#3cc8ff", "#d273ff")


def draw_skeleton(picture: "Image", pixels: np.ndarray) -> None:
    """Draw the bones between (21, 2) joints: the thumb red, then yellow, green, blue, violet."""
    # Far-off points would make Pillow walk along lines of any length.
    reach = 2 * max(picture.size)
    pixels, known = pixels.clip(-reach, reach), ~np.isnan(pixels).any(1)
    if not known.any():
        return
    width = max(1, round(min(np.ptp(pixels[known], axis=0).max(), max(picture.size)) / 70))
    draw = samestep.require("PIL.ImageDraw", "hand").Draw(picture)
    for finger, colour in zip(FINGERS, _FINGER_COLOURS, strict=True):
        points = pixels[[joint for joint in finger if known[joint]]]
        draw.line(points.ravel().tolist(), fill=colour, width=width, joint="curve")
    for x, y in pixels[known].tolist():
        draw.ellipse((x - width, y - width, x + width, y + width), fill="white")


def paint_mesh(
    picture: "Image",
    vertices: np.ndarray,
    faces: np.ndarray,
    camera: np.ndarray,
    colour: np.ndarray = SKIN,
    light: Sequence[float] = (-0.3, -0.3, -0.9),
) -> None:
    """Paint the shaded triangles that face the camera, from far to near."""
    corners = vertices[faces]
    centres = corners.mean(axis=1)
    normals = np.cross(corners[:, 1] - corners[:, 0], corners[:, 2] - corners[:, 0])
    normals /= np.linalg.norm(normals, axis=1, keepdims=True).clip(min=1e-30)
    shades = 0.35 + 0.65 * (normals @ light).clip(0, 1)
    colours = (colour * shades[:, None]).astype(int).tolist()
    outlines = project(vertices, camera)[faces].reshape(-1, 6).tolist()
    front = np.flatnonzero((normals * centres).sum(axis=1) < 0)
    draw = samestep.require("PIL.ImageDraw", "hand").Draw(picture)
    for face in front[np.argsort(-centres[front, 2])]:
        draw.polygon(outlines[face], fill=tuple(colours[face]))


def mesh_picture(vertices: np.ndarray, faces: np.ndarray | None, side: int) -> "Image":
    """A mesh, or its points, seen from afar along z."""
    picture = samestep.require("PIL.Image", "hand").new("RGB", (side, side), "#23272e")
    vertices = np.nan_to_num(vertices)
    vertices = vertices - (vertices.min(axis=0) + vertices.max(axis=0)) / 2
    vertices = vertices / max(np.abs(vertices).max(), 1e-9) + (0, 0, 10)
    camera = pinhole(4 * side, 4 * side, side / 2, side / 2)
    if faces is not None:
        paint_mesh(picture, vertices, faces, camera)
    else:
        draw = samestep.require("PIL.ImageDraw", "hand").Draw(picture)
        for x, y in project(vertices, camera).tolist():
            draw.ellipse((x - 2, y - 2, x + 2, y + 2), fill=tuple(SKIN.tolist()))
    return picture
