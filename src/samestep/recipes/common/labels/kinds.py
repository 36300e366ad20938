"""What a classifier says of a file: one label, several, a quantity, or when each class occurs."""

import json
import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

import samestep
from samestep.data import Collection, write_csv
from samestep.recipes.common.events import detection
from samestep.recipes.common.events.detection import Answers, Rows
from samestep.recipes.common.events.tables import with_events
from samestep.recipes.common.labels.checks import describe_quantity, why_not_classes
from samestep.recipes.common.labels.lists import SEPARATOR, read_label_lists, single_labels
from samestep.recipes.common.results import intervals, metrics, outputs, pictures
from samestep.recipes.common.results.calibration import calibration_error, draw_calibration
from samestep.recipes.common.results.mistakes import Mistake, worst

log = logging.getLogger(__name__)

Logits = Iterator[Tensor]
"""Those of an evaluation's rows, in consecutive parts."""

Columns = Mapping[str, Sequence[Any]]

_NONE = "(none)"


def kind_of(config: Any) -> "OneLabel":
    if config.events:
        return Events(config)
    kind = SeveralLabels if config.multilabel else Quantity if config.regression else OneLabel
    return kind(config)


class OneLabel:
    """Each file belongs to one class. The other kinds replace what differs for them.

    `answers` reduces an evaluation to arrays that need no model to be scored and drawn, and that
    can be joined with those of another fold.
    """

    best: ClassVar[str] = "max:accuracy"
    top: Sequence[int] = ()
    """For each k, `topK_accuracy` is scored too."""

    def __init__(self, config: Any) -> None:
        self.config, self.classes = config, config.classes
        self.outputs = len(config.classes)

    # The data

    def read(self, files: Collection) -> Collection:
        """`files`, each with its label in the form that the other methods expect."""
        return files

    def describe(self, files: Collection, training: Collection) -> dict[str, Any]:
        """The settings that come from the labels."""
        if self.config.check_labels and (why := why_not_classes(files)):
            raise samestep.InputError(
                f"{self.config.data}: {why}, or give check_labels=false to train on them as they "
                "are."
            )
        return {"classes": files.classes}

    def strata(self, files: Collection) -> Sequence[str]:
        """What a split keeps in proportion."""
        return files.labels or [""] * len(files)

    def classes_in(self, label: str) -> list[str]:
        return [label]

    def encode(self, files: Collection) -> np.ndarray:
        return files.targets(self.classes)

    # The network

    def loss(self, logits: Tensor, target: Tensor) -> dict[str, Tensor]:
        return {
            "loss": F.cross_entropy(logits, target),
            "accuracy": (logits.argmax(1) == target).float().mean(),
        }

    def decode(self, logits: Tensor) -> Tensor:
        return logits.softmax(-1)

    def exported(self, head: nn.Module) -> tuple[nn.Module, str, str]:
        """The end of the exported network, its output's name, and how to read that."""
        names = json.dumps(self.classes, ensure_ascii=False)
        return head, "logits", f" Their softmax is over the classes {names}."

    # The results

    def answers(self, rows: Rows, logits: Logits) -> Answers:
        targets, parts, done = rows["target"], [], 0
        for part in logits:
            own = targets[done : (done := done + len(part))]
            probability, predicted = part.softmax(1).max(1)
            ahead = (~(part <= part.gather(1, own[:, None]))).sum(1)
            losses = F.cross_entropy(part, own, reduction="none")
            parts.append((predicted, probability, ahead, losses))
        columns = (torch.cat(column).numpy() for column in zip(*parts, strict=True))
        names = "predicted", "probability", "ahead", "loss"
        return dict(zip(names, columns, strict=True)) | _truth(rows)

    def score(self, answers: Answers) -> dict[str, float]:
        groups, are_right = _groups(answers), answers["predicted"] == answers["truth"]
        predicted, truth = (torch.from_numpy(answers[name]) for name in ("predicted", "truth"))
        estimates = {
            "accuracy": intervals.mean_by_group(are_right, groups),
            "macro_f1": intervals.share_by_group(
                lambda kept: metrics.macro_f1(predicted[kept], truth[kept]), groups
            ),
        }
        for k in self.top:
            estimates[f"top{k}_accuracy"] = intervals.mean_by_group(answers["ahead"] < k, groups)
        return {
            "loss": answers["loss"].mean(dtype=float),
            **intervals.flat(estimates),
            "calibration_error": calibration_error(answers["probability"], are_right),
        }

    def draw(self, answers: Answers, folder: Path) -> None:
        predicted, truth = answers["predicted"], answers["truth"]
        pictures.draw_confusion_matrix(folder / "confusion.png", predicted, truth, self.classes)
        draw_calibration(folder / "calibration.png", answers["probability"], predicted == truth)

    def mistakes(self, answers: Answers) -> list[Mistake]:
        names, predicted, truth = self.classes, answers["predicted"], answers["truth"]
        return [
            Mistake(row, names[truth[row]], names[predicted[row]], answers["probability"][row])
            for row in worst(answers["loss"], predicted != truth)
        ]

    def write(self, out: Path, paths: Sequence[str], logits: Logits, more: Columns) -> None:
        probabilities = (row for part in logits for row in self.decode(part))
        outputs.write_labels(out, paths, probabilities, self.classes, more, self._name)

    def _name(self, probabilities: np.ndarray) -> str:
        return str(self.classes[probabilities.argmax()])


