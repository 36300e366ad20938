"""Frames of many videos, at one size and rate: cached if they fit, else decoded on demand."""

import logging
import math
from collections.abc import Callable
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np

from samestep.data import Collection, Prepared, prepare
from samestep.recipes.common.corrections import MISTAGGED, with_new_keys
from samestep.recipes.common.errors import some_of
from samestep.recipes.common.images import grey_scales
from samestep.recipes.common.video import Video, probe
from samestep.recipes.video.frame_folders import FrameFolder, frames_in
from samestep.recipes.video.windows import at_rate, at_times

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
    shown = _shown(video, fps)
    return FrameReader(len(shown), video.width / video.height, lambda i: video.read(shown[i], size))


def _shown(video: Video | FrameFolder, fps: float | None) -> np.ndarray:
    """The frames that show at the rate `fps`."""
    if not fps or isinstance(video, FrameFolder) or video.is_steady:
        return at_rate(video.frames, video.fps, fps)
    return at_times(video.times, fps)


class VideoCatalog:
    """The length and size of each video that opens. The others are named in a warning.

    Each file is examined once, and its frame index is kept in the cache for every later run.
    """

    def __init__(self, collection: Collection, fps: float | None) -> None:
        files, version = collection.files, {"version": 1}
        found = prepare(files, lambda f: open_video(f).pack(), name="video-index", settings=version)
        self.collection, self._found = collection.take(found.readable), found.take(found.readable)
        self.fps, files = fps, self.collection.files
        rows, folders, varying = [], [], []
        for index in range(len(files)):
            meta = self._found.meta(index)
            frames = len(at_rate(meta["frames"], meta["fps"], fps))
            if meta["fps"] is None:
                folders.append(index)
            elif not (video := Video.unpack(files[index], self._found[index], meta)).is_steady:
                varying.append(index)
                frames = len(_shown(video, fps))
            rows.append((frames, meta["width"], meta["height"]))
        self.frames, self._widths, self._heights = np.array(rows).T
        self._varying = list(files.names.take(varying))
        self._scales = grey_scales(files.take(folders), frames_in)
        self.corrections = {
            "frames are chosen by their time where the rate varies": self._varying if fps else [],
            "frames of deep grey have one scale, from their bit depth": [
                name for name, scale in self._scales.items() if scale.is_corrected
            ],
            MISTAGGED: [],
        }

    def open(self, index: int, size: Size) -> FrameReader:
        files, meta = self.collection.files, self._found.meta(index)
        if meta["fps"] is None:
            scale = self._scales.get(files.names[index])
            return frame_reader(FrameFolder(files[index], scale and scale.white), size, self.fps)
        return frame_reader(Video.unpack(files[index], self._found[index], meta), size, self.fps)

    def warn_of_varying_rates(self) -> None:
        if self._varying and not self.fps:
            log.warning(
                f"{len(self._varying)} of {len(self.frames)} training videos have a varying frame "
                f"rate, so their motion is uneven: {some_of(self._varying)}. fps= chooses frames "
                "by their time."
            )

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
        self.collection, self.corrections = catalog.collection, catalog.corrections
        self._catalog, self._size = catalog, size
        self._cache: Prepared | None = None
        if catalog.frames.sum() * math.prod(size) * 3 <= MAX_CACHED_BYTES:
            settings = {"version": 1, "size": size, "fps": catalog.fps}
            files = self.collection.files
            keys = with_new_keys({files.root / n for n in chain(*self.corrections.values())})
            cache = prepare(files, self._decode, name="video", settings=settings, companions=keys)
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
