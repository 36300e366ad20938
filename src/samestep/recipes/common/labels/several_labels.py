"""Each class is present in a file or absent, whatever the others are."""

import json
import logging
from collections.abc import Sequence
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

import samestep
from samestep.data import Collection
from samestep.recipes.common.labels.kind import NONE, Columns, Kind, Logits, groups_of, truth_of
from samestep.recipes.common.labels.lists import SEPARATOR, read_label_lists, single_labels
from samestep.recipes.common.results import intervals, metrics, outputs
from samestep.recipes.common.results.answers import Answers, Rows
from samestep.recipes.common.results.calibration import calibration_error, draw_calibration
from samestep.recipes.common.results.mistakes import Mistake, worst

log = logging.getLogger(__name__)


class SeveralLabels(Kind):
    best = "max:mean_average_precision"

    def read(self, files: Collection) -> Collection:
        return read_label_lists(files, self.classes)

    def describe(self, files: Collection, training: Collection, noun: str) -> dict[str, Any]:
        owners, labels = single_labels(files)
        if not owners:
            raise samestep.InputError(
                f"{self.config.data} gives no file a label. Give a table with a column label, or "
                "with a column of 1 and 0 for each class. label=NAME names another column."
            )
        if len(set(owners)) == len(owners) and not self.config.events:
            log.warning("No file has more than one label. In a cell, put ; between them.")
        return {"classes": labels.classes}

    def stratum(self, label: str) -> str:
        return "some" if label else "none"

    def classes_in(self, label: str) -> list[str]:
        return label.split(SEPARATOR)

    def encode(self, files: Collection) -> np.ndarray:
        owners, labels = single_labels(files)
        targets = np.zeros((len(files), self.outputs), bool)
        targets[owners, labels.targets(self.classes)] = True
        return targets

    def loss(self, logits: Tensor, target: Tensor) -> dict[str, Tensor]:
        return {"loss": _losses(logits.float(), target.float().view(logits.shape)).mean()}

    def decode(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()

    def exported(self, head: nn.Module) -> tuple[nn.Module, str, str]:
        names = json.dumps(self.classes, ensure_ascii=False)
        return head, "logits", f" Their sigmoids are the probabilities of the classes {names}."

    def answers(self, rows: Rows, logits: Logits) -> Answers:
        losses = _losses(whole := torch.cat(list(logits)), rows["target"].float())
        return {"logits": whole.numpy(), "loss": losses.numpy()} | truth_of(rows)

    def score(self, answers: Answers) -> dict[str, float]:
        groups, truth, probabilities = groups_of(answers), answers["truth"], _sigmoid(answers)
        named = probabilities >= self.config.threshold
        precisions = metrics.Precisions(answers["logits"], truth)
        estimates = {
            "mean_average_precision": intervals.share_by_group(precisions.mean, groups),
            "macro_f1": intervals.share_by_group(
                lambda kept: metrics.multilabel_f1(named[kept], truth[kept]), groups
            ),
            "exact_match": intervals.mean_by_group((named == truth).all(1), groups),
        }
        each = zip(self.classes, precisions.average(np.ones(len(truth), bool)), strict=True)
        return {
            "loss": answers["loss"].mean(dtype=float),
            **intervals.flat(estimates),
            "calibration_error": calibration_error(probabilities.ravel(), truth.ravel()),
            **{"average_precision" + intervals.suffix(name): value for name, value in each},
        }

    def draw(self, answers: Answers, folder: Path) -> None:
        truth = answers["truth"]
        draw_calibration(folder / "calibration.png", _sigmoid(answers).ravel(), truth.ravel())

    def mistakes(self, answers: Answers) -> list[Mistake]:
        probabilities, truth = _sigmoid(answers), answers["truth"]
        are_wrong = ((probabilities >= self.config.threshold) != truth).any(1)
        return [
            Mistake(row, self._joined(truth[row]) or NONE, self._name(probabilities[row]) or NONE)
            for row in worst(answers["loss"], are_wrong)
        ]

    def write(self, out: Path, paths: Sequence[str], logits: Logits, more: Columns) -> None:
        probabilities = (row for part in logits for row in self.decode(part))
        outputs.write_labels(out, paths, probabilities, self.classes, more, self._name)

    def _name(self, probabilities: np.ndarray) -> str:
        return self._joined(probabilities >= self.config.threshold)

    def _joined(self, are_present: np.ndarray) -> str:
        return SEPARATOR.join(compress(self.classes, are_present))


def _losses(logits: Tensor, targets: Tensor) -> Tensor:
    """Each class's own cross-entropy, and a softmax's, which tells them apart much sooner."""
    own = F.binary_cross_entropy_with_logits(logits, targets, reduction="none")
    return (own - targets * logits.log_softmax(-1)).sum(-1)


def _sigmoid(answers: Answers) -> np.ndarray:
    return torch.from_numpy(answers["logits"]).sigmoid().numpy()
