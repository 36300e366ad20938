"""Frames of many videos, at one size and rate: cached if they fit, else decoded on demand."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from samestep.data import Collection, Prepared, prepare
from samestep.recipes.common.video import Video, probe
from samestep.recipes.video.frame_folders import FrameFolder, open_frame_folder
from samestep.recipes.video.windows import at_rate

MOST_CACHED_BYTES = 2**30

Size = tuple[int, int]


class Source(NamedTuple):
    """One video, after any change of rate."""

    frames: int
    aspect: float
    """Its true width over its height."""
    read: Callable[[np.ndarray], np.ndarray]
    """From indices (n,) to uint8 (n, height, width, 3)."""


def open_source(path: Path, size: Size, fps: float | None) -> Source:
    return _source(_open(path), size, fps)


class Survey:
    """The videos that open, and what they hold. Unreadable ones are named in a warning.

    Each file is examined once, and its frame index is kept in the cache for every later run.
    """

    def __init__(self, collection: Collection, fps: float | None) -> None:
        found = prepare(collection.files, _examine, name="video-index", settings={"version": 1})
        self.collection, self._found = collection.take(found.readable), found.take(found.readable)
        self.fps = fps
        facts = map(self._found.meta, range(len(self._found)))
        rows = [(len(at_rate(f["frames"], f["fps"], fps)), f["width"], f["height"]) for f in facts]
        self.frames, self._widths, self._heights = np.array(rows).T

    def open(self, index: int, size: Size) -> Source:
        path, facts = self.collection.files[index], self._found.meta(index)
        is_folder = facts["fps"] is None
        video = _open(path) if is_folder else Video.unpack(path, self._found[index], facts)
        return _source(video, size, self.fps)

    def decoding_size(self, crop: int) -> Size:
        """The median video's shape, scaled down until a small crop has about `crop`² pixels."""
        width, height = float(np.median(self._widths)), float(np.median(self._heights))
        scale = min(1.0, 1.5 * crop / math.sqrt(width * height))
        return max(2, 2 * round(scale * width / 2)), max(2, 2 * round(scale * height / 2))


class Footage:
    """The readable videos of a survey. Cached frames equal those decoded on demand."""

    def __init__(self, survey: Survey, size: Size) -> None:
        self.collection = survey.collection
        self._survey, self._size = survey, size
        self._cache: Prepared | None = None
        if survey.frames.sum() * math.prod(size) * 3 <= MOST_CACHED_BYTES:
            settings = {"version": 1, "size": size, "fps": survey.fps}
            cache = prepare(self.collection.files, self._decode, name="video", settings=settings)
            self.collection = self.collection.take(cache.readable)
            self._cache = cache.take(cache.readable)

    def __len__(self) -> int:
        return len(self.collection)

    def __getitem__(self, index: int) -> Source:
        if self._cache is None:
            return self._survey.open(index, self._size)
        frames = self._cache[index]
        return Source(len(frames), self._cache.meta(index)["aspect"], frames.__getitem__)

    def _decode(self, path: Path) -> tuple[np.ndarray, dict[str, float]]:
        source = open_source(path, self._size, self._survey.fps)
        return source.read(np.arange(source.frames)), {"aspect": source.aspect}


def _open(path: Path) -> Video | FrameFolder:
    return open_frame_folder(path) if path.is_dir() else probe(path)


def _examine(path: Path) -> tuple[np.ndarray, dict[str, Any]]:
    video = _open(path)
    if isinstance(video, Video):
        return video.pack()
    return np.zeros(1), {key: getattr(video, key) for key in ("frames", "width", "height", "fps")}


def _source(video: Video | FrameFolder, size: Size, fps: float | None) -> Source:
    shown = at_rate(video.frames, video.fps, fps)
    return Source(len(shown), video.width / video.height, lambda i: video.read(shown[i], size))
