"""Read chosen frames of any video that PyAV decodes: upright, in RGB, at any size.

    video = probe(path)
    frames = video.read([0, 8, 16], size=(171, 128))

Frame i is the i-th frame that a full decode gives. The header's count is never used.
"""

import contextlib
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import samestep

MAX_PIXELS = 8192 * 8192
MAX_FRAMES = 2_000_000

# FFmpeg would draw a text file as a film of a terminal.
_TEXT_FORMATS = {"tty", "bin", "xbin", "adf", "idf"}
# In these containers and codecs a packet is one frame, stamped with the time at which it shows.
_STAMPED_FORMATS = {"mov", "matroska"}
_STAMPED_CODECS = {"h264", "hevc", "vp9", "av1", "prores", "mjpeg"}
_USUAL_FPS = 25.0
_STEADY_SECONDS = 0.1
# Colour matrices by their number in ITU-T H.273. FFmpeg's scaler converts only the first set.
_CONVERTED_MATRICES = {0, 1, 2, 4, 5, 6, 7, 9}
_RESERVED_MATRIX = 3
_MATRIX_NAMES = {8: "YCgCo", 10: "constant-luminance BT.2020", 14: "ICtCp"}


@dataclass(frozen=True, eq=False)
class Video:
    """A video file's size, frame count and seek points, from `probe`. It holds no open file."""

    path: Path
    frames: int
    width: int
    """As shown: after rotation, and in square pixels."""
    height: int
    fps: float
    """The mean rate."""
    _stamps: np.ndarray | None
    """Each frame's time stamp, rising. None where stamps cannot identify frames."""
    _keyframes: Sequence[int]
    _seconds_per_stamp: float
    _turn: Sequence[bool]
    """To show a frame: swap its axes, then reverse its rows, then reverse its columns."""

    @property
    def times(self) -> np.ndarray:
        """Each frame's time in seconds, from the first frame."""
        if self._stamps is None:
            return np.arange(self.frames) / self.fps
        return (self._stamps - self._stamps[0]) * self._seconds_per_stamp

    @property
    def is_steady(self) -> bool:
        """Whether the mean rate tells each frame's time, to within 0.1 s or one frame."""
        drift = np.abs(self.times - np.arange(self.frames) / self.fps).max()
        return bool(drift <= max(_STEADY_SECONDS, 1 / self.fps))

    def pack(self) -> tuple[np.ndarray, dict[str, Any]]:
        """All but the path, in about 200 bytes, as `samestep.data.prepare` stores results."""
        steps = b"" if self._stamps is None else np.diff(self._stamps, prepend=0).tobytes()
        meta = {k: v for k, v in vars(self).items() if k not in ("path", "_stamps")}
        return np.frombuffer(zlib.compress(steps), np.uint8), meta

    @classmethod
    def unpack(cls, path: Path, packed: np.ndarray, meta: dict[str, Any]) -> "Video":
        steps = np.frombuffer(zlib.decompress(packed.tobytes()), np.int64)
        return cls(path, _stamps=steps.cumsum() if len(steps) else None, **meta)

    def read(
        self, indices: Sequence[int] | np.ndarray, size: tuple[int, int] | None = None
    ) -> np.ndarray:
        """These frames as uint8 RGB, (len(indices), height, width, 3).

        Indices may repeat and come in any order. `size` is (width, height), as shown.
        """
        asked = np.asarray(indices, dtype=np.int64)
        order = asked.argsort()
        width, height = size or (self.width, self.height)
        pictures = np.empty((len(asked), height, width, 3), np.uint8)
        for place, picture in zip(order, self.pictures(asked[order], (width, height)), strict=True):
            pictures[place] = picture
        return pictures

    def pictures(self, indices: np.ndarray, size: tuple[int, int]) -> Iterator[np.ndarray]:
        """As `read`, one at a time, for indices that never fall."""
        wanted, counts = np.unique(indices, return_counts=True)
        if len(wanted) and not 0 <= wanted[0] <= wanted[-1] < self.frames:
            raise IndexError(f"{self.path} has frames 0 to {self.frames - 1}, not all of {wanted}")
        scaler = samestep.require("av.video.reformatter", "video").VideoReformatter()
        swap, reverse_rows, reverse_columns = self._turn
        width, height = size[::-1] if swap else size
        with _reporting_errors(self.path), contextlib.closing(self._decode(wanted)) as frames:
            for count, frame in zip(counts, frames, strict=False):
                options = {"threads": 1, "src_colorspace": _matrix_of(self.path, frame)}
                picture = scaler.reformat(frame, width, height, "rgb24", **options).to_ndarray()
                picture = picture.swapaxes(0, 1) if swap else picture
                picture = picture[:: -1 if reverse_rows else 1, :: -1 if reverse_columns else 1]
                yield from [picture] * count

    def _decode(self, wanted: np.ndarray) -> Any:
        """Yield the wanted frames in order: by seeking while that works, then by counting."""
        done = 0
        if self._stamps is not None:
            with _opened(self.path, by_header=True) as (container, stream):
                for frame in self._seek(container, stream, self._stamps, wanted):
                    done += 1
                    yield frame
        with _opened(self.path) as (container, stream):
            for index, frame in enumerate(_frames(container, stream)):
                if index == wanted[done]:
                    done += 1
                    yield frame
        raise _damaged(self.path, f"frame {wanted[done]} of {self.frames} does not decode")

    def _seek(
        self, container: Any, stream: Any, stamps: np.ndarray, wanted: np.ndarray
    ) -> Iterator[Any]:
        """Yield wanted frames by their stamps, and stop at the first that does not come."""
        av = samestep.require("av", "video")
        keyframes = np.take(self._keyframes, np.searchsorted(self._keyframes, wanted, "right") - 1)
        needed = set(stamps[wanted].tolist())
        frames, position = _decode_needed(container, stream, needed), 0
        for index, keyframe in zip(wanted, keyframes, strict=True):
            try:
                if keyframe > position:
                    container.seek(int(stamps[keyframe]), stream=stream)
                    frames = _decode_needed(container, stream, needed)
                frame = next((f for f in frames if f.pts is None or f.pts >= stamps[index]), None)
            except av.FFmpegError:
                return  # Counting from the start tells a poor seek from real damage.
            if frame is None or frame.pts != stamps[index]:
                return
            position = index + 1
            yield frame


