"""Long recordings, read a few windows at a time: from the cache, or while they are decoded."""

import functools
import os
import uuid
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from samestep.data import Files, prepare
from samestep.recipes.audio.data import Recordings
from samestep.recipes.audio.decoding import Stream, survey

_SAMPLES_IN_A_PIECE = 2**19


class Sliding(NamedTuple):
    """How windows move along a recording. Lengths are in samples."""

    rate: int
    window: int
    step: int
    """The time that one answer stands for."""
    answers: int
    """Of one window."""

    @property
    def kept(self) -> int:
        """The middle half of a window's answers, which have heard both sides."""
        return max(1, self.answers // 2)

    @property
    def stride(self) -> int:
        return self.kept * self.step

    def windows(self, sound: Tensor) -> Tensor:
        return sound.unfold(0, self.window, self.stride)

    def middles(self, logits: Tensor) -> Tensor:
        """From (windows, answers, classes) to (steps, classes)."""
        first = (self.answers - self.kept) // 2
        return logits[:, first : first + self.kept].flatten(0, 1)


class _Tracks:
    """The `Tracks` of sound. There is silence before and after a recording."""

    def __init__(self, files: Files, lengths: list[int], sliding: Sliding) -> None:
        self.files, self._lengths, self._sliding = files, lengths, sliding
        self._piece = max(1, _SAMPLES_IN_A_PIECE // sliding.window) * sliding.stride

    def seconds(self, index: int) -> float:
        return self._lengths[index] / self._sliding.rate

    def reach(self, index: int) -> float:
        return self._sliding.window / self._sliding.rate / 2

    def count_pieces(self, index: int) -> int:
        return max(1, -(-self._lengths[index] // self._piece))

    def piece(self, index: int, number: int) -> dict[str, Any]:
        sliding, start = self._sliding, number * self._piece
        end = min(start + self._piece, self._lengths[index])
        reach = (max(1, -((start - end) // sliding.stride)) - 1) * sliding.stride + sliding.window
        sound = self._padded(index, start - (sliding.window - sliding.stride) // 2, reach)
        steps = self._spans(np.r_[start : end : sliding.step, end])
        return {"sound": sound, "steps": steps, "cells": steps}

    def window_at(self, index: int, time: float) -> dict[str, Any]:
        rate, window, step, answers = self._sliding
        start = round(time * rate) - window // 2
        cells = self._spans(start + step * np.arange(answers + 1))
        return {"waveform": self._padded(index, start, window), "cells": cells}

    def _spans(self, edges: np.ndarray) -> np.ndarray:
        return np.c_[edges[:-1], edges[1:]] / self._sliding.rate

    def _padded(self, index: int, start: int, length: int) -> Tensor:
        sound, part = np.zeros(length, np.int16), self._read(index, max(0, start), start + length)
        sound[max(0, -start) :][: len(part)] = part
        return torch.from_numpy(sound)

    def _read(self, index: int, start: int, stop: int) -> np.ndarray:
        raise NotImplementedError


class CachedTracks(_Tracks):
    def __init__(self, recordings: Recordings, sliding: Sliding) -> None:
        self._sounds = sounds = recordings.sounds
        super().__init__(recordings.files, [len(sounds[i]) for i in range(len(sounds))], sliding)

    def _read(self, index: int, start: int, stop: int) -> np.ndarray:
        return self._sounds[index][start:stop]


class DecodedTracks(_Tracks):
    """Each file is decoded twice: to learn its length and loudness, and as its pieces are read."""

    def __init__(self, files: Files, sliding: Sliding) -> None:
        def measure(path: Path) -> tuple[np.ndarray, dict[str, Any]]:
            found = survey(path, sliding.rate)
            return np.array(sum(part["length"] for part in found)), {"parts": found}

        settings = {"version": 1, "rate": sliding.rate}
        self._surveys = found = prepare(files, measure, name="audio lengths", settings=settings)
        self._name, failures = uuid.uuid4(), found.failures
        lengths = [0 if i in failures else int(found[i]) for i in range(len(files))]
        super().__init__(files, lengths, sliding)

    def _read(self, index: int, start: int, stop: int) -> np.ndarray:
        streams = _open_streams(self._name, os.getpid(), index)
        if not streams:
            parts = self._surveys.meta(index)["parts"]
            streams.append(Stream(self.files[index], self._sliding.rate, parts))
        return streams[0].read(start, stop)


@functools.lru_cache(1)
def _open_streams(*key: object) -> list[Stream]:
    """Room for the one file that a process is reading. A forked worker must open its own."""
    return []
