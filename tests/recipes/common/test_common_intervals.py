import numpy as np
import pytest
import sklearn.calibration
import sklearn.metrics
from scipy.stats import binomtest

from samestep.recipes.common.events import detection
from samestep.recipes.common.events.tables import coverage
from samestep.recipes.common.results import intervals, metrics
from samestep.recipes.common.results.calibration import calibration_error


@pytest.mark.parametrize("names", [[""] * 40, ["one speaker"] * 40, list(map(str, range(40)))])
def test_files_that_stand_alone_get_wilsons_interval(names):
    found = intervals.mean_by_group(np.arange(40) < 31, intervals.number_groups(names))
    assert found == pytest.approx([31 / 40, *binomtest(31, 40).proportion_ci(method="wilson")])


@pytest.mark.parametrize("speakers", [6, 50])
def test_an_interval_by_group_covers_the_truth_where_one_by_file_does_not(speakers):
    rng, groups, covered = np.random.default_rng(0), np.arange(speakers).repeat(20), []
    for _ in range(500):
        hits = rng.random(len(groups)) < rng.beta(2, 1, speakers)[groups]
        both = intervals.mean_by_group(hits, groups), intervals.wilson(hits.sum(), len(hits))
        covered.append([low <= 2 / 3 <= high for _, low, high in both])
    by_group, by_file = np.mean(covered, 0)
    assert 0.91 <= by_group < 1 and by_file < 0.8


def test_a_perfect_score_keeps_a_width():
    value, low, high = intervals.mean_by_group(np.ones(60, bool), np.arange(60) // 10)
    assert (value, high) == (1, pytest.approx(1)) and 0.85 < low < 0.95


def test_average_precision_and_f1_equal_scikit_learns_with_ties_and_on_subsets():
    rng = np.random.default_rng(0)
    truth = rng.random((80, 5)) < 0.3
    scores = (truth + rng.normal(size=truth.shape)).round()
    for kept in (np.ones(80, bool), rng.random(80) < 0.5):
        expected = sklearn.metrics.average_precision_score(truth[kept], scores[kept], average=None)
        assert metrics.Precisions(scores, truth).average(kept) == pytest.approx(expected)
    expected = sklearn.metrics.f1_score(truth, scores > 0, average="macro")
    assert metrics.multilabel_f1(scores > 0, truth) == pytest.approx(expected)


def test_the_calibration_error_weighs_scikit_learns_curve_by_its_counts():
    rng = np.random.default_rng(0)
    claimed = rng.random(500)
    right = rng.random(500) < claimed**2
    observed, means = sklearn.calibration.calibration_curve(right, claimed, n_bins=10)
    expected = np.average(abs(observed - means), weights=np.histogram(claimed, 10, (0, 1))[0])
    assert calibration_error(claimed, right) == pytest.approx(expected)


def rows_of(probabilities, cuts, true=()):
    """One file with a step each second, cut into pieces."""
    rows = {key: [] for key in ("path", "group", "span", "stretches", "true")}
    true = np.reshape(true, (-1, 3))
    for start, end in zip([0, *cuts], [*cuts, len(probabilities)], strict=True):
        steps = np.c_[start:end, start + 1 : end + 1].astype(float)
        own = true[(start <= true[:, :2].mean(1)) & (true[:, :2].mean(1) < end)]
        found = detection.stretches(probabilities[start:end], steps, 0.5)
        for key, value in zip(rows, ("a", "", [start, end], found, own), strict=True):
            rows[key].append(value)
    return rows


def test_an_event_bridges_a_dip_to_half_the_threshold_and_ends_at_the_threshold():
    curve = np.array([0.3, 0.6, 0.3, 0.9, 0.3, 0.1, 0.4, 0.1, 0.7])[:, None]
    found = detection.found_in(rows_of(curve, []), [0])
    assert [event[:4] for event in found] == [(1, 4, 0, 0.9), (8, 9, 0, 0.7)]


def test_where_the_pieces_are_cut_changes_no_event():
    rng = np.random.default_rng(0)
    for _ in range(50):
        curve, cuts = rng.random((60, 3)), sorted(rng.choice(range(1, 60), 20, replace=False))
        whole = detection.found_in(rows_of(curve, []), [0])
        cut = detection.found_in(rows_of(curve, cuts), list(range(21)))
        assert whole and [event[:4] for event in cut] == [event[:4] for event in whole]


def test_a_hit_needs_the_label_and_its_middle_inside_an_event_that_is_not_taken():
    curve = np.zeros((40, 2))
    curve[[1, 2, 3], 0] = 0.9  # a hit, a second late
    curve[5, 0] = 0.8  # the same event again
    curve[11, 1] = 0.9  # the wrong class
    curve[21:30, 1] = 0.9  # its middle lies outside
    true = [(0, 7, 0), (10, 13, 0), (20, 23, 1)]
    scores = detection.event_scores(detection.outcomes(rows_of(curve, [2, 22], true)), ["a", "b/c"])
    expected = {"event_precision": 1 / 4, "event_recall": 1 / 3, "event_f1": 2 / 7}
    expected |= {
        "false_alarms_per_hour": 270,
        "onset_error": 1,
        "event_f1/a": 0.5,
        "event_f1/b∕c": 0,
    }
    assert {name: scores[name] for name in expected} == pytest.approx(expected)


def test_a_short_event_fills_the_step_that_holds_it():
    cells, events = np.c_[0:4, 1:5].astype(float), np.array([[0.5, 2, 0], [3.2, 3.3, 1]])
    assert pytest.approx(np.array([[0.5, 1, 0, 0], [0, 0, 0, 1]])) == coverage(cells, events, 2).T
