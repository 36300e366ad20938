"""A folder of numbered pictures, read as a video."""

import functools
import logging
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import samestep
from samestep.data import Files
from samestep.recipes.common.media.images import grey_scale, read_picture

log = logging.getLogger(__name__)

_PICTURE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".mpo", ".png", ".webp", ".avif", ".heic", ".jp2"),
    *(".bmp", ".tif", ".tiff", ".ppm", ".pgm", ".pbm", ".pnm"),
)
_NUMBERED = re.compile(r"([^.].*?)??(\d+)(\D*)")
# Optical flow is often saved beside the frames, numbered like them.
_FLOW = re.compile(r"flow|^[xyuv]_", re.IGNORECASE)


class FrameFolder:
    """A folder of frames, read like a `Video` that has no frame rate."""

    fps = None

    def __init__(self, path: Path, white: float | None = None) -> None:
        """white: that of the frames' `grey_scale`, where it is known already."""
        self.path, self.names, self._white = path, frame_names(os.listdir(path)), white
        if not self.names:
            raise samestep.InputError(
                f"{path} is a folder without numbered pictures, such as 001.jpg and 002.jpg. "
                "Name a video file, or a folder of its frames."
            )
        self.frames = len(self.names)
        self.width, self.height = read_picture(path / self.names[0]).size

    @functools.cached_property
    def white(self) -> float | None:
        """One for all frames: scaled by itself, a dark frame of deep grey would flash."""
        if self._white is None and (scale := grey_scale([self.path / n for n in self.names])):
            return scale.white
        return self._white

    def pack(self) -> tuple[np.ndarray, dict[str, Any]]:
        return np.zeros(1), {k: getattr(self, k) for k in ("frames", "width", "height", "fps")}

    def read(self, indices: Sequence[int] | np.ndarray, size: tuple[int, int]) -> np.ndarray:
        """These frames as uint8 RGB, (len(indices), height, width, 3). size: (width, height)."""
        wanted, places = np.unique(indices, return_inverse=True)
        pictures = list(self.pictures(wanted, size))
        return np.stack([pictures[place] for place in places])

    def pictures(self, indices: np.ndarray, size: tuple[int, int]) -> Iterator[np.ndarray]:
        pillow = samestep.require("PIL.Image", "video")
        for index in indices:
            picture = read_picture(self.path / self.names[index], self.white)
            yield np.asarray(picture.resize(size, pillow.Resampling.BILINEAR))


def frames_in(folder: Path) -> list[Path]:
    return [folder / name for name in frame_names(os.listdir(folder))]


def frame_names(names: Iterable[str]) -> list[str]:
    """The longest series of two or more pictures whose names differ only in their last number."""
    series = defaultdict(list)
    for name in filter(_is_picture, names):
        stem, suffix = os.path.splitext(name)
        if (parts := _NUMBERED.fullmatch(stem)) and not _FLOW.search(parts[1] or ""):
            series[parts[1] or "", parts[3], suffix.lower()].append((int(parts[2]), name))
    longest = max((series[key] for key in sorted(series)), key=len, default=[])
    return [name for _, name in sorted(longest)] if len(longest) > 1 else []


def as_videos(files: Files) -> Files:
    """The video files among `files`, and each folder of frames in place of its pictures.

    Pictures beside a video are thumbnails. A folder's size is that of its pictures together.
    """
    sizes: dict[str, int] = {}
    pictures: dict[str, dict[str, int]] = defaultdict(dict)
    for name, size in zip(files.names, files.sizes.tolist(), strict=True):
        folder, _, last = name.rpartition("/")
        if _is_picture(last):
            pictures[folder][last] = size
        else:
            sizes[name] = size
    with_videos = {name.rpartition("/")[0] for name in sizes}
    folders = {
        folder: sum(inside[name] for name in frames)
        for folder, inside in pictures.items()
        if folder not in with_videos and (frames := frame_names(inside))
    }
    if folders and sizes:
        log.info(
            "Beside %d video files, reading %d folders of numbered frames, such as %s.",
            *(len(sizes), len(folders), files.root / min(folders)),
        )
    sizes |= folders
    return Files(files.root, sorted(sizes), [sizes[name] for name in sorted(sizes)])


def _is_picture(name: str) -> bool:
    return name.lower().endswith(_PICTURE_SUFFIXES)
