"""Scores of classifiers and of embeddings. Labels are int64 class numbers; scores are fractions.

A score over no samples is NaN, which the engine leaves out.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

_SIMILARITIES_AT_ONCE = 2**25


def accuracy(predicted: Tensor, labels: Tensor) -> float:
    return (predicted == labels).double().mean().item()


def top_k_accuracy(logits: Tensor, labels: Tensor, k: int) -> float:
    """The share of samples whose class is among the `k` likeliest. logits: (samples, classes)."""
    likeliest = logits.topk(min(k, logits.shape[1])).indices
    return (likeliest == labels[:, None]).any(1).double().mean().item()


def confusion_matrix(predicted: Tensor, labels: Tensor, classes: int) -> Tensor:
    """Counts, with a row for each true class and a column for each predicted one."""
    return torch.bincount(labels * classes + predicted, minlength=classes**2).view(classes, classes)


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
    classes, targets = gallery_labels.unique(return_inverse=True)
    deviation, mean = torch.std_mean(gallery.float(), dim=0, correction=0)
    deviation = torch.where(deviation > 1e-6 * deviation.max(), deviation, 1.0)
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast("cpu", enabled=False):
        inputs, targets = (gallery - mean) / deviation, targets.clone()
        weight = torch.zeros(len(classes), inputs.shape[1], requires_grad=True)
        bias = torch.zeros(len(classes), requires_grad=True)
        optimizer = torch.optim.LBFGS(
            [weight, bias],
            max_iter=200,
            tolerance_grad=1e-4,
            history_size=10,
            line_search_fn="strong_wolfe",
        )

        def objective() -> Tensor:
            optimizer.zero_grad()
            loss = F.cross_entropy(F.linear(inputs, weight, bias), targets)
            loss = loss + weight.square().sum() / (2 * len(inputs))
            loss.backward()
            return loss.detach()

        optimizer.step(objective)
    return classes[F.linear((queries - mean) / deviation, weight.detach(), bias.detach()).argmax(1)]


def number_labels(labels: Sequence[str]) -> tuple[list[str], Tensor]:
    """The classes in order, and each label's place among them, or -1 for none."""
    classes = sorted(set(labels) - {""})
    places = {name: place for place, name in enumerate(classes)}
    return classes, torch.tensor([places.get(label, -1) for label in labels])
