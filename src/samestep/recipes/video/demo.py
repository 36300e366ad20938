"""Video files of moving spots. The classes differ in motion alone, which no single frame shows."""

from pathlib import Path

import numpy as np

import samestep

_SIDE = 64
_FRAMES = 40
_SPOTS = 50
_RADIUS = 3.5
_VIDEOS = {"train": 16, "val": 12}

# Pixels a frame, the share of the spots that move, and whether each takes its own direction.
_MOTIONS = {
    "creeping": (0.4, 1.0, False),
    "drifting": (1.2, 1.0, False),
    "rushing": (3.5, 1.0, False),
    "swarming": (2.0, 1.0, True),
    "darting": (3.5, 0.3, True),
}


def write_demo_videos(folder: Path) -> None:
    """Write folder/SPLIT/CLASS/*.mp4."""
    generator = np.random.default_rng(0)
    for split, count in _VIDEOS.items():
        for motion in _MOTIONS:
            (folder / split / motion).mkdir(parents=True)
            for number in range(count):
                path = folder / split / motion / f"{motion}_{number:02}.mp4"
                _encode(path, _draw(motion, generator))


def _draw(motion: str, generator: np.random.Generator) -> np.ndarray:
    """uint8 (frames, side, side, 3). The colour, the places and the directions are random."""
    pace, moving, scattered = _MOTIONS[motion]
    angles = generator.uniform(0, 2 * np.pi, _SPOTS if scattered else 1)
    velocities = pace * np.stack([np.cos(angles), np.sin(angles)])
    velocities = velocities * (np.arange(_SPOTS) < moving * _SPOTS)
    # Spots wrap around in a field larger than the frame, so that none appears from nothing.
    margin, field = 8, _SIDE + 16
    starts = generator.uniform(0, field, (2, _SPOTS))
    background = generator.uniform(0, 140, 3)
    frames = []
    for time in range(_FRAMES):
        spots = (starts + time * velocities) % field - margin
        across, down = np.exp(-(((np.arange(_SIDE) - spots[:, :, None]) / _RADIUS) ** 2))
        frames.append(background + 110 * (1.5 * down.T @ across).clip(0, 1)[:, :, None])
    return np.stack(frames).round().astype(np.uint8)


def _encode(path: Path, frames: np.ndarray) -> None:
    av = samestep.require("av", "video")
    with av.open(str(path), "w") as container:
        # MPEG-4 Part 2 is in every build of FFmpeg; an H.264 encoder is not.
        stream = container.add_stream("mpeg4", rate=25, width=_SIDE, height=_SIDE)
        stream.bit_rate = 200_000
        stream.codec_context.thread_count = 1
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        container.mux(stream.encode())
