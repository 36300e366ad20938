"""A photo seen through a homography: bilinear, and black outside it.

Pillow defines the result, and takes longer over it than over all else in a sample. Training does
the same arithmetic in the same order with Numba, which gives the same bytes five times as fast.
"""

from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import numpy as np

import samestep

if TYPE_CHECKING:
    from PIL.Image import Image

Warp = Callable[["Image", list[float], int], np.ndarray]
"""From an RGB photo, Pillow's eight coefficients and a side, to uint8 (side, side, 3)."""


def warp(photo: "Image", coefficients: list[float], side: int) -> np.ndarray:
    pillow = samestep.require("PIL.Image", "hand")
    return np.array(
        photo.transform((side, side), pillow.PERSPECTIVE, coefficients, pillow.BILINEAR)
    )


def warp_for_training() -> Warp:
    """Compiling takes a second, so it is done here, once for all the workers that are forked."""
    if find_spec("numba") is None:
        return warp
    _compiled()
    return _fast_warp


def _fast_warp(photo: "Image", coefficients: list[float], side: int) -> np.ndarray:
    pixels = np.frombuffer(photo.tobytes("raw", "RGBX"), "<u4").reshape(photo.height, photo.width)
    rows = np.empty((side, 3 * side), np.uint8)
    _compiled()(pixels, tuple(coefficients), rows)
    return rows.reshape(side, side, 3)


@cache
def _compiled() -> Any:
    numba = samestep.require("numba", "hand")
    pixels = numba.types.Array(numba.uint32, 2, "C", readonly=True)
    signature = (pixels, numba.types.UniTuple(numba.float64, 8), numba.uint8[:, ::1])
    return numba.njit(signature, error_model="numpy")(_fill_rows)


def _fill_rows(pixels: np.ndarray, coefficients: tuple[float, ...], rows: np.ndarray) -> None:
    """Three loops for each row, so that the two that only compute use vector instructions."""
    (height, width), side = pixels.shape, len(rows)
    a, b, c, d, e, f, g, h = coefficients
    xs, ys, corners = np.empty(side), np.empty(side), np.empty((4, side), np.uint32)
    for row in range(side):
        for i in range(side):
            u, v = i + 0.5, row + 0.5
            xs[i] = (a * u + b * v + c) / (g * u + h * v + 1)
            ys[i] = (d * u + e * v + f) / (g * u + h * v + 1)
        for i in range(side):
            if 0 <= xs[i] < width and 0 <= ys[i] < height:
                x, y = int(np.floor(xs[i] - 0.5)), int(np.floor(ys[i] - 0.5))
                left, right = np.uint64(max(x, 0)), np.uint64(min(x + 1, width - 1))
                top, bottom = np.uint64(max(y, 0)), np.uint64(min(y + 1, height - 1))
                corners[0, i], corners[1, i] = pixels[top, left], pixels[top, right]
                corners[2, i], corners[3, i] = pixels[bottom, left], pixels[bottom, right]
            else:
                corners[0, i] = corners[1, i] = corners[2, i] = corners[3, i] = 0
                xs[i] = ys[i] = 0
        for i in range(side):
            dx, dy = xs[i] - 0.5 - np.floor(xs[i] - 0.5), ys[i] - 0.5 - np.floor(ys[i] - 0.5)
            for channel in range(3):
                p = float(np.int32(corners[0, i] >> 8 * channel & 255))
                q = float(np.int32(corners[1, i] >> 8 * channel & 255))
                r = float(np.int32(corners[2, i] >> 8 * channel & 255))
                s = float(np.int32(corners[3, i] >> 8 * channel & 255))
                above, below = p + (q - p) * dx, r + (s - r) * dx
                rows[row, 3 * i + channel] = np.int32(above + (below - above) * dy)
