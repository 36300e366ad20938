import av
import numpy as np
import pytest


def _numbered_frames(count, width=64, height=48):
    """Frame i is grey at level 4i + 10 on its left half. The right half is texture on the move."""
    texture = np.random.default_rng(0).integers(0, 255, (height // 4, width // 4, 3), np.uint8)
    texture = texture.repeat(4, 0).repeat(4, 1)
    frames = np.stack([np.roll(texture, i, 0) for i in range(count)])
    frames[:, :, : width // 2] = ((4 * np.arange(count) + 10) % 256)[:, None, None, None]
    return frames


def _write_video(path, frames=12, codec="mpeg4", fps=25, form=None, options=None, configure=None):
    frames = _numbered_frames(frames) if isinstance(frames, int) else frames
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(f"file:{path}", "w", format=form) as container:
        height, width = frames.shape[1:3]
        stream = container.add_stream(codec, rate=fps, options=options, width=width, height=height)
        stream.codec_context.thread_count = 1
        if configure:
            configure(stream)
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        container.mux(stream.encode())
    return path


@pytest.fixture(scope="session")
def numbered_frames():
    return _numbered_frames


@pytest.fixture(scope="session")
def write_video():
    """write_video(path, frames): so many numbered frames, or uint8 (frames, height, width, 3)."""
    return _write_video
