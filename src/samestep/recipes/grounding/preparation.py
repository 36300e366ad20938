"""`samestep grounding prepare`: raw videos and a table of sentences and boxes to a data folder."""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pydantic
import torch
import typer

import samestep
from samestep.data import Collection, Table, fingerprint, printable, progress, read_table
from samestep.recipes.common.media.video import Video, probe
from samestep.recipes.grounding import clips
from samestep.recipes.grounding.arrays import read_arrays
from samestep.recipes.grounding.boxes import MATCH, fits, iou
from samestep.recipes.grounding.extraction import Extractor, choose_frames
from samestep.recipes.grounding.queries import Query, as_query, parse_sentence, write_queries
from samestep.recipes.grounding.settings import Extraction
from samestep.recipes.grounding.unused import name_unused_by_table

CORNERS = ("x1", "y1", "x2", "y2")
NUMBERS = (*CORNERS, "frame", "time", "start", "end")
COLUMNS = ("video", "sentence", "role", "split", *NUMBERS)
_DEFAULT = Extraction()


@dataclass
class ClipPlan:
    """One clip to prepare, as the table describes it."""

    name: str
    video: Video
    split: str
    span: range
    """Its frames in the video."""
    sentences: dict[str, dict[str, Any]] = field(default_factory=dict)
    """As `parse_sentence` gives them, with boxes whose frames count through the whole video."""


def prepare_videos(
    table: Annotated[
        Path, typer.Argument(help="Columns: video, sentence, role, frame or time, x1, y1, x2, y2.")
    ],
    out: Annotated[Path, typer.Option(help="The data folder to write, or to continue.")],
    frames: Annotated[int, typer.Option(help="Frames taken from each clip.")] = _DEFAULT.frames,
    proposals: Annotated[int, typer.Option(help="Boxes kept on each frame.")] = _DEFAULT.proposals,
    image_size: Annotated[
        int, typer.Option(help="The shorter side at which the models see a frame.")
    ] = _DEFAULT.image_size,
    detector: Annotated[str, typer.Option(help="A DETR model or its folder.")] = _DEFAULT.detector,
    backbone: Annotated[str, typer.Option(help="A convolutional timm model.")] = _DEFAULT.backbone,
) -> None:
    """Turn annotated videos into training data. Uses a GPU if there is one."""
    table, out = Path(table), Path(out)
    sizes = {"frames": frames, "proposals": proposals, "image_size": image_size}
    try:
        settings = Extraction(detector=detector, backbone=backbone, **sizes)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        option = str(first["loc"][0]).replace("_", "-")
        raise samestep.InputError(f"--{option} {first['input']}: {first['msg']}.") from None
    plans = read_plans(table)
    chosen = [_frames_of(plan, settings.frames) for plan in plans]
    clips.make_folder(out)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    extractor = cache(lambda: Extractor(settings, device))

    queries: list[Query] = []
    found: dict[str, list[bool]] = defaultdict(list)
    for plan, shown in progress(zip(plans, chosen, strict=True), "Preparing clips", len(plans)):
        path, status = clips.clip_path(out, plan.name), plan.video.path.stat()
        stamp = fingerprint(settings.model_dump(), shown, status.st_size, status.st_mtime_ns)
        if (clip := _earlier_clip(path, stamp)) is None:
            clip = extractor()(plan.video, shown)
            clips.write_clip(path, vars(clip) | {"made_from": stamp})
        for query in _queries_of(plan, shown):
            queries.append(query)
            for role in query.roles:
                overlaps = [iou(clip.boxes[a.frame], np.array(a.box)).max() for a in role.boxes]
                found[role.role] += [overlap > MATCH for overlap in overlaps]
    write_queries(out, queries, extraction=settings)

    splits = [query.split for query in queries]
    counts = ", ".join(f"{splits.count(s):,} {s}" for s in ("train", "val", "test") if s in splits)
    written = f"{len(plans):,} clips and {len(queries):,} queries ({counts})"
    print(f"Wrote {written} to {printable(out)}.")
    if every := [hit for hits in found.values() for hit in hits]:
        by_role = ", ".join(f"{k} {np.mean(hits):.3f}" for k, hits in sorted(found.items()) if hits)
        print(
            f"Proposal recall at IoU {MATCH}: {np.mean(every):.3f} of {len(every):,} boxes "
            f"({printable(by_role)}). The model can only find a box that was proposed."
        )


def read_plans(path: Path) -> list[ClipPlan]:
    """Check the whole table against its videos, before any slow work."""
    table = read_table(path, expect=COLUMNS)
    if not len(table):
        raise samestep.InputError(f"{path} has no rows. Write one for each box.")
    sentences = table["sentence"]
    roles = table["role"] if table.find("role") else [""] * len(table)
    blank = np.full(len(table), np.nan)
    numbers = {name: table.numbers(name) if table.find(name) else blank for name in NUMBERS}
    rows = _videos_with_splits(table)
    assert rows.splits is not None
    names = clips.clip_names(rows.files.names)

    probe_once = cache(probe)
    plans: dict[tuple[str, range], ClipPlan] = {}
    for row in progress(range(len(table)), "Checking rows"):
        where, cells = table.source(row), {name: float(numbers[name][row]) for name in NUMBERS}
        try:
            video = probe_once(rows.files[row])
        except samestep.InputError as error:
            raise samestep.InputError(f"{where}, column video: {error}") from error
        span = _span(video, cells, where)
        name = names[row] if len(span) == video.frames else f"{names[row]}@{span[0]}-{span[-1]}"
        plan = plans.setdefault((names[row], span), ClipPlan(name, video, rows.splits[row], span))
        if plan.split != rows.splits[row]:
            raise samestep.InputError(
                f"{where}, column split: an earlier row has this clip in {plan.split}. "
                "Keep each clip in one split."
            )
        parsed = parse_sentence(sentences[row], f"{where}, column sentence")
        sentence = plan.sentences.setdefault(repr(parsed), parsed)
        if roles[row] or not all(math.isnan(cells[corner]) for corner in CORNERS):
            annotation = {"frame": _frame(plan, cells, where), "box": _box(video, cells, where)}
            _role(sentence, roles[row], where)["boxes"].append(annotation)
    name_unused_by_table(table, COLUMNS, rows.files)
    return list(plans.values())


