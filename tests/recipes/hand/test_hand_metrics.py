import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from samestep.recipes.hand.metrics import score_points

INDEX = np.arange(21)[:, None]
TRUTH = 0.05 * np.sin(INDEX * [1, 2, 3])[None]


def test_the_scores_give_the_known_answers():
    scores = score_points(1.2 * TRUTH + 0.008 * np.cos(INDEX * [5, 7, 11]), TRUTH, mesh=True)
    known = {"mpvpe_mm": 14.9742, "pa_mpvpe_mm": 7.8060, "pa_auc_vertices": 0.844396}
    known |= {"f_at_5": 0.095238, "f_at_15": 1}
    assert {name: scores[name] for name in known} == pytest.approx(known, rel=1e-4)


def test_a_wrong_handed_prediction_is_perfect_only_if_reflection_is_allowed():
    scores = score_points(TRUTH * [-1, 1, 1], TRUTH, mesh=False)
    assert scores["pa_mpjpe_mm"] == pytest.approx(0, abs=1e-9)
    assert scores["pa_auc_joints"] == pytest.approx(0.994949, rel=1e-3)
    assert scores["pa_mpjpe_rotation_only_mm"] == pytest.approx(50.8951, rel=1e-4)


def test_each_sample_is_aligned_by_itself():
    turns = Rotation.random(5, np.random.RandomState(0)).as_matrix()
    moved = TRUTH @ turns * np.arange(1, 6)[:, None, None] + np.arange(15).reshape(5, 1, 3)
    scores = score_points(moved, TRUTH.repeat(5, axis=0), mesh=True)
    assert scores["pa_mpvpe_rotation_only_mm"] == pytest.approx(0, abs=1e-6)
    assert (scores["f_at_5"], scores["auc_vertices"]) == (1, 0)


def test_a_collapsed_prediction_is_scored_and_a_non_finite_one_is_not():
    radius = 1000 * np.linalg.norm(TRUTH - TRUTH.mean(axis=1), axis=-1).mean()
    assert score_points(0 * TRUTH, TRUTH, mesh=True)["pa_mpvpe_mm"] == pytest.approx(radius)
    assert score_points(np.nan * TRUTH, TRUTH, mesh=True) == {}
