"""Finding the files in a folder, in an order that is the same on every machine."""

import heapq
import json
import logging
import os
import re
import stat
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import overload

import numpy as np
import platformdirs

from samestep.atomic import replacing
from samestep.data.kinds import KindFilter
from samestep.data.messages import some
from samestep.data.strings import Indices, Strings, StrPath, composed, fingerprint, positions
from samestep.errors import InputError

log = logging.getLogger(__name__)

Kind = str | tuple[str, ...] | None

CACHED_FROM_FILES = 10_000
# A folder changed more recently than this could change again within one tick of a coarse clock.
SETTLED_SECONDS = 2

_TABLE_SUFFIXES = {"csv", "tsv", "xlsx", "xls", "ods", "parquet"}
# These count only under a telling name, since each file may have one beside it.
_LIST_SUFFIXES = {"txt", "json", "jsonl"}
_TELLING = re.compile(r"train|val|dev|test|label|list|split|meta|annot", re.IGNORECASE)
_RUN_RECORD = "run.json"

_CLUTTER = {
    "$recycle.bin",
    "@eadir",
    "__macosx",
    "__pycache__",
    "desktop.ini",
    "icon\r",
    "lost+found",
    "system volume information",
    "thumbs.db",
}


class Files(Sequence[Path]):
    """A sequence of paths that takes little memory and is quick to send to a worker."""

    def __init__(self, root: StrPath, names: Iterable[str], sizes: Indices | None = None) -> None:
        self.root = Path(root)
        """The folder from which the names start."""
        self.names = names if isinstance(names, Strings) else Strings(names)
        """The paths relative to `root`, with `/` between their parts."""
        if sizes is None:
            sizes = [size_of(os.path.join(root, name)) for name in self.names]
        self.sizes = np.asarray(sizes, dtype=np.int64)
        """In bytes: 0 for a folder, and -1 for a path that does not exist."""
        if len(self.sizes) != len(self.names):
            raise ValueError(f"Got {len(self.sizes)} sizes for {len(self.names)} names")

    def __len__(self) -> int:
        return len(self.names)

    @overload
    def __getitem__(self, index: int) -> Path: ...
    @overload
    def __getitem__(self, index: slice) -> "Files": ...
    def __getitem__(self, index: int | slice) -> "Path | Files":
        if isinstance(index, slice):
            return self.take(range(len(self))[index])
        return self.root / self.names[index]

    def __iter__(self) -> Iterator[Path]:
        return (self.root / name for name in self.names)

    def __repr__(self) -> str:
        return f"<{len(self):,} files in {self.root}>"

    def take(self, indices: Indices) -> "Files":
        """The files at `indices`, in that order."""
        return Files(self.root, self.names.take(indices), self.sizes[positions(indices)])

    @property
    def fingerprint(self) -> str:
        """A digest of the names and sizes, which stays the same when the folder moves."""
        return fingerprint(self.names, self.sizes)


def find_files(where: StrPath | Iterable[StrPath], kind: Kind = None) -> Files:
    """The files in a folder and its subfolders, sorted by name; or those of several inputs.

    `kind` is "audio", "video", "image", "volume", a tuple of these, or None for any file. A file
    with a suffix usual for the kind is taken unopened; any other is taken unless its first bytes
    show text, a document or another kind. Hidden files are left out and links are followed.
    A file that is named directly is always taken. Finding nothing is an `InputError`.
    """
    inputs = [where] if isinstance(where, str | os.PathLike) else list(where)
    paths = [Path(os.path.expanduser(path)) for path in inputs]
    if not any(os.path.exists(path) for path in paths):
        raise InputError(f"{some(paths) or 'The input'} does not exist. Check the path.")
    found = [
        list_folder(path, kind) if os.path.isdir(path) else Files(path.parent, [path.name])
        for path in paths
    ]
    empty = [files.root for files in found if not files]
    if len(empty) == len(found):
        raise nothing_found(some(empty), kind)
    if empty:
        log.warning("Found no %s in %s.", KindFilter(kind), some(empty))
    if len(found) == 1:
        return found[0]
    sizes = {p.as_posix(): n for files in found for p, n in zip(files, files.sizes, strict=True)}
    return Files("", sizes, list(sizes.values()))


def cache_folder() -> Path:
    """`$SAMESTEP_CACHE`, or `samestep` in the user's cache folder. It may not exist yet."""
    if chosen := os.environ.get("SAMESTEP_CACHE"):
        return Path(chosen).expanduser().absolute()
    return platformdirs.user_cache_path("samestep", appauthor=False, opinion=False)


def nothing_found(where: object, kind: Kind) -> InputError:
    return InputError(
        f"Found no {KindFilter(kind)} in {where} or its subfolders. "
        "Check the path, and unpack any archives."
    )


def size_of(path: str) -> int:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return -1
    return status.st_size if stat.S_ISREG(status.st_mode) else 0


def is_clutter(name: str) -> bool:
    return name.startswith((".", "~$")) or name.lower() in _CLUTTER


