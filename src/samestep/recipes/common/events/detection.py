"""From probabilities over time to events, and from those to scores.

An event lasts from the first step at the threshold to the last. In between it may sink to half.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from samestep.recipes.common.results import intervals
from samestep.recipes.common.results.answers import Answers, Rows
from samestep.recipes.common.results.calibration import calibration_error
from samestep.recipes.common.results.intervals import f1_of, suffix

_HELD = 0.5  # Of the threshold.


class Found(NamedTuple):
    start: float
    end: float
    number: int
    """Of its class."""
    score: float
    """Its highest probability."""
    row: int
    """Of the piece in which it begins."""


def stretches(probabilities: np.ndarray, steps: np.ndarray, threshold: float) -> np.ndarray:
    """Where a class stays over half the threshold in a piece. The next piece may continue it.

    probabilities: (steps, classes). Returns (stretches, 6): the class, the stretch's start and end,
    those of its part at the threshold (infinite without one), and the highest probability.
    """
    held = np.pad(_HELD * threshold <= probabilities.T, [(0, 0), (1, 1)])
    numbers, edges = np.nonzero(np.diff(held))
    found = []
    for number, first, last in zip(numbers[::2], edges[::2], edges[1::2], strict=True):
        own, times = probabilities[first:last, number], steps[first:last]
        core = times[own >= threshold]
        inner = core.min(initial=np.inf), core.max(initial=-np.inf)
        found.append((number, times[0, 0], times[-1, 1], *inner, own.max()))
    return np.reshape(found, (-1, 6))


def rows_by_file(rows: Rows) -> dict[str, list[int]]:
    files = defaultdict(list)
    for row, path in enumerate(rows["path"]):
        files[path].append(row)
    return files


def found_in(rows: Rows, own: list[int]) -> list[Found]:
    """The events of one file, whose pieces are the rows `own`, in the order of their starts."""
    events: list[Found] = []
    latest: dict[int, tuple[float, int]] = {}  # By class: where its stretch ends, and which it is.
    for row in own:
        for number, first, last, start, end, score in rows["stretches"][row].tolist():
            reached, place = latest.get(int(number), (None, 0))
            if reached == first:
                old = events[place]
                start, end, score = min(old.start, start), max(old.end, end), max(old.score, score)
                events[place] = Found(start, end, old.number, score, old.row)
            else:
                place = len(events)
                events.append(Found(start, end, int(number), score, row))
            latest[int(number)] = last, place
    return sorted(event for event in events if event.start < event.end)


def outcomes(rows: Rows) -> Answers:
    """A row for each hit, false alarm and miss. "seconds" has the length of each piece instead.

    A hit has the right class and its middle inside a true event, which no surer one has taken.
    """
    lines = [line for own in rows_by_file(rows).values() for line in _matched(rows, own)]
    row, number, start, end, score, is_true, shift = np.reshape(lines, (-1, 7)).T
    return {
        "row": row.astype(int),
        "group": np.array(rows["group"])[row.astype(int)],
        "class": number.astype(int),
        "span": np.stack([start, end], 1),
        "score": score,
        "is_true": is_true.astype(bool),
        "shift": shift,
        "seconds": np.diff(rows["span"]).ravel(),
    }


def _matched(rows: Rows, own: list[int]) -> Iterator[tuple[float, ...]]:
    true = np.concatenate([np.c_[rows["true"][r], [r] * len(rows["true"][r])] for r in own])
    is_free = np.ones(len(true), bool)
    for event in sorted(found_in(rows, own), key=lambda event: -event.score):
        middle, shift = (event.start + event.end) / 2, np.nan
        fits = (
            is_free & (true[:, 2] == event.number) & (true[:, 0] <= middle) & (middle <= true[:, 1])
        )
        if fits.any():
            is_free[match := fits.argmax()] = False
            shift = event.start - true[match, 0]
        yield event.row, event.number, event.start, event.end, event.score, fits.any(), shift
    for start, end, number, row in true[is_free]:
        yield row, number, start, end, np.nan, True, np.nan


def event_scores(answers: Answers, classes: Sequence[str]) -> dict[str, float]:
    is_true, is_found = answers["is_true"], np.isfinite(answers["score"])
    hits = is_true & is_found

    def share(among: np.ndarray) -> intervals.Estimate:
        return intervals.mean_by_group(
            hits[among], intervals.number_groups(answers["group"][among])
        )

    estimates = {
        "event_f1": list(map(f1_of, share(is_true | is_found))),
        "event_precision": share(is_found),
        "event_recall": share(is_true),
    }
    each = {name: answers["class"] == number for number, name in enumerate(classes)}
    return intervals.flat(estimates) | {
        "false_alarms_per_hour": (~is_true).sum() * 3600 / answers["seconds"].sum(),
        "onset_error": np.median(np.abs(answers["shift"][hits])) if hits.any() else np.nan,
        "calibration_error": calibration_error(answers["score"], is_true),
        **{"event_f1" + suffix(c): f1_of(hits[own].mean()) for c, own in each.items() if own.any()},
    }
