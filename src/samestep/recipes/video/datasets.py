"""Videos as samples. Each has "frames", uint8 (windows, frames, height, width, 3), and "aspect"."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from samestep.data import Files
from samestep.recipes.common.datasets import FileDataset, LabelledFiles, TrainingFiles
from samestep.recipes.common.pretraining import QueriesAndGallery
from samestep.recipes.video import windows
from samestep.recipes.video.frame_store import FrameReader, FrameStore, frame_reader, open_video

MIN_TRIPLES = 1000


@dataclass(frozen=True)
class WindowSampler:
    """A rule to read `count` windows of `length` frames at `stride`, of each the frames `used`."""

    count: int
    length: int
    stride: int
    used: np.ndarray

    @classmethod
    def plain(cls, config: Any, count: int) -> "WindowSampler":
        return cls(count, config.frames, config.stride, np.arange(config.frames))

    @classmethod
    def two_speeds(cls, config: Any) -> "WindowSampler":
        used, _ = windows.speed_clips(config.frames, config.speed)
        return cls(2, config.frames * config.speed, config.stride, used)

    def at_random(self, reader: FrameReader, generator: Any) -> dict[str, Any]:
        last = windows.last_start(reader.frames, self.length, self.stride)
        return self._read(reader, generator.randint(last + 1, size=self.count))

    def spread(self, reader: FrameReader) -> dict[str, Any]:
        starts = windows.spread_starts(reader.frames, self.length, self.stride, self.count)
        return self._read(reader, starts)

    def _read(self, reader: FrameReader, starts: np.ndarray) -> dict[str, Any]:
        indices = [windows.window(reader.frames, self.length, self.stride, s) for s in starts]
        # One pass through the file serves all windows, and shared frames are decoded once.
        frames = torch.from_numpy(reader.read(np.stack(indices)[:, self.used].ravel()))
        return {
            "frames": frames.unflatten(0, (self.count, -1)),
            "aspect": np.float32(reader.aspect),
        }


class EvalClips(LabelledFiles):
    """A dataset of evenly spread clips of each video, with what `describe` gives."""

    def __init__(self, store: FrameStore, config: Any, classes: Sequence[str] | None) -> None:
        super().__init__(store.collection, classes)
        self.store = store
        self._sampler = WindowSampler.plain(config, config.clips)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self._sampler.spread(self.store[index]) | self.describe(index)


class RandomWindows(TrainingFiles):
    """The training set: windows from anywhere in each video."""

    def __init__(self, videos: EvalClips, sampler: WindowSampler, evaluation: Any = None) -> None:
        super().__init__(videos, evaluation)
        self._sampler = sampler

    def __getitem__(self, index: int) -> dict[str, Any]:
        sample = self._sampler.at_random(self.whole.store[index], np.random)
        return sample | self.whole.target(index)


class QueriesAndTriples(QueriesAndGallery):
    """The dataset that scores pre-training: queries and gallery, then samples of the role "triple".

    A triple is two windows of a query video, fixed by the sample's "number", which counts from 0.
    """

    def __init__(self, queries: EvalClips, training: EvalClips | None, config: Any) -> None:
        super().__init__(queries, training)
        self._triples = max(MIN_TRIPLES, len(queries))
        self._sampler = WindowSampler.two_speeds(config)

    def __len__(self) -> int:
        return self.gallery.stop + self._triples

    def __getitem__(self, index: int) -> dict[str, Any]:
        if (number := index - self.gallery.stop) < 0:
            return super().__getitem__(index) | {"number": number}
        videos, place = self.locate(index)
        sample = self._sampler.at_random(videos.store[place], np.random.RandomState(number))
        path = videos.source(place)
        return sample | {"path": path, "label": "", "role": "triple", "number": number}

    def locate(self, index: int) -> tuple[Any, int]:
        if (number := index - self.gallery.stop) < 0:
            return super().locate(index)
        return self.queries, number * len(self.queries) // self._triples


class NewVideos(FileDataset):
    """The dataset of `predict`. Each file is read once, so none enters the cache."""

    def __init__(self, files: Files, config: Any) -> None:
        super().__init__(files)
        self._size, self._fps = config.decode_size, config.fps
        self._sampler = WindowSampler.plain(config, config.clips)

    def __getitem__(self, index: int) -> dict[str, Any]:
        reader = frame_reader(open_video(self.files[index]), self._size, self._fps)
        return self._sampler.spread(reader) | {"path": self.source(index)}
