"""`store=packed`: each video once more, small, and with a keyframe every few frames.

A window in a file as it comes depends on up to 250 earlier frames at full size. Packed, it depends
on at most 7 at `decode_size`. The codec is H.264, since every decoder must give the same bits.

A packed video is one array of bytes: where each frame's packet ends, as uint64, then the packets.
Its frames are YUV planes, (height × 3 / 2, width): the rows of luma, then all of each chroma plane
at half the size. They are in BT.601 with limited range, and `augment` turns them into RGB.
"""

from collections.abc import Callable, Iterable, Iterator
from fractions import Fraction
from typing import Any

import numpy as np

import samestep

SPACE = 2
"""A packed video is at most this many times the size of its source."""

# Frames between keyframes, and the quantiser. The first pair that fits the space is taken.
_QUALITIES = ((8, 23), (16, 23), (16, 26), (32, 29))
_BOOKKEEPING_BYTES = 256  # What the cache adds to each array.
_END = np.dtype("<u8")


def even(size: tuple[int, int]) -> tuple[int, int]:
    """A chroma sample covers 2×2 pixels."""
    return size[0] + size[0] % 2, size[1] + size[1] % 2


def pack(
    pictures: Callable[[], Iterable[np.ndarray]], source_bytes: int
) -> tuple[np.ndarray, dict[str, int]]:
    """The packed RGB `pictures`, with what `unpack` needs. Both are empty if no quality fits."""
    for interval, quantiser in _QUALITIES:
        packets, room = [], SPACE * source_bytes - _BOOKKEEPING_BYTES
        for packet in _encoded(_as_yuv(pictures()), interval, quantiser):
            packets.append(packet)
            if (room := room - len(packet) - _END.itemsize) < 0:
                break
        else:
            ends = np.cumsum([len(packet) for packet in packets], dtype=_END)
            packed = np.frombuffer(b"".join([ends.tobytes(), *packets]), np.uint8)
            return packed, {"frames": len(packets), "interval": interval}
    return np.zeros(0, np.uint8), {}


def unpack(
    packed: np.ndarray, facts: dict[str, Any], size: tuple[int, int], indices: np.ndarray
) -> np.ndarray:
    """These frames as YUV planes. Indices may repeat and come in any order."""
    av = samestep.require("av", "video")
    ends, packets = np.split(packed, [facts["frames"] * _END.itemsize])
    ends, interval = ends.view(_END), facts["interval"]
    decoder = av.CodecContext.create("h264", "r")
    decoder.thread_count = 1
    planes, position = _empty_planes(len(indices), size), 0
    for index, place in sorted((index, place) for place, index in enumerate(indices.tolist())):
        for number in range(max(position, index - index % interval), index + 1):
            start = ends[number - 1] if number else 0
            (frame,) = decoder.decode(av.Packet(packets[start : ends[number]].tobytes()))
        position = index + 1
        _copy_planes(frame, planes[place])
    return planes


def to_planes(pictures: np.ndarray) -> np.ndarray:
    """RGB (n, height, width, 3) in the form of packed frames, without the codec's loss."""
    planes = _empty_planes(len(pictures), (pictures.shape[2], pictures.shape[1]))
    for frame, out in zip(_as_yuv(pictures), planes, strict=True):
        _copy_planes(frame, out)
    return planes


def require_encoder() -> None:
    if "libx264" not in samestep.require("av", "video").codecs_available:
        raise samestep.InputError(
            "store=packed needs the encoder libx264, and this build of PyAV has none. Install "
            "PyAV's own wheel (pip install --force-reinstall av), or set store=plain."
        )


def _as_yuv(pictures: Iterable[np.ndarray]) -> Iterator[Any]:
    av = samestep.require("av", "video")
    scaler = av.video.reformatter.VideoReformatter()
    colours = {"dst_colorspace": "ITU601", "dst_color_range": "MPEG"}
    for picture in pictures:
        frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(picture), "rgb24")
        yield scaler.reformat(frame, format="yuv420p", threads=1, **colours)


def _encoded(frames: Iterable[Any], interval: int, quantiser: int) -> Iterator[bytes]:
    """A packet for each frame, which refers to the frame before it or, as a keyframe, to none."""
    encoder = samestep.require("av", "video").CodecContext.create("libx264", "w")
    encoder.pix_fmt, encoder.time_base, encoder.thread_count = "yuv420p", Fraction(1, 25), 1
    encoder.options = {
        "qp": str(quantiser),
        "preset": "veryfast",
        "tune": "psnr,fastdecode",
        "x264-params": f"keyint={interval}:scenecut=0:bframes=0:ref=1:cpu-independent=1",
    }
    for number, frame in enumerate(frames):
        if number == 0:
            encoder.width, encoder.height = frame.width, frame.height
        frame.pts = number
        yield from map(bytes, encoder.encode(frame))
    yield from map(bytes, encoder.encode(None))


def _empty_planes(count: int, size: tuple[int, int]) -> np.ndarray:
    return np.empty((count, size[1] * 3 // 2, size[0]), np.uint8)


def _copy_planes(frame: Any, out: np.ndarray) -> None:
    """One copy, where `to_ndarray` would make two more."""
    height, width = frame.height, frame.width
    parts = out[:height], *out[height:].reshape(2, height // 2, width // 2)
    for plane, part in zip(frame.planes, parts, strict=True):
        part[...] = np.ndarray(part.shape, np.uint8, plane, strides=(plane.line_size, 1))
