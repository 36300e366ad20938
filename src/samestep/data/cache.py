"""The prepared cache: slow work on a file is done once, and its result is memory-mapped.

A cache is a folder of shards. Each builder appends to a shard of its own, so none needs a lock:

    <shard>.data     for each file, a JSON header (dtype, shape, metadata) and the array's bytes
    <shard>.index    for each file, an `_ENTRY`: its key, its place in the data, and a checksum

An entry is written only after its data is on disk, so a kill loses the last seconds of work and
nothing else. A key digests the file's path, size and times, so a changed file has no entry.
"""

import json
import logging
import math
import mmap
import os
import re
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from samestep.data.files import cache_folder
from samestep.data.messages import progress, some
from samestep.data.strings import Indices, Strings, StrPath, encode, fingerprint, positions
from samestep.errors import InputError, RunError
from samestep.processes import usable_cores

log = logging.getLogger(__name__)

FORMAT = 1
SECONDS_BETWEEN_COMMITS = 2
MAX_DEFAULT_WORKERS = 16

_ALIGNMENT = 64
_ENTRY = np.dtype(
    [("key", "<u8", 2), ("start", "<u8"), ("middle", "<u8"), ("end", "<u8"), ("check", "<u8")]
)

PreparedValue = NDArray[Any] | tuple[NDArray[Any], Mapping[str, Any]]
# The shard's number, and where in it the header starts, the array starts and the array ends.
Place = tuple[int, ...]


class Prepared:
    """The arrays that `prepare` made, one for each file. Cheap to pickle and to fork."""

    def __init__(self, shards: list[Path], places: NDArray[np.int64], causes: Strings) -> None:
        self._shards, self._places, self._causes = shards, places, causes
        self._maps: dict[int, mmap.mmap] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Prepared, (self._shards, self._places, self._causes)

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, index: int) -> NDArray[Any]:
        """A read-only array, of which only the parts that are used are read from disk."""
        header, data, start = self._open(index)
        count = math.prod(header["shape"])
        return np.frombuffer(data, header["dtype"], count, start).reshape(header["shape"])

    def meta(self, index: int) -> dict[str, Any]:
        """The dict that the function returned beside the array."""
        return self._open(index)[0]["meta"]

    @property
    def readable(self) -> NDArray[np.int64]:
        """The indices of the files that were prepared."""
        return np.flatnonzero(self._places[:, 0] >= 0)

    @property
    def failures(self) -> dict[int, str]:
        """For each other index, a message with the file's name and the cause."""
        return {i: self._causes[i] for i in np.flatnonzero(self._places[:, 0] < 0).tolist()}

    def take(self, indices: Indices) -> "Prepared":
        """The arrays at `indices`, in that order."""
        return Prepared(self._shards, self._places[positions(indices)], self._causes.take(indices))

    def _open(self, index: int) -> tuple[dict[str, Any], mmap.mmap, int]:
        shard, start, middle, _ = self._places[index].tolist()
        if shard < 0:
            raise InputError(self._causes[index])
        try:
            if shard not in self._maps:
                with open(self._shards[shard], "rb") as file:
                    self._maps[shard] = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            return json.loads(self._maps[shard][start:middle]), self._maps[shard], middle
        except (OSError, ValueError) as error:
            raise RunError(
                f"The cache in {self._shards[shard].parent} was removed or damaged ({error}). "
                "Delete that folder and start again."
            ) from error


def prepare(
    files: Sequence[StrPath],
    function: Callable[[Path], PreparedValue],
    *,
    name: str,
    settings: Mapping[str, Any] | None = None,
    workers: int | None = None,
    companions: Callable[[Path], Iterable[Path]] | None = None,
) -> Prepared:
    """Call `function` on each file that has no result yet, and give access to all the results.

    `function(path)` returns an array, or an array and a small dict of JSON values. It runs in
    `workers` threads, so it must not use global random generators. Results are kept by `name`
    and `settings`, which must hold all that changes them. `companions(path)` lists other files
    that the function reads, so that a change to those is noticed too.

    A file on which `function` raises is named in a warning, and tried again at the next call.
    If that is every file, an `InputError` is raised.
    """
    version = fingerprint(FORMAT, name, dict(settings or {}))[:16]
    folder = cache_folder() / "prepared" / f"{re.sub(r'[^A-Za-z0-9.]', '-', name)}-{version}"
    keys = [_key(Path(path), companions) for path in files]
    shards, places = _read_indexes(folder, set(keys))
    missing = {key: index for index, key in enumerate(keys) if key not in places}
    causes: dict[bytes, str] = {}
    if missing:
        paths = (Path(files[i]) for i in missing.values())
        results = progress(_in_threads(function, paths, workers), f"Preparing {name}", len(missing))
        try:
            with closing(_Shard(folder / uuid.uuid4().hex)) as shard:
                for result, key in zip(results, missing, strict=True):
                    if isinstance(result, str):
                        causes[key] = result
                    else:
                        places[key] = (len(shards), *shard.append(key, result))
        except OSError as error:
            raise RunError(
                f"The cache in {folder} cannot be written: {error.strerror}. Make room there, "
                "or set SAMESTEP_CACHE to another folder."
            ) from error
        shards.append(shard.data_path)

    if causes:
        listed = some(causes.values(), 20, "\n  ")
        if not places:
            raise InputError(listed if len(causes) == 1 else f"No file could be read:\n  {listed}")
        log.warning("%d of %d files cannot be read:\n  %s", len(causes), len(keys), listed)
    found = np.array([places.get(key, (-1, 0, 0, 0)) for key in keys], np.int64).reshape(-1, 4)
    return Prepared(shards, found, Strings(causes.get(key, "") for key in keys))


