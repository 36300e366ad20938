"""Recordings as datasets: one random window each to train, and all their windows to evaluate."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from samestep.data import Collection, Files, prepare
from samestep.recipes.audio.decoding import needs_joining, read_audio
from samestep.recipes.audio.features import SAMPLE_RATE, WINDOW_SAMPLES
from samestep.recipes.common.corrections import with_new_keys
from samestep.recipes.common.datasets import FileDataset, LabelledFiles

MAX_WINDOWS = 1024
"""A recording longer than this many windows (16 minutes) is sampled evenly instead of covered."""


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


def cut_window(sound: np.ndarray, start: int) -> Tensor:
    """15,200 samples from `start` on. A shorter sound gets silence on both sides."""
    part = sound[start : start + WINDOW_SAMPLES]
    window, before = np.zeros(WINDOW_SAMPLES, part.dtype), (WINDOW_SAMPLES - len(part)) // 2
    window[before : before + len(part)] = part
    return torch.from_numpy(window)


def covering_windows(sound: np.ndarray) -> Tensor:
    """The fewest windows that cover a sound, evenly spaced from its start to its end."""
    count = min(math.ceil(len(sound) / WINDOW_SAMPLES), MAX_WINDOWS)
    starts = np.linspace(0, max(0, len(sound) - WINDOW_SAMPLES), count).round()
    return torch.stack([cut_window(sound, int(start)) for start in starts])


class Recordings(LabelledFiles):
    """A dataset of a collection's readable recordings, decoded once into the cache.

    A sample has "windows" (count, 15,200) int16, and what `describe` gives.
    """

    def __init__(self, collection: Collection, classes: Sequence[str] | None = None) -> None:
        settings = {"version": 1, "rate": SAMPLE_RATE}
        files, joined = collection.files, _joined(collection.files)
        keys = with_new_keys(set(joined))
        sounds = prepare(files, read_audio, name="audio", settings=settings, companions=keys)
        super().__init__(collection.take(sounds.readable), classes)
        self.sounds = sounds.take(sounds.readable)
        self.corrections = {"joined recordings are read to their end": list(joined.names)}

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {"windows": covering_windows(self.sounds[index]), **self.describe(index)}

    def random_part(self, index: int) -> dict[str, Any]:
        """A "waveform" (15,200,) int16 from anywhere in a recording."""
        sound = self.sounds[index]
        start = np.random.randint(max(0, len(sound) - WINDOW_SAMPLES) + 1)
        return {"waveform": cut_window(sound, start)}


def _joined(files: Files) -> Files:
    found = prepare(files, lambda path: np.array(needs_joining(path)), name="audio-joins")
    return files.take([index for index in found.readable if found[index]])


class NewRecordings(FileDataset):
    """The dataset of `predict`. Each file is read once, so none enters the cache."""

    def __getitem__(self, index: int) -> dict[str, Any]:
        sound = read_audio(self.files[index])
        return {"windows": covering_windows(sound), "path": self.source(index)}
