"""Each file has a number, which the network learns standardised."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

import samestep
from samestep.data import Collection, write_csv
from samestep.recipes.common.labels.kind import Columns, Decoded, Kind, Logits, groups_of, truth_of
from samestep.recipes.common.results import intervals, pictures
from samestep.recipes.common.results.answers import Answers, Rows
from samestep.recipes.common.results.mistakes import Mistake, worst


class Quantity(Kind):
    best = "min:mae"
    outputs = 1

    def describe(self, files: Collection, training: Collection, noun: str) -> dict[str, Any]:
        files.numbers()  # refuses a label that is no number, in any split
        values = training.numbers()
        if values.min() == values.max():
            raise samestep.InputError(
                f"Every training {noun} has the label {values[0]:g}. Choose another with "
                "label=NAME."
            )
        return {"classes": (), "label_mean": values.mean(), "label_deviation": values.std()}

    def stratum(self, label: str) -> str:
        return "any"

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
        return Decoded(head, self), "value", " They are in the label's unit."

    def answers(self, rows: Rows, logits: Logits) -> Answers:
        whole, targets = torch.cat(list(logits)).double(), rows["target"].double()
        values = {"predicted": self.decode(whole), "truth": self.decode(targets)}
        values["loss"] = (whole - targets)[:, 0].square()
        return truth_of(rows) | {name: column.numpy() for name, column in values.items()}

    def score(self, answers: Answers) -> dict[str, float]:
        errors = intervals.regression(answers["predicted"], answers["truth"], groups_of(answers))
        return {"loss": answers["loss"].mean(), "mae": math.nan, **errors}

    def draw(self, answers: Answers, folder: Path) -> None:
        pictures.draw_against_truth(folder, answers["predicted"], answers["truth"])

    def mistakes(self, answers: Answers) -> list[Mistake]:
        rows, predicted, truth = answers["row"], answers["predicted"], answers["truth"]
        return [
            Mistake(rows[i], f"{truth[i]:.4g}", f"{predicted[i]:.4g}")
            for i in worst(answers["loss"])
        ]

    def write(self, out: Path, paths: Sequence[str], logits: Logits, more: Columns) -> None:
        values = (f"{v:.7g}" for part in logits for v in self.decode(part.double()).tolist())
        write_csv(out, ["path", "label", *more], zip(paths, values, *more.values(), strict=True))
