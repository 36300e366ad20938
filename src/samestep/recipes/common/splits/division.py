"""A run keeps its split, so that no later evaluation scores the files that it trained on.

Training always divides the data itself, and the engine refuses to resume on other training files.
Only a trained task, whose data may have changed or be other data, consults the saved split.
"""

import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import samestep
from samestep.data import Files, fingerprint, prepare, read_table, write_csv
from samestep.recipes.common.errors import some_of
from samestep.recipes.common.splits.account import give_account
from samestep.recipes.common.splits.record import (
    SPLIT_COLUMNS,
    SPLIT_FILE,
    has_begun,
    has_split,
    is_imported,
    record_of,
)

log = logging.getLogger(__name__)

_BLOCK_BYTES = 2**16


@dataclass(frozen=True)
class Division:
    """Files, each with the split that it has if the run does not know it."""

    paths: Iterable[object]
    subjects: Sequence[str]
    """What stays in one split: a person, a group, or else the file's name."""
    labels: Sequence[str] | None
    splits: Sequence[str | None]
    """None is a file that belongs to any split asked for, and "" one that belongs to none."""
    digests: Sequence[str]
    """Of the content, to know a file under any name. "" where it cannot be read."""

    def save(
        self,
        run: Path | None,
        notes: Sequence[str] = (),
        nouns: str = "files",
        *,
        groups: Sequence[str] | None = None,
        classes_in: Callable[[str], list[str]] = lambda label: [label],
        apart: Mapping[str, int] | None = None,
    ) -> None:
        """Keep the split in a new run's folder, and give the account of its data.

        For `initialize`, which `replay` also calls: a run that has trained keeps its files.
        notes: what `noting` kept while the data was read.
        classes_in: the classes that a label stands for.
        apart: for the account, the sizes of splits that lie in other folders than these files.
        """
        if run is None or has_begun(run):
            return
        if (path := run / SPLIT_FILE).exists() and not has_split(run):
            raise samestep.InputError(
                f"The run would overwrite {path}. Name another folder with run=."
            )
        labels = self.labels or [""] * len(self.splits)
        rows = zip(self.paths, self.subjects, labels, self.splits, self.digests, strict=True)
        write_csv(path, SPLIT_COLUMNS, (row for row in rows if row[3]))
        sides = zip(labels, self.splits, strict=True)
        classes = Counter((name, split) for label, split in sides for name in classes_in(label))
        give_account(run, notes, nouns, self.splits, classes, groups, apart or {})

    def kept(self, run: Path, training: str, nouns: str) -> Sequence[str | None]:
        """`splits`, except that the files and subjects which `run` knows stay where it put them.

        training: the fingerprint of the training set that `splits` gives. nouns: the subjects.
        """
        path = run / SPLIT_FILE
        if not has_split(run):
            if is_imported(run):
                log.warning(
                    "These weights were imported, so it is not known what they were trained on. If "
                    "that includes scored files, these scores are too high."
                )
            elif record_of(run).get("fingerprint") != training:
                log.warning(
                    f"The run has no {path}, and this data may not be what it started with. If "
                    "the scored files include some that it trained on, these scores are too high."
                )
            return self.splits
        table = read_table(path, SPLIT_COLUMNS)
        saved = list(zip(table["subject"], table["digest"], table["split"], strict=True))
        if saved == [r for r in zip(self.subjects, self.digests, self.splits, strict=True) if r[2]]:
            return self.splits
        known = _look_up(saved, self.subjects, self.digests)
        if not any(known):
            # With no file in common this is other data, and every study has a sub-01 or a 001.wav.
            rows = zip(self.subjects, self.splits, strict=True)
            scored = {name for name, split in rows if split != "train"}
            if same := scored & {name for name, _, split in saved if split == "train"}:
                log.warning(
                    f"The run trained on other files under the names {some_of(sorted(same))}. If "
                    f"those are the same {nouns}, these scores are too high."
                )
            return self.splits
        if set(known) <= {"test", None}:  # Test files have shaped nothing, under any split's name.
            return self.splits
        log.warning(
            f"{sum(map(bool, known))} of {len(known)} files are known from {path} and keep their "
            f"split; {known.count('train')} of them are training files."
        )
        return [old or new for old, new in zip(known, self.splits, strict=True)]


def content_digests(files: Files) -> list[str]:
    """Of each file's size, start, middle and end; for a folder, those of the file in its middle."""
    blocks = prepare(files, _digest_blocks, name="digests", settings={"version": 1})
    found = ((blocks[index], size) for index, size in enumerate(files.sizes))
    return [fingerprint(digest, size)[:16] if len(digest) else "" for digest, size in found]


def _digest_blocks(path: Path) -> np.ndarray:
    blocks = []
    with suppress(OSError):  # The recipe's own reader names a file that cannot be read.
        if path.is_dir() and (inside := sorted(path.iterdir())):
            path = inside[len(inside) // 2]
        last = max(0, path.stat().st_size - _BLOCK_BYTES)
        with path.open("rb") as file:
            for start in (0, last // 2, last):
                file.seek(start)
                blocks.append(file.read(_BLOCK_BYTES))
    content = np.frombuffer(b"".join(blocks), np.uint8)
    return np.frombuffer(fingerprint(content).encode() if len(content) else b"", np.uint8)


def _look_up(
    saved: list[tuple[str, str, str]], subjects: Sequence[str], digests: Sequence[str]
) -> list[str | None]:
    """Each file's saved split, by content and then by subject. In doubt it is "train".

    Names count only if some content is known.
    """
    by_name, by_content, by_both, found = (defaultdict[Any, set[str]](set) for _ in range(4))
    for subject, digest, split in saved:
        by_name[subject].add(split)
        if digest:
            by_content[digest].add(split)
            by_both[subject, digest].add(split)
    own = [by_both[s, d] or by_content[d] for s, d in zip(subjects, digests, strict=True)]
    if not any(own):
        return [None] * len(own)
    for subject, splits in zip(subjects, own, strict=True):
        found[subject] |= splits
    # The data's own splits may have divided a subject. Each of its files then stands alone.
    sides = (
        splits if len(by_name[subject]) > 1 else found[subject] or by_name[subject]
        for subject, splits in zip(subjects, own, strict=True)
    )
    return [next((s for s in ("train", "val", "test") if s in side), None) for side in sides]
