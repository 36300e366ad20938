"""Subject-level metrics, each with a 95% confidence interval as NAME_low and NAME_high."""

from collections.abc import Callable

import numpy as np

import samestep
from samestep.recipes.common.results import intervals
from samestep.recipes.common.results.answers import Answers
from samestep.recipes.common.results.calibration import calibration_error
from samestep.recipes.common.results.intervals import (
    UNDEFINED,
    Estimate,
    flat,
    score_interval,
    suffix,
    wilson,
)

RIVALS = ("baseline", "covariates", "site")
"""What else answers for each scan. Its headline scores are given as RIVAL_SCORE."""

_HEADLINE = ("auc", "accuracy", "mae")


def by_subject(
    labels: np.ndarray, subjects: np.ndarray
) -> tuple[np.ndarray, Callable[[np.ndarray], np.ndarray]]:
    """Each subject's first row, and a way to average its rows. If its labels differ, all stay."""
    _, first, owner = np.unique(subjects, return_index=True, return_inverse=True)
    mixed = np.isin(owner, owner[labels != labels[first][owner]])
    units = np.where(mixed, np.arange(len(owner)), first[owner])
    kept, unit, counts = np.unique(units, return_inverse=True, return_counts=True)

    def average(values: np.ndarray) -> np.ndarray:
        sums = np.zeros((len(kept), *values.shape[1:]))
        np.add.at(sums, unit, values)
        return (sums.T / counts).T

    return kept, average


def scores(answers: Answers, positive: int) -> dict[str, float]:
    """The network's, its rivals', and the network's within each site."""
    network, truth, subjects = answers["answer"], answers["truth"], answers["subject"]

    def of(values: np.ndarray, kept: np.ndarray | slice = slice(None)) -> dict[str, float]:
        if values.ndim == 1:
            return intervals.regression(values[kept], truth[kept], subjects[kept])
        return classification(values[kept], truth[kept], positive)

    def headline(found: dict[str, float], before: str = "", after: str = "") -> dict[str, float]:
        ends = ((name, end) for name in _HEADLINE for end in ("", "_low", "_high"))
        return {before + n + after + end: found[n + end] for n, end in ends if n + end in found}

    found = of(network)
    if network.ndim > 1 and np.isfinite(network).all():
        are_right = answers["predicted"] == truth
        found["calibration_error"] = calibration_error(answers["probability"], are_right)
    for rival in filter(answers.__contains__, RIVALS):
        found |= headline(of(answers[rival]), before=f"{rival}_")
    sites = answers.get("site_name", np.array([]))
    if len(names := sorted(set(sites) - {""})) > 1 and network.ndim > 1:
        found |= flat({"within_site_auc": _within_sites(network, truth, sites, subjects)})
    for name in names:
        found |= headline(of(network, sites == name), after=suffix(name))
    return found


def error(answers: np.ndarray, truth: np.ndarray) -> float:
    """The mean absolute error, or 1 − AUC."""
    if answers.ndim == 1:
        return np.abs(answers - truth).mean()
    return 1 - _mean_auc(_ordered_pairs(answers, truth))


def _mean_auc(counts: np.ndarray) -> float:
    ordered, pairs = counts[:, counts[1] > 0]
    return np.mean(ordered / pairs) if len(pairs) else np.nan


def _ordered_pairs(probabilities: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """For each class: in how many pairs with another its own has the higher score, of how many."""
    counts = []
    for number, own in enumerate(probabilities.T):
        others, members = np.sort(own[truth != number]), own[truth == number]
        below = sum(others.searchsorted(members, side).sum() for side in ("left", "right")) / 2
        counts.append((below, len(others) * len(members)))
    return np.transpose(counts)


def _within_sites(
    probabilities: np.ndarray, truth: np.ndarray, sites: np.ndarray, subjects: np.ndarray
) -> Estimate:
    """The AUC over pairs of subjects from one site, which knowing the site cannot raise."""
    members = [sites == name for name in np.unique(sites) if name]

    def auc(kept: np.ndarray) -> float:
        counts = [_ordered_pairs(probabilities[own & kept], truth[own & kept]) for own in members]
        return _mean_auc(np.sum(counts, 0))

    if not np.isfinite(probabilities).all():
        return UNDEFINED
    return intervals.share_by_group(auc, intervals.number_groups(subjects.astype(str)))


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
    recalls = [wilson(*pair) for pair in zip(hits, true, strict=True)]
    either = true + predicted - hits
    estimates = {
        "accuracy": wilson(hits.sum(), total),
        "auc": _mean([_auc(probabilities[:, c], labels == c) for c in scored]),
        "balanced_accuracy": _independent_mean(recalls),
        "f1": _mean([list(map(intervals.f1_of, wilson(hits[c], either[c]))) for c in scored]),
        "sensitivity": _independent_mean([recalls[c] for c in scored]),
        "specificity": _mean([wilson(total - either[c], total - true[c]) for c in scored]),
    }
    return flat(estimates)


def _auc(scores: np.ndarray, is_positive: np.ndarray) -> Estimate:
    """With Hanley and McNeil's variance, in the symmetric form of Newcombe (2006)."""
    m, n = int(is_positive.sum()), int((~is_positive).sum())
    if m == 0 or n == 0 or not np.isfinite(scores).all():
        return UNDEFINED

    def variance(a: float) -> float:
        return a * (1 - a) * (1 + ((m + n) / 2 - 1) * ((1 - a) / (2 - a) + a / (1 + a))) / (m * n)

    auc = samestep.require("sklearn.metrics", "mri").roc_auc_score(is_positive, scores)
    return score_interval(auc, variance)


def _mean(estimates: list[Estimate]) -> Estimate:
    """Averaging the ends errs on the wide side, however the parts are correlated."""
    return np.mean(estimates, axis=0).tolist()


def _independent_mean(estimates: list[Estimate]) -> Estimate:
    """The distances to the ends add in squares, as standard errors do."""
    values, lows, highs = np.transpose(estimates)
    below, above = (float(np.linalg.norm(values - ends)) / len(values) for ends in (lows, highs))
    return values.mean(), values.mean() - below, values.mean() + above
