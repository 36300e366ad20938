"""Predicted boxes as JSONL in source pixels, and drawn on the frames."""

import logging
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

import samestep
from samestep.recipes.common.media.video import probe
from samestep.recipes.grounding.clips import Clip
from samestep.recipes.grounding.corpus import Corpus
from samestep.recipes.grounding.dataset import NO_QUERY
from samestep.recipes.grounding.queries import VERB

COLOURS = ("#ffd60a", "#00e5ff", "#ff5ce1", "#69ff47", "#ff8a3d")
TILE, COLUMNS, LINE = 400, 4, 20
"""A frame's longer side in a picture, the frames in a row, and the height of a line of text."""

log = logging.getLogger(__name__)


def records(rows: Mapping[str, Any], corpus: Corpus, threshold: float) -> Iterator[dict[str, Any]]:
    """For each query and role, the best box of each frame, where it scores over the threshold."""
    for i, slots in enumerate(rows["slots"].tolist()):
        query = corpus.query(slots[int(rows["target"][i])])
        clips = [corpus.clip_names[index] for index in slots if index != NO_QUERY]
        times, boxes, scores = (rows[key][i].tolist() for key in ("times", "box", "score"))
        roles = []
        for slot, role in enumerate(query.roles):
            is_sought = slot < len(scores) and (role.role != VERB or role.boxes)
            found = [
                {
                    "clip": clip,
                    "frame": frame,
                    "time": round(times[v][frame], 3),
                    "box": [round(x, 1) for x in boxes[slot][v][frame]],
                    "score": float(f"{score:.4g}"),
                }
                for v, clip in enumerate(clips if is_sought else [])
                for frame, score in enumerate(scores[slot][v])
                if score > threshold
            ]
            roles.append({"role": role.role, "words": " ".join(query.words(role)), "boxes": found})
        record = {"id": query.id, "clip": query.clip, "sentence": " ".join(query.tokens)}
        if len(clips) > 1 and "chosen" in rows:
            record["chosen_clip"] = clips[int(rows["chosen"][i])]
        yield record | {"roles": roles}


def draw(record: Mapping[str, Any], corpus: Corpus, index: int, out: Path) -> None:
    """Query `index`'s own clip as a sheet of frames: predictions thick, any annotations thin."""
    query, clip = corpus.query(index), corpus.clip(index)
    images, drawing, fonts = (
        samestep.require(f"PIL.{name}", "grounding") for name in ("Image", "ImageDraw", "ImageFont")
    )
    font, scale = fonts.load_default(14), TILE / float(clip.size.max())
    width, height = (max(1, round(float(side) * scale)) for side in clip.size)
    pictures = _pictures(clip, width, height)
    columns = min(COLUMNS, len(clip.times))
    rows = math.ceil(len(clip.times) / columns)
    sheet = images.new("RGB", (columns * (width + 4), 2 * LINE + rows * (height + 4)))

    for frame, time in enumerate(clip.times):
        if pictures is None:
            tile = images.new("RGB", (width, height), "#30343c")
            for box in clip.boxes[frame, clip.valid[frame]]:
                drawing.Draw(tile).rectangle((box * scale).tolist(), fill="#565c68")
        else:
            tile = images.fromarray(pictures[frame])
        pen = drawing.Draw(tile)
        for slot, (role, found) in enumerate(zip(query.roles, record["roles"], strict=True)):
            colour = COLOURS[slot % len(COLOURS)]
            for annotation in role.boxes:
                if annotation.frame == frame:
                    pen.rectangle([x * scale for x in annotation.box], outline=colour)
            for hit in found["boxes"]:
                if (hit["clip"], hit["frame"]) == (query.clip, frame):
                    box = [x * scale for x in hit["box"]]
                    pen.rectangle(box, outline=colour, width=3)
                    text = f"{found['words']} {hit['score']:.2f}"
                    left = max(0, min(box[0], width - font.getlength(text) - 4))
                    _tag(pen, (left, max(0, box[1] - LINE + 2)), text, font, colour)
        _tag(pen, (0, height - LINE + 2), f"{time:.2f} s", font, "white")
        row, column = divmod(frame, columns)
        sheet.paste(tile, (2 + column * (width + 4), LINE + 2 + row * (height + 4)))
    drawing.Draw(sheet).text((4, 2), f"{query.clip}: {record['sentence']}", "white", font)
    key = "thick: found" + "; thin: annotated" * any(role.boxes for role in query.roles)
    drawing.Draw(sheet).text((4, sheet.height - LINE + 1), key, "silver", font)
    out.parent.mkdir(parents=True, exist_ok=True)
    sheet.save(out)


def _tag(pen: Any, corner: tuple[float, float], text: str, font: Any, colour: str) -> None:
    left, top = corner
    pen.rectangle((left, top, left + font.getlength(text) + 4, top + LINE - 3), fill=colour)
    pen.text((left + 2, top), text, "black", font)


def _pictures(clip: Clip, width: int, height: int) -> np.ndarray | None:
    if clip.video is None:
        return None
    try:
        video = probe(clip.video)
        nearest = np.abs(video.times - clip.times[:, None]).argmin(1)
        return video.read(nearest, (width, height))
    except samestep.InputError as error:
        log.warning("Drawing boxes without their frames: %s", error)
        return None
