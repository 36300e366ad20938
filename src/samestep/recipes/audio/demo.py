"""Generated recordings for `samestep demo`: eight kinds of call, badly recorded."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

import samestep
from samestep.recipes.audio.features import SAMPLE_RATE

_RECORDINGS_PER_CLASS = {"train": 30, "val": 20}

# Each call as (pitch in octaves, loudness) over its own time, which runs from 0 to 1.
_CALLS: dict[str, Callable[[np.ndarray], tuple]] = {
    "rise": lambda t: (1.2 * t - 0.6, 1),
    "fall": lambda t: (0.6 - 1.2 * t, 1),
    "hum": lambda t: (0 * t, 1),
    "warble": lambda t: (0.25 * np.sin(8 * np.pi * t), 1),
    "beeps": lambda t: (0 * t, np.sin(3 * np.pi * t) ** 16),
    "chirps": lambda t: (3 * t % 1 - 0.5, np.sin(3 * np.pi * t) ** 2),
    "siren": lambda t: (0.3 * np.tanh(10 * np.sin(4 * np.pi * t)), 1),
    "whoop": lambda t: (1.2 * np.sin(np.pi * t) - 0.7, 1),
}


def write_recordings(folder: Path) -> None:
    """Write `train/CLASS/*.wav` and `val/CLASS/*.wav`, the same on every call."""
    soundfile = samestep.require("soundfile", "audio")
    rng = np.random.default_rng(0)
    for split, count in _RECORDINGS_PER_CLASS.items():
        for name in _CALLS:
            (folder / split / name).mkdir(parents=True)
            for number in range(count):
                path = folder / split / name / f"{name}-{number:02}.wav"
                soundfile.write(path, _record(_call(name, rng), rng), SAMPLE_RATE)


def _call(name: str, rng: np.random.Generator) -> np.ndarray:
    """Four harmonics at a random pitch and tempo."""
    t = np.linspace(0, 1, int(rng.uniform(0.45, 0.7) * SAMPLE_RATE))
    octaves, loudness = _CALLS[name](t)
    hertz = 700 * 2 ** (octaves + rng.uniform(-0.08, 0.08))
    phase = (2 * np.pi * hertz.cumsum() / SAMPLE_RATE).astype(np.float32)
    fade = np.minimum(1, 20 * np.minimum(t, 1 - t))
    return fade * loudness * sum(np.sin(k * phase) / k for k in range(1, 5))


def _record(call: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The call at a random moment and distance, through a dull or bright microphone, with hiss."""
    length = int(0.95 * SAMPLE_RATE)
    before = int(rng.uniform(0.2, 0.8) * (length - len(call)))
    sound = np.pad(call, (before, length - len(call) - before)) * 10 ** rng.uniform(-2.2, -0.55)
    sound += rng.normal(size=length) * 10 ** rng.uniform(-4.8, -2.6)
    sound[1:] += rng.uniform(-0.9, 0.9) * sound[:-1]
    return sound
