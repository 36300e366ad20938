"""What a run must know about its labels, and their encoding for the network."""

import logging
import re
from typing import Any

import numpy as np
from torch import Tensor

import samestep
from samestep.data import Collection
from samestep.recipes.common.errors import some_of
from samestep.recipes.mri.settings import Config

log = logging.getLogger(__name__)

_MAX_NUMBERED_CLASSES = 10


def describe(cohort: Collection, train: Collection, config: Config) -> dict[str, Any]:
    """The settings that come from the labels."""
    if config.regression:
        cohort.numbers()  # refuses a label that is no number, in any split
        values = train.numbers()
        if values.min() == values.max():
            raise samestep.InputError(
                f"Every training scan has the label {values[0]:g}. Choose another with label=NAME."
            )
        return {"classes": (), "label_mean": values.mean(), "label_deviation": values.std()}

    classes = cohort.classes
    numbered = all(re.fullmatch(r"[+-]?[\d.,]+(e[+-]?\d+)?", name, re.I) for name in classes)
    if config.regression is None and numbered and len(classes) > _MAX_NUMBERED_CLASSES:
        raise samestep.InputError(
            f"The labels are {len(classes)} different numbers ({some_of(classes)}). Add "
            "regression=true to learn them as a quantity, or regression=false if they are classes."
        )
    if len(train.classes) < 2:
        raise samestep.InputError(
            f"Every training scan has the label {train.classes[0]!r}, and a classifier needs two "
            "classes. Add scans, or choose another column with label=NAME."
        )
    if unseen := sorted(set(classes) - set(train.classes)):
        log.warning("These classes have no training scan: %s.", some_of(unseen))
    return {"classes": classes, "positive": _positive(classes, config.positive)}


def encode(scans: Collection, config: Config) -> np.ndarray:
    """float32 (scans, outputs): one-hot classes, or the standardised quantity."""
    if config.regression:
        targets = (scans.numbers()[:, None] - config.label_mean) / config.label_deviation
    else:
        targets = scans.targets(config.classes)[:, None] == np.arange(len(config.classes))
    return targets.astype(np.float32)


def decode(outputs: Tensor, config: Config) -> Tensor:
    """Probabilities (batch, classes), or the quantity (batch,) in the label's own unit."""
    if config.regression:
        return outputs[:, 0] * config.label_deviation + config.label_mean
    return outputs.softmax(1)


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
