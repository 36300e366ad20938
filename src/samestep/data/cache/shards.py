"""The files of a prepared folder. Each builder appends to a shard of its own:

    <shard>.data     for each file, a JSON header (dtype, shape, metadata) and the array's bytes
    <shard>.index    for each file, an `_ENTRY`: its key, its place in the data, and a checksum

An entry is written only after its data is on disk, so a kill loses the last seconds of work and
nothing else. A shard is known by the path of its data.
"""

import json
import mmap
import os
import time
import uuid
from collections import deque
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

FORMAT = 1
KEY_BYTES = 16
SECONDS_BETWEEN_COMMITS = 2
MAPS_KEPT = 64

_ALIGNMENT = 64
_ENTRY = np.dtype(
    [("key", "<u8", 2), ("start", "<u8"), ("middle", "<u8"), ("end", "<u8"), ("check", "<u8")]
)

PreparedValue = NDArray[Any] | tuple[NDArray[Any], Mapping[str, Any]]
# Where in a shard the header starts, the array starts and the array ends.
Span = tuple[int, ...]

# A map holds a file open for as long as an array from it lives, or it is among the latest.
_maps: WeakValueDictionary[Path, mmap.mmap] = WeakValueDictionary()
_latest_maps: deque[mmap.mmap] = deque(maxlen=MAPS_KEPT)


def new_shard(folder: Path) -> Path:
    return folder / f"{uuid.uuid4().hex}.data"


def read_bytes(shard: Path, start: int, end: int) -> memoryview:
    """Mapped, unless the caller's arrays hold too many files open already: then a copy."""
    data = _maps.get(shard)
    if data is None or len(data) < end:  # Its builder may have added to it since.
        with shard.open("rb") as file:
            if len(_maps) >= 2 * MAPS_KEPT:
                file.seek(start)
                return memoryview(file.read(end - start))
            data = _maps[shard] = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        _latest_maps.append(data)
    return memoryview(data)[start:end]


def close_idle_maps() -> None:
    _latest_maps.clear()


class Index:
    """Where some keys have their results, as far as has been read."""

    def __init__(self, folder: Path, keys: Iterable[bytes]) -> None:
        self.folders = [folder]
        self.missing = set(keys)
        self.found: dict[Path, dict[bytes, Span]] = {}
        self._bytes_read: dict[Path, int] = {}

    def refresh(self) -> None:
        """Forget the shards that were removed, and read what was added."""
        indexes = (path for folder in self.folders for path in folder.glob("*.index"))
        # Of duplicates, every job takes the same one, so that the others fall out of use.
        shards = sorted((path.with_suffix(".data") for path in indexes), key=str, reverse=True)
        for shard in self.found.keys() - shards:
            self.missing.update(self.found.pop(shard))
            self._bytes_read.clear()
        for shard in shards:
            if self.missing:
                with suppress(OSError):
                    self._read(shard)

    def add(self, shard: Path, spans: dict[bytes, Span]) -> None:
        if spans:
            self.found.setdefault(shard, {}).update(spans)
            self.missing.difference_update(spans)

    def _read(self, shard: Path) -> None:
        """Torn or damaged entries are passed over."""
        with shard.with_suffix(".index").open("rb") as file:
            offset = file.seek(self._bytes_read.get(shard, 0))
            raw = file.read()
        if not (count := len(raw) // _ENTRY.itemsize):
            return
        with shard.open("rb") as file:  # On NFS, a `stat` may give an earlier size.
            size = file.seek(0, os.SEEK_END)
        entries = np.frombuffer(raw, _ENTRY, count)
        is_sound = (entries["check"] == _checksums(entries)) & (entries["end"] <= size)
        if is_sound.all():  # Otherwise they may still be on their way.
            self._bytes_read[shard] = offset + entries.nbytes
        entries = entries[is_sound]
        keys, spans = split_keys(entries["key"].tobytes()), entries[["start", "middle", "end"]]
        pairs = zip(keys, spans.tolist(), strict=True)
        self.add(shard, {key: span for key, span in pairs if key in self.missing})


def split_keys(joined: bytes) -> list[bytes]:
    return [joined[at : at + KEY_BYTES] for at in range(0, len(joined), KEY_BYTES)]


def _checksums(entries: NDArray[np.void]) -> NDArray[np.uint64]:
    words = entries.view("<u8").reshape(len(entries), 6)[:, :5]
    return (words * np.array([3, 5, 7, 11, 13], np.uint64)).sum(axis=1) + np.uint64(1)


class ShardWriter:
    """A new shard. Its files are kept only if they hold a result."""

    def __init__(self, shard: Path) -> None:
        self._data_path, self._index_path = shard, shard.with_suffix(".index")
        self._pending: list[tuple[Any, ...]] = []
        self._committed = time.monotonic()
        shard.parent.mkdir(parents=True, exist_ok=True)
        self._data = open(shard, "xb")  # noqa: SIM115

    def close(self) -> None:
        with self._data:
            self._commit()
        if not self._index_path.exists():
            self._data_path.unlink(missing_ok=True)

    def append(self, key: bytes, result: PreparedValue) -> Span:
        array, meta = result if isinstance(result, tuple) else (result, {})
        array = np.asarray(array, order="C")
        if array.dtype.kind not in "biufc":
            raise TypeError(
                f"prepare's function must return an array of numbers, not {array.dtype}"
            )
        header = {"dtype": array.dtype.str, "shape": array.shape, "meta": dict(meta)}
        text = json.dumps(header, default=lambda value: value.tolist()).encode()
        start = self._data.tell()
        self._data.write(text + b" " * (-(start + len(text)) % _ALIGNMENT))
        middle = self._data.tell()
        self._data.write(array.reshape(-1).view(np.uint8).data)
        span = start, middle, self._data.tell()
        self._pending.append((np.frombuffer(key, "<u8"), *span, 0))
        if time.monotonic() - self._committed >= SECONDS_BETWEEN_COMMITS:
            self._commit()
        return span

    def _commit(self) -> None:
        if self._pending:
            self._data.flush()
            os.fsync(self._data.fileno())
            entries = np.array(self._pending, _ENTRY)
            entries["check"] = _checksums(entries)
            with open(self._index_path, "ab") as index:
                index.write(entries.tobytes())
            self._pending = []
        self._committed = time.monotonic()
