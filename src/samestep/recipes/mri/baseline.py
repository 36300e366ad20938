"""The linear model that a network has to beat: on the same voxels, fitted to the same scans."""

import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch.nn import functional as F

import samestep
from samestep.data import Prepared, replacing
from samestep.recipes.common.errors import as_input_error
from samestep.recipes.mri import labels
from samestep.recipes.mri.settings import Config

FILE = "baseline.npz"
MOST_SCANS, MOST_CLASSES = 2000, 100

_SIDE = 16
_RIDGE_PENALTIES = np.logspace(-2, 6, 17)
_ABSENT = -30.0  # The logit of a class that has no training scan.


class Linear(NamedTuple):
    weights: np.ndarray
    """(features, outputs)."""
    bias: np.ndarray

    @classmethod
    def fit(cls, features: np.ndarray, targets: np.ndarray, config: Config) -> "Linear":
        """On standardised features: logistic regression with C = 1, or ridge regression.

        The penalty of the latter is chosen by leaving out one scan at a time.
        """
        models = samestep.require("sklearn.linear_model", "mri")
        mean, deviation = features.mean(0), features.std(0)
        deviation[deviation < 1e-9] = 1
        standardised, outputs = (features - mean) / deviation, len(config.classes) or 1
        weights, bias = np.zeros((features.shape[1], outputs)), np.full(outputs, _ABSENT)
        if len(seen := np.unique(targets)) == 1:
            bias[0 if config.regression else seen] = seen[0] if config.regression else 0
            return cls(weights, bias)
        with warnings.catch_warnings(action="ignore"):  # They leave the user nothing to fix.
            if config.regression:
                model = models.RidgeCV(_RIDGE_PENALTIES).fit(standardised, targets)
                weights[:, 0], bias[0] = model.coef_, model.intercept_
            else:
                model = models.LogisticRegression(max_iter=200).fit(standardised, targets)
                # Of two classes, the first has the logit 0.
                bias[seen], fitted = 0, seen[-len(model.coef_) :]
                weights[:, fitted], bias[fitted] = model.coef_.T, model.intercept_
        weights /= deviation[:, None]
        return cls(weights, bias - mean @ weights)

    def answer(self, features: np.ndarray, config: Config) -> np.ndarray:
        """As the network's."""
        outputs = torch.from_numpy(features @ self.weights + self.bias)
        return labels.kind_of(config).decode(outputs).float().numpy()

    def save(self, run: Path) -> None:
        with replacing(run / FILE) as temporary, temporary.open("wb") as file:
            np.savez(file, weights=self.weights, bias=self.bias)

    @classmethod
    def load(cls, run: Path) -> "Linear":
        fix = "Delete it. The baseline is then fitted again, to the data's training scans."
        with as_input_error(f"{run / FILE} is damaged", fix), np.load(run / FILE) as file:
            return cls(file["weights"], file["bias"])


def coarse_voxels(volumes: Prepared) -> np.ndarray:
    """(scans, features): each volume averaged down to 16³ values a channel. Unreadable is zero."""

    def averaged(volume: np.ndarray) -> np.ndarray:
        channels = torch.tensor(volume).float().reshape(*volume.shape[:3], -1).movedim(3, 0)
        return F.adaptive_avg_pool3d(channels, min(_SIDE, len(volume))).flatten().numpy()

    rows = [averaged(volumes[index]) for index in volumes.readable]
    features = np.zeros((len(volumes), len(rows[0])))
    features[volumes.readable] = rows
    return features
