"""Predictions on ActivityNet-SRL as its official scorer, `code/eval_fn_corr.py`, reads them."""

import pickle
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from samestep.recipes.grounding.boxes import CANVAS
from samestep.recipes.grounding.corpus import Corpus
from samestep.recipes.grounding.dataset import NO_QUERY
from samestep.recipes.grounding.settings import Setting

_ID = re.compile(r"val-(\d+)")
"""What `grounding import` calls a row of the table of val and test queries."""
_PROTOCOL = 4  # The scorer's Python 3.7 reads no later one.


def write_if_official(rows: Mapping[str, Any], corpus: Corpus, setting: Setting, out: Path) -> None:
    """The scorer knows a query by its row in the release's table, so other data gets no file."""
    shown = rows["slots"].where(rows["slots"] != NO_QUERY, rows["slots"][:, :1])
    numbers = {}
    for index in shown.unique().tolist():
        if not (match := _ID.fullmatch(corpus.query(index).id)):
            return
        numbers[index] = int(match[1])
    columns = {
        "idx_verbs": [[numbers[index] for index in slots] for slots in shown.tolist()],
        "targ_cmp": rows["target"].tolist(),
        "cmp_msk": (rows["slots"] != NO_QUERY).long().tolist(),
        "pred_boxes": _boxes(rows, setting).tolist(),
        "pred_scores": rows["score"].tolist(),
        "pred_cmp": _named_clips(rows, setting).tolist(),
    }
    records = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    for record in records:
        record["idx_sent"] = record["idx_verbs"][record["targ_cmp"]]
    with out.open("wb") as file:
        pickle.dump(records, file, _PROTOCOL)


def _boxes(rows: Mapping[str, Any], setting: Setting) -> Tensor:
    """(N, R, V, F, 7): corners on the canvas and the frame, shifted as the setting shows them.

    The last two, the detector's class and score, are not read by the scorer, and are 0.
    """
    *grid, clips, frames, _ = rows["box"].shape
    boxes, slot = torch.zeros(*grid, clips, frames, 7), torch.arange(clips)[:, None]
    boxes[..., :4] = rows["box"] * rows["scale"][:, None, :, None]
    boxes[..., 4] = torch.arange(frames) + frames * slot * (setting == "temp")
    boxes[..., [0, 2]] += CANVAS[0] * slot[..., None] * (setting == "spat")
    return boxes


def _named_clips(rows: Mapping[str, Any], setting: Setting) -> Tensor:
    """(N, R, F): the clip that wins a frame in spat, the chosen one in sep, and else 0."""
    winners = rows["score"].argmax(2)
    if setting == "sep":
        return rows["chosen"][:, None, None].expand_as(winners)
    return winners * (setting == "spat")
