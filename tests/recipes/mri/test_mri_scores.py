import numpy as np
import pytest
import sklearn.metrics
from scipy.stats import binomtest, norm

from samestep.recipes.common.results import intervals
from samestep.recipes.mri import metrics

LABELS = np.array([0, 0, 0, 0, 0, 1, 1, 1])
POSITIVE = np.array([0.1, 0.4, 0.6, 0.2, 0.7, 0.9, 0.4, 0.8])


def both(positive):
    return np.stack([1 - positive, positive], axis=1)


def plain(found):
    return {name: value for name, value in found.items() if not name.endswith(("_low", "_high"))}


def test_two_classes_give_the_known_scores():
    assert plain(metrics.classification(both(POSITIVE), LABELS, 1)) == pytest.approx(
        {
            "accuracy": 0.625,
            "balanced_accuracy": 0.633333,
            "auc": 0.833333,
            "f1": 0.571429,
            "sensitivity": 0.666667,
            "specificity": 0.6,
        },
        abs=1e-4,
    )


def test_the_other_positive_class_swaps_sensitivity_and_specificity():
    found = metrics.classification(both(POSITIVE), LABELS, 0)
    assert [found["sensitivity"], found["specificity"]] == pytest.approx([0.6, 2 / 3])
    assert found["auc"] == pytest.approx(0.833333)


def test_several_classes_are_scored_one_against_the_rest_as_in_scikit_learn():
    rng = np.random.default_rng(0)
    probabilities, labels = rng.dirichlet([1] * 4, 90), rng.integers(0, 4, 90)
    predicted = probabilities.argmax(1)
    negatives = sklearn.metrics.multilabel_confusion_matrix(labels, predicted)[:, 0]
    assert plain(metrics.classification(probabilities, labels, 1)) == pytest.approx(
        {
            "accuracy": sklearn.metrics.accuracy_score(labels, predicted),
            "balanced_accuracy": sklearn.metrics.balanced_accuracy_score(labels, predicted),
            "auc": sklearn.metrics.roc_auc_score(labels, probabilities, multi_class="ovr"),
            "f1": sklearn.metrics.f1_score(labels, predicted, average="macro"),
            "sensitivity": sklearn.metrics.recall_score(labels, predicted, average="macro"),
            "specificity": (negatives[:, 0] / negatives.sum(1)).mean(),
        }
    )


def test_undefined_scores_are_missing_not_zero():
    found = metrics.classification(both(np.array([0.1, 0.2])), np.array([0, 0]), 1)
    assert plain(found) == {"accuracy": 1, "specificity": 1}


def test_proportions_have_wilsons_interval():
    found = metrics.classification(both(POSITIVE), LABELS, 1)
    for name, hits, total in [("accuracy", 5, 8), ("sensitivity", 2, 3), ("specificity", 3, 5)]:
        expected = binomtest(hits, total).proportion_ci(method="wilson")
        assert (found[f"{name}_low"], found[f"{name}_high"]) == pytest.approx(tuple(expected))


def test_a_perfect_score_on_eight_subjects_is_still_uncertain():
    found = metrics.classification(both(LABELS * 0.8 + 0.1), LABELS, 1)
    assert all(found[f"{name}_low"] < 0.8 and found[f"{name}_high"] == 1 for name in plain(found))


@pytest.mark.slow
def test_the_intervals_cover_the_true_scores_about_95_times_in_100():
    rng, rounds = np.random.default_rng(0), 400
    recall, share = norm.cdf(0.75), 0.4
    truth = dict.fromkeys(["accuracy", "balanced_accuracy", "sensitivity", "specificity"], recall)
    truth["auc"] = norm.cdf(1.5 / 2**0.5)
    truth["f1"] = 2 * share * recall / (2 * share * recall + 1 - recall)
    covered = dict.fromkeys(truth, 0)
    for _ in range(rounds):
        labels = (rng.random(40) < share).astype(int)
        found = metrics.classification(both(norm.cdf(rng.normal(1.5 * labels - 0.75))), labels, 1)
        for name, value in truth.items():
            covered[name] += found[f"{name}_low"] <= value <= found[f"{name}_high"]
    assert all(0.92 <= hits / rounds <= 0.99 for hits in covered.values()), covered


def test_a_subjects_scans_are_averaged_unless_their_labels_differ():
    subjects, labels = np.array([7, 3, 7, 3, 5]), np.array([1, 0, 1, 1, 0])
    kept, average = metrics.by_subject(labels, subjects)
    assert average(both(np.arange(5) / 10))[:, 1].tolist() == pytest.approx([0.1, 0.1, 0.3, 0.4])
    assert (labels[kept].tolist(), subjects[kept].tolist()) == ([1, 0, 1, 0], [7, 3, 3, 5])


def test_regression_scores_match_scikit_learn_and_resample_whole_subjects():
    rng = np.random.default_rng(0)
    ages = rng.uniform(20, 80, 50)
    predicted = ages + rng.normal(0, 8, 50)
    found = intervals.regression(predicted, ages, np.arange(50))
    assert plain(found) == pytest.approx(
        {
            "mae": sklearn.metrics.mean_absolute_error(ages, predicted),
            "rmse": sklearn.metrics.root_mean_squared_error(ages, predicted),
            "r2": sklearn.metrics.r2_score(ages, predicted),
        }
    )
    standard_error = np.abs(predicted - ages).std() / 50**0.5
    assert found["mae_high"] - found["mae_low"] == pytest.approx(3.92 * standard_error, rel=0.1)
    repeated = (np.tile(column, 4) for column in (predicted, ages, np.arange(50)))
    assert intervals.regression(*repeated) == pytest.approx(found)


def test_one_subject_has_an_error_but_no_interval():
    found = intervals.regression(np.array([32.0]), np.array([30.0]), np.array([0]))
    assert found == {"mae": 2, "rmse": 2}
