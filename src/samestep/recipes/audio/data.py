"""Recordings as datasets: one random window each to train, and all their windows to evaluate."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from samestep.data import Collection, Files, prepare, read_collection
from samestep.recipes.audio.decoding import read_audio
from samestep.recipes.audio.features import SAMPLE_RATE, WINDOW_SAMPLES
from samestep.recipes.common.datasets import LabelledFiles

MOST_WINDOWS = 1024
"""A recording longer than so many windows (16 minutes) is sampled evenly instead of covered."""


def list_recordings(config: Any, keep_unlabelled: bool) -> Collection:
    return read_collection(
        config.data,
        "audio",
        path=config.path_column,
        label=config.label,
        group=config.group_column,
        keep_unlabelled=keep_unlabelled,
    )


def hold_out_labelled(collection: Collection, fraction: float) -> Collection:
    """`hold_out`, but a recording that cannot be scored is trained on, unless its group is held."""
    held = collection.hold_out(fraction) if collection.classes else collection
    if held is collection or held.labels is None or held.splits is None:
        return collection
    rows = zip(held.splits, held.labels, held.groups or [""] * len(held), strict=True)
    splits = [
        "train" if split == "val" and not (label or group) else split
        for split, label, group in rows
    ]
    return Collection(held.files, held.labels, held.groups, splits)


def window(sound: np.ndarray, start: int) -> Tensor:
    """15,200 samples from `start` on. A shorter sound gets silence on both sides."""
    part = sound[start : start + WINDOW_SAMPLES]
    missing = WINDOW_SAMPLES - len(part)
    return torch.from_numpy(np.pad(part, (missing // 2, missing - missing // 2)))


def covering_windows(sound: np.ndarray) -> Tensor:
    """The fewest windows that cover a sound, evenly spaced from its start to its end."""
    count = min(math.ceil(len(sound) / WINDOW_SAMPLES), MOST_WINDOWS)
    starts = np.linspace(0, max(0, len(sound) - WINDOW_SAMPLES), count).round()
    return torch.stack([window(sound, int(start)) for start in starts])


class Recordings(LabelledFiles):
    """The readable recordings of a collection, decoded once into the cache.

    A sample has "windows" (count, 15,200) int16, and what `describe` gives.
    """

    def __init__(self, collection: Collection, classes: Sequence[str] | None = None) -> None:
        sounds = prepare(
            collection.files, _decode, name="audio", settings={"version": 1, "rate": SAMPLE_RATE}
        )
        super().__init__(collection.take(sounds.readable), classes)
        self.sounds = sounds.take(sounds.readable)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {"windows": covering_windows(self.sounds[index]), **self.describe(index)}


class RandomWindows:
    """For training: a "waveform" (15,200,) int16 from anywhere in each recording."""

    def __init__(self, recordings: Recordings) -> None:
        self._recordings = recordings
        self.fingerprint = recordings.collection.fingerprint

    def __len__(self) -> int:
        return len(self._recordings)

    def __getitem__(self, index: int) -> dict[str, Any]:
        sound = self._recordings.sounds[index]
        start = np.random.randint(max(0, len(sound) - WINDOW_SAMPLES) + 1)
        return {"waveform": window(sound, start), **self._recordings.target(index)}

    def source(self, index: int) -> str:
        return self._recordings.source(index)

    def for_evaluation(self) -> Recordings:
        return self._recordings


class QueriesAndGallery:
    """Recordings to score, then the labelled training recordings that they are compared with."""

    def __init__(self, queries: Recordings, training: Recordings) -> None:
        self._queries, self._training = queries, training
        self._labelled = training.labelled()
        self.gallery = range(len(queries), len(queries) + len(self._labelled))

    def __len__(self) -> int:
        return len(self._queries) + len(self.gallery)

    def __getitem__(self, index: int) -> dict[str, Any]:
        recordings, place = self._locate(index)
        return recordings[place] | {"is_query": recordings is self._queries}

    def source(self, index: int) -> str:
        recordings, place = self._locate(index)
        return recordings.source(place)

    def _locate(self, index: int) -> tuple[Recordings, int]:
        if index < len(self._queries):
            return self._queries, index
        return self._training, int(self._labelled[index - len(self._queries)])


class NewRecordings:
    """For `predict`. Each file is read once, so none enters the cache."""

    def __init__(self, files: Files) -> None:
        self._files = files

    def __len__(self) -> int:
        return len(self._files)

    def __getitem__(self, index: int) -> dict[str, Any]:
        windows = covering_windows(_decode(self._files[index]))
        return {"windows": windows, "path": self.source(index)}

    def source(self, index: int) -> str:
        return str(self._files[index])


def _decode(path: Path) -> np.ndarray:
    return read_audio(path, SAMPLE_RATE)
