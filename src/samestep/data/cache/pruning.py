"""The size of all that is cached, and the removal of what has not been used for some time.

The cache may be a folder with files of the user's own. So a file counts only if it has the place,
the name and the first bytes that samestep gives its files, and links to files or to prepared
folders are not followed.
"""

import logging
import math
import os
import re
import shutil
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from samestep.data.cache.sharing import locked
from samestep.locks import Owner, body_of, owner_of

log = logging.getLogger(__name__)

# A job on another host that has fallen silent may only be suspended, or cut off for a while.
SILENT_JOB_SECONDS = 86400
UNFINISHED_WRITE_SECONDS = 3600

_HEX = "[0-9a-f]"
_PREPARED_FOLDER = re.compile(rf"[A-Za-z0-9.-]*-{_HEX}{{16}}")
_TOKEN = re.compile(rf"{_HEX}{{32}}\.(use|claim)")
_STAGED_LOCK = re.compile(rf"\.lock-{_HEX}{{16}}")
# The names and the first bytes of each kind of file. Zeros are what a power loss leaves.
_SHARD = rf"{_HEX}{{32}}\.data", r'\{"dtype": |\0*$'
_INDEX = rf"{_HEX}{{32}}\.index", ""
_EMPTY_TOKEN = _TOKEN.pattern, r"\0*$"
_LISTING = rf"{_HEX}{{32}}\.json", rf'{_HEX}{{32}}\r?\n\{{"": \{{"stamp": '
_PARTIAL_LISTING = rf"\.(partial-)?{_HEX}{{32}}\.json", rf"{_LISTING[1]}|$"
_LEDGER = rf"{_HEX}{{16}}", rf"({_HEX}{{16}}( |\r?\n))+({_HEX}{{0,16}}\r?)$"


@dataclass
class Entry:
    """A folder of the cache. `size` and `ages` are those of what remains in it."""

    folder: Path
    size: int = 0
    pruned: int = 0
    ages: list[float] = field(default_factory=list)
    """The seconds since each part was last used."""
    users: set[str] = field(default_factory=set)


class _Item(NamedTuple):
    """Files that are kept or removed together."""

    files: list[Path]
    last_used: float
    is_needed: bool = False


def survey(cache: Path, unused_seconds: float = math.inf, removes: bool = False) -> list[Entry]:
    """Each folder with cached files. What has been unused for so long counts as pruned."""

    def settle(entry: Entry, items: list[_Item], now: float, is_ousted: Callable[[], bool]) -> None:
        for item in items:
            size = sum(map(_size, item.files))
            age = max(0.0, now - item.last_used)
            is_unused = age >= unused_seconds and not item.is_needed
            if is_unused and not is_ousted() and (not removes or _remove(item.files)):
                entry.pruned += size
            else:
                entry.size += size
                entry.ages.append(age)

    entries, now = [], time.time()
    unlocked = now, lambda: False
    for folder in _children(cache / "prepared"):
        if _PREPARED_FOLDER.fullmatch(folder.name) and _is_folder(folder):
            entries.append(entry := Entry(folder))
            # A job that starts meanwhile either has said what it uses, or finds it gone.
            with locked(folder) if removes else nullcontext(unlocked) as (then, is_ousted):
                settle(entry, _prepared_items(entry, then), then, is_ousted)
            if removes:
                with suppress(OSError):
                    folder.rmdir()

    # These are read at one go, so no job goes on needing them.
    listings = Entry(cache / "listings")
    settle(listings, _items(listings.folder, _LISTING), *unlocked)
    settle(listings, _items(listings.folder, _PARTIAL_LISTING, now), *unlocked)
    ledgers = Entry(cache / "outputs")
    settle(ledgers, _items(ledgers.folder, _LEDGER), *unlocked)
    return [entry for entry in (*entries, listings, ledgers) if entry.size or entry.pruned]


def _prepared_items(entry: Entry, now: float) -> list[_Item]:
    """The shards, and what killed jobs left. Live jobs are noted in `entry`."""
    folder, items = entry.folder, []
    tokens_of: dict[str, list[_Item]] = defaultdict(list)
    for path in (path for path in _children(folder) if _TOKEN.fullmatch(path.name)):
        try:
            owner = owner_of(path)
            shards = body_of(path).decode("latin-1").split() if path.suffix == ".use" else []
        except (FileNotFoundError, IsADirectoryError):
            continue
        except OSError as error:
            log.warning(f"{folder} is left out, as {path.name} cannot be read: {error.strerror}.")
            return []
        if owner:
            items.append(token := _Item([path], owner.beat, _may_be_alive(owner, now)))
            if token.is_needed:
                entry.users.add(owner.name)
            for shard in shards:
                tokens_of[shard].append(token)
    items += _items(folder, _EMPTY_TOKEN, now)

    # After the tokens, since a job that ends marks its shards before it removes its token. And the
    # index before the data, so that no job finds a shard that is half removed.
    parts_of: dict[str, list[_Item]] = defaultdict(list)
    for part in [*_items(folder, _INDEX), *_items(folder, _SHARD)]:
        parts_of[part.files[0].stem].append(part)
    for shard, parts in parts_of.items():
        last_used = max(item.last_used for item in (*parts, *tokens_of[shard]))
        is_needed = any(token.is_needed for token in tokens_of[shard])
        items.append(_Item([part.files[0] for part in parts], last_used, is_needed))

    for path in _children(folder):
        if _STAGED_LOCK.fullmatch(path.name) and _is_folder(path):
            with suppress(OSError):
                made = path.stat().st_mtime
                items.append(_Item([path], made, now - made < UNFINISHED_WRITE_SECONDS))
    return items


def _may_be_alive(owner: Owner, now: float) -> bool:
    return now - owner.beat < SILENT_JOB_SECONDS if owner.runs is None else owner.runs


def _items(folder: Path, kind: tuple[str, str], now: float | None = None) -> list[_Item]:
    """The files of one kind. With `now`, those that may still be being written are needed."""
    items = []
    for path in _children(folder):
        if re.fullmatch(kind[0], path.name) and os.path.isfile(path) and not path.is_symlink():
            with suppress(OSError), path.open("rb") as file:
                if re.match(kind[1], file.read(64).decode("latin-1")):
                    written = os.fstat(file.fileno()).st_mtime
                    is_recent = now is not None and now - written < UNFINISHED_WRITE_SECONDS
                    items.append(_Item([path], written, is_recent))
    return items


def _children(folder: Path) -> Iterator[Path]:
    with suppress(OSError):
        yield from sorted(folder.iterdir())


def _is_folder(path: Path) -> bool:
    return os.path.isdir(path) and not path.is_symlink()


def _size(path: Path) -> int:
    with suppress(OSError):
        return 0 if path.is_dir() else path.stat().st_size
    return 0


def _remove(files: list[Path]) -> bool:
    try:
        for path in files:
            shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
    except OSError as error:
        log.warning(f"Unused files in {path.parent} cannot be removed: {error.strerror}.")
        return False
    return True
