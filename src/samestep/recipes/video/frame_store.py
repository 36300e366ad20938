"""Frames of many videos, at one size and rate: from the files, or from packed copies."""

import logging
import math
from collections.abc import Callable
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn import functional as F

import samestep
from samestep.data import Collection, Prepared, prepare
from samestep.recipes.common.corrections import MISTAGGED, with_new_keys
from samestep.recipes.common.errors import some_of
from samestep.recipes.common.media.images import grey_scales
from samestep.recipes.common.media.video import Video, probe
from samestep.recipes.video import packing
from samestep.recipes.video.frame_folders import FrameFolder, frames_in
from samestep.recipes.video.windows import at_rate, at_times

log = logging.getLogger(__name__)

MAX_CACHED_BYTES = 2**30

_PACK_THEM = (
    "A new run with store=packed reads these videos several times as fast, from copies that "
    "lose a little quality."
)

Size = tuple[int, int]


class FrameReader(NamedTuple):
    """One video, after any change of frame rate."""

    frames: int
    aspect: float
    """Its true width over its height."""
    read: Callable[[np.ndarray], np.ndarray]
    """From indices (n,) to uint8 (n, height, width, 3), or to `packing`'s YUV planes."""


def open_video(path: Path) -> Video | FrameFolder:
    return FrameFolder(path) if path.is_dir() else probe(path)


def frame_reader(video: Video | FrameFolder, size: Size, fps: float | None) -> FrameReader:
    shown = _shown(video, fps)
    return FrameReader(len(shown), video.width / video.height, lambda i: video.read(shown[i], size))


def square_reader(video: Video | FrameFolder, config: Any) -> FrameReader:
    """Each frame's central square, cut at full size and then scaled: float32 from 0 to 255."""
    shown, side = _shown(video, config.fps), min(video.width, video.height)
    left, top = (video.width - side) // 2, (video.height - side) // 2

    def square(picture: np.ndarray) -> np.ndarray:
        planes = torch.from_numpy(picture[top : top + side, left : left + side].astype(np.float32))
        scaled = F.interpolate(planes.permute(2, 0, 1)[None], config.image_size, mode="bilinear")
        return scaled[0].permute(1, 2, 0).numpy()

    def read(indices: np.ndarray) -> np.ndarray:
        wanted, places = np.unique(shown[indices], return_inverse=True)
        pictures = video.pictures(wanted, (video.width, video.height))
        return np.stack([square(picture) for picture in pictures])[places]

    return FrameReader(len(shown), 1.0, read)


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
        self._failures = {files[index]: cause for index, cause in found.failures.items()}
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

    def edges(self, index: int) -> np.ndarray:
        """The time at which each frame begins, and the last one ends, in seconds."""
        path, meta = self.collection.files[index], self._found.meta(index)
        if meta["fps"] is None and not self.fps:
            raise samestep.InputError(
                f"{path} is a folder of frames, which have no times. Give their rate with fps=."
            )
        if self.fps:
            return np.arange(self.frames[index] + 1) / self.fps
        times = Video.unpack(path, self._found[index], meta).times
        return np.append(times, times[-1] + 1 / meta["fps"])

    def place_of(self, path: Path) -> int:
        """Raises the cause for a file that did not open."""
        if path not in self._places:
            raise samestep.InputError(self._failures[path])
        return self._places[path]

    @cached_property
    def _places(self) -> dict[Path, int]:
        return {path: place for place, path in enumerate(self.collection.files)}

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
        self.catalog, self._size = catalog, size
        self._cache: Prepared | None = None
        self.if_slow: str | None = _PACK_THEM
        if catalog.frames.sum() * math.prod(size) * 3 <= MAX_CACHED_BYTES:
            settings = {"version": 1, "size": size, "fps": catalog.fps}
            files = self.collection.files
            keys = with_new_keys({files.root / n for n in chain(*self.corrections.values())})
            cache = prepare(files, self._decode, name="video", settings=settings, companions=keys)
            self.collection = self.collection.take(cache.readable)
            self._cache, self.if_slow = cache.take(cache.readable), None

    def __getitem__(self, index: int) -> FrameReader:
        if self._cache is None:
            return self.catalog.open(index, self._size)
        frames = self._cache[index]
        return FrameReader(len(frames), self._cache.meta(index)["aspect"], frames.__getitem__)

    def _decode(self, path: Path) -> tuple[np.ndarray, dict[str, float]]:
        reader = frame_reader(open_video(path), self._size, self.catalog.fps)
        return reader.read(np.arange(reader.frames)), {"aspect": reader.aspect}


class PackedStore:
    """A `FrameReader` of YUV planes for each readable video."""

    if_slow = None

    def __init__(self, catalog: VideoCatalog, size: Size) -> None:
        packing.require_encoder()
        self.catalog, self._size = catalog, packing.even(size)
        settings = {"version": 1, "size": self._size, "fps": catalog.fps}
        files, self.corrections = catalog.collection.files, catalog.corrections
        self._packed = prepare(files, self._pack, name="packed video", settings=settings)
        self._readable = self._packed.readable
        self.collection = catalog.collection.take(self._readable)

    def __getitem__(self, index: int) -> FrameReader:
        index = self._readable[index]
        if not len(packed := self._packed[index]):
            plain = self.catalog.open(index, self._size)
            return plain._replace(read=lambda indices: packing.to_planes(plain.read(indices)))
        facts = self._packed.meta(index)
        read = partial(packing.unpack, packed, facts, self._size)
        return FrameReader(facts["frames"], facts["aspect"], read)

    def name_unpacked(self) -> None:
        names = self.catalog.collection.files.names
        if left := [names[index] for index in self._readable if not len(self._packed[index])]:
            log.warning(
                f"{len(left)} of {len(self._readable)} training videos cannot be packed in "
                f"{packing.SPACE} times their size, and are read from their files: "
                f"{some_of(left)}. A smaller decode_size takes less space."
            )

    def _pack(self, path: Path) -> tuple[np.ndarray, dict[str, Any]]:
        video = open_video(path)
        pictures = partial(video.pictures, _shown(video, self.catalog.fps), self._size)
        parts = frames_in(path) if path.is_dir() else [path]
        packed, facts = packing.pack(pictures, sum(part.stat().st_size for part in parts))
        return packed, facts | {"aspect": video.width / video.height}


Store = FrameStore | PackedStore


def open_store(catalog: VideoCatalog, config: Any) -> Store:
    kind = PackedStore if config.store == "packed" else FrameStore
    return kind(catalog, config.decode_size or catalog.decoding_size(config.image_size))
