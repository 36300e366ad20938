"""Generated clips in which only position tells two look-alikes apart."""

from pathlib import Path

import numpy as np

from samestep.recipes.grounding.boxes import CANVAS
from samestep.recipes.grounding.clips import Clip, clip_path, write_clip
from samestep.recipes.grounding.queries import Query, as_query, parse_sentence, write_queries

THINGS = ("ball", "cup", "dog", "kite")
CLIPS = {"train": 1500, "val": 300, "test": 300}
FRAMES, SIDE, WIDTH = 2, 80, 16


def write_relations(folder: Path, clips: dict[str, int] = CLIPS) -> None:
    """Each clip stacks an A, a B and another A beside some clutter. Its query is "A above B"."""
    rng = np.random.default_rng(0)
    names = [(split, f"{split}-{i:04}") for split, count in clips.items() for i in range(count)]
    write_queries(folder, (_write_one(folder, name, split, rng) for split, name in names))


def _write_one(folder: Path, name: str, split: str, rng: np.random.Generator) -> Query:
    a, b = rng.choice(len(THINGS), 2, replace=False)
    # A thing looks the same on every frame. A role is right on any one frame, so fresh noise would
    # give a model that guesses a try for each.
    looks = np.eye(WIDTH)[[a, b, a, len(THINGS)]] + rng.normal(0, 0.1, (4, WIDTH))
    left = rng.uniform(0, CANVAS[0] - SIDE, (FRAMES, 4))
    top = rng.uniform([20, 160, 300, 0], [45, 185, 325, CANVAS[1] - SIDE], (FRAMES, 4))
    boxes = np.stack([left, top, left + SIDE, top + SIDE], -1).round()

    order = rng.permuted(np.tile(np.arange(4), (FRAMES, 1)), axis=1)
    features = looks[order].astype(np.float32)
    clip = Clip(
        boxes=np.take_along_axis(boxes, order[..., None], 1).astype(np.float32),
        features=features,
        scene=4 * features.mean(1),
        valid=np.ones((FRAMES, 4), bool),
        size=np.array(CANVAS),
        times=np.arange(FRAMES, dtype=np.float32),
    )
    write_clip(clip_path(folder, name), vars(clip))

    record = parse_sentence(f"[ARG0: {THINGS[a]}] [V: above] [ARG1: {THINGS[b]}]", name)
    for role, thing in zip(record["roles"][::2], (0, 1), strict=True):
        role["boxes"] = [{"frame": f, "box": boxes[f, thing].tolist()} for f in range(FRAMES)]
    return as_query({"id": name, "clip": name, "split": split, **record}, name)
