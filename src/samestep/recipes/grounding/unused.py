"""Naming the queries, clips, videos, columns and tables that are at hand but are not read."""

import logging
from collections.abc import Collection, Iterable
from pathlib import Path

import numpy as np

from samestep.data import Files, Table
from samestep.recipes.common.errors import some_of
from samestep.recipes.grounding.corpus import DataFolder

log = logging.getLogger(__name__)

_TABLES = (".csv", ".tsv", ".xlsx", ".jsonl")
_SPLIT_WORDS = ("train", "val", "test", "split")


def name_unused_in_folder(folder: DataFolder, trained: np.ndarray) -> None:
    """trained: the indices of the queries that training uses."""
    boxless = np.setdiff1d(np.flatnonzero(folder.splits == "train"), trained)
    if ids := [folder.query(index).id for index in boxless.tolist()]:
        log.info(
            f"{len(ids):,} training queries have no box to learn from, and serve only as "
            f"distractors: {some_of(ids)}."
        )
    clips, named = folder.path.parent / "clips", set(folder.clip_names)
    found = (path.relative_to(clips).as_posix() for path in clips.rglob("[!.]*.npz"))
    if others := sorted(name for name in found if name.removesuffix(".npz") not in named):
        log.warning(
            f"Skipped {len(others):,} clips that no query in {folder.path} names: "
            f"{some_of(others)}."
        )
    if tables := _tables_beside(folder.path):
        log.warning(
            f"Not used in {folder.path.parent}: {some_of(tables)}. All queries go into "
            f"{folder.path.name}, each with its split. samestep grounding prepare reads a table."
        )


def name_unused_by_table(table: Table, read: Iterable[str], videos: Files) -> None:
    """read: the names of the columns that `prepare` knows. videos: those of the table's rows."""
    known = {table.find(name) for name in read}
    if columns := [repr(name) for name in table.columns if name and name not in known]:
        hint = "" if table.find("split") else " If one of them holds the splits, call it split."
        log.warning(f"These columns of {table.path} are not used: {some_of(columns)}.{hint}")
    if others := _others_like(set(videos)):
        log.warning(
            f"Skipped {len(others):,} videos that no row of {table.path} names: {some_of(others)}."
        )
    if tables := _tables_beside(table.path):
        log.warning(
            f"Not used beside {table.path}: {some_of(tables)}. To prepare several splits, join "
            "their tables into one with a split column."
        )


def _others_like(videos: Collection[Path]) -> list[str]:
    """The other files in the videos' folders that have one of their suffixes."""
    suffixes = {video.suffix.lower() for video in videos}
    found = (path for folder in {v.parent for v in videos} for path in folder.glob("[!.]*"))
    return sorted(str(p) for p in found if p.suffix.lower() in suffixes and p not in videos)


def _tables_beside(used: Path) -> list[str]:
    def is_table(path: Path) -> bool:
        is_split = any(word in path.stem.lower() for word in _SPLIT_WORDS)
        return path.suffix.lower() in _TABLES + (".txt", ".json") * is_split

    return sorted(p.name for p in used.parent.glob("[!.~]*") if p != used and is_table(p))
