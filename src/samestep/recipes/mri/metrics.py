"""Subject-level metrics, each with a 95% confidence interval as NAME_low and NAME_high.

The intervals for classes are score intervals. Unlike a bootstrap's, they keep a width when a small
set is classified perfectly.
"""

from collections.abc import Callable, Sequence
from statistics import NormalDist

import numpy as np

import samestep

_Z = NormalDist().inv_cdf(0.975)
_RESAMPLES = 2000

Estimate = Sequence[float]
"""A score, then the ends of its interval. NaN where it is undefined."""

_UNDEFINED: Estimate = (np.nan, np.nan, np.nan)


def by_subject(
    values: np.ndarray, labels: np.ndarray, subjects: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Average each subject's rows of `values`, unless the subject's labels differ."""
    _, first, owner = np.unique(subjects, return_index=True, return_inverse=True)
    mixed = np.isin(owner, owner[labels != labels[first][owner]])
    units = np.where(mixed, np.arange(len(owner)), first[owner])
    kept, unit, counts = np.unique(units, return_inverse=True, return_counts=True)
    sums = np.zeros((len(kept), *values.shape[1:]))
    np.add.at(sums, unit, values)
    return (sums.T / counts).T, labels[kept], subjects[kept]


def classification(
    probabilities: np.ndarray, labels: np.ndarray, positive: int
) -> dict[str, float]:
    """With more than two classes, each class is taken against the rest and `positive` is unused."""
    (total, classes), likeliest = probabilities.shape, probabilities.argmax(1)
    hits, true, predicted = (
        np.bincount(each, minlength=classes)
        for each in (labels[labels == likeliest], labels, likeliest)
    )
    scored = [positive] if classes == 2 else range(classes)
    recalls = [_wilson(*pair) for pair in zip(hits, true, strict=True)]
    either = true + predicted - hits
    estimates = {
        "accuracy": _wilson(hits.sum(), total),
        "auc": _mean([_auc(probabilities[:, c], labels == c) for c in scored]),
        "balanced_accuracy": _independent_mean(recalls),
        "f1": _mean([_f1(hits[c], either[c]) for c in scored]),
        "sensitivity": _independent_mean([recalls[c] for c in scored]),
        "specificity": _mean([_wilson(total - either[c], total - true[c]) for c in scored]),
    }
    return _flat(estimates)


def regression(predicted: np.ndarray, labels: np.ndarray, subjects: np.ndarray) -> dict[str, float]:
    """The intervals are percentiles of a seeded bootstrap over subjects."""
    _, owner = np.unique(subjects, return_inverse=True)
    error, spread = predicted - labels, labels - labels[0]
    terms = (np.ones(len(labels)), np.abs(error), error**2, spread, spread**2)
    totals = np.stack([np.bincount(owner, term) for term in terms], axis=1)
    rng, n = np.random.default_rng(0), len(totals)
    sums = [totals.sum(0), *(totals[rng.integers(n, size=n)].sum(0) for _ in range(_RESAMPLES))]
    count, absolute, squared, first_moment, second_moment = np.transpose(sums)
    variation = second_moment - first_moment**2 / count
    draws = {
        "mae": absolute / count,
        "rmse": np.sqrt(squared / count),
        "r2": 1 - squared / np.where(variation > 1e-12 * second_moment, variation, np.nan),
    }
    estimates: dict[str, Estimate] = {}
    for name, values in draws.items():
        defined = values[1:][np.isfinite(values[1:])]
        low, high = np.percentile(defined, [2.5, 97.5]) if n > 1 and len(defined) else [np.nan] * 2
        estimates[name] = (values[0], low, high)
    return _flat(estimates)


def _flat(estimates: dict[str, Estimate]) -> dict[str, float]:
    return {
        name + end: float(value)
        for name, estimate in estimates.items()
        for end, value in zip(("", "_low", "_high"), estimate, strict=True)
        if np.isfinite(value)
    }


def _score_interval(value: float, variance: Callable[[float], float]) -> Estimate:
    """Every true value in [0, 1] that lies within z of its own standard errors of `value`."""
    ends = []
    for outer in (0.0, 1.0):
        inner = value
        for _ in range(50):
            middle = (inner + outer) / 2
            if (middle - value) ** 2 <= _Z**2 * variance(middle):
                inner = middle
            else:
                outer = middle
        ends.append(inner)
    return value, *ends


def _wilson(hits: int, total: int) -> Estimate:
    return _score_interval(hits / total, lambda p: p * (1 - p) / total) if total else _UNDEFINED


def _f1(hits: int, either: int) -> Estimate:
    """F1 is 2J / (1 + J), where J = TP / (TP + FP + FN) is a plain proportion."""
    return [2 * j / (1 + j) for j in _wilson(hits, either)]


def _auc(scores: np.ndarray, is_positive: np.ndarray) -> Estimate:
    """With Hanley and McNeil's variance, in the symmetric form of Newcombe (2006)."""
    m, n = int(is_positive.sum()), int((~is_positive).sum())
    if m == 0 or n == 0 or not np.isfinite(scores).all():
        return _UNDEFINED

    def variance(a: float) -> float:
        return a * (1 - a) * (1 + ((m + n) / 2 - 1) * ((1 - a) / (2 - a) + a / (1 + a))) / (m * n)

    auc = samestep.require("sklearn.metrics", "mri").roc_auc_score(is_positive, scores)
    return _score_interval(auc, variance)


def _mean(estimates: list[Estimate]) -> Estimate:
    """Averaging the ends errs on the wide side, however the parts are correlated."""
    return np.mean(estimates, axis=0).tolist()


def _independent_mean(estimates: list[Estimate]) -> Estimate:
    """The distances to the ends add in squares, as standard errors do."""
    values, lows, highs = np.transpose(estimates)
    below, above = (float(np.linalg.norm(values - ends)) / len(values) for ends in (lows, highs))
    return values.mean(), values.mean() - below, values.mean() + above
