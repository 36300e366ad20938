"""Videos as samples. Each has "frames", uint8 (windows, frames, height, width, 3), and "aspect"."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from samestep.data import Files
from samestep.recipes.common.datasets import LabelledFiles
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


class RandomWindows:
    """For training: windows from anywhere in each video. `evaluation` scores the same videos."""

    def __init__(self, videos: SpreadClips, sampling: Sampling, evaluation: Any) -> None:
        self._videos, self._sampling, self._evaluation = videos, sampling, evaluation
        self.fingerprint = videos.collection.fingerprint

    def __len__(self) -> int:
        return len(self._videos)

    def __getitem__(self, index: int) -> dict[str, Any]:
        sample = self._sampling.at_random(self._videos.footage[index], np.random)
        return sample | self._videos.target(index)

    def source(self, index: int) -> str:
        return self._videos.source(index)

    def for_evaluation(self) -> Any:
        return self._evaluation


class EncoderTest:
    """What scores a pre-trained encoder. Each sample has one of three "role"s, in this order:

    - "query": a video's test clips;
    - "gallery": those of a labelled training video, where the queries have labels too;
    - "triple": two windows of a query video, fixed by the sample's "number".
    """

    def __init__(self, queries: SpreadClips, training: SpreadClips | None, config: Any) -> None:
        self._queries, self._training = queries, training or queries
        has_gallery = training is not None and len(queries.labelled()) > 0
        self._references = self._training.labelled() if has_gallery else np.arange(0)
        self.gallery = range(len(queries), len(queries) + len(self._references))
        self._triples = max(LEAST_TRIPLES, len(queries))
        self._sampling = Sampling.two_speeds(config)

    def __len__(self) -> int:
        return len(self._queries) + len(self.gallery) + self._triples

    def __getitem__(self, index: int) -> dict[str, Any]:
        role, number, videos, place = self._locate(index)
        if role == "triple":
            sample = self._sampling.at_random(videos.footage[place], np.random.RandomState(number))
            sample |= {"path": videos.source(place), "label": ""}
        else:
            sample = videos[place]
        return sample | {"role": role, "number": number}

    def source(self, index: int) -> str:
        _, _, videos, place = self._locate(index)
        return videos.source(place)

    def _locate(self, index: int) -> tuple[str, int, SpreadClips, int]:
        """A sample's role, its number within that role, and where its video is."""
        if index < len(self._queries):
            return "query", index, self._queries, index
        index -= len(self._queries)
        if index < len(self.gallery):
            return "gallery", index, self._training, int(self._references[index])
        index -= len(self.gallery)
        if index >= self._triples:
            raise IndexError("no such sample")
        return "triple", index, self._queries, index * len(self._queries) // self._triples


class NewVideos:
    """For `predict`: test clips and "path". Each file is read once, so none enters the cache."""

    def __init__(self, files: Files, config: Any) -> None:
        self._files, self._size, self._fps = files, config.decode_size, config.fps
        self._sampling = Sampling.plain(config, config.clips)

    def __len__(self) -> int:
        return len(self._files)

    def __getitem__(self, index: int) -> dict[str, Any]:
        source = open_source(self._files[index], self._size, self._fps)
        return self._sampling.spread(source) | {"path": self.source(index)}

    def source(self, index: int) -> str:
        return str(self._files[index])
