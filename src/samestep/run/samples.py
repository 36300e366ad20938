"""Reads the pictures, sounds and texts that a task's `write_samples` left. Needs no decoder."""

import io
import os
import re
import struct
import wave
import zlib
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from samestep.escaping import printable

MAX_BYTES = 20 * 2**20
MAX_PIXELS = 2**26
MAX_CHARACTERS = 10_000

_FLOAT, _EXTENSIBLE = 3, 0xFFFE  # Format codes of WAV.


@dataclass
class Picture:
    png: bytes
    width: int
    height: int


@dataclass
class Sound:
    wav: bytes


Sample = Picture | Sound | str


def sample_files(folder: Path) -> dict[str, Path]:
    """The files in and below `folder`, but for hidden ones, by name.

    A name is the path from `folder`. It keeps its suffix only where two would be the same.
    """
    paths = []
    for parent, folders, files in os.walk(folder):
        folders[:] = (name for name in folders if not name.startswith("."))
        paths += [Path(parent, name) for name in files if not name.startswith(".")]
    paths.sort(key=lambda path: (path.parent, re.sub(r"\d+", lambda n: n[0].zfill(20), path.name)))
    whole = [printable(path.relative_to(folder).as_posix()) for path in paths]
    stems = [os.path.splitext(name)[0] for name in whole]
    uses = Counter(stems + whole)
    return {
        stem if uses[stem] == 1 else name: path
        for stem, name, path in zip(stems, whole, paths, strict=True)
    }


def is_shown(path: Path) -> bool:
    return path.suffix.lower() in (".png", ".wav", ".txt")


def read_sample(path: Path, max_bytes: int = MAX_BYTES) -> Sample:
    """Raises a ValueError whose text, such as "damaged", says why the file cannot be shown."""
    if not is_shown(path):
        raise ValueError("not PNG, WAV or TXT")
    try:
        if not path.is_file():  # Opening a pipe would wait for ever.
            raise ValueError("not a file")
        if path.suffix.lower() == ".txt":
            return _text(path)
        if path.stat().st_size > max_bytes:
            raise ValueError("too large")
        return (_picture if path.suffix.lower() == ".png" else _sound)(path.read_bytes())
    except OSError as error:
        raise ValueError(error.strerror) from error
    except (struct.error, KeyError, wave.Error) as error:
        raise ValueError("damaged") from error


def _text(path: Path) -> str:
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        return printable(file.read(MAX_CHARACTERS)) + ("…" if file.read(1) else "")


def _picture(data: bytes) -> Picture:
    start, width, height = struct.unpack_from(">16sII", data)
    if start != b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" or not width * height:
        raise ValueError("damaged")
    if width * height > MAX_PIXELS:
        raise ValueError("too large")
    at, kind = 8, b""
    while kind != b"IEND":
        size, kind = struct.unpack_from(">I4s", data, at)
        end = at + 8 + size
        if struct.unpack_from(">I", data, end)[0] != zlib.crc32(data[at + 4 : end]):
            raise ValueError("damaged")
        at = end + 4
    return Picture(data, width, height)


def _sound(data: bytes) -> Sound:
    """The standard library's reader refuses floats."""
    if struct.unpack_from("4s4x4s", data) != (b"RIFF", b"WAVE"):
        raise ValueError("damaged")
    at, chunks = 12, {}
    while b"data" not in chunks:
        kind, size = struct.unpack_from("<4sI", data, at)
        chunks[kind] = data[at + 8 : at + 8 + size]
        at += 8 + size + size % 2
    code, channels, rate, bits = struct.unpack_from("<HHI6xH", chunks[b"fmt "])
    if code == _EXTENSIBLE:
        (code,) = struct.unpack_from("<H", chunks[b"fmt "], 24)
    if not (frames := chunks[b"data"]):
        raise ValueError("empty")
    if (code, bits) != (_FLOAT, 64):
        return Sound(data)
    # SciPy writes NumPy's doubles as they are, and Chromium does not play those.
    values = np.nan_to_num(np.frombuffer(frames, "<f8", len(frames) // 8)).clip(-1, 1)
    with wave.open(converted := io.BytesIO(), "wb") as file:
        file.setparams((channels, 2, rate, 0, "NONE", ""))
        file.writeframes((values * 32767).round().astype(np.int16).tobytes())
    return Sound(converted.getvalue())
