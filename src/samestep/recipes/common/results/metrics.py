"""Metrics of classifiers and of embeddings, as fractions. Labels are int64 class numbers.

A metric over no samples is NaN, which the engine leaves out.
"""

import warnings
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

import samestep

_SIMILARITIES_AT_ONCE = 2**25
_LOGITS_AT_ONCE = 2**23
_PROBE_ITERATIONS = 200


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


def nearest(queries: Tensor, gallery: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The cosine similarities and indices of each query's nearest gallery rows, nearest first.

    Both are (queries, min(k, gallery)).
    """
    gallery = F.normalize(gallery.float(), dim=1)
    rows = max(1, _SIMILARITIES_AT_ONCE // max(1, len(gallery)))
    found = [
        (part @ gallery.T).topk(min(k, len(gallery)))
        for part in F.normalize(queries.float(), dim=1).split(rows)
    ]
    return torch.cat([f.values for f in found]), torch.cat([f.indices for f in found])


def knn_predict(
    queries: Tensor, gallery: Tensor, gallery_labels: Tensor, k: int = 20, temperature: float = 0.07
) -> Tensor:
    """Each query's class, by a vote of its `k` nearest weighted with exp(cosine / temperature)."""
    similarity, index = nearest(queries, gallery, k)
    classes = int(gallery_labels.max()) + 1
    rows = max(1, _LOGITS_AT_ONCE // classes)
    labels, weights = gallery_labels[index], (similarity / temperature).exp()
    parts = zip(labels.split(rows), weights.split(rows), strict=True)
    return torch.cat(
        [torch.zeros(len(c), classes).scatter_add_(1, c, w).argmax(1) for c, w in parts]
    )


def probe_predict(queries: Tensor, gallery: Tensor, gallery_labels: Tensor) -> Tensor:
    """Each query's class, by logistic regression on the standardised gallery.

    The penalty is scikit-learn's default (C = 1), so nothing is tuned or stopped on the queries.
    """
    classes, targets = gallery_labels.unique(return_inverse=True)
    if len(classes) == 1:
        return classes.expand(len(queries))
    scaler = samestep.require("sklearn.preprocessing", "audio").StandardScaler()
    known, asked = (rows.float().nan_to_num(0, 0, 0).numpy() for rows in (gallery, queries))
    known, asked = scaler.fit_transform(known), scaler.transform(asked)
    # scikit-learn holds every sample's logits at once, and has another penalty for two classes.
    if len(classes) > 2 and max(len(known), len(asked)) * len(classes) > _LOGITS_AT_ONCE:
        return classes[_probe_in_parts(torch.from_numpy(asked), torch.from_numpy(known), targets)]
    linear_model = samestep.require("sklearn.linear_model", "audio")
    probe = linear_model.LogisticRegression(max_iter=_PROBE_ITERATIONS)
    # Stopping at max_iter, or classes of one sample, leave the user nothing to fix.
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        probe.fit(known, gallery_labels.numpy())
    return torch.from_numpy(probe.predict(asked))


def _probe_in_parts(asked: Tensor, known: Tensor, targets: Tensor) -> Tensor:
    """The same objective and solver, with a few samples' logits in memory at a time."""
    shape = int(targets.max()) + 1, known.shape[1] + 1  # the last column is the bias
    rows = max(1, _LOGITS_AT_ONCE // shape[0])

    def objective(flat: np.ndarray) -> tuple[float, np.ndarray]:
        layer = torch.from_numpy(flat).view(shape).float()
        gradient = F.pad(layer[:, :-1], (0, 1)).double()
        loss = gradient.square().sum().item() / 2
        for part, own in zip(known.split(rows), targets.split(rows), strict=True):
            part = F.pad(part, (0, 1), value=1)
            errors, true = (part @ layer.T).log_softmax(1), (torch.arange(len(own)), own)
            loss -= errors[true].double().sum().item()
            errors.exp_()[true] -= 1
            gradient += errors.T @ part
        return loss / len(known), gradient.flatten().numpy() / len(known)

    options = {"maxiter": _PROBE_ITERATIONS, "gtol": 1e-4}
    found = samestep.require("scipy.optimize", "audio").minimize(
        objective, np.zeros(shape).ravel(), method="L-BFGS-B", jac=True, options=options
    )
    layer = torch.from_numpy(found.x).view(shape).float()
    return torch.cat(
        [F.linear(p, layer[:, :-1], layer[:, -1]).argmax(1) for p in asked.split(rows)]
    )


def number_labels(labels: Sequence[str]) -> tuple[list[str], Tensor]:
    """The classes in order, and each label's place among them, or -1 for none."""
    classes = sorted(set(labels) - {""})
    places = {name: place for place, name in enumerate(classes)}
    return classes, torch.tensor([places.get(label, -1) for label in labels])
