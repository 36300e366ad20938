"""What a run must know about its labels, and their encoding for the network."""

import logging
import re
from typing import Any

import numpy as np
import torch
from torch import Tensor

import samestep
from samestep.data import Collection
from samestep.recipes.common.errors import some_of
from samestep.recipes.common.labels.kind import Kind
from samestep.recipes.common.labels.one_label import OneLabel
from samestep.recipes.common.labels.quantity import Quantity
from samestep.recipes.mri.settings import Config

log = logging.getLogger(__name__)

_MAX_NUMBERED_CLASSES = 10
_NUMBER = r"[+-]?[\d.,]+(e[+-]?\d+)?"
# As ages are capped for privacy (89+, >89), and as DICOM writes them (045Y).
_QUANTITY = re.compile(
    rf"[<>≤≥~]?=? ?{_NUMBER} ?(\+|%|y|yo|yrs?|years?|m|mo|months?|w|wks?|weeks?|d|days?)?", re.I
)


def kind_of(config: Config) -> Kind:
    return (Quantity if config.regression else OneLabel)(config)


def describe(cohort: Collection, train: Collection, config: Config) -> dict[str, Any]:
    """The settings that come from the labels."""
    if config.regression:
        return Quantity(config).describe(cohort, train, "scan")

    classes = cohort.classes
    if config.regression is None:
        _refuse_what_are_no_classes(cohort)
    if len(train.classes) < 2:
        raise samestep.InputError(
            f"Every training scan has the label {train.classes[0]!r}, and a classifier needs two "
            "classes. Add scans, or choose another column with label=NAME."
        )
    if unseen := sorted(set(classes) - set(train.classes)):
        log.warning("These classes have no training scan: %s.", some_of(unseen))
    return {"classes": classes, "positive": _positive(classes, config.positive)}


def compare_with(source: Any, config: Config) -> None:
    """Say so if the head of `init_from`, which fits by its size, was trained for other classes."""
    old, new = (list(map(str.casefold, each.classes)) for each in (source, config))
    if len(old) == len(new) and old != new:
        log.warning(
            f"The head of init_from is taken, although its classes are {some_of(source.classes)} "
            f"and these are {some_of(config.classes)}."
        )


def encode(scans: Collection, config: Config) -> np.ndarray:
    """(scans,): the number of each one's class, or its standardised quantity."""
    if config.regression:
        return (scans.numbers() - config.label_mean) / config.label_deviation
    return scans.targets(config.classes)


def as_target(encoded: Any, config: Config) -> Tensor:
    """float32 (outputs,): what the network should give for one scan. A class is one-hot."""
    target = [encoded] if config.regression else np.arange(len(config.classes)) == encoded
    return torch.from_numpy(np.array(target, np.float32))


def _refuse_what_are_no_classes(cohort: Collection) -> None:
    classes = cohort.classes
    numbers = [name for name in classes if _QUANTITY.fullmatch(name)]
    if len(numbers) > max(_MAX_NUMBERED_CLASSES, len(classes) / 2):
        odd = [repr(name) for name in classes if not re.fullmatch(_NUMBER, name, re.I)]
        raise samestep.InputError(
            f"The labels are {len(numbers)} different numbers ({some_of(numbers)}). Add "
            "regression=true to learn them as a quantity, or regression=false if they are classes."
            + (f" A quantity needs a plain number in the place of {some_of(odd)}." if odd else "")
        )
    if len(classes) > 1 and list(cohort.labels or ()) == list(cohort.groups or ()):
        raise samestep.InputError(
            f"Each subject is a class of its own ({some_of(classes)}). A BIDS tree needs a "
            "participants.tsv, with the columns participant_id and a label."
        )


def _positive(classes: list[str], asked: str | None) -> str | None:
    if asked is None and len(classes) > 2:
        return None
    matches = [name for name in classes if name.casefold() == (asked or classes[1]).casefold()]
    if len(classes) > 2 or not matches:
        raise samestep.InputError(
            f"positive={asked} must name one of exactly two classes, and the classes are: "
            f"{some_of(classes)}. Correct it, or leave it out."
        )
    log.info("The positive class is %r.", matches[0])
    return matches[0]
