"""Videos as samples. Each has "frames", uint8 (windows, frames, height, width, 3), and "aspect".

With `store=packed` the frames are YUV planes: (windows, frames, height × 3 / 2, width). With
`crop_first`, those of an evaluation are float32 RGB, from 0 to 255.
"""

from pathlib import Path
from typing import Any

import numpy as np
import torch

import samestep
from samestep.data import Files
from samestep.recipes.common.datasets import FileDataset, LabelledFiles
from samestep.recipes.common.pretraining import QueriesAndGallery
from samestep.recipes.common.results.mistakes import Span
from samestep.recipes.video import windows
from samestep.recipes.video.frame_store import (
    FrameReader,
    Store,
    frame_reader,
    open_video,
    square_reader,
)

MIN_TRIPLES = 1000
_EXCERPT_FRAMES, _EXCERPT_SIDE = 5, 72


class WindowSampler:
    """A rule to read `count` windows, each with the frames of a clip at 1× and one at `speed`×."""

    def __init__(self, config: Any, count: int, speed: int = 1) -> None:
        self.count, self.length, self.stride = count, config.frames * speed, config.stride
        self.used, _ = windows.speed_clips(config.frames, speed)

    @classmethod
    def two_speeds(cls, config: Any) -> "WindowSampler":
        return cls(config, 2, config.speed)

    def at_random(self, reader: FrameReader, generator: Any) -> dict[str, Any]:
        last = windows.last_start(reader.frames, self.length, self.stride)
        return self.read(reader, generator.randint(last + 1, size=self.count))

    def spread(self, reader: FrameReader) -> dict[str, Any]:
        starts = windows.spread_starts(reader.frames, self.length, self.stride, self.count)
        return self.read(reader, starts)

    def read(self, reader: FrameReader, starts: np.ndarray) -> dict[str, Any]:
        indices = [windows.window(reader.frames, self.length, self.stride, s) for s in starts]
        # One pass through the file serves all windows, and shared frames are decoded once.
        pixels = reader.read(np.stack(indices)[:, self.used].ravel())
        frames = torch.from_numpy(pixels).unflatten(0, (self.count, -1))
        return {"frames": frames, "aspect": np.float32(reader.aspect)}


class Videos(LabelledFiles):
    """A dataset of evenly spread clips of each video, with what `describe` gives."""

    def __init__(self, store: Store, task: Any) -> None:
        super().__init__(store.collection, task.encode)
        self.store, self._training = store, task.training_windows()
        self._config, self._sampler = task.config, WindowSampler(task.config, task.config.clips)
        self.corrections, self.if_slow = store.corrections, store.if_slow

    def __getitem__(self, index: int) -> dict[str, Any]:
        if self._config.crop_first:
            reader = square_reader(open_video(self.files[index]), self._config)
        else:
            reader = self.store[index]
        return self._sampler.spread(reader) | self.describe(index)

    def random_part(self, index: int, generator: Any = np.random) -> dict[str, Any]:
        return self._training.at_random(self.store[index], generator)

    def write_excerpt(self, index: int, span: Span | None, stem: Path) -> Path:
        """A strip of evenly spaced frames."""
        catalog = self.store.catalog
        place = catalog.place_of(self.files[index])
        width, height = catalog.decoding_size(_EXCERPT_SIDE)
        reader = catalog.open(place, (width, height))
        first, last = catalog.edges(place).searchsorted(span) if span else (0, reader.frames)
        chosen = np.linspace(first, last - 1, _EXCERPT_FRAMES).clip(0, reader.frames - 1)
        strip = np.concatenate(reader.read(chosen.round().astype(int)), axis=1)
        out = stem.with_suffix(".png")
        samestep.require("PIL.Image", "video").fromarray(strip).save(out)
        return out


class QueriesAndTriples(QueriesAndGallery):
    """The dataset that scores pre-training: queries and gallery, then samples of the role "triple".

    A triple is two windows of a query video, fixed by the sample's "number", which counts from 0.
    """

    def __init__(self, queries: Videos, training: Videos | None) -> None:
        super().__init__(queries, training)
        self._triples = max(MIN_TRIPLES, len(queries))
        self.scored_on = f"{len(queries):,} videos and {self._triples:,} triples"

    def __len__(self) -> int:
        return self.gallery.stop + self._triples

    def __getitem__(self, index: int) -> dict[str, Any]:
        if (number := index - self.gallery.stop) < 0:
            return super().__getitem__(index) | {"number": number}
        videos, place = self.locate(index)
        sample = videos.random_part(place, np.random.RandomState(number))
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
        self._config, self._sampler = config, WindowSampler(config, config.clips)

    def __getitem__(self, index: int) -> dict[str, Any]:
        config, video = self._config, open_video(self.files[index])
        if config.crop_first or config.decode_size is None:  # An imported run may have none.
            reader = square_reader(video, config)
        else:
            reader = frame_reader(video, config.decode_size, config.fps)
        return self._sampler.spread(reader) | {"path": self.source(index)}
