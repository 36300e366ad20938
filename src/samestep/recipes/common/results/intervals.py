"""95% confidence intervals, which a task reports as NAME_low and NAME_high.

Those of shares are score intervals. Unlike a bootstrap's, they keep a width when a small set is
classified perfectly.
"""

from collections.abc import Callable, Mapping, Sequence
from statistics import NormalDist

import numpy as np

import samestep

Estimate = Sequence[float]
"""A score, then the ends of its interval. NaN where it is undefined."""

Metric = Callable[[np.ndarray], float]
"""A score of the samples that a boolean mask keeps."""

UNDEFINED: Estimate = (np.nan, np.nan, np.nan)

_Z = NormalDist().inv_cdf(0.975)
_BLOCKS = 30
_RESAMPLES = 2000


def flat(estimates: Mapping[str, Estimate]) -> dict[str, float]:
    return {
        name + end: float(value)
        for name, estimate in estimates.items()
        for end, value in zip(("", "_low", "_high"), estimate, strict=True)
        if np.isfinite(value)
    }


def suffix(part: str) -> str:
    """What follows a score's name for one class or site. A second slash would have a meaning."""
    return "/" + part.replace("/", "∕")


def score_interval(value: float, variance: Callable[[float], float]) -> Estimate:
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


def wilson(hits: float, total: float) -> Estimate:
    return score_interval(hits / total, lambda p: p * (1 - p) / total) if total else UNDEFINED


def f1_of(share_of_hits: float) -> float:
    """F1 is 2J / (1 + J), where J = TP / (TP + FP + FN) is a plain proportion."""
    return 2 * share_of_hits / (1 + share_of_hits)


def number_groups(names: Sequence[str] | np.ndarray) -> np.ndarray:
    """A sample without a group is its own. So are all where there is only one."""
    distinct, numbers = np.unique(names, return_inverse=True)
    alone = np.equal(names, "") | (len(distinct) == 1)
    numbers = np.where(alone, len(distinct) + np.arange(len(numbers)), numbers)
    return np.unique(numbers, return_inverse=True)[1]


def jackknife(metric: Metric, groups: np.ndarray) -> tuple[float, float, float]:
    """A metric, its standard error, and how many of those a 95% interval reaches.

    Each group is left out in turn. Many groups are first dealt into a few blocks (Kott, 2001).
    """
    value = metric(np.ones(len(groups), bool))
    order = np.random.default_rng(0).permutation(groups.max(initial=0) + 1)
    blocks = order[groups] % _BLOCKS
    if (count := min(len(order), _BLOCKS)) < 2 or not np.isfinite(value):
        return value, np.nan, np.nan
    others = np.array([metric(blocks != block) for block in range(count)])
    others = others[np.isfinite(others)]
    error = np.sqrt((count - 1) * others.var()) if len(others) > 1 else np.nan
    return value, error, samestep.require("scipy.special", "all").stdtrit(count - 1, 0.975)


def share_by_group(metric: Metric, groups: np.ndarray) -> Estimate:
    """For a metric from 0 to 1: Wilson's interval, with as many samples as the groups are worth.

    Few groups widen it further, as in Korn and Graubard (1998).
    """
    value, error, reach = jackknife(metric, groups)
    if not np.isfinite(error):
        return value, np.nan, np.nan
    worth = len(groups) if error == 0 or value in (0, 1) else value * (1 - value) / error**2
    count = min(worth, len(groups)) * (_Z / reach) ** 2
    return score_interval(value, lambda p: p * (1 - p) / count)


def mean_by_group(hits: np.ndarray, groups: np.ndarray) -> Estimate:
    """The share of `hits` that are true."""
    if groups.max(initial=-1) + 1 == len(groups):
        return wilson(hits.sum(), len(hits))
    return share_by_group(lambda kept: hits[kept].mean(), groups)


def regression(predicted: np.ndarray, labels: np.ndarray, groups: np.ndarray) -> dict[str, float]:
    """`mae`, `rmse` and `r2`. The intervals are percentiles of a seeded bootstrap over groups."""
    _, owner = np.unique(groups, return_inverse=True)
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
    return flat(estimates)
