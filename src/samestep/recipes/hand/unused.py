"""Naming the photos, splits and lists in the data that a run does not read."""

import logging
import os
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import samestep
from samestep.data import find_files
from samestep.recipes.common.errors import some_of
from samestep.recipes.hand.layouts import Split

log = logging.getLogger(__name__)

_TABLES = (".csv", ".tsv", ".xlsx", ".jsonl")
_SPLIT_WORDS = ("train", "val", "eval", "test", "dev", "split")
_FREIHAND_LISTS = ("_k", "_xyz", "_verts", "_mano", "_scale")


def name_unused(data: Path, splits: Mapping[str, Split], holdout: float) -> None:
    if holdout and {"val", "test"} <= splits.keys():
        log.warning(
            f"{splits['val'].source} is not used: holdout={holdout:g} validates on training photos."
        )
    if not data.is_dir():
        return
    if lists := [path.name for path in _unused_lists(data, splits)]:
        log.warning(
            f"Not used in {data}: {some_of(lists)}. A split is one JSON list of paths or one "
            "folder, named train, val or test. Labels are read from a JSON file beside each photo, "
            "or from FreiHAND's lists."
        )
    if folders := Counter(path.parent for path in _unused_photos(data, splits)):
        names = [f"{os.path.relpath(folder, data)}/ ({n:,})" for folder, n in folders.items()]
        log.warning(
            f"Skipped {folders.total():,} pictures in {data} that are in no split: "
            f"{some_of(names)}. To use them, add them to a split's list or folder."
        )


def _unused_lists(data: Path, splits: Mapping[str, Split]) -> Iterator[Path]:
    """Tables, and files that are named like a split but are neither read nor a photo's labels."""
    files = [path for path in sorted(data.iterdir()) if path.is_file()]
    stems = Counter(path.stem for path in files)
    used = {split.source for split in splits.values()}
    for path in files:
        stem, suffix = path.stem.casefold(), path.suffix.casefold()
        if path in used or stem.startswith((".", "~$")) or stem.endswith(_FREIHAND_LISTS):
            continue
        is_list = suffix == ".txt" or (suffix == ".json" and stems[path.stem] == 1)
        if suffix in _TABLES or (is_list and any(word in stem for word in _SPLIT_WORDS)):
            yield path


def _unused_photos(data: Path, splits: Mapping[str, Split]) -> Iterator[Path]:
    # FreiHAND keeps masks and maps beside rgb/.
    folders = {split.source.parent if split.lists else split.source for split in splits.values()}
    if data in folders:
        return
    listed = set()
    for split in splits.values():
        if split.source.is_file():
            with suppress(samestep.InputError):  # It is refused if it is ever read.
                listed |= set(map(os.path.abspath, split.files()))
    yield from (path for path in _photos(data, folders) if os.path.abspath(path) not in listed)


def _photos(folder: Path, but: set[Path]) -> Iterator[Path]:
    """The labelled photos in `folder`, and the pictures in its subfolders other than `but`."""
    for path in sorted(folder.iterdir()):
        if any(path in other.parents for other in but):
            yield from _photos(path, but)
        elif path.is_dir():
            if path not in but and not path.name.startswith((".", "__")):
                with suppress(samestep.InputError):  # It holds none.
                    yield from find_files(path, "image")
        elif (
            path.suffix.lower() not in (".json", ".txt", *_TABLES)
            and path.with_suffix(".json").is_file()
        ):
            yield path
