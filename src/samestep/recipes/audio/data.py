"""Recordings as datasets: one random window each to train, and all their windows to evaluate."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

import samestep
from samestep.data import Collection, Files, prepare
from samestep.recipes.audio.decoding import needs_joining, read_audio
from samestep.recipes.audio.features import SAMPLE_RATE, WINDOW_SAMPLES
from samestep.recipes.common.corrections import with_new_keys
from samestep.recipes.common.datasets import FileDataset, LabelledFiles

MAX_WINDOWS = 1024
"""A recording longer than this many windows is sampled evenly instead of covered."""
SHORTEST_SECONDS, LONGEST_SECONDS = 0.1, 60
"""Of a window."""
LONGEST_WHOLE_MINUTES = 10


def hold_out_labelled(files: Collection, config: Any) -> Collection:
    """`hold_out`, but a recording that cannot be scored is trained on, unless its group is held."""
    held = files.hold_out(config.holdout) if files.classes else files
    if held is files or held.labels is None or held.splits is None:
        return files
    rows = zip(held.splits, held.labels, held.groups or [""] * len(held), strict=True)
    splits = [
        "train" if split == "val" and not (label or group) else split
        for split, label, group in rows
    ]
    return Collection(held.files, held.labels, held.groups, splits)


def cut_window(sound: np.ndarray, start: int, length: int = WINDOW_SAMPLES) -> Tensor:
    """`length` samples from `start` on. A shorter sound gets silence on both sides."""
    part = sound[start : start + length]
    window, before = np.zeros(length, part.dtype), (length - len(part)) // 2
    window[before : before + len(part)] = part
    return torch.from_numpy(window)


def covering_windows(sound: np.ndarray, length: int = WINDOW_SAMPLES) -> Tensor:
    """The fewest windows that cover a sound, evenly spaced from its start to its end."""
    count = min(math.ceil(len(sound) / length), MAX_WINDOWS)
    starts = np.linspace(0, max(0, len(sound) - length), count).round()
    return torch.stack([cut_window(sound, int(start), length) for start in starts])


class Framing(NamedTuple):
    """How a recording becomes what the encoder sees at once."""

    length: int = WINDOW_SAMPLES
    """Of a window, in samples."""
    is_whole: bool = False
    """Outside training, the whole recording is the one window."""

    @classmethod
    def of(cls, config: Any) -> "Framing":
        length = round(config.window * SAMPLE_RATE) if config.window else WINDOW_SAMPLES
        return cls(length, bool(config.whole_clips))

    @property
    def seconds(self) -> float:
        return self.length / SAMPLE_RATE

    def random(self, sound: np.ndarray) -> Tensor:
        start = np.random.randint(max(0, len(sound) - self.length) + 1)
        return cut_window(sound, start, self.length)

    def middle(self, sound: np.ndarray) -> Tensor:
        return cut_window(sound, max(0, len(sound) - self.length) // 2, self.length)

    def windows(self, sound: np.ndarray, source: str) -> Tensor:
        """(count, samples), to evaluate or predict."""
        if not self.is_whole:
            return covering_windows(sound, self.length)
        if len(sound) > LONGEST_WHOLE_MINUTES * 60 * SAMPLE_RATE:
            raise samestep.InputError(
                f"{source} is longer than {LONGEST_WHOLE_MINUTES} minutes, too long to take whole. "
                "Cut it into parts, or give whole_clips=false."
            )
        return cut_window(sound, 0, max(len(sound), round(SHORTEST_SECONDS * SAMPLE_RATE)))[None]


class Recordings(LabelledFiles):
    """A dataset of a collection's readable recordings, decoded once into the cache.

    A sample has "windows" (count, samples) int16, and what `describe` gives.
    """

    def __init__(
        self, collection: Collection, framing: Framing, classes: Sequence[str] | None = None
    ) -> None:
        self.framing = framing
        settings = {"version": 1, "rate": SAMPLE_RATE}
        files, joined = collection.files, _joined(collection.files)
        keys = with_new_keys(set(joined))
        sounds = prepare(files, read_audio, name="audio", settings=settings, companions=keys)
        super().__init__(collection.take(sounds.readable), classes)
        self.sounds = sounds.take(sounds.readable)
        self.corrections = {"joined recordings are read to their end": list(joined.names)}

    def __getitem__(self, index: int) -> dict[str, Any]:
        windows = self.framing.windows(self.sounds[index], self.source(index))
        return {"windows": windows, **self.describe(index)}

    def random_part(self, index: int) -> dict[str, Any]:
        """A "waveform" (samples,) int16 from anywhere in a recording."""
        return {"waveform": self.framing.random(self.sounds[index])}


def _joined(files: Files) -> Files:
    found = prepare(files, lambda path: np.array(needs_joining(path)), name="audio-joins")
    return files.take([index for index in found.readable if found[index]])


class NewRecordings(FileDataset):
    """The dataset of `predict`. Each file is read once, so none enters the cache."""

    def __init__(self, files: Files, framing: Framing) -> None:
        super().__init__(files)
        self.framing = framing

    def __getitem__(self, index: int) -> dict[str, Any]:
        sound, path = read_audio(self.files[index]), self.source(index)
        return {"windows": self.framing.windows(sound, path), "path": path}