class SeveralLabels(OneLabel):
    """Each class is present or absent, whatever the others are."""

    best = "max:mean_average_precision"

    def read(self, files: Collection) -> Collection:
        return read_label_lists(files, self.classes)

    def describe(self, files: Collection, training: Collection) -> dict[str, Any]:
        owners, labels = single_labels(files)
        if not owners:
            raise samestep.InputError(
                f"{self.config.data} gives no file a label. Give a table with a column label, or "
                "with a column of 1 and 0 for each class. label=NAME names another column."
            )
        if len(set(owners)) == len(owners) and not self.config.events:
            log.warning("No file has more than one label. In a cell, put ; between them.")
        return {"classes": labels.classes}

    def strata(self, files: Collection) -> Sequence[str]:
        return ["some" if label else "none" for label in super().strata(files)]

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
        return {"logits": whole.numpy(), "loss": losses.numpy()} | _truth(rows)

    def score(self, answers: Answers) -> dict[str, float]:
        groups, truth, probabilities = _groups(answers), answers["truth"], _sigmoid(answers)
        named, precisions = (
            probabilities >= self.config.threshold,
            metrics.Precisions(answers["logits"], truth),
        )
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
            **{f"average_precision/{detection.part(name)}": value for name, value in each},
        }

    def draw(self, answers: Answers, folder: Path) -> None:
        truth = answers["truth"]
        draw_calibration(folder / "calibration.png", _sigmoid(answers).ravel(), truth.ravel())

    def mistakes(self, answers: Answers) -> list[Mistake]:
        probabilities, truth = _sigmoid(answers), answers["truth"]
        are_wrong = ((probabilities >= self.config.threshold) != truth).any(1)
        return [
            Mistake(row, self._joined(truth[row]) or _NONE, self._name(probabilities[row]) or _NONE)
            for row in worst(answers["loss"], are_wrong)
        ]

    def _name(self, probabilities: np.ndarray) -> str:
        return self._joined(probabilities >= self.config.threshold)

    def _joined(self, are_present: np.ndarray) -> str:
        return SEPARATOR.join(self.classes[number] for number in np.flatnonzero(are_present))


