"""Reading sound files with libsndfile or FFmpeg, whatever their suffix."""

import io
import itertools
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import samestep
from samestep.recipes.audio.features import SAMPLE_RATE
from samestep.recipes.audio.joins import joined_parts

LONGEST_HOURS = 4
"""Of a recording that is read whole. Above 16 kHz, it is as many samples."""
RATES_HZ = range(100, 2_000_001)

_BLOCK_VALUES = 2**18
# Decoders differ in how much of an encoder's padding they trim.
_PADDING_SECONDS = 0.1

Source = Path | bytes
"""A file, or one of the recordings that are joined in it."""

Blocks = Iterator[tuple[np.ndarray, int]]
"""Consecutive pieces of a recording: float32 (frames, channels), each with its sample rate."""


class _Decoded(NamedTuple):
    """A recording, or one of those that are joined in a file."""

    length: int
    peak: float
    decoder: int
    """Its place among the `_decoders`."""
    pieces: list[np.ndarray]
    """Mono float32, if they were kept."""
    span: tuple[int, int] | None = None
    """Its bytes in a joined file."""


def read_audio(path: Path, rate: int = SAMPLE_RATE) -> np.ndarray:
    """A recording as mono int16 at `rate`. One that exceeds full scale is scaled down to fit."""
    parts = _decode_all(path, rate, keep=True)
    peak = max(part.peak for part in parts)
    return np.concatenate([_to_int16(piece, peak) for part in parts for piece in part.pieces])


def survey(path: Path, rate: int) -> list[dict[str, Any]]:
    """What a `Stream` needs, as JSON values. The file may have any length."""
    return [part._asdict() for part in _decode_all(path, rate, keep=False)]


class Stream:
    """The samples of `read_audio`, a few at a time. Going back decodes from the start again."""

    _kept: np.ndarray
    _start: int
    """Of what is kept."""

    def __init__(self, path: Path, rate: int, parts: list[dict[str, Any]]) -> None:
        self._path, self._rate, self._parts = path, rate, [_Decoded(**part) for part in parts]
        self._rewind()

    def read(self, start: int, stop: int) -> np.ndarray:
        if start < self._start:
            self._rewind()
        kept, end = [self._kept], self._start + len(self._kept)
        while end < stop and (piece := next(self._pieces, None)) is not None:
            if end <= start:
                kept, self._start = [], end
            kept.append(piece)
            end += len(piece)
        dropped = min(start, end) - self._start
        self._kept, self._start = np.concatenate(kept)[dropped:], self._start + dropped
        return self._kept[: stop - start]

    def _rewind(self) -> None:
        self._pieces, self._kept, self._start = self._decode(), np.zeros(0, np.int16), 0

    def _decode(self) -> Iterator[np.ndarray]:
        path, peak = self._path, max(part.peak for part in self._parts)
        for part in self._parts:
            source = _bytes_of(path, part.span) if part.span else path
            try:
                for piece in _to_mono(path, _decoders(source)[part.decoder](source), self._rate):
                    yield _to_int16(piece, peak)
            except _Undecodable as error:
                raise samestep.InputError(f"{path} has changed while it was read.") from error


def read_beginning(path: Path, samples: int) -> tuple[np.ndarray, int]:
    """About that many samples at most, as mono floats at the file's own rate, and that rate."""
    for decode in _decoders(path):
        blocks, length = [], 0
        with suppress(_Undecodable):
            for block, rate in decode(path):  # noqa: B007
                blocks.append(block.mean(1))
                if (length := length + len(block)) >= samples:
                    break
        if length:
            return np.concatenate(blocks)[:samples], rate
    raise samestep.InputError(f"{path} cannot be decoded as audio.")


def needs_joining(path: Path) -> bool:
    """Whether a decoder alone would stop before the end. Quick for a file of one recording."""
    try:
        if not joined_parts(path):
            return False
        plain = _decode(path, path, SAMPLE_RATE, keep=False)
    except (OSError, ValueError):  # `read_audio` names the cause.
        return False
    try:
        return bool(_beyond_the_first_header(path, SAMPLE_RATE, plain.length, keep=False))
    except samestep.InputError:
        return True


class _Undecodable(Exception):
    """The error when one library cannot decode a file, which the other still may."""


def _to_int16(piece: np.ndarray, peak: float) -> np.ndarray:
    return (piece * (32768 / np.float32(peak))).round().clip(max=32767).astype(np.int16)


def _decode_all(path: Path, rate: int, keep: bool) -> list[_Decoded]:
    plain = _decode(path, path, rate, keep)
    return _beyond_the_first_header(path, rate, plain.length, keep) or [plain]


def _beyond_the_first_header(path: Path, rate: int, decoded: int, keep: bool) -> list[_Decoded]:
    """All recordings in a joined file, if they are more than `decoded` samples."""
    parts, length = [], 0
    for part in joined_parts(path):
        span = part.start, part.stop
        parts.append(_decode(path, _bytes_of(path, span), rate, keep, length)._replace(span=span))
        length += parts[-1].length
    return parts if length > decoded + _PADDING_SECONDS * rate else []


