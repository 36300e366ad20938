"""From `data=` to a list of videos: the usual layouts, and two benchmarks with numbered splits."""

import logging
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import samestep
from samestep.data import Collection, Files, find_files, read_lines
from samestep.recipes.common.errors import some_of
from samestep.recipes.video.frame_folders import as_videos

log = logging.getLogger(__name__)

_KINDS = ("video", "image")
_LIST_FOLDER = re.compile(r"list|split|annot", re.IGNORECASE)
_UCF101_LIST = re.compile(r"(train|test)list0?(\d)\.txt", re.IGNORECASE)
_HMDB51_LIST = re.compile(r"(.+)_test_split(\d)\.txt", re.IGNORECASE)
_HMDB51_TAGS = {"0": None, "1": "train", "2": "test"}

_Entry = tuple[str, str, str | None]
"""A line of a benchmark's split list: the folder, the file's name and the split."""


def list_videos(config: Any, keep_unlabelled: bool) -> Collection:
    """The videos of `config.data`, with the labels and splits that it gives."""
    data = config.data.expanduser()
    has_lists = config.tables and data.is_dir()
    if has_lists and (collection := _from_split_lists(data, config.official_split)):
        return collection
    return config.read_files(_KINDS, select=as_videos, keep_unlabelled=keep_unlabelled)


def find_videos(inputs: list[Path]) -> Files:
    """The files that are named, and the videos in the folders that are."""
    paths: list[Path] = []
    for path in inputs:
        paths += as_videos(find_files(path, _KINDS)) if path.is_dir() else [path]
    if not paths:
        names = ", ".join(map(str, inputs))
        raise samestep.InputError(f"Found no video and no folder of numbered frames in {names}.")
    return Files("", dict.fromkeys(path.as_posix() for path in paths))


def _from_split_lists(data: Path, number: int) -> Collection | None:
    """UCF101 or HMDB51, if their lists lie in `data`, or beside it and name videos in it."""
    for place in (data, data.resolve().parent):
        texts = list(_text_files(place))
        for pattern, read in ((_UCF101_LIST, _ucf101_entries), (_HMDB51_LIST, _hmdb51_entries)):
            lists = {path: match for path in texts if (match := pattern.fullmatch(path.name))}
            if not lists:
                continue
            files = as_videos(find_files(data, _KINDS))
            if place is not data and not _names_any(lists, files):
                continue
            where = next(iter(lists)).parent
            chosen = [(path, match[1]) for path, match in lists.items() if int(match[2]) == number]
            if not chosen:
                raise samestep.InputError(
                    f"Split {number} in {where} has no list. Choose another official_split."
                )
            return _listed(files, [entry for one in chosen for entry in read(*one)], where)
    return None


def _names_any(lists: Iterable[Path], files: Files) -> bool:
    stems = {_stem(path.name) for path in files}
    names = (line.rpartition("/")[2].split() for path in lists for line in read_lines(path))
    return any(_stem(words[0]) in stems for words in names if words)


def _text_files(place: Path) -> Iterator[Path]:
    """Those in `place`, and up to two levels into its folders named like `ucfTrainTestlist`."""
    for name in sorted(os.listdir(place)) if os.access(place, os.R_OK) else ():
        found = [place / name] if name.lower().endswith(".txt") else []
        if _LIST_FOLDER.search(name):
            found += sorted([*(place / name).glob("*.txt"), *(place / name).glob("*/*.txt")])
        yield from (path for path in found if not path.name.startswith("."))


def _lines(path: Path) -> list[str]:
    if not (lines := read_lines(path)):
        raise samestep.InputError(f"{path} lists no video. Download the lists again, or remove it.")
    return lines


def _ucf101_entries(path: Path, split: str) -> Iterator[_Entry]:
    """Lines are `Class/file.avi`, with a class number in the training lists."""
    for line in _lines(path):
        folder, _, name = re.sub(r"\s+\d+$", "", line).rpartition("/")
        yield folder.rpartition("/")[2], name, split.lower()


def _hmdb51_entries(path: Path, folder: str) -> Iterator[_Entry]:
    """Lines are `file.avi TAG`."""
    for line in _lines(path):
        *name, tag = line.rsplit(maxsplit=1)
        if not name or tag not in _HMDB51_TAGS:
            raise samestep.InputError(
                f"{path}: the line {line[:100]!r} does not end in 0 (unused), 1 (train) or "
                "2 (test). Correct it, or download the lists again."
            )
        yield folder, name[0], _HMDB51_TAGS[tag]


def _listed(files: Files, entries: list[_Entry], lists: Path) -> Collection:
    """The listed videos, whatever their suffixes are now. Each has its folder's name as label."""
    places = {_place(path.parent.name, path.name): i for i, path in enumerate(files)}
    splits: dict[int, str] = {}
    missing = []
    for folder, name, split in entries:
        index = places.get(_place(folder, name))
        if split and index is None:
            missing.append(f"{folder}/{name}")
        elif split and index is not None and splits.setdefault(index, split) != split:
            raise samestep.InputError(
                f"The lists in {lists} have {folder}/{name} in both train and test. Keep one."
            )
    if not splits:
        raise samestep.InputError(
            f"The split in {lists} names no video in {files.root}. Unpack the videos there, into "
            "one folder for each class."
        )
    log.info("%s: split from the lists in %s, and label from the folders.", files.root, lists)
    if unlisted := [name for index, name in enumerate(files.names) if index not in splits]:
        log.warning("Skipped %d videos that are in no list: %s.", len(unlisted), some_of(unlisted))
    if missing:
        log.warning("%d listed videos are missing, such as %s.", len(missing), missing[0])
    files = files.take(sorted(splits))
    labels = [path.parent.name for path in files]
    return Collection(files, labels, splits=[splits[index] for index in sorted(splits)])


def _place(folder: str, name: str) -> tuple[str, str]:
    return folder.casefold(), _stem(name).casefold()


def _stem(name: str) -> str:
    return re.sub(r"\.[A-Za-z][A-Za-z0-9]{1,3}$", "", name)
