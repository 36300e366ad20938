"""From the paths that a table gives to the files that they mean."""

import logging
import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

import numpy as np

from samestep.data.files import Files, Kind, list_folder, size_of
from samestep.data.messages import some
from samestep.data.strings import composed
from samestep.errors import InputError

log = logging.getLogger(__name__)

_MAX_PARTS = 20
_FOLDER_OF_TABLES = re.compile(r"meta|annot|label|list|split|truth|table|csv|setup", re.IGNORECASE)


def locate(cells: list[str], folder: Path, kind: Kind, source: Callable[[int], str]) -> Files:
    """One file for each cell, with the size -1 where there is none.

    Paths are relative to `folder` or absolute, and may differ from the disk in letter case and in
    how accents are stored. If none exists, they are looked for in the `files_near` it.
    """
    base = os.path.abspath(folder).replace(os.sep, "/").rstrip("/") + "/"
    root = os.fspath(folder)
    start, respell = os.path.join(root, ""), _respeller(root)
    names = [_normal(cell).removeprefix(base) for cell in cells]
    sizes = [
        size_of(name if os.path.isabs(name) else start + name) if name else -1 for name in names
    ]
    for row, size in enumerate(sizes):
        if size < 0 and names[row] and (name := respell(names[row])):
            names[row], sizes[row] = name, size_of(os.path.join(root, name))
    if max(sizes, default=-1) < 0:
        return _search(names, files_near(folder, kind), source)
    if all(name.startswith("/") for name in names):
        # Relative names keep the fingerprint the same when the data moves.
        root = posixpath.commonpath([posixpath.dirname(name) for name in names])
        names = [name[len(root) :].lstrip("/") for name in names]
    return Files(root, names, sizes)


def files_near(folder: Path, kind: Kind) -> Files:
    """Those below a table's `folder` or, if that is a `meta/` without any, below its parent."""
    files = list_folder(folder, kind)
    return files if files or not (above := download_around(folder)) else list_folder(above, kind)


def download_around(folder: Path) -> Path | None:
    """The parent of a folder that is named like one for tables. Any other may hold other data."""
    if not _FOLDER_OF_TABLES.search(os.path.basename(os.path.abspath(folder))):
        return None
    return Path(os.path.normpath(folder / ".."))


def _normal(cell: str) -> str:
    if not ("\\" in cell or "./" in cell or "//" in cell or cell[:1] == "~" or cell[-1:] == "/"):
        return cell
    path = os.path.expanduser(cell).replace("\\", "/")
    # `..` is left alone: after a symbolic link it is not the folder that the text suggests.
    return re.sub(r"(?<=[^/]/)(\.?/)+|^(\./+)+|(?<=[^/])/$", "", path)


def _loose(name: str) -> str:
    return composed(name).casefold()


def _respeller(root: str) -> Callable[[str], str | None]:
    """A function that gives a path as the disk spells it, if exactly one spelling is there."""

    @cache
    def spellings(folder: str) -> dict[str, list[str]]:
        found = defaultdict(list)
        if os.path.isdir(path := os.path.join(root, folder)) and os.access(path, os.R_OK):
            for name in os.listdir(path):
                found[_loose(name)].append(name)
        return found

    def respell(path: str) -> str | None:
        done = "/" if path.startswith("/") else ""
        for part in path.lstrip("/").split("/"):
            found = spellings(done).get(_loose(part), [])
            if part != ".." and part not in found and len(found) != 1:
                return None
            done = posixpath.join(done, found[0] if len(found) == 1 else part)
        return done

    return respell


def _search(names: list[str], present: Files, source: Callable[[int], str]) -> Files:
    sizes = [-1] * len(names)
    for row, place in enumerate(Finder(present).within().places(names, source).tolist()):
        if place >= 0:
            if row == 0:
                log.info("Paths such as %s are taken to mean %s.", names[row], present[place])
            names[row], sizes[row] = present.names[place], int(present.sizes[place])
    return Files(present.root, names, sizes)


class Finder:
    """Matches `a.wav` and `a` to `clips/a.wav`, and `C:/data/clips/a.wav` too."""

    def __init__(self, files: Files) -> None:
        self._files = files
        self._by_ending: dict[int, dict[str, list[int]]] = {}

    @cached_property
    def names(self) -> list[str]:
        return list(self._files.names)

    @cached_property
    def by_name(self) -> dict[str, int]:
        return {name: place for place, name in enumerate(self.names)}

    @cached_property
    def by_loose_name(self) -> dict[str, int]:
        return {_loose(name): place for place, name in enumerate(self.names)}

    def ending_in(self, path: str) -> list[int]:
        """The files whose last parts are `path`, with or without their suffixes."""
        depth = min(path.count("/") + 1, _MAX_PARTS)
        if depth not in self._by_ending:
            index = self._by_ending[depth] = defaultdict(list)
            for place, name in enumerate(self.names):
                ending = _loose("/".join(name.split("/")[-depth:]))
                for form in {ending, re.sub(r"\.\w+(\.gz)?$", "", ending)}:
                    index[form].append(place)
        return self._by_ending[depth].get(path, [])

    def within(self, base: str = "", scope: str = "") -> "_Search":
        """For a table in the folder `base`, about the files in `scope`. Each ends in `/`."""
        return _Search(self, base, scope)


@dataclass(frozen=True)
class _Search:
    finder: Finder
    base: str
    scope: str

    def exists(self, cell: str) -> bool:
        return bool(self._find(cell))

    def places(self, cells: list[str], source: Callable[[int], str]) -> np.ndarray:
        """Each cell's place among the files, or -1."""
        places = np.full(len(cells), -1)
        for row, cell in enumerate(cells):
            if len(found := self._find(cell)) > 1:
                raise InputError(
                    f"{source(row)}: {cell!r} could be "
                    f"{some([self.finder.names[place] for place in found])}. "
                    "Give its path from the table's folder."
                )
            places[row] = found[0] if found else -1
        return places

    def _find(self, cell: str) -> list[int]:
        finder, path = self.finder, _normal(cell)
        if (exact := finder.by_name.get(self.base + path)) is not None:
            return [exact]
        found = finder.ending_in(loose := _loose(path))
        if not found and path.endswith(".0"):  # One empty cell makes pandas write 13 as 13.0.
            found = finder.ending_in(loose.removesuffix(".0"))
        if not found and "/" in path:
            parts, whole = loose.split("/")[-_MAX_PARTS:], finder.by_loose_name
            endings = ("/".join(parts[start:]) for start in range(len(parts)))
            found = [whole[ending] for ending in endings if ending in whole][:1]
        return [place for place in found if finder.names[place].startswith(self.scope)]
