"""Frames of many videos, at one size and rate: cached if they fit, else decoded on demand."""

import logging
import math
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from samestep.data import Collection, Prepared, prepare
from samestep.recipes.common.video import Video, probe
from samestep.recipes.video.frame_folders import FrameFolder
from samestep.recipes.video.windows import at_rate

log = logging.getLogger(__name__)

MAX_CACHED_BYTES = 2**30

Size = tuple[int, int]


class FrameReader(NamedTuple):
    """One video, after any change of frame rate."""

    frames: int
    aspect: float
    """Its true width over its height."""
    read: Callable[[np.ndarray], np.ndarray]
    """From indices (n,) to uint8 (n, height, width, 3)."""


def open_video(path: Path) -> Video | FrameFolder:
    return FrameFolder(path) if path.is_dir() else probe(path)


def frame_reader(video: Video | FrameFolder, size: Size, fps: float | None) -> FrameReader:
    shown = at_rate(video.frames, video.fps, fps)
    return FrameReader(len(shown), video.width / video.height, lambda i: video.read(shown[i], size))


class VideoCatalog:
    """The length and size of each video that opens. The others are named in a warning.

    Each file is examined once, and its frame index is kept in the cache for every later run.
    """

    def __init__(self, collection: Collection, fps: float | None) -> None:
        files, version = collection.files, {"version": 1}
        found = prepare(files, lambda f: open_video(f).pack(), name="video-index", settings=version)
        self.collection, self._found = collection.take(found.readable), found.take(found.readable)
        self.fps = fps
        meta = map(self._found.meta, range(len(self._found)))
        rows = [(len(at_rate(f["frames"], f["fps"], fps)), f["width"], f["height"]) for f in meta]
        self.frames, self._widths, self._heights = np.array(rows).T

    def open(self, index: int, size: Size) -> FrameReader:
        path, meta = self.collection.files[index], self._found.meta(index)
        is_folder = meta["fps"] is None
        video = FrameFolder(path) if is_folder else Video.unpack(path, self._found[index], meta)
        return frame_reader(video, size, self.fps)

    def warn_of_short(self, span: int) -> None:
        if short := (self.frames < span).sum():
            shortest = self.collection.source(int(self.frames.argmin()))
            log.warning(
                f"{short} of {len(self.frames)} training videos are shorter than a window of "
                f"{span} frames, and are taken at a smaller stride or looped. The shortest is "
                f"{shortest}, with {self.frames.min()}."
            )

    def decoding_size(self, crop: int) -> Size:
        """The median video's shape, scaled down until a small crop has about `crop`² pixels."""
        width, height = float(np.median(self._widths)), float(np.median(self._heights))
        scale = min(1.0, 1.5 * crop / math.sqrt(width * height))
        return max(2, 2 * round(scale * width / 2)), max(2, 2 * round(scale * height / 2))


class FrameStore:
    """A `FrameReader` for each readable video. Cached frames equal those decoded on demand."""

    def __init__(self, catalog: VideoCatalog, size: Size) -> None:
        self.collection = catalog.collection
        self._catalog, self._size = catalog, size
        self._cache: Prepared | None = None
        if catalog.frames.sum() * math.prod(size) * 3 <= MAX_CACHED_BYTES:
            settings = {"version": 1, "size": size, "fps": catalog.fps}
            cache = prepare(self.collection.files, self._decode, name="video", settings=settings)
            self.collection = self.collection.take(cache.readable)
            self._cache = cache.take(cache.readable)

    def __getitem__(self, index: int) -> FrameReader:
        if self._cache is None:
            return self._catalog.open(index, self._size)
        frames = self._cache[index]
        return FrameReader(len(frames), self._cache.meta(index)["aspect"], frames.__getitem__)

    def _decode(self, path: Path) -> tuple[np.ndarray, dict[str, float]]:
        reader = frame_reader(open_video(path), self._size, self._catalog.fps)
        return reader.read(np.arange(reader.frames)), {"aspect": reader.aspect}