class Events(SeveralLabels):
    """Each class is present or absent at each moment. An evaluation's rows are pieces of files."""

    best = "max:event_f1"

    def read(self, files: Collection) -> Collection:
        return with_events(files, self.config.data)

    def answers(self, rows: Rows, logits: Logits) -> Answers:
        return detection.outcomes(rows) | {"loss": np.array(rows["loss"])}

    def score(self, answers: Answers) -> dict[str, float]:
        loss = np.average(answers["loss"], weights=answers["seconds"])
        return {"loss": loss, **detection.event_scores(answers, self.classes)}

    def draw(self, answers: Answers, folder: Path) -> None:
        draw_calibration(folder / "calibration.png", answers["score"], answers["is_true"])

    def mistakes(self, answers: Answers) -> list[Mistake]:
        """The surest false alarms and the longest misses, in turn."""
        scores, spans = answers["score"], answers["span"]
        alarms = worst(scores, ~answers["is_true"])
        misses = worst(spans[:, 1] - spans[:, 0], np.isnan(scores))
        places = np.full(len(scores), np.nan)
        places[alarms], places[misses] = range(len(alarms)), range(len(misses))
        mistakes = []
        for at in worst(-places):
            name = self.classes[answers["class"][at]]
            true, said, score = (name, _NONE, None) if at in misses else (_NONE, name, scores[at])
            mistakes.append(Mistake(answers["row"][at], true, said, score, tuple(spans[at])))
        return mistakes


class Quantity(OneLabel):
    """Each file has a number, which the network learns standardised."""

    best = "min:mae"

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.outputs = 1

    def describe(self, files: Collection, training: Collection) -> dict[str, Any]:
        return describe_quantity(files, training, "file")

    def strata(self, files: Collection) -> Sequence[str]:
        return ["any"] * len(files)

    def classes_in(self, label: str) -> list[str]:
        return []

    def encode(self, files: Collection) -> np.ndarray:
        standardised = (files.numbers() - self.config.label_mean) / self.config.label_deviation
        return standardised.astype(np.float32)[:, None]

    def loss(self, logits: Tensor, target: Tensor) -> dict[str, Tensor]:
        return {"loss": F.mse_loss(logits.float(), target)}

    def decode(self, logits: Tensor) -> Tensor:
        return logits[:, 0] * self.config.label_deviation + self.config.label_mean

    def exported(self, head: nn.Module) -> tuple[nn.Module, str, str]:
        return _Decoded(head, self), "value", " They are in the label's unit."

    def answers(self, rows: Rows, logits: Logits) -> Answers:
        whole, targets = torch.cat(list(logits)).double(), rows["target"].double()
        values = {"predicted": self.decode(whole), "truth": self.decode(targets)}
        values["loss"] = (whole - targets)[:, 0].square()
        return _truth(rows) | {name: column.numpy() for name, column in values.items()}

    def score(self, answers: Answers) -> dict[str, float]:
        errors = intervals.regression(answers["predicted"], answers["truth"], _groups(answers))
        return {"loss": answers["loss"].mean(), "mae": math.nan, **errors}

    def draw(self, answers: Answers, folder: Path) -> None:
        pictures.draw_against_truth(folder, answers["predicted"], answers["truth"])

    def mistakes(self, answers: Answers) -> list[Mistake]:
        predicted, truth = answers["predicted"], answers["truth"]
        return [
            Mistake(r, f"{truth[r]:.4g}", f"{predicted[r]:.4g}") for r in worst(answers["loss"])
        ]

    def write(self, out: Path, paths: Sequence[str], logits: Logits, more: Columns) -> None:
        values = (f"{v:.7g}" for part in logits for v in self.decode(part.double()).tolist())
        write_csv(out, ["path", "label", *more], zip(paths, values, *more.values(), strict=True))


class _Decoded(nn.Module):
    def __init__(self, head: nn.Module, kind: Quantity) -> None:
        super().__init__()
        self.head, self.kind = head, kind

    def forward(self, embeddings: Tensor) -> Tensor:
        return self.kind.decode(self.head(embeddings))


def _losses(logits: Tensor, targets: Tensor) -> Tensor:
    """Each class's own cross-entropy, and a softmax's, which tells them apart much sooner."""
    own = F.binary_cross_entropy_with_logits(logits, targets, reduction="none")
    return (own - targets * logits.log_softmax(-1)).sum(-1)


def _truth(rows: Rows) -> Answers:
    targets = rows["target"].numpy()
    return {"truth": targets, "group": np.array(rows.get("group", [""] * len(targets)))}


def _groups(answers: Answers) -> np.ndarray:
    return intervals.number_groups(answers["group"])


def _sigmoid(answers: Answers) -> np.ndarray:
    return torch.from_numpy(answers["logits"]).sigmoid().numpy()
