"""Classifying embeddings without training the encoder: by their neighbours, or linearly."""

import warnings
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

import samestep

_SIMILARITIES_AT_ONCE = 2**25
_LOGITS_AT_ONCE = 2**23
_PROBE_ITERATIONS = 200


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
