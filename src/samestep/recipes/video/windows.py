"""Which frames of a video make a window. Counts and indices are in frames, from 0."""

import numpy as np


def last_start(count: int, length: int, stride: int) -> int:
    """The latest start of a window in a video of `count` frames; 0 where it does not fit."""
    return max(0, count - ((length - 1) * stride + 1))


def window(count: int, length: int, stride: int, start: int) -> np.ndarray:
    """`length` indices. A video that is too short is taken at a smaller stride, or looped."""
    if count <= length:
        return np.arange(length) % count
    if count <= (length - 1) * stride:
        return np.linspace(0, count - 1, length).round().astype(np.int64)
    return start + stride * np.arange(length)


def spread_starts(count: int, length: int, stride: int, clips: int) -> np.ndarray:
    """The starts of test clips: evenly spread, or central if there is one."""
    last = last_start(count, length, stride)
    if clips == 1:
        return np.array([last // 2])
    return np.linspace(0, last, clips).round().astype(np.int64)


def at_rate(count: int, fps: float | None, target_fps: float | None) -> np.ndarray:
    """The frames that show when a video is converted to another rate, if both are known."""
    ratio = fps / target_fps if fps and target_fps else 1.0
    # The slack keeps a quotient such as 12 / 1.2 from being rounded down to 9.
    converted = np.arange(max(1, int(count / ratio + 1e-6)))
    return (converted * ratio + 1e-6).astype(np.int64)


def at_times(times: np.ndarray, target_fps: float) -> np.ndarray:
    """`at_rate` for two or more frames that show from these `times`, in seconds from 0."""
    last_shows = min(times[-1] - times[-2], times[-1] / (len(times) - 1))
    # The slack covers stamps that a container has rounded to milliseconds.
    count = max(1, int((times[-1] + last_shows + 1e-3) * target_fps))
    return times.searchsorted(np.arange(count) / target_fps + 1e-3) - 1


def speed_clips(frames: int, speed: int) -> tuple[np.ndarray, np.ndarray]:
    """The frames of a window that its two clips use, and each clip as indices into those.

    Returns (used,) and (2, frames): the clip at 1×, then the clip at `speed`×.
    """
    clips = np.stack([np.arange(frames), speed * np.arange(frames)])
    used = np.unique(clips)
    return used, np.searchsorted(used, clips)
