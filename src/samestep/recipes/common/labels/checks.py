"""Labels that would be misread as classes: quantities, several in one cell, or free text."""

import logging
import re
from collections import Counter

from samestep.data import Collection
from samestep.recipes.common.errors import some_of

log = logging.getLogger(__name__)

_FEW_CLASSES = 10
_NUMBER = re.compile(r"[<>~]?[+-]?\d[\d.,]*(e[+-]?\d+)?\+?", re.IGNORECASE)


def why_not_classes(files: Collection) -> str | None:
    """The cause and the fix, if the labels do not look like classes of which a file has one."""
    sizes = Counter(filter(None, files.labels or ()))
    if sizes and all(re.fullmatch(r"fold[\W_]?\d+", name, re.IGNORECASE) for name in sizes):
        return (
            f"The classes would be the folds {some_of(files.classes)}. Name the table of labels "
            "with data=, and its column with label="
        )
    numbers = [name for name in sizes if _NUMBER.fullmatch(name)]
    are_numbers = len(sizes) > _FEW_CLASSES and len(numbers) >= 0.9 * len(sizes)
    if not are_numbers and (joined := _joined(list(sizes))):  # 20,5 has a decimal comma.
        return (
            f"Some files have several labels, such as {joined!r}, and each combination would be "
            "a class of its own. Train a classifier with multilabel=true"
        )
    if len(sizes) <= _FEW_CLASSES:
        return None
    classes, singles = files.classes, list(sizes.values()).count(1)
    are_rare = singles > len(sizes) * 2 / 3 and not _held_out_labels_recur(files)
    if are_numbers and (are_rare or any(re.search(r"[.,]\d", name) for name in numbers)):
        return (
            f"The labels are {len(classes):,} different numbers ({some_of(classes)}), which look "
            "like a quantity, and each would be a class of its own. Train with regression=true"
        )
    if are_rare:
        return (
            f"{sizes.total():,} files have {len(classes):,} different labels "
            f"({some_of(classes)}), which look like names or captions. Name the column of "
            "classes with label=NAME"
        )
    if are_numbers and set(classes) - set(map(str, range(len(classes) + 1))):
        log.warning(
            f"The labels are {len(classes):,} different numbers ({some_of(classes)}). They are "
            "taken as classes, so a near miss counts like any other."
        )
    return None


def _held_out_labels_recur(files: Collection) -> bool:
    """Whether the data's own splits score only labels that they train on, as in one-shot sets."""
    pairs = [pair for pair in zip(files.labels or (), files.splits or (), strict=False) if pair[0]]
    held_out = {label for label, split in pairs if split != "train"}
    return bool(held_out) and held_out <= {label for label, split in pairs if split == "train"}


def _joined(classes: list[str]) -> str | None:
    """A label whose parts occur in other labels too.

    A class's name may well hold a comma, so there all parts must; with `;` or `|`, one is enough.
    """
    parts = {
        name: {part.strip(" []'\"").casefold() for part in re.split(r"[,;|]", name)} - {""}
        for name in classes
    }
    counts = Counter(part for own in parts.values() for part in own)
    for name, own in parts.items():
        enough = any if re.search(r"[;|]", name) else all
        if len(own) > 1 and enough(counts[part] > 1 for part in own):
            return name
    return None
