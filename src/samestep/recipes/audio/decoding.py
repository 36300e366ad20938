"""Reading sound files with libsndfile or FFmpeg, whatever their suffix."""

import io
import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import samestep
from samestep.recipes.audio.features import SAMPLE_RATE
from samestep.recipes.audio.joins import joined_parts

LONGEST_HOURS = 4
RATES_HZ = range(100, 2_000_001)

_BLOCK_VALUES = 2**18
# Decoders differ in how much of an encoder's padding they trim.
_PADDING_SECONDS = 0.1

Source = Path | bytes
"""A file, or one of the recordings that are joined in it."""

Blocks = Iterator[tuple[np.ndarray, int]]
"""Consecutive pieces of a recording: float32 (frames, channels), each with its sample rate."""


def read_audio(path: Path, rate: int = SAMPLE_RATE) -> np.ndarray:
    """A recording as mono int16 at `rate`. One that exceeds full scale is scaled down to fit."""
    pieces = _decode(path, path, rate)
    pieces = _beyond_the_first_header(path, rate, _length(pieces)) or pieces
    scale = 32768 / max(np.abs(piece).max(initial=1.0) for piece in pieces)
    scaled = ((piece * scale).round().clip(max=32767) for piece in pieces)
    return np.concatenate([piece.astype(np.int16) for piece in scaled])


def needs_joining(path: Path) -> bool:
    """Whether a decoder alone would stop before the end. Quick for a file of one recording."""
    try:
        if not joined_parts(path):
            return False
        plain = _length(_decode(path, path, SAMPLE_RATE))
    except (OSError, ValueError):  # `read_audio` names the cause.
        return False
    try:
        return bool(_beyond_the_first_header(path, SAMPLE_RATE, plain))
    except samestep.InputError:
        return True


class _Undecodable(Exception):
    """The error when one library cannot decode a file, which the other still may."""


def _beyond_the_first_header(path: Path, rate: int, decoded: int) -> list[np.ndarray]:
    """The pieces of all recordings in a joined file, if they are more than `decoded` samples."""
    pieces: list[np.ndarray] = []
    length = 0
    for part in joined_parts(path):
        with path.open("rb") as file:
            file.seek(part.start)
            more = _decode(path, file.read(part.stop - part.start), rate, length / rate)
        pieces += more
        length += _length(more)
    return pieces if length > decoded + _PADDING_SECONDS * rate else []


def _length(pieces: list[np.ndarray]) -> int:
    return sum(map(len, pieces))


def _decode(path: Path, source: Source, rate: int, seconds: float = 0.0) -> list[np.ndarray]:
    """Mono float32 pieces of `source`, which begins `seconds` into the file `path`."""
    causes = []
    for decode in _decoders(source):
        try:
            pieces = list(_to_mono(path, decode(source), rate, seconds))
        except _Undecodable as error:
            causes.append(str(error).rstrip("."))
            continue
        if _length(pieces) or isinstance(source, bytes):  # One of several may be empty.
            return pieces
        causes.append("it holds no samples")
    place = f" after {seconds:,.1f} s" if seconds else ""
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


def _to_mono(path: Path, blocks: Blocks, rate: int, seconds: float) -> Iterator[np.ndarray]:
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
            seconds += len(block) / source_rate
            if seconds > LONGEST_HOURS * 3600:
                raise samestep.InputError(
                    f"{path} is longer than {LONGEST_HOURS} hours. Cut it into parts."
                )
            if not (np.abs(block) < 1e12).all():
                raise samestep.InputError(
                    f"{path} holds samples that are NaN or infinite. Replace it or remove it."
                )
            yield resampler.resample_chunk(block.mean(1))
        yield resampler.resample_chunk(np.zeros(0, np.float32), last=True)
