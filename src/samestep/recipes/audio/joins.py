"""Finding the recordings in a file that is several files joined end to end.

Radio captures are chained Ogg streams, and `cat a.mp3 b.mp3` gives a file that players accept.
A decoder believes the first header, and stops where that says.
"""

import itertools
import mmap
import re
from collections.abc import Iterator
from pathlib import Path

_OGG_START = re.compile(rb"OggS\0\x02\0{8}....\0{4}", re.DOTALL)
_FLAC_START = re.compile(rb"fLaC[\0\x80]\0\0\x22")
_WAVE_START = re.compile(rb"RIFF....WAVE", re.DOTALL)
_ID3_TAG = re.compile(rb"ID3[\x02-\x04]\0.([\0-\x7f]{4})", re.DOTALL)
# The silent frame in which an encoder notes the length of an MP3.
_XING_FRAME = re.compile(rb"\xff[\xe2-\xfb]....\0{7,32}(Xing|Info)\0\0\0", re.DOTALL)
_MPEG_FRAME = re.compile(rb"\0*(\xff[\xe2-\xff])")
_MAX_FRAME_BYTES = 1441
_BYTES_AT_ONCE, _LONGEST_MATCH = 2**23, 64


def joined_parts(path: Path) -> list[slice]:
    """The bytes of each recording, or nothing if the file has just one."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        start = data[:4]
        if start == b"OggS":
            parts = _cut(0, list(_ogg_starts(data)), len(data))
        elif start == b"fLaC":
            parts = _cut(0, [found.start() for found in _matches(_FLAC_START, data)], len(data))
        elif start == b"RIFF":
            later = _matches(_WAVE_START, data, int.from_bytes(data[4:8], "little"))
            parts = _cut(0, [found.start() for found in later], len(data))
        else:
            parts = list(_mpeg_parts(data)) if start.startswith((b"ID3", b"\xff")) else []
    return parts if len(parts) > 1 else []


def _matches(
    pattern: re.Pattern[bytes], data: mmap.mmap, start: int = 0, end: int | None = None
) -> Iterator[re.Match[bytes]]:
    """`finditer`, without keeping the whole file in memory."""
    end = len(data) if end is None else end
    for first in range(start, end, _BYTES_AT_ONCE):
        last = first + _BYTES_AT_ONCE
        found = pattern.finditer(data, first, min(last + _LONGEST_MATCH, end))
        yield from (match for match in found if match.start() < last)
        if hasattr(mmap, "MADV_DONTNEED"):
            data.madvise(mmap.MADV_DONTNEED)


def _cut(first: int, places: list[int], end: int) -> list[slice]:
    return [slice(*pair) for pair in itertools.pairwise(sorted({first, *places, end}))]


def _ogg_starts(data: mmap.mmap) -> Iterator[int]:
    """First pages that follow one another begin streams that play together, such as a film's."""
    for found in _matches(_OGG_START, data, 1):
        if not _OGG_START.match(data, data.rfind(b"OggS", 0, found.start())):
            yield found.start()


def _mpeg_parts(data: mmap.mmap) -> Iterator[slice]:
    """The runs of frames between tags, cut again at each header frame. One alone is no sound."""
    start = 0
    while start < len(data):
        tag = next(_matches(_ID3_TAG, data, start), None)
        end = tag.start() if tag else len(data)
        if frame := _MPEG_FRAME.match(data, start, end):
            headers = [found.start() for found in _matches(_XING_FRAME, data, start, end)]
            parts = _cut(frame.start(1), headers, end)
            yield from (part for part in parts if part.stop - part.start > _MAX_FRAME_BYTES)
        if tag is None:
            return
        start = tag.end() + sum(byte << 7 * place for place, byte in enumerate(tag[1][::-1]))