def is_table(name: str) -> bool:
    """Whether a file of this name may be a table or a split list."""
    suffix = name.rpartition(".")[2].lower()
    return suffix in _TABLE_SUFFIXES or (suffix in _LIST_SUFFIXES and bool(_TELLING.search(name)))


@dataclass
class _Listing:
    """One folder's entries. `stamp` changes whenever an entry is added, removed or renamed."""

    stamp: list[int]
    files: dict[str, int]
    folders: dict[str, bool]  # Whether each is a link.
    broken_links: list[str]
    tables: list[str]


def list_folder(root: Path, kind: Kind) -> Files:
    """The files below `root`, perhaps none. Only folders that changed are read again."""
    return survey(root, kind)[0]


def survey(root: Path, kind: Kind, without: Collection[str] = ()) -> tuple[Files, list[str]]:
    """`list_folder` `without` some subfolders, and the names of the tables among the rest."""
    kinds = KindFilter(kind)
    key = fingerprint(3, os.path.realpath(root), kinds.names, sorted(without))
    saved_at = cache_folder() / "listings" / f"{key}.json"
    saved = _load(saved_at)
    listings = dict(_walk(root, kinds, saved, without))
    sizes = {at + name: size for at, one in listings.items() for name, size in one.files.items()}
    if len(sizes) >= CACHED_FROM_FILES and listings != saved:
        _save(saved_at, listings)
    if broken := [at + name for at, one in listings.items() for name in one.broken_links]:
        log.warning("Skipped links in %s that lead nowhere: %s.", root, some(sorted(broken)))
    names = sorted(sorted(sizes), key=composed)
    # A run folder has tables of its own: its split and its predictions.
    runs = tuple(at for at, one in listings.items() if _RUN_RECORD in one.tables)
    tables = [at + n for at, one in listings.items() if not at.startswith(runs) for n in one.tables]
    return Files(root, names, [sizes[name] for name in names]), sorted(tables)


def _walk(
    root: Path, kinds: KindFilter, saved: dict[str, _Listing], without: Collection[str]
) -> Iterator[tuple[str, _Listing]]:
    """Each folder once, with its prefix (`""`, `"a/"`…), by the name that has the fewest links."""
    waiting = [(0, "")]
    seen: set[object] = set()
    repeated = []
    while waiting:
        links, prefix = heapq.heappop(waiting)
        path = os.path.join(root, prefix)
        try:
            status = os.stat(path)
            # Some network and cloud file systems give every folder the inode 0.
            identity = (status.st_dev, status.st_ino or os.path.realpath(path))
            leads_up = links and root.resolve().is_relative_to(os.path.realpath(path))
            if identity in seen or leads_up:
                repeated.append(prefix)
                continue
            seen.add(identity)
            stamp = [status.st_mtime_ns, status.st_ctime_ns]
            listing = saved.get(prefix)
            if listing is None or listing.stamp != stamp or listing.broken_links:
                settled = time.time() - status.st_mtime > SETTLED_SECONDS
                listing = _scan(path, kinds, stamp if settled else [])
        except OSError as error:
            raise InputError(f"The folder {path} cannot be read: {error.strerror}.") from error
        yield prefix, listing
        for name, is_link in listing.folders.items():
            if prefix + name not in without:
                heapq.heappush(waiting, (links + is_link, f"{prefix}{name}/"))
    if repeated:
        log.warning("Skipped links in %s that loop or repeat a folder: %s.", root, some(repeated))


def _scan(path: str, kinds: KindFilter, stamp: list[int]) -> _Listing:
    listing = _Listing(stamp, files={}, folders={}, broken_links=[], tables=[])
    with os.scandir(path) as entries:
        for entry in entries:
            if is_clutter(entry.name):
                continue
            if entry.is_symlink() and not os.path.exists(entry.path):
                listing.broken_links.append(entry.name)
            elif entry.is_dir():
                listing.folders[entry.name] = entry.is_symlink()
            elif kinds.names and (is_table(entry.name) or entry.name == _RUN_RECORD):
                listing.tables.append(entry.name)
            elif entry.is_file() and kinds.admit(entry.path):
                listing.files[entry.name] = entry.stat().st_size
    return listing


def _load(path: Path) -> dict[str, _Listing]:
    """The saved listings; none if they are absent or damaged."""
    with suppress(OSError, ValueError):
        checksum, _, text = path.read_text("ascii").partition("\n")
        if checksum == fingerprint(text):
            with suppress(OSError):
                os.utime(path)  # Its last use, by which it is pruned.
            return {prefix: _Listing(**one) for prefix, one in json.loads(text).items()}
    return {}


def _save(path: Path, listings: dict[str, _Listing]) -> None:
    text = json.dumps({prefix: vars(one) for prefix, one in listings.items()})
    try:
        with replacing(path) as temporary:
            temporary.write_text(f"{fingerprint(text)}\n{text}", "ascii")
    except OSError as error:
        log.warning("The list of files cannot be cached in %s: %s.", path.parent, error.strerror)
