"""`prepare`. A key digests a file's path, size and times, so a changed file has no result."""

import json
import logging
import os
import re
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs
import xxhash
from numpy.typing import NDArray

from samestep.data.cache.shards import FORMAT, Index, PreparedValue, ShardWriter, Span, read_bytes
from samestep.data.cache.sharing import Use, complete, heed_stop, use
from samestep.data.files import cache_folder
from samestep.data.messages import progress, some
from samestep.data.strings import Indices, Strings, StrPath, encode, fingerprint, positions
from samestep.errors import InputError, RunError
from samestep.processes import usable_cores

log = logging.getLogger(__name__)

MAX_DEFAULT_WORKERS = 16


class Prepared:
    """The arrays that `prepare` made, one for each file. Cheap to pickle and to fork."""

    def __init__(
        self,
        shards: list[Path],
        places: NDArray[np.int64],
        causes: Strings,
        uses: list[Use] | None = None,
    ) -> None:
        # A place is the shard's number, or -1, and a `Span`.
        self._shards, self._places, self._causes = shards, places, causes
        self._uses = uses or use(shards)

    def __reduce__(self) -> tuple[Any, ...]:
        return Prepared, (self._shards, self._places, self._causes)

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, index: int) -> NDArray[Any]:
        """A read-only array, of which only the parts that are used are read from disk."""
        shard, start, middle, end = self._place(index)
        try:
            stored = read_bytes(shard, start, end)
            dtype, shape = _layout(bytes(stored[: middle - start]))
            data = _BytesInUse(end - middle, np.uint8, stored, middle - start)
            data.uses = self._uses
            return np.ndarray(shape, dtype, data)
        except (OSError, ValueError, TypeError) as error:
            raise _unreadable(shard, error) from error

    def meta(self, index: int) -> dict[str, Any]:
        """The dict that the function returned beside the array."""
        shard, start, middle, _ = self._place(index)
        try:
            return json.loads(bytes(read_bytes(shard, start, middle)))["meta"]
        except (OSError, ValueError) as error:
            raise _unreadable(shard, error) from error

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
        places, causes = self._places[positions(indices)], self._causes.take(indices)
        return Prepared(self._shards, places, causes, self._uses)

    def _place(self, index: int) -> tuple[Path, int, int, int]:
        shard, start, middle, end = self._places[index].tolist()
        if shard < 0:
            raise InputError(self._causes[index])
        return self._shards[shard], start, middle, end


class _BytesInUse(np.ndarray):
    """An array's base. The array may outlive its `Prepared`, and on NFS a map needs its file."""

    uses: list[Use]


@lru_cache(1024)
def _layout(header: bytes) -> tuple[np.dtype[Any], tuple[int, ...]]:
    found = json.loads(header.decode())
    return np.dtype(found["dtype"]), tuple(found["shape"])


def _unreadable(shard: Path, error: Exception) -> RunError:
    cache = f"The cache in {shard.parent}"
    if isinstance(error, FileNotFoundError):
        return RunError(
            f"{cache} was removed while it was in use. Give the same command again, which "
            "prepares the files anew."
        )
    if isinstance(error, OSError):
        return RunError(f"{cache} cannot be read: {error.strerror}.")
    return RunError(f"{cache} is damaged ({error}). Delete that folder and start again.")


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

    Files that another job is preparing are waited for. `samestep cache --prune` leaves the results
    alone for as long as the `Prepared`, or an array from it, is kept.

    A file on which `function` raises is named in a warning, and tried again at the next call.
    If that is every file, an `InputError` is raised.
    """
    prepared = prepare_quietly(files, function, name, settings, workers, companions)
    if causes := prepared.failures.values():
        listed = some(causes, 20, "\n  ")
        if not len(prepared.readable):
            raise InputError(listed if len(causes) == 1 else f"No file could be read:\n  {listed}")
        log.warning("%d of %d files cannot be read:\n  %s", len(causes), len(prepared), listed)
    return prepared


def prepare_quietly(
    files: Sequence[StrPath],
    function: Callable[[Path], PreparedValue],
    name: str,
    settings: Mapping[str, Any] | None = None,
    workers: int | None = None,
    companions: Callable[[Path], Iterable[Path]] | None = None,
) -> Prepared:
    """`prepare`, for a caller that reports the `failures` itself."""
    version = fingerprint(FORMAT, name, dict(settings or {}))[:16]
    keys = [_key(Path(path), companions) for path in files]
    index = _look_up(keys, Path("prepared", f"{re.sub(r'[^A-Za-z0-9.]', '-', name)}-{version}"))
    causes: dict[bytes, str] = {}

    def fill(shard: Path, claimed: set[bytes]) -> None:
        numbers = {key: number for number, key in enumerate(keys) if key in claimed}
        paths = (Path(files[number]) for number in numbers.values())
        results = progress(_in_threads(function, paths, workers), f"Preparing {name}", len(numbers))
        spans = _write(shard, zip(results, numbers, strict=True), causes)
        index.add(shard, spans)
        index.missing -= claimed
        if spans and shard.parent != index.folders[0]:
            log.warning(
                f"The cache in {index.folders[0]} is read-only, so the results that it lacks "
                f"({len(spans):,}) are kept in {shard.parent}."
            )

    uses = complete(index, fill)
    places = {
        key: (number, *span)
        for number, spans in enumerate(index.found.values())
        for key, span in spans.items()
    }
    found = np.array([places.get(key, (-1, 0, 0, 0)) for key in keys], np.int64).reshape(-1, 4)
    return Prepared(list(index.found), found, Strings(causes.get(key, "") for key in keys), uses)


def _key(path: Path, companions: Callable[[Path], Iterable[Path]] | None) -> bytes:
    stamps: list[object] = [os.path.abspath(path)]
    for one in (path, *(companions(path) if companions else ())):
        with suppress(OSError):
            status = os.stat(one)
            # Copying with `cp -p` or unpacking keeps the time of modification, but not of change.
            stamps += status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return xxhash.xxh3_128_digest(encode(repr(stamps)))


def _look_up(keys: list[bytes], folder: Path) -> Index:
    """In the cache, and for what a read-only one lacks, in the user's own."""
    index = Index(chosen := cache_folder() / folder, keys)
    index.refresh()
    nearest = next(filter(os.path.exists, (chosen, *chosen.parents)), chosen)
    if index.missing and not os.access(nearest, os.W_OK):
        own = platformdirs.user_cache_path("samestep", appauthor=False, opinion=False)
        index.folders.append(own / folder)
    return index


def _write(
    shard: Path, results: Iterable[tuple[PreparedValue | str, bytes]], causes: dict[bytes, str]
) -> dict[bytes, Span]:
    """Failures are added to `causes`. If there is nothing else, nothing is written."""
    spans: dict[bytes, Span] = {}
    began = time.monotonic()
    try:
        with ExitStack() as stack:
            for result, key in results:
                if isinstance(result, str):
                    causes[key] = result
                    continue
                if not spans:
                    writer = stack.enter_context(closing(ShardWriter(shard)))
                spans[key] = writer.append(key, result)
                heed_stop(began)
    except OSError as error:
        raise RunError(
            f"The cache in {shard.parent} cannot be written: {error.strerror}. Make room there, as "
            "with `samestep cache --prune 30d`, or set SAMESTEP_CACHE to another folder."
        ) from error
    return spans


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