def _videos_with_splits(table: Table) -> Collection:
    """Each row's video. Without a val split, a fifth of the training videos become one."""
    files = table.files("video", kind="video")
    for row in np.flatnonzero(files.sizes <= 0)[:1]:
        raise samestep.InputError(
            f"{table.source(row)}, column video: there is no video {table['video'][row]!r}. "
            "Write its path from the table's folder."
        )
    splits = table["split"] if table.find("split") else ["train"] * len(table)
    return Collection(files, splits=splits).hold_out(0.2, stratify=False)


def _span(video: Video, cells: dict[str, float], where: str) -> range:
    start, end = np.nan_to_num(cells["start"], nan=0), np.nan_to_num(cells["end"], nan=np.inf)
    span = range(*video.times.searchsorted([start - 1e-6, end - 1e-6]))
    if not span:
        raise samestep.InputError(
            f"{where}, columns start and end: {video.path} has no frame between them. Write "
            f"seconds from 0 to {video.times[-1]:.2f}, or leave them empty."
        )
    return span


def _frame(plan: ClipPlan, cells: dict[str, float], where: str) -> int:
    frame, time, times = cells["frame"], cells["time"], plan.video.times
    if math.isnan(frame) == math.isnan(time):
        raise samestep.InputError(
            f"{where}: a box needs either a frame (from 0) or a time (in seconds). Give just one."
        )
    first, last, slack = plan.span[0], plan.span[-1], 1.01 / plan.video.fps
    if times[first] - slack <= time <= times[last] + slack:
        return first + int(np.abs(times[first : last + 1] - time).argmin())
    if frame.is_integer() and int(frame) in plan.span:
        return int(frame)
    column = "time" if math.isnan(frame) else "frame"
    raise samestep.InputError(
        f"{where}, column {column}: {cells[column]:g} is not in the clip, which has frames {first} "
        f"to {last} ({times[first]:.2f} to {times[last]:.2f} s). Count from the video's start."
    )


def _box(video: Video, cells: dict[str, float], where: str) -> list[float]:
    x1, y1, x2, y2 = box = [cells[corner] for corner in CORNERS]
    if not (x2 - x1 > 1 and y2 - y1 > 1 and fits(np.array(box), (video.width, video.height))):
        raise samestep.InputError(
            f"{where}, columns x1, y1, x2, y2: {box} is not a box in a frame of {video.width}×"
            f"{video.height}. Write the top left and the bottom right corner, in pixels."
        )
    return box


def _role(sentence: dict[str, Any], label: str, where: str) -> dict[str, Any]:
    labels = [role["role"] for role in sentence["roles"]]
    if labels.count(label.upper()) != 1:
        raise samestep.InputError(
            f"{where}, column role: {label!r} is not exactly one of the sentence's roles "
            f"({', '.join(labels)}). Name one, and give each role with boxes its own label."
        )
    return sentence["roles"][labels.index(label.upper())]


def _frames_of(plan: ClipPlan, count: int) -> list[int]:
    roles = [role for sentence in plan.sentences.values() for role in sentence["roles"]]
    annotated = {annotation["frame"] for role in roles for annotation in role["boxes"]}
    if len(annotated) > count:
        raise samestep.InputError(
            f"{plan.name} has boxes on {len(annotated)} frames, but {count} are taken from a clip. "
            "Raise --frames, or divide the video into clips with the columns start and end."
        )
    return choose_frames(plan.span.start, plan.span.stop, count, sorted(annotated))


def _earlier_clip(path: Path, stamp: str) -> clips.Clip | None:
    """The clip at `path`, unless it is missing, damaged or made from other inputs."""
    with suppress(samestep.InputError):
        if str(read_arrays(path).get("made_from")) == stamp:
            return clips.read_clip(path)
    return None


def _queries_of(plan: ClipPlan, frames: list[int]) -> Iterator[Query]:
    def sampled(role: dict[str, Any]) -> list[dict[str, Any]]:
        # A clip of few frames shows some of them twice.
        return [
            {"frame": slot, "box": annotation["box"]}
            for slot, frame in enumerate(frames)
            for annotation in role["boxes"]
            if annotation["frame"] == frame
        ]

    for number, sentence in enumerate(plan.sentences.values(), 1):
        roles = [role | {"boxes": sampled(role)} for role in sentence["roles"]]
        record = {"id": f"{plan.name}#{number}", "clip": plan.name, "split": plan.split}
        yield as_query(record | sentence | {"roles": roles}, plan.name)