def probe(path: Path | str) -> Video:
    """Count and locate a video's frames. Raises `InputError` if it is damaged or has no pictures.

    MP4, MOV, MKV and WebM files are usually not decoded for this, so damage inside a frame may
    show only in `Video.read`.
    """
    path = Path(path)
    with _reporting_errors(path):
        if path.stat().st_size == 0:
            raise _damaged(path, "the file is empty")
        with _opened(path) as (container, stream):
            first, entries = _index_from_packets(path, container, stream)
            pixel_aspect = float(stream.sample_aspect_ratio or 1)
            seconds_per_stamp = float(stream.time_base or 0)
            fps = float(stream.guessed_rate or stream.average_rate or _USUAL_FPS)
        if first is None:
            raise _damaged(path, "none of its frames decodes")
        if entries is None:
            with _opened(path) as (container, stream):
                frames = _limited(path, _frames(container, stream))
                entries = [(frame.pts, frame.key_frame) for frame in frames]
        turn = _turn(first)

    stamps = None
    if all(stamp is not None for stamp, _ in entries) and seconds_per_stamp:
        stamps = np.array([stamp for stamp, _ in entries], np.int64)
        if (np.diff(stamps) <= 0).any():
            stamps = None
        elif len(stamps) > 1:
            fps = float((len(stamps) - 1) / ((stamps[-1] - stamps[0]) * seconds_per_stamp))
    keyframes = [i for i, (_, key) in enumerate(entries) if key or i == 0]
    width, height = max(1, round(first.width * pixel_aspect)), first.height
    _check_size(path, width, height)
    if turn[0]:
        width, height = height, width
    return Video(path, len(entries), width, height, fps, stamps, keyframes, seconds_per_stamp, turn)


def _index_from_packets(path: Path, container: Any, stream: Any) -> tuple[Any, list | None]:
    """The first frame, and each frame's (stamp, is a keyframe) if packets alone can tell."""
    trusted = (
        container.format.name.split(",")[0] in _STAMPED_FORMATS
        and stream.codec_context.codec.canonical_name in _STAMPED_CODECS
    )
    first, entries = None, []
    for packet in _limited(path, _packets(container, stream)):
        if first is None:
            first = next(iter(packet.decode()), None)
        elif not trusted:
            break
        if packet.size and not packet.is_discard:
            trusted = trusted and packet.pts is not None and not packet.is_corrupt
            entries.append((packet.pts, packet.is_keyframe))
    if not trusted or first is None or not entries:
        return first, None
    shown = sorted(entries)
    # A stream that reorders frames, with stamps that do not, was stamped in decoding order.
    misstamped = stream.codec_context.has_b_frames and shown == entries
    repeated = len({stamp for stamp, _ in entries}) < len(entries)
    return first, None if misstamped or repeated or shown[0][0] != first.pts else shown


def _packets(container: Any, stream: Any) -> Iterator[Any]:
    """The packets that hold data, then the empty one that drains the decoder."""
    for packet in container.demux(stream):
        if packet.size:
            yield packet
        elif packet.dts is None:
            yield packet
            return  # Going on, PyAV trips over any stream that began in mid-file.


