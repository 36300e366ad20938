"""Pictures for the report: a confusion matrix, a scatter plot and a map of embeddings."""

import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

import samestep
from samestep.recipes.common.results.metrics import confusion_rows

_MAX_CELLS = 400
_MAX_NAMES = 40
_MAX_COUNTS = 20
_MAX_POINTS = 600
_LONGEST_NAME = 24


@contextmanager
def figure(out: Path, width: float, height: float) -> Iterator[Any]:
    """A matplotlib figure of that size in inches, saved on leaving. It needs no display."""
    matplotlib = samestep.require("matplotlib", "all")
    figures = samestep.require("matplotlib.figure", "all")
    # Class names are the user's text: "$5 or $10" is no formula, and any script may occur.
    with matplotlib.rc_context({"text.parse_math": False}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        canvas = figures.Figure(figsize=(width, height), layout="constrained")
        yield canvas
        canvas.savefig(out, dpi=110)


def draw_confusion_matrix(
    out: Path, predicted: np.ndarray, labels: np.ndarray, classes: Sequence[str]
) -> None:
    """Shade each cell by its share of the true class. Of many classes, neighbours share a cell."""
    block = math.ceil(len(classes) / _MAX_CELLS)
    cells = math.ceil(len(classes) / block)
    counts = np.stack(list(confusion_rows(predicted // block, labels // block, cells)))
    shares = counts / counts.sum(1, keepdims=True).clip(min=1)
    pooled = f", in blocks of {block} classes" if block > 1 else ""
    side = min(10.0, 3.5 + 0.25 * len(classes))
    with figure(out, side, side) as canvas:
        axes = canvas.subplots()
        edge = cells * block - 0.5
        axes.imshow(shares, cmap="Blues", vmin=0, vmax=1, extent=(-0.5, edge, edge, -0.5))
        axes.set(xlabel="Predicted", ylabel="True")
        axes.set_title(f"{(predicted == labels).sum()} of {len(labels)} correct{pooled}")
        if len(classes) <= _MAX_NAMES:
            names = [shorten(name) for name in classes]
            slant = {"rotation": 45, "ha": "right"} if max(map(len, names)) > 3 else {}
            axes.set_xticks(range(len(names)), names, **slant)
            axes.set_yticks(range(len(names)), names)
        if len(classes) <= _MAX_COUNTS:
            for row, column in np.argwhere(counts):
                colour = "white" if shares[row, column] > 0.5 else "black"
                count = counts[row, column]
                axes.text(column, row, count, ha="center", va="center", color=colour, size=9)


def draw_against_truth(folder: Path, predicted: np.ndarray, truth: np.ndarray) -> None:
    with figure(folder / "predicted-against-true.png", 4.2, 4.2) as canvas:
        axes = canvas.subplots()
        axes.axline((truth[0], truth[0]), slope=1, color="grey", linewidth=1)
        axes.scatter(truth, predicted, s=16)
        axes.set(xlabel="True", ylabel="Predicted")


def draw_embedding_maps(
    out: Path, embeddings: Mapping[str, Tensor], labels: Tensor, classes: Sequence[str]
) -> None:
    """t-SNE maps of the same samples side by side, one for each title. A label of -1 is grey.

    Fewer than five samples give no picture.
    """
    if len(labels) < 5:
        return
    chosen = torch.linspace(0, len(labels) - 1, min(len(labels), _MAX_POINTS)).round().long()
    shown = labels[chosen].numpy()
    palettes = samestep.require("matplotlib", "all").colormaps
    palette = palettes["tab10" if len(classes) <= 10 else "tab20"]
    with figure(out, 4.2 * len(embeddings) + 1.4, 4.4) as canvas:
        panels = canvas.subplots(1, len(embeddings), squeeze=False)[0]
        for axes, (title, rows) in zip(panels, embeddings.items(), strict=True):
            points, marks = _flatten(rows[chosen]), {}
            for label in np.unique(shown):
                colour = palette(label % palette.N) if label >= 0 else "grey"
                mark = axes.scatter(*points[shown == label].T, s=16, color=colour, linewidths=0)
                if label >= 0:
                    marks[classes[label]] = mark
            axes.set(title=title, xticks=[], yticks=[])
        if 0 < len(marks) <= palette.N:
            names = [f" {shorten(name)}" for name in marks]  # a leading "_" would hide the entry
            canvas.legend(marks.values(), names, loc="outside right center", frameon=False)


def _flatten(rows: Tensor) -> np.ndarray:
    """Two coordinates for each row, keeping cosine neighbours close."""
    unit = F.normalize(rows.float().nan_to_num(), dim=1)
    if unit.shape[1] < 2 or (unit == unit[0]).all():  # t-SNE cannot start from one point
        return np.zeros((len(unit), 2))
    tsne = samestep.require("sklearn.manifold", "all").TSNE(
        perplexity=min(30.0, (len(unit) - 1) / 3), max_iter=400, random_state=0
    )
    return tsne.fit_transform(unit.numpy())


def shorten(name: str) -> str:
    return name if len(name) <= _LONGEST_NAME else name[: _LONGEST_NAME - 1] + "…"
