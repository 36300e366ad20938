"""Whether an answer that is given with 80% is right four times in five."""

from pathlib import Path

import numpy as np

from samestep.recipes.common.results.intervals import wilson
from samestep.recipes.common.results.pictures import figure

_BINS = 10


def calibration_error(probabilities: np.ndarray, are_right: np.ndarray) -> float:
    """The expected calibration error: the mean gap between probability and outcome, by bin."""
    counts, claimed, right = _binned(probabilities, are_right)
    return float(np.abs(claimed - right).sum() / counts.sum()) if counts.any() else np.nan


def draw_calibration(out: Path, probabilities: np.ndarray, are_right: np.ndarray) -> None:
    """Each bin's share of right answers with its interval, and below it how many it holds."""
    counts, claimed, right = _binned(probabilities, are_right)
    used = counts > 0
    shares, lows, highs = np.reshape(list(map(wilson, right[used], counts[used])), (-1, 3)).T
    with figure(out, 4.2, 5) as canvas:
        curve, bars = canvas.subplots(2, sharex=True, height_ratios=[4, 1])
        curve.plot([0, 1], [0, 1], color="grey", linewidth=1)
        spread = [shares - lows, highs - shares]
        curve.errorbar(claimed[used] / counts[used], shares, spread, marker="o", elinewidth=0.7)
        error = calibration_error(probabilities, are_right)
        curve.set(ylabel="Share that is right", title=f"Calibration error {error:.3f}")
        bars.bar((np.arange(_BINS) + 0.5) / _BINS, counts, 0.9 / _BINS, color="grey")
        bars.set(xlabel="Probability given", ylabel="Answers")


def _binned(probabilities: np.ndarray, are_right: np.ndarray) -> tuple[np.ndarray, ...]:
    """For each bin its answers, the sum of their probabilities, and how many are right."""
    finite = np.isfinite(probabilities)
    claimed, right = probabilities[finite].astype(float), are_right[finite]
    bins = (claimed * _BINS).astype(int).clip(max=_BINS - 1)
    return tuple(np.bincount(bins, weights, _BINS) for weights in (None, claimed, right))