def _key(path: Path, companions: Callable[[Path], Iterable[Path]] | None) -> bytes:
    stamps: list[object] = [os.path.abspath(path)]
    for one in (path, *(companions(path) if companions else ())):
        with suppress(OSError):
            status = os.stat(one)
            # Copying with `cp -p` or unpacking keeps the time of modification, but not of change.
            stamps += status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return xxhash.xxh3_128_digest(encode(repr(stamps)))


def _checksums(entries: NDArray[np.void]) -> NDArray[np.uint64]:
    words = entries.view("<u8").reshape(len(entries), 6)[:, :5]
    return (words * np.array([3, 5, 7, 11, 13], np.uint64)).sum(axis=1) + np.uint64(1)


def _read_indexes(folder: Path, wanted: set[bytes]) -> tuple[list[Path], dict[bytes, Place]]:
    """The shards, and the places of the wanted keys. Torn or damaged entries are passed over."""
    shards: list[Path] = []
    places: dict[bytes, Place] = {}
    for index in sorted(folder.glob("*.index")):
        try:
            raw, size = index.read_bytes(), index.with_suffix(".data").stat().st_size
        except OSError:
            continue
        entries = np.frombuffer(raw, _ENTRY, len(raw) // _ENTRY.itemsize)
        entries = entries[(entries["check"] == _checksums(entries)) & (entries["end"] <= size)]
        keys = entries["key"].tobytes()
        for at, place in enumerate(entries[["start", "middle", "end"]].tolist()):
            if (key := keys[16 * at : 16 * at + 16]) in wanted:
                places[key] = (len(shards), *place)
        shards.append(index.with_suffix(".data"))
    return shards, places


class _Shard:
    """One builder's files. They are kept only if they hold a result."""

    def __init__(self, stem: Path) -> None:
        self.data_path, self._index_path = stem.with_suffix(".data"), stem.with_suffix(".index")
        self._pending: list[tuple[Any, ...]] = []
        self._committed = time.monotonic()
        self.data_path.parent.mkdir(parents=True, exist_ok=True)
        self._data = open(self.data_path, "xb")  # noqa: SIM115

    def close(self) -> None:
        with self._data:
            self._commit()
        if not self._index_path.exists():
            self.data_path.unlink(missing_ok=True)

    def append(self, key: bytes, result: PreparedValue) -> tuple[int, int, int]:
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
        place = start, middle, self._data.tell()
        self._pending.append((np.frombuffer(key, "<u8"), *place, 0))
        if time.monotonic() - self._committed >= SECONDS_BETWEEN_COMMITS:
            self._commit()
        return place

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


def _in_threads(
    function: Callable[[Path], PreparedValue], paths: Iterable[Path], workers: int | None
) -> Iterator[PreparedValue | str]:
    """Each path's result in order, or why there is none. Few results are in memory at once.

    Decoders release the interpreter's lock, and threads cannot outlive a killed process.
    """
    if workers is None:
        workers = min(usable_cores(), MAX_DEFAULT_WORKERS)
    if workers <= 1:
        yield from (_attempt(function, path) for path in paths)
        return
    running: deque[Future[PreparedValue | str]] = deque()
    with ThreadPoolExecutor(workers) as pool:
        for path in paths:
            running.append(pool.submit(_attempt, function, path))
            if len(running) >= 2 * workers:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()


def _attempt(function: Callable[[Path], PreparedValue], path: Path) -> PreparedValue | str:
    try:
        return function(path)
    except (MemoryError, ImportError):
        raise
    except Exception as error:  # Decoders raise errors of every kind on damaged files.
        if isinstance(error, InputError) and isinstance(error.__cause__, ImportError):
            raise  # A missing extra is no fault of this file.
        cause = str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
        return cause if path.name in cause else f"{path}: {cause}"
