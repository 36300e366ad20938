"""Long videos, read a few clips at a time. A clip's answer is for the time at its middle."""

import functools
from typing import Any

import numpy as np

import samestep
from samestep.data import Files
from samestep.recipes.video.datasets import WindowSampler
from samestep.recipes.video.frame_store import FrameReader, Store, VideoCatalog
from samestep.recipes.video.windows import last_start

_STEPS_IN_A_CLIP = 4
_FRAMES_IN_A_PIECE = 160


class Tracks:
    """The `Tracks` of video. The clips at either end answer for the time that lies beyond them."""

    def __init__(
        self, files: Files, catalog: VideoCatalog, config: Any, store: Store | None = None
    ) -> None:
        """Without a `store`, the files themselves are read."""
        self.files, self._catalog, self._config, self._store = files, catalog, config, store
        self._span = (config.frames - 1) * config.stride + 1
        self._step = max(1, self._span // _STEPS_IN_A_CLIP)
        self._piece = max(1, _FRAMES_IN_A_PIECE // config.frames) * self._step

    def seconds(self, index: int) -> float:
        return float(_opened(self, index)[1][-1])

    def reach(self, index: int) -> float:
        return self._span / 2 * self.seconds(index) / _opened(self, index)[0].frames

    def count_pieces(self, index: int) -> int:
        try:
            frames = self._catalog.frames[self._catalog.place_of(self.files[index])]
        except samestep.InputError:
            return 1
        return int(-(-frames // self._piece))

    def piece(self, index: int, number: int) -> dict[str, Any]:
        (reader, edges), start = _opened(self, index), number * self._piece
        end = min(start + self._piece, reader.frames)
        cuts = np.r_[start : end : self._step, end]
        steps = np.c_[edges[cuts[:-1]], edges[cuts[1:]]]
        return self._clips(index, (cuts[:-1] + cuts[1:]) // 2) | {"steps": steps}

    def window_at(self, index: int, time: float) -> dict[str, Any]:
        return self._clips(index, _opened(self, index)[1].searchsorted([time]))

    def _clips(self, index: int, middles: np.ndarray) -> dict[str, Any]:
        (reader, edges), config = _opened(self, index), self._config
        last = last_start(reader.frames, config.frames, config.stride)
        starts = (middles - self._span // 2).clip(0, last)
        cells = np.c_[edges[starts], edges[(starts + self._span).clip(max=reader.frames)]]
        return WindowSampler(config, len(starts)).read(reader, starts) | {"cells": cells}

    def open(self, index: int) -> tuple[FrameReader, np.ndarray]:
        """A video, and the edges of its frames in time."""
        catalog, config = self._catalog, self._config
        edges = catalog.edges(place := catalog.place_of(self.files[index]))
        if self._store is not None:
            return self._store[index], edges
        size = config.decode_size or catalog.decoding_size(config.image_size)
        return catalog.open(place, size), edges


_opened = functools.lru_cache(1)(Tracks.open)  # The index of hours is slow to unpack.
