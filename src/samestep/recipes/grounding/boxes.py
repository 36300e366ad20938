"""Boxes are (x1, y1, x2, y2) in pixels, with the origin at the top left."""

import numpy as np
from numpy.typing import ArrayLike

CANVAS = (720, 405)
"""The width and height to which every clip is rescaled for the model, its labels and its scores."""

MATCH = 0.5
"""Two boxes show the same object when their IoU exceeds this."""

_XYXY = np.array([0, 1, 0, 1])


def canvas_scale(size: ArrayLike) -> np.ndarray:
    """The four factors that take a box from a frame of (width, height) to the canvas."""
    return np.divide(CANVAS, size)[_XYXY]


def iou(a: np.ndarray, b: np.ndarray, inclusive: bool = False) -> np.ndarray:
    """Intersection over union of broadcast (..., 4) boxes. `inclusive` adds a pixel to sides."""

    def area(low: np.ndarray, high: np.ndarray) -> np.ndarray:
        sides = np.maximum(high - low + inclusive, 0)
        return sides[..., 0] * sides[..., 1]

    shared = area(np.maximum(a[..., :2], b[..., :2]), np.minimum(a[..., 2:], b[..., 2:]))
    union = area(a[..., :2], a[..., 2:]) + area(b[..., :2], b[..., 2:]) - shared
    return shared / np.maximum(union, 1e-9)


def fits(boxes: np.ndarray, size: ArrayLike) -> np.ndarray:
    """Whether each box lies in the frame, give or take a tenth. Those in other units seldom do."""
    shares = boxes / np.asarray(size)[_XYXY]
    return ((shares >= -0.1) & (shares <= 1.1)).all(-1)
