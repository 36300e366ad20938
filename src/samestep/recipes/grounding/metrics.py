"""Accuracy, strict accuracy, consistency and video accuracy, as the paper defines them.

Everything is computed from the best proposal of each role, clip and frame. `rows` holds:

    score            (N, R, V, F)  its score; 0 in a padding clip
    overlaps         (N, R, F)     in the target clip, it matches a box of the role on that frame
    annotated        (N, R, F)     the role has a box on that frame
    annotation_rank  (N, V, F)     the order of a clip's annotated frames; F for the others
    target, chosen   (N,)          the slots of the target clip and, in sep, of the model's choice
    grounded         N lists       the labels of a query's roles with boxes, also past slot R
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from samestep.recipes.grounding.settings import Setting

SCORES = ("accuracy", "strict_accuracy", "consistency", "video_accuracy")
NO_CLIP = -1
NO_FRAME = -5


def grounding_scores(
    rows: Mapping[str, Any], setting: Setting, threshold: float, frame_as_clip: bool = False
) -> dict[str, float]:
    """Means over all roles with boxes, and as `SCORE/LABEL` over those with one label.

    The last three scores belong to a query, so a query weighs as much as it has such roles.
    """
    correct, named = (x.numpy() for x in _judge(rows, setting, threshold, frame_as_clip))
    counted = rows["annotated"].any(-1).numpy()
    overall, by_label = [], defaultdict(list)
    for i, labels in enumerate(rows["grounded"]):
        right = correct[i, counted[i]].tolist()
        right += [False] * (len(labels) - len(right))
        clips = set(named[i, counted[i]].tolist())
        consistent = len(clips) == 1 and not (setting == "temp" and NO_CLIP in clips)
        of_query = all(right), consistent, clips == {int(rows["target"][i])}
        for label, is_right in zip(labels, right, strict=True):
            overall.append((is_right, *of_query))
            by_label[f"/{label}"].append(overall[-1])
    return {
        name + suffix: float(mean)
        for suffix, outcomes in [("", overall), *sorted(by_label.items())]
        if outcomes
        for name, mean in zip(SCORES, np.mean(outcomes, 0), strict=True)
    }


def choose_clip(score: Tensor, verb: Tensor, is_verb: Tensor, filled: Tensor) -> Tensor:
    """In sep, the (N,) clips whose roles score best, with the (N, V) `verb` scores for V's."""
    best = torch.where(is_verb[..., None], verb[:, None], score.amax(-1))
    return (best * filled[..., None]).sum(1).argmax(-1)


def _judge(
    rows: Mapping[str, Any], setting: Setting, threshold: float, frame_as_clip: bool
) -> tuple[Tensor, Tensor]:
    """Whether each role is correct, and the clip that it names. Both (N, R)."""
    score, target, annotated = rows["score"], rows["target"][:, None], rows["annotated"]
    hits = rows["overlaps"] & (score[torch.arange(len(score)), :, rows["target"]] > threshold)

    if setting in ("svsq", "sep"):
        chosen = rows["chosen"][:, None] if setting == "sep" else target
        return (chosen == target) & hits.any(-1), chosen.expand(hits.shape[:2])

    if setting == "temp":
        frames = score.shape[-1]
        is_distractor = torch.arange(score.shape[2]) != target
        rank = rows["annotation_rank"].where(is_distractor[..., None], frames)
        first_rank, first = rank[:, None].where(score > threshold, frames).min(-1, keepdim=True)
        offence = score.gather(-1, first).where(first_rank < frames, -1)[..., 0]  # (N, R, V)
        offended = offence.amax(-1) >= 0
        correct = hits.any(-1) & ~offended
        blamed = offence.argmax(-1).where(offended, NO_CLIP)
    else:
        best, winner = score.max(2)
        wins = winner == target[..., None]
        correct = torch.where(annotated, wins & hits, wins | (best <= threshold)).all(-1)
        blamed = (-best.where(~annotated, -1).argmax(-1)).where(~annotated.all(-1), NO_FRAME)

    named = torch.where(correct, target, blamed) if frame_as_clip else score.amax(-1).argmax(-1)
    return correct, named
