"""`Shards`: WebDataset's tar files as a dataset with indices."""

import json
import logging
import os
import struct
import threading
import weakref
from bisect import bisect_right
from collections.abc import Callable, Iterable
from functools import lru_cache
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from samestep.data.cache.prepared import prepare_quietly
from samestep.data.messages import some
from samestep.data.sampling.samplers import Epochs
from samestep.data.strings import Indices, Strings, StrPath, fingerprint
from samestep.data.tars import Members, find_tars, samples_in
from samestep.errors import InputError

log = logging.getLogger(__name__)

_OPEN_FILES = 64  # In each process.


class Shards:
    """The samples of WebDataset's uncompressed tar files, by index.

    A sample is a dict from each suffix to its bytes, with the rest of the name as "__key__".
    """

    def __init__(
        self,
        path: StrPath | Iterable[StrPath],
        transform: Callable[[dict[str, Any]], Any] | None = None,
    ) -> None:
        """`path` is a folder, a file, a pattern such as `*.tar` or `{000..099}.tar`, or a list.

        `transform` turns a sample into what the task wants. Each file is gone through once, and
        the places of its samples are kept in the cache.
        """
        paths = find_tars(path)
        self._tables = prepare_quietly(paths, _table, "shards", {"format": 1})
        if failures := self._tables.failures:
            raise InputError(some(failures.values(), 3, "\n"))
        facts = [self._tables.meta(shard) for shard in range(len(paths))]
        counts = [each["samples"] for each in facts]
        if not any(counts):
            raise InputError(f"{some(paths)}: no samples, which are files named KEY.SUFFIX.")
        if scattered := [path for path, x in zip(paths, facts, strict=True) if x["is_scattered"]]:
            log.warning(
                f"In {some(scattered)}, files with one key do not follow each other, so they count "
                "as several samples. Pack them in order, as with tar --sort=name."
            )
        self._paths, self._transform = Strings(map(str, paths)), transform
        self._stamps = np.array([each["stamp"] for each in facts])
        self._edges, self._order = list(accumulate(counts, initial=0)), Epochs(counts)
        self.fingerprint = fingerprint([each["digest"] for each in facts])
        """A digest of the keys, suffixes and sizes, which stays the same when the files move."""

    def __len__(self) -> int:
        return self._edges[-1]

    def __getitem__(self, index: int) -> Any:
        shard, key, members = self._find(index)
        stamp = tuple(self._stamps[shard].tolist())
        file = _opened(self._paths[shard], stamp, os.getpid(), threading.get_ident())
        sample = {"__key__": key, **file.read(members)}
        return sample if self._transform is None else self._transform(sample)

    @property
    def index_at(self) -> Callable[[Indices, int], np.ndarray]:
        """The order: in each epoch the shards are shuffled, then the samples of up to 8."""
        return self._order

    def source(self, index: int) -> str:
        """A sample's tar file and key, as `FILE:KEY`."""
        shard, key, _ = self._find(index)
        return f"{self._paths[shard]}:{key}"

    def _find(self, index: int) -> tuple[int, str, Members]:
        index = range(len(self))[index]
        shard = bisect_right(self._edges, index) - 1
        table = self._tables[shard].data
        start, stop = struct.unpack_from("<2q", table, 8 * (index - self._edges[shard]))
        key, members = json.loads(str(table[start:stop], "ascii"))
        return shard, key, members


def _table(path: Path) -> tuple[np.ndarray, dict[str, Any]]:
    """A JSON record for each sample, after the offsets at which they start and end."""
    stamp, samples = _stamp(path.stat()), samples_in(path)
    records = [json.dumps(sample, separators=(",", ":")).encode() for sample in samples]
    offsets = np.cumsum([8 * (len(records) + 1), *map(len, records)]).astype("<i8")
    sizes = [(key, {name: size for name, (_, size) in found.items()}) for key, found in samples]
    return np.frombuffer(offsets.tobytes() + b"".join(records), np.uint8), {
        "samples": len(samples),
        "is_scattered": len(dict(samples)) < len(samples),
        "digest": fingerprint(sizes),
        "stamp": stamp,
    }


def _stamp(status: os.stat_result) -> tuple[int, ...]:
    return status.st_size, status.st_mtime_ns


class _File:
    """An open shard, which is closed when nothing refers to it."""

    def __init__(self, path: str, stamp: tuple[int, ...]) -> None:
        # With hardly a buffer, but unlike a raw file it never reads less than it is asked for.
        self._file, self._stamp = open(path, "rb", buffering=2), stamp  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def read(self, members: Members) -> dict[str, bytes]:
        """In one request, since each costs a disk's latency."""
        first = self._file.seek(min(members.values())[0])
        data = self._file.read(sum(max(members.values())) - first)
        if _stamp(os.fstat(self._file.fileno())) != self._stamp:
            raise InputError(f"{self._file.name} has changed while it was in use. Start again.")
        return {name: data[at - first : at - first + size] for name, (at, size) in members.items()}


@lru_cache(_OPEN_FILES)
def _opened(path: str, stamp: tuple[int, ...], _process: int, _thread: int) -> _File:
    """Each process and thread needs its own position in the file."""
    return _File(path, stamp)
