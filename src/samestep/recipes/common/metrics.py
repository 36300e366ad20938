"""Metrics of classifiers and of embeddings, as fractions. Labels are int64 class numbers.

A metric over no samples is NaN, which the engine leaves out.
"""

import warnings
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

import samestep

_SIMILARITIES_AT_ONCE = 2**25


def accuracy(predicted: Tensor, labels: Tensor) -> float:
    return (predicted == labels).double().mean().item()


def top_k_accuracy(logits: Tensor, labels: Tensor, k: int) -> float:
    """The share of samples whose class is among the `k` likeliest. logits: (samples, classes)."""
    likeliest = logits.topk(min(k, logits.shape[1])).indices
    return (likeliest == labels[:, None]).any(1).double().mean().item()


def confusion_matrix(scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Counts, (true class, likeliest class). scores: (samples, classes)."""
    classes = scores.shape[1]
    cells = labels * classes + scores.argmax(1)
    return np.bincount(cells, minlength=classes**2).reshape(classes, classes)


def macro_f1(predicted: Tensor, labels: Tensor) -> float:
    """The mean F1 of the classes that occur among the labels or the predictions."""
    both = torch.cat([predicted, labels]).bincount()
    hits = labels[predicted == labels].bincount(minlength=len(both))
    return (2 * hits.double() / both)[both > 0].mean().item()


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
    votes = torch.zeros(len(queries), int(gallery_labels.max()) + 1)
    return votes.scatter_add_(1, gallery_labels[index], (similarity / temperature).exp()).argmax(1)


def probe_predict(queries: Tensor, gallery: Tensor, gallery_labels: Tensor) -> Tensor:
    """Each query's class, by logistic regression on the standardised gallery.

    The penalty is scikit-learn's default (C = 1), so nothing is tuned or stopped on the queries.
    """
    if len(classes := gallery_labels.unique()) == 1:
        return classes.expand(len(queries))
    scaler = samestep.require("sklearn.preprocessing", "audio").StandardScaler()
    probe = samestep.require("sklearn.linear_model", "audio").LogisticRegression(max_iter=200)
    known, asked = (rows.float().nan_to_num(0, 0, 0).numpy() for rows in (gallery, queries))
    # Stopping at max_iter, or classes of one sample, leave the user nothing to fix.
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        probe.fit(scaler.fit_transform(known), gallery_labels.numpy())
    return torch.from_numpy(probe.predict(scaler.transform(asked)))


def number_labels(labels: Sequence[str]) -> tuple[list[str], Tensor]:
    """The classes in order, and each label's place among them, or -1 for none."""
    classes = sorted(set(labels) - {""})
    places = {name: place for place, name in enumerate(classes)}
    return classes, torch.tensor([places.get(label, -1) for label in labels])
