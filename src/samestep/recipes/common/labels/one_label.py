"""Each file belongs to one class."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

import samestep
from samestep.data import Collection
from samestep.recipes.common.labels.checks import why_not_classes
from samestep.recipes.common.labels.kind import Columns, Kind, Logits, groups_of, truth_of
from samestep.recipes.common.results import intervals, metrics, outputs, pictures
from samestep.recipes.common.results.answers import Answers, Rows
from samestep.recipes.common.results.calibration import calibration_error, draw_calibration
from samestep.recipes.common.results.mistakes import Mistake, worst


class OneLabel(Kind):
    best = "max:accuracy"

    def describe(self, files: Collection, training: Collection, noun: str) -> dict[str, Any]:
        if len(files.classes) < 2:
            raise lacks_classes(self.config, noun)
        if self.config.check_labels and (why := self.doubt(files)):
            raise samestep.InputError(
                f"{self.config.data}: {why}, or give check_labels=false to train on them as they "
                "are."
            )
        return {"classes": files.classes}

    def doubt(self, files: Collection) -> str | None:
        return why_not_classes(files)

    def stratum(self, label: str) -> str:
        return label

    def classes_in(self, label: str) -> list[str]:
        return [label]

    def encode(self, files: Collection) -> np.ndarray:
        return files.targets(self.classes)

    def loss(self, logits: Tensor, target: Tensor) -> dict[str, Tensor]:
        return {
            "loss": F.cross_entropy(logits, target),
            "accuracy": (logits.argmax(1) == target).float().mean(),
        }

    def decode(self, logits: Tensor) -> Tensor:
        return logits.softmax(-1)

    def exported(self, head: nn.Module) -> tuple[nn.Module, str, str]:
        names = json.dumps(self.classes, ensure_ascii=False)
        return head, "logits", f" Their softmax is over the classes {names}."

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
        return dict(zip(names, columns, strict=True)) | truth_of(rows)

    def score(self, answers: Answers) -> dict[str, float]:
        groups, are_right = groups_of(answers), answers["predicted"] == answers["truth"]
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
        rows, probability = answers["row"], answers["probability"]
        return [
            Mistake(rows[i], names[truth[i]], names[predicted[i]], probability[i])
            for i in worst(answers["loss"], predicted != truth)
        ]

    def write(self, out: Path, paths: Sequence[str], logits: Logits, more: Columns) -> None:
        probabilities = (row for part in logits for row in self.decode(part))
        outputs.write_labels(out, paths, probabilities, self.classes, more)


def lacks_classes(config: Any, noun: str) -> samestep.InputError:
    return samestep.InputError(
        f"A classifier needs {noun}s of two or more classes, which {config.data} does not have. "
        "Give a folder with one subfolder for each class, or a table with path and label columns. "
        "label=NAME names another column."
    )