def _frames(container: Any, stream: Any) -> Iterator[Any]:
    return (frame for packet in _packets(container, stream) for frame in packet.decode())


def _decode_needed(container: Any, stream: Any, needed: set[int]) -> Iterator[Any]:
    """Decode from here on, leaving out H.264 frames that are neither needed nor referred to."""
    decoder = stream.codec_context
    can_skip = decoder.name == "h264"
    for packet in _packets(container, stream):
        if can_skip:
            decoder.skip_frame = "DEFAULT" if packet.pts in needed else "NONREF"
        yield from packet.decode()


def _matrix_of(path: Path, frame: Any) -> str | None:
    """The colour matrix to use in the place of the frame's own, if any."""
    if frame.colorspace == _RESERVED_MATRIX:  # which says as little as no tag
        return "ITU601"
    if frame.colorspace in _CONVERTED_MATRICES or frame.format.is_rgb:
        return None
    name = _MATRIX_NAMES.get(frame.colorspace, f"number {frame.colorspace}")
    raise samestep.InputError(
        f"{path} has the colour matrix {name}, which FFmpeg's scaler cannot turn into RGB. "
        "Convert it to BT.709, for example with FFmpeg's zscale filter, or leave it out."
    )


def _turn(frame: Any) -> tuple[bool, bool, bool]:
    """The display matrix as the nearest quarter turn or mirroring."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return False, False, False
    # The stored pixel (x, y) is shown at (a x + c y, b x + d y).
    a, b, _, c, d = np.frombuffer(matrix, np.int32)[:5].tolist()
    return (True, b < 0, c < 0) if abs(b) > abs(a) else (False, d < 0, a < 0)


@contextlib.contextmanager
def _opened(path: Path, by_header: bool = False) -> Iterator[tuple[Any, Any]]:
    """The container and its main video stream."""
    with (by_header and _described_by_header(path)) or _container(path) as container:
        cover = samestep.require("av", "video").stream.Disposition.attached_pic
        streams = [s for s in container.streams.video if not s.disposition & cover]
        if not streams or container.format.name in _TEXT_FORMATS:
            holds = "only sound" if container.streams.audio else "no video stream"
            raise samestep.InputError(f"{path} has no pictures: it holds {holds}. Leave it out.")
        best = container.streams.best("video")
        stream = next((s for s in streams if best and s.index == best.index), streams[0])
        decoder = stream.codec_context
        if decoder is None:
            raise _damaged(path, "PyAV has no decoder for its codec")
        _check_size(path, decoder.width, decoder.height)
        # Videos are read side by side, by workers; threads inside each would only contend.
        decoder.thread_count = 1
        decoder.options = {"max_pixels": str(MAX_PIXELS)}
        yield container, stream


def _container(path: Path, **options: str) -> Any:
    # A name is only ever a local file: no URL, no numbered pattern, no playlist of addresses.
    options |= {"protocol_whitelist": "file", "pattern_type": "none", "max_pixels": str(MAX_PIXELS)}
    av = samestep.require("av", "video")
    return av.open(f"file:{path.absolute()}", options=options, metadata_errors="ignore")


def _described_by_header(path: Path) -> Any:
    """An MP4 with one H.264 stream, without the frame that FFmpeg decodes to learn the format."""
    try:
        container = _container(path, skip_frame="all", probesize="32")
    except samestep.require("av", "video").FFmpegError:
        return None
    codecs = [getattr(stream.codec_context, "name", None) for stream in container.streams.video]
    if container.format.name.startswith("mov,") and codecs == ["h264"]:
        return container
    container.close()
    return None


@contextlib.contextmanager
def _reporting_errors(path: Path) -> Iterator[None]:
    av = samestep.require("av", "video")
    try:
        yield
    except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
        raise samestep.InputError(f"{path} cannot be opened: {error.strerror}.") from error
    except av.FFmpegError as error:
        raise _damaged(path, str(error.strerror).lower()) from error


def _limited(path: Path, items: Iterable[Any]) -> Iterator[Any]:
    for count, item in enumerate(items):
        if count > MAX_FRAMES:
            raise samestep.InputError(f"{path} has over {MAX_FRAMES:,} frames. Cut it into parts.")
        yield item


def _damaged(path: Path, cause: str) -> Exception:
    return samestep.InputError(
        f"{path} is damaged or is not a video: {cause}. Fetch or convert it again, or leave it out."
    )


def _check_size(path: Path, width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise samestep.InputError(
            f"{path} is {width}×{height}, over the limit of {MAX_PIXELS:,} pixels. Scale it down."
        )
