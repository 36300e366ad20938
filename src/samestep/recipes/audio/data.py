"""Recordings as datasets: one random window each to train, and all their windows to evaluate."""

import math
import os
import wave
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

import samestep
from samestep.data import Collection, Files, prepare
from samestep.recipes.audio.decoding import needs_joining, read_audio
from samestep.recipes.audio.features import SAMPLE_RATE, WINDOW_SAMPLES, Hearing
from samestep.recipes.common.corrections import with_new_keys
from samestep.recipes.common.datasets import Encode, FileDataset, LabelledFiles
from samestep.recipes.common.results.mistakes import Span

MAX_WINDOWS = 1024
"""A recording longer than this many windows is sampled evenly instead of covered."""
FEWEST_HOPS, LONGEST_SECONDS = 10, 60
"""Of a window."""
LONGEST_WHOLE_MINUTES = 10
_EXCERPT_SECONDS, _PLAYABLE_HZ = 10, 48_000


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
    hearing: Hearing = Hearing()
    spacing: int = 1
    """A random window starts at a multiple of this."""

    @classmethod
    def of(cls, config: Any) -> "Framing":
        length = round((config.window or WINDOW_SAMPLES / SAMPLE_RATE) * config.sample_rate)
        return cls(length, bool(config.whole_clips), Hearing.of(config))

    @property
    def seconds(self) -> float:
        return self.length / self.hearing.rate

    def random(self, sound: np.ndarray) -> Tensor:
        last = max(0, len(sound) - self.length)
        start = np.random.randint(-(-last // self.spacing) + 1) * self.spacing
        return cut_window(sound, min(start, last), self.length)

    def middle(self, sound: np.ndarray) -> Tensor:
        return cut_window(sound, max(0, len(sound) - self.length) // 2, self.length)

    def windows(self, sound: np.ndarray, source: str) -> Tensor:
        """(count, samples), to evaluate or predict."""
        if not self.is_whole:
            return covering_windows(sound, self.length)
        if len(sound) > LONGEST_WHOLE_MINUTES * 60 * self.hearing.rate:
            raise samestep.InputError(
                f"{source} is longer than {LONGEST_WHOLE_MINUTES} minutes, too long to take whole. "
                "Cut it into parts, or give whole_clips=false."
            )
        return cut_window(sound, 0, max(len(sound), FEWEST_HOPS * self.hearing.hop))[None]


class Recordings(LabelledFiles):
    """A dataset of a collection's readable recordings, decoded once into the cache.

    A sample has "windows" (count, samples) int16, and what `describe` gives.
    """

    def __init__(
        self, collection: Collection, framing: Framing, encode: Encode | None = None
    ) -> None:
        self.framing, read = framing, partial(read_audio, rate=framing.hearing.rate)
        settings = {"version": 1, "rate": framing.hearing.rate}
        files, joined = collection.files, _joined(collection.files)
        keys = with_new_keys(set(joined))
        sounds = prepare(files, read, name="audio", settings=settings, companions=keys)
        super().__init__(collection.take(sounds.readable), encode)
        self.sounds = sounds.take(sounds.readable)
        self.corrections = {"joined recordings are read to their end": list(joined.names)}

    def __getitem__(self, index: int) -> dict[str, Any]:
        windows = self.framing.windows(self.sounds[index], self.source(index))
        return {"windows": windows, **self.describe(index)}

    def random_part(self, index: int) -> dict[str, Any]:
        """A "waveform" (samples,) int16 from anywhere in a recording."""
        return {"waveform": self.framing.random(self.sounds[index])}

    def write_excerpt(self, index: int, span: Span | None, stem: Path) -> Path:
        """Half a second more on either side. Ultrasound is slowed down until it can be heard."""
        rate = self.framing.hearing.rate
        start, end = (max(0, span[0] - 0.5), span[1] + 0.5) if span else (0, _EXCERPT_SECONDS)
        played = rate if rate <= _PLAYABLE_HZ else rate // 10
        sound = self.sounds[index][round(start * rate) : round(end * rate)]
        if played < SAMPLE_RATE // 2:  # Browsers refuse low rates.
            sound = samestep.require("soxr", "audio").resample(sound, played, SAMPLE_RATE)
            played = SAMPLE_RATE
        with wave.open(os.fspath(out := stem.with_suffix(".wav")), "wb") as file:
            file.setparams((1, 2, played, 0, "NONE", ""))
            file.writeframes(sound[: _EXCERPT_SECONDS * played].tobytes())
        return out


def _joined(files: Files) -> Files:
    found = prepare(files, lambda path: np.array(needs_joining(path)), name="audio-joins")
    return files.take([index for index in found.readable if found[index]])


class NewRecordings(FileDataset):
    """The dataset of `predict`. Each file is read once, so none enters the cache."""

    def __init__(self, files: Files, framing: Framing) -> None:
        super().__init__(files)
        self.framing = framing

    def __getitem__(self, index: int) -> dict[str, Any]:
        sound, path = read_audio(self.files[index], self.framing.hearing.rate), self.source(index)
        return {"windows": self.framing.windows(sound, path), "path": path}
