"""From the paths that a table gives to the files that they mean."""

import logging
import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable
from functools import cache
from pathlib import Path

from samestep.data.files import Files, Kind, list_folder, size_of
from samestep.data.messages import some
from samestep.data.strings import composed
from samestep.errors import InputError

log = logging.getLogger(__name__)


def locate(cells: list[str], folder: Path, kind: Kind, source: Callable[[int], str]) -> Files:
    """One file for each cell, with the size -1 where there is none.

    Paths are relative to `folder` or absolute, and may differ from the disk in letter case and in
    how accents are stored. If none exists, they are looked for in the subfolders of `folder`.
    """
    base = os.path.abspath(folder).replace(os.sep, "/").rstrip("/") + "/"
    root = os.fspath(folder)
    respell = _respeller(root)
    names = [_normal(cell).removeprefix(base) for cell in cells]
    sizes = [size_of(os.path.join(root, name)) if name else -1 for name in names]
    for row, size in enumerate(sizes):
        if size < 0 and names[row] and (name := respell(names[row])):
            names[row], sizes[row] = name, size_of(os.path.join(root, name))
    if max(sizes, default=-1) < 0:
        return _search(names, list_folder(folder, kind), source)
    if all(name.startswith("/") for name in names):
        # Relative names keep the fingerprint the same when the data moves.
        root = posixpath.commonpath([posixpath.dirname(name) for name in names])
        names = [name[len(root) :].lstrip("/") for name in names]
    return Files(root, names, sizes)


def _normal(cell: str) -> str:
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
    """Match `a.wav` and `a` to `clips/a.wav`, and `C:/data/clips/a.wav` too."""
    by_ending: dict[str, list[int]] = defaultdict(list)
    by_name = {}
    for index, name in enumerate(map(_loose, present.names)):
        by_name[name] = index
        bare = re.sub(r"\.\w+(\.gz)?$", "", name)
        for ending in {*_endings(name), *_endings(bare)}:
            by_ending[ending].append(index)

    sizes = [-1] * len(names)
    for row, name in enumerate(map(_loose, names)):
        found = by_ending.get(name) or [by_name[e] for e in _endings(name) if e in by_name][:1]
        if len(found) > 1:
            raise InputError(
                f"{source(row)}: {names[row]!r} could be {some(present.names.take(found))}. "
                "Give its path from the table's folder."
            )
        if found:
            if row == 0:
                log.info("Paths such as %s are taken to mean %s.", names[row], present[found[0]])
            names[row], sizes[row] = present.names[found[0]], int(present.sizes[found[0]])
    return Files(present.root, names, sizes)


def _endings(path: str) -> list[str]:
    parts = path.split("/")[-20:]
    return ["/".join(parts[start:]) for start in range(len(parts))]