def _bytes_of(path: Path, span: tuple[int, int]) -> bytes:
    with path.open("rb") as file:
        file.seek(span[0])
        return file.read(span[1] - span[0])


def _decode(path: Path, source: Source, rate: int, keep: bool, before: int = 0) -> _Decoded:
    """`source`, which begins that many samples into the file `path`."""
    causes, hours = [], LONGEST_HOURS * min(1, SAMPLE_RATE / rate)
    for number, decode in enumerate(_decoders(source)):
        pieces, length, peak = [], 0, 1.0
        try:
            for piece in _to_mono(path, decode(source), rate):
                length, peak = length + len(piece), float(np.abs(piece).max(initial=peak))
                pieces += [piece] * keep
                if keep and before + length > hours * 3600 * rate:
                    raise samestep.InputError(
                        f"{path} is longer than {hours:.2g} hours. Cut it into parts. Only predict "
                        "with timeline=true takes any length."
                    )
        except _Undecodable as error:
            causes.append(str(error).rstrip("."))
            continue
        if length or isinstance(source, bytes):  # One of several may be empty.
            return _Decoded(length, peak, number, pieces)
        causes.append("it holds no samples")
    place = f" after {before / rate:,.1f} s" if before else ""
    raise samestep.InputError(
        f"{path} cannot be decoded as audio{place} ({'; '.join(dict.fromkeys(causes))}). "
        "Replace it or remove it."
    )


def _decoders(source: Source) -> tuple:
    # libsndfile is quicker to open a file, but guesses the length of an MP3 and stops there.
    start = source[:3] if isinstance(source, bytes) else _first_bytes(source)
    is_mpeg = start == b"ID3" or start[0] == 0xFF
    return (decode_ffmpeg, decode_libsndfile) if is_mpeg else (decode_libsndfile, decode_ffmpeg)


def _first_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            start = file.read(3)
    except OSError as error:
        raise samestep.InputError(f"{path} cannot be opened: {error.strerror}.") from None
    if not start:
        raise samestep.InputError(f"{path} is empty. Replace it or remove it.")
    return start


def decode_libsndfile(source: Source) -> Blocks:
    soundfile = samestep.require("soundfile", "audio")
    name_of = os.fspath if os.name == "nt" else os.fsencode
    opened = io.BytesIO(source) if isinstance(source, bytes) else name_of(source)
    try:
        with soundfile.SoundFile(opened) as file:
            frames = _BLOCK_VALUES // file.channels
            while len(block := file.read(frames, dtype="float32", always_2d=True)):
                yield block, file.samplerate
    # It raises TypeError for the suffix .raw, whatever the file holds.
    except (soundfile.SoundFileError, TypeError) as error:
        raise _Undecodable(f"libsndfile: {getattr(error, 'error_string', error)}") from error


def decode_ffmpeg(source: Source) -> Blocks:
    av = samestep.require("av", "audio")
    opened = io.BytesIO(source) if isinstance(source, bytes) else str(source.absolute())
    try:
        # A playlist may name web addresses, which reading a folder must never visit.
        options = {"protocol_whitelist": "file"}
        with av.open(opened, options=options, metadata_errors="ignore") as file:
            if not file.streams.audio:
                raise _Undecodable("FFmpeg: it has no sound track")
            for frame in file.decode(file.streams.audio[0]):
                yield _to_floats(frame), frame.sample_rate
    except (av.FFmpegError, ValueError) as error:
        raise _Undecodable(f"FFmpeg: {getattr(error, 'strerror', error)}") from error


def _to_floats(frame: Any) -> np.ndarray:
    samples = frame.to_ndarray()
    samples = samples.T if frame.format.is_planar else samples.reshape(frame.samples, -1)
    if samples.dtype.kind == "f":
        return samples.astype(np.float32)
    full_scale = 2.0 ** (8 * samples.itemsize - 1)
    return samples.astype(np.float32) / full_scale - (samples.dtype.kind == "u")


def _to_mono(path: Path, blocks: Blocks, rate: int) -> Iterator[np.ndarray]:
    """Average the channels and resample, a block at a time. The source's rate may change."""
    soxr = samestep.require("soxr", "audio")
    for source_rate, run in itertools.groupby(blocks, key=lambda block: block[1]):
        if source_rate not in RATES_HZ:
            raise samestep.InputError(
                f"{path} claims a sample rate of {source_rate:,} Hz, outside "
                f"{RATES_HZ[0]} to {RATES_HZ[-1]:,} Hz. Its header is probably damaged."
            )
        resampler = soxr.ResampleStream(source_rate, rate, 1)
        for block, _ in run:
            if not (np.abs(block) < 1e12).all():
                raise samestep.InputError(
                    f"{path} holds samples that are NaN or infinite. Replace it or remove it."
                )
            yield resampler.resample_chunk(block.mean(1))
        yield resampler.resample_chunk(np.zeros(0, np.float32), last=True)
