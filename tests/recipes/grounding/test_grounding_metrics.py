"""The four scores, against the outputs of the original program."""

import numpy as np
import pytest
import torch

from samestep.recipes.grounding.boxes import MATCH, iou
from samestep.recipes.grounding.metrics import SCORES, choose_clip, grounding_scores

A, B, ELSEWHERE = (0, 0, 100, 100), (200, 0, 300, 100), (400, 200, 500, 300)
CASES = ["none", "elsewhere", "half a box", "swapped", "one frame of the other", "all of the other"]


def rows_of(*cases, target=0):
    """Two clips of three frames. ARG0 is A on frame 1, and ARG1 is B on frame 2."""
    rows = []
    for case in cases:
        predicted, other = [A, A, B], 1 - target
        score = torch.full((3, 2, 3), 0.1)
        score[:, other if case == "swapped" else target] = 0.9
        if case == "elsewhere":
            predicted = [ELSEWHERE] * 3
        elif case == "half a box":
            predicted[2] = (200, 0, 300, 50)
        elif case == "one frame of the other":
            score[2, other, 0] = 0.95
        elif case == "all of the other":
            score[2, other] = 0.5
        annotated = torch.tensor([[0, 1, 0], [0, 0, 0], [0, 0, 1]]).bool()
        matches = torch.from_numpy(iou(np.array(predicted), np.array([A, A, B])) > MATCH)
        rows.append(
            {
                "score": score,
                "annotated": annotated,
                "overlaps": annotated & matches[:, None],
                "annotation_rank": torch.tensor([[3, 0, 1]] * 2),
                "target": torch.tensor(target),
                "chosen": torch.tensor(target),
            }
        )
    stacked = {key: torch.stack([row[key] for row in rows]) for key in rows[0]}
    return stacked | {"grounded": [["ARG0", "ARG1"] for _ in rows]}


def four(rows, setting, threshold=0.2, original=True):
    scores = grounding_scores(rows, setting, threshold, frame_as_clip=original)
    return tuple(scores[name] for name in SCORES)


KNOWN = [
    # temp, spat with the target in slot 0, spat with it in slot 1
    [(1, 1, 1, 1), (1, 1, 1, 1), (1, 1, 1, 1)],
    [(0, 0, 0, 0), (0, 0, 1, 1), (0, 0, 1, 0)],
    [(0.5, 0, 0, 0), (0.5, 0, 1, 1), (0.5, 0, 0, 0)],
    [(0, 0, 1, 0), (0, 0, 1, 1), (0, 0, 1, 0)],
    [(1, 1, 1, 1), (0.5, 0, 1, 1), (0.5, 0, 0, 0)],
    [(0.5, 0, 0, 0), (1, 1, 1, 1), (1, 1, 1, 1)],
]


@pytest.mark.parametrize(("case", "known"), list(zip(CASES, KNOWN, strict=True)))
def test_the_scores_are_those_of_the_original_and_then_corrected(case, known):
    corrected = {"swapped": (1, 0), "one frame of the other": (0, 0)}.get(case, (1, 1))
    for (setting, target), expected in zip(
        [("temp", 0), ("spat", 0), ("spat", 1)], known, strict=True
    ):
        rows = rows_of(case, target=target)
        assert four(rows, setting) == expected
        assert four(rows, setting, original=False) == (*expected[:2], *corrected)


def test_sep_pools_its_queries_and_needs_the_right_clip():
    rows = rows_of(*CASES)
    assert four(rows, "sep", threshold=0) == pytest.approx((3 / 4, 2 / 3, 1, 1))
    assert four(rows | {"chosen": 1 - rows["chosen"]}, "sep", threshold=0) == (0, 0, 1, 0)


def test_each_role_has_its_own_scores():
    scores = grounding_scores(rows_of("none", "half a box"), "svsq", 0)
    assert (scores["accuracy/ARG0"], scores["accuracy/ARG1"]) == (1, 0.5)
    assert scores["strict_accuracy/ARG0"] == 0.5
    assert "accuracy/V" not in scores


def test_a_role_past_the_last_slot_is_wrong_and_adds_to_its_querys_weight():
    rows = rows_of("none", "none")
    rows["grounded"][1].append("ARG2")
    assert four(rows, "svsq") == (4 / 5, 2 / 5, 1, 1)


def test_queries_without_boxes_are_skipped():
    rows = rows_of("none", "elsewhere")
    rows["annotated"][1], rows["grounded"][1] = False, []
    assert four(rows, "spat") == (1, 1, 1, 1)
    rows["annotated"][0], rows["grounded"][0] = False, []
    assert grounding_scores(rows, "spat", 0.2) == {}


def test_a_hit_must_score_over_the_threshold():
    assert four(rows_of("none"), "svsq", threshold=0.95)[0] == 0


@pytest.mark.parametrize(("rank", "consistent"), [([3, 0, 1], 1), ([3, 1, 0], 0)])
def test_temp_blames_the_distractor_that_is_strongest_at_its_first_offence(rank, consistent):
    rows = rows_of("none")
    rows["score"] = torch.cat([rows["score"], torch.zeros(1, 3, 1, 3)], 2)
    rows["annotation_rank"] = torch.tensor([[rank] * 3])
    rows["score"][0, 0, 2] = 0.6
    rows["score"][0, 2, 1:] = torch.tensor([[0, 0.3, 0.9], [0, 0.5, 0.5]])
    assert four(rows, "temp") == (0, 0, consistent, 0)


def test_sep_chooses_by_the_real_roles_with_the_verb_head_in_place_of_the_verb():
    score = torch.tensor([[0.6, 0.5], [0.9, 0.0], [1.0, 0.0]])[None, :, :, None]
    is_verb, filled = torch.tensor([[False, True, False]]), torch.tensor([[True, True, False]])
    assert choose_clip(score, torch.tensor([[0.1, 0.3]]), is_verb, filled) == 1
    assert choose_clip(score, torch.tensor([[0.1, 0.1]]), is_verb, filled) == 0
