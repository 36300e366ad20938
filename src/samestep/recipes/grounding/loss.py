"""Which proposals are positive, which count, and their binary cross-entropy."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from samestep.recipes.grounding.boxes import MATCH, iou
from samestep.recipes.grounding.settings import Config, Fault

ORIGINAL_BOXES = 4
"""The original program reads only this many boxes of a role."""


def positives(
    proposals: np.ndarray, boxes: np.ndarray, frames: np.ndarray, faults: Sequence[Fault]
) -> np.ndarray:
    """(F, P): which (F, P, 4) proposals match one of a role's (K, 4) boxes on its (K,) frames."""
    matches = iou(proposals[:, :, None], boxes, inclusive=True) > MATCH
    if "any_frame" in faults:
        matches = matches[..., :ORIGINAL_BOXES]
    else:
        matches &= frames == np.arange(len(proposals))[:, None, None]
    return np.logical_or.reduce(matches, axis=-1)


def grounding_loss(
    output: Mapping[str, Tensor], batch: Mapping[str, Tensor], config: Config
) -> dict[str, Tensor]:
    """The mean over the proposals that count, times the proposals in one video that is shown."""
    logits = output["logits"].float()
    _, _, clips, frames, proposals = logits.shape
    is_target = torch.arange(clips, device=logits.device) == batch["target"][:, None]
    is_target = is_target[:, None, :, None, None]
    labels = is_target & batch["positive"][:, :, None]
    counts = _counts(batch, is_target, config).expand_as(logits).float()

    weights = counts.flatten(1).sum(1)
    denominator = weights.sum().clamp_min(1)
    shown = frames * proposals * (clips if config.joins_clips else 1)
    each = F.binary_cross_entropy_with_logits(logits, labels.float(), reduction="none")
    terms = {"loss": (each * counts).sum() / denominator * shown, "weight": weights.sum()}

    if config.setting == "sep" and "no_verb_loss" not in config.keep_faults:
        logits, labels = output["verb_logits"].float(), batch["same_verb"].float()
        each = F.binary_cross_entropy_with_logits(logits, labels, reduction="none")
        per_query = (each * batch["real"]).sum(1) / batch["real"].sum(1)
        # Under the same denominator, so that the sum is the same however the batch is split.
        terms["verb_loss"] = (per_query * weights).sum() / denominator
        terms["loss"] = terms["loss"] + terms["verb_loss"]
    return terms


def _counts(batch: Mapping[str, Tensor], is_target: Tensor, config: Config) -> Tensor:
    """A mask that broadcasts to (B, R, V, F, P)."""
    annotated = batch["annotated"][:, :, None, :, None]
    counts = batch["real"][:, None, :, None, None]
    if "padding" not in config.keep_faults:
        counts = counts & batch["valid"][:, None]
    has_boxes = annotated.any(3, keepdim=True)
    if config.learns_empty_roles:
        annotated = annotated | ~has_boxes
    else:
        counts = counts & has_boxes
    if "any_frame" not in config.keep_faults:
        # The object may well be there on a frame that nobody annotated.
        counts = counts & (annotated | ~is_target)
    return counts
