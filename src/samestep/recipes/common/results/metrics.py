"""Metrics of classifiers, as fractions. Labels are int64 class numbers.

A metric over no samples is NaN, which the engine leaves out.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor


def accuracy(predicted: Tensor, labels: Tensor) -> float:
    return (predicted == labels).double().mean().item()


def confusion_rows(predicted: np.ndarray, labels: np.ndarray, classes: int) -> Iterator[np.ndarray]:
    """For each true class, how often each class is predicted. The whole matrix may not fit."""
    return (np.bincount(predicted[labels == true], minlength=classes) for true in range(classes))


def macro_f1(predicted: Tensor, labels: Tensor) -> float:
    """The mean F1 of the classes that occur among the labels or the predictions."""
    both = torch.cat([predicted, labels]).bincount()
    hits = labels[predicted == labels].bincount(minlength=len(both))
    return (2 * hits.double() / both)[both > 0].mean().item()


def multilabel_f1(named: np.ndarray, truth: np.ndarray) -> float:
    """The same for several labels. Both are boolean (samples, classes)."""
    both = named.sum(0) + truth.sum(0)
    return (2 * (named & truth).sum(0)[both > 0] / both[both > 0]).mean() if both.any() else np.nan


class Precisions:
    """Average precision as scikit-learn defines it, for many subsets with a single sort."""

    def __init__(self, scores: np.ndarray, truth: np.ndarray) -> None:
        """Both are (samples, classes)."""
        self._classes = []
        for own, is_true in zip(-np.nan_to_num(scores.T, nan=-np.inf), truth.T, strict=True):
            order = np.argsort(own)
            true = order[is_true[order]]
            # Ties are passed together.
            reached = [np.searchsorted(own[each], own[true], "right") - 1 for each in (order, true)]
            self._classes.append((order, true, *reached))

    def average(self, kept: np.ndarray) -> np.ndarray:
        """Of each class, over the samples that a mask keeps. NaN for one that none of them has."""
        values = np.full(len(self._classes), np.nan)
        for number, (order, true, among_all, among_true) in enumerate(self._classes):
            if (own := kept[true]).any():
                hits, answers = own.cumsum()[among_true], kept[order].cumsum()[among_all]
                values[number] = (hits[own] / answers[own]).mean()
        return values

    def mean(self, kept: np.ndarray) -> float:
        values = self.average(kept)
        return np.nanmean(values) if np.isfinite(values).any() else np.nan
