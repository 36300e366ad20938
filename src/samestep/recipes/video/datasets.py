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
from samestep.recipes.video.footage import Footage, Source, open_source

LEAST_TRIPLES = 1000


@dataclass(frozen=True)
class Sampling:
    """`count` windows of `length` frames at `stride`. Only the frames `used` of each are read."""

    count: int
    length: int
    stride: int
    used: np.ndarray

    @classmethod
    def plain(cls, config: Any, count: int) -> "Sampling":
        return cls(count, config.frames, config.stride, np.arange(config.frames))

    @classmethod
    def two_speeds(cls, config: Any) -> "Sampling":
        used, _ = windows.speed_clips(config.frames, config.speed)
        return cls(2, config.frames * config.speed, config.stride, used)

    def at_random(self, source: Source, generator: Any) -> dict[str, Any]:
        last = windows.last_start(source.frames, self.length, self.stride)
        return self._read(source, generator.randint(last + 1, size=self.count))

    def spread(self, source: Source) -> dict[str, Any]:
        starts = windows.spread_starts(source.frames, self.length, self.stride, self.count)
        return self._read(source, starts)

    def _read(self, source: Source, starts: np.ndarray) -> dict[str, Any]:
        indices = [windows.window(source.frames, self.length, self.stride, s) for s in starts]
        # One pass through the file serves all windows, and shared frames are decoded once.
        frames = torch.from_numpy(source.read(np.stack(indices)[:, self.used].ravel()))
        return {
            "frames": frames.unflatten(0, (self.count, -1)),
            "aspect": np.float32(source.aspect),
        }


class SpreadClips(LabelledFiles):
    """Evenly spread clips of each video, with what `describe` gives."""

    def __init__(self, footage: Footage, config: Any, classes: Sequence[str] | None = None) -> None:
        super().__init__(footage.collection, classes)
        self.footage = footage
        self._sampling = Sampling.plain(config, config.clips)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self._sampling.spread(self.footage[index]) | self.describe(index)


class RandomWindows(TrainingFiles):
    """The training set: windows from anywhere in each video."""

    def __init__(self, videos: SpreadClips, sampling: Sampling, evaluation: Any) -> None:
        super().__init__(videos, evaluation)
        self._sampling = sampling

    def __getitem__(self, index: int) -> dict[str, Any]:
        sample = self._sampling.at_random(self.whole.footage[index], np.random)
        return sample | self.whole.target(index)


class QueriesAndTriples(QueriesAndGallery):
    """The dataset that scores pre-training: queries and gallery, then samples of the role "triple".

    A triple is two windows of a query video, fixed by the sample's "number", which counts from 0.
    """

    def __init__(self, queries: SpreadClips, training: SpreadClips | None, config: Any) -> None:
        super().__init__(queries, training)
        self._triples = max(LEAST_TRIPLES, len(queries))
        self._sampling = Sampling.two_speeds(config)

    def __len__(self) -> int:
        return self.gallery.stop + self._triples

    def __getitem__(self, index: int) -> dict[str, Any]:
        if (number := index - self.gallery.stop) < 0:
            return super().__getitem__(index) | {"number": number}
        videos, place = self.locate(index)
        sample = self._sampling.at_random(videos.footage[place], np.random.RandomState(number))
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
        self._sampling = Sampling.plain(config, config.clips)

    def __getitem__(self, index: int) -> dict[str, Any]:
        source = open_source(self.files[index], self._size, self._fps)
        return self._sampling.spread(source) | {"path": self.source(index)}
