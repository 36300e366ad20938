"""`samestep grounding import`: ActivityNet-SRL to a data folder that refers to its features."""

import ast
import csv
import re
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

import samestep
from samestep.data import printable, progress, read_json
from samestep.recipes.common.errors import as_input_error
from samestep.recipes.grounding.arrays import map_array
from samestep.recipes.grounding.boxes import canvas_scale, iou
from samestep.recipes.grounding.clips import clip_path, make_folder, write_clip
from samestep.recipes.grounding.queries import MAX_DISTRACTORS, VERB, Query, as_query, write_queries
from samestep.recipes.grounding.sampling import UNGROUNDED

FRAMES = 10
SHEETS = {"trn": "train", "val": "val"}
"""The prefixes of each pair of query and clip tables. The second pair holds val and test."""
COLUMNS = ("vid_seg", "vt_split", "ann_ind", "words", "req_pat_ix", "req_cls_pats_mask")
COLUMNS_OF_ANSWERS = ("gt_bboxes", "gt_frms", "lemma_verb", "DS4_Inds")


class Proposals(StrEnum):
    """The release's two sets of boxes: a hundred a frame, or five chosen from the answers."""

    p100 = "p100"
    gt5 = "gt5"


_FILES = {
    Proposals.p100: ("anet_detection_vg_fc6_feat_100rois_resized.h5", "fc6_feat_100rois"),
    Proposals.gt5: ("anet_detection_vg_fc6_feat_gt5_rois.h5", "fc6_feat_5rois"),
}


def import_activitynet(
    source: Annotated[
        Path, typer.Argument(help="The folder of anet/, anet_cap_ent_files/ and anet_srl_files/.")
    ],
    out: Annotated[Path, typer.Option(help="The data folder to write.")],
    proposals: Annotated[
        Proposals, typer.Option(help="gt5 is an oracle: its boxes are chosen from the answers.")
    ] = Proposals.p100,
) -> None:
    """Convert ActivityNet-SRL. Its features stay where they are."""
    source, out, proposals = Path(source), Path(out), Proposals(proposals)
    dictionary = source / "anet_cap_ent_files" / "dic_anet.json"
    with _reading(str(dictionary)):
        words = read_json(dictionary)["ix_to_word"]
        vocabulary = tuple(str(words[key]) for key in sorted(words, key=int))
    root, oracle = (source / "anet").absolute(), proposals == Proposals.gt5
    make_folder(out)
    importer = _Importer(source, out, proposals)
    with importer.detections:
        queries = (query for sheet in SHEETS for query in importer.queries(sheet))
        write_queries(out, queries, vocabulary=vocabulary, features_root=root, oracle=oracle)
    counts = f"{importer.count:,} queries on {len(importer.sizes):,} clips"
    print(f"Imported {counts} into {printable(out)}.")


def scene_rows(start: float, end: float, rows: int) -> np.ndarray:
    """The row for each of a clip's frames, in features of the whole video at two rows a second."""
    return np.clip(np.floor(2 * frame_times(start, end)).astype(int) - 1, 0, rows - 1)


def frame_times(start: float, end: float) -> np.ndarray:
    return start + (np.arange(FRAMES) + 0.5) * (end - start) / FRAMES


def oracle_five(boxes: np.ndarray, scores: np.ndarray, annotations: np.ndarray) -> list[int]:
    """GT5 on one frame: the best match of each annotation, then the top scorers."""
    matched = iou(annotations[:, None], boxes).argmax(1)
    best_first = np.argsort(-scores, kind="stable")
    return list(dict.fromkeys([*matched.tolist(), *best_first.tolist()]))[:5]


class _Importer:
    """A converter of the release, which holds one table row and one clip's proposals at a time."""

    def __init__(self, source: Path, out: Path, proposals: Proposals) -> None:
        self.source, self.out = source, out
        # Without the release's own GT5 files, five of the hundred are chosen here.
        is_released = (source / "anet" / _FILES[proposals][0]).exists()
        self.chooses = proposals == Proposals.gt5 and not is_released
        detections, self.features = _FILES[Proposals.p100 if self.chooses else proposals]
        self.captions = read_json(source / "anet_cap_ent_files" / "anet_captions_all_splits.json")
        h5py = samestep.require("h5py", "grounding")
        with _reading(str(source / "anet" / detections)):
            self.detections = h5py.File(source / "anet" / detections, "r")
        self.sizes: dict[str, np.ndarray] = {}
        self.count = 0

    def queries(self, sheet: str) -> Iterator[Query]:
        path = self.source / "anet_srl_files" / f"{sheet}_asrl_annots.csv"
        table = self.source / "anet_cap_ent_files" / "csv_dir" / f"{SHEETS[sheet]}_postproc.csv"
        segments = [(row["id"], row["Index"]) for row in _rows(table, ("id", "Index"))]
        clips = [row["vid_seg"] for row in _rows(path, COLUMNS + COLUMNS_OF_ANSWERS)]
        for position, row in enumerate(progress(_rows(path, ()), path.name, total=len(clips))):
            with row.field("ann_ind"):
                name, index = segments[int(row["ann_ind"])]
                if name != row["vid_seg"]:
                    raise ValueError(f"that row of {table.name} is {name}, not {row['vid_seg']}")
            with row.field("gt_bboxes"):
                boxes = np.array(row.literal("gt_bboxes"), float).reshape(-1, 4)
                frames = np.array(row.literal("gt_frms"), int).reshape(len(boxes))
            if name not in self.sizes:
                with row.field("vid_seg"):
                    self._write_clip(name, int(index), boxes, frames)
            record = {
                "id": f"{sheet}-{position}",
                "clip": name,
                "split": row["vt_split"],
                "tokens": row.literal("words"),
                "roles": _roles(row, boxes / canvas_scale(self.sizes[name]), frames),
            }
            # Training draws new distractors at every step.
            if sheet != "trn":
                record["distractors"] = [f"{sheet}-{i}" for i in _distractors(row, clips)]
            self.count += 1
            yield as_query(record, row.where)

    def _write_clip(self, name: str, index: int, boxes: np.ndarray, frames: np.ndarray) -> None:
        if not (parts := re.fullmatch(r"v_([\w-]+)_segment_(\d+)", name)):
            raise ValueError(f"{name!r} is not of the form v_<id>_segment_<number>")
        video, root = parts[1], self.source / "anet"
        captions = self.captions.get(f"v_{video}") or self.captions[video]
        start, end = sorted(captions["timestamps"][int(parts[2])])
        scene_files = [f"rgb_motion_1d/{video}_{kind}.npy" for kind in ("resnet", "bn")]
        rows = min(len(map_array(root / file, 2)) for file in scene_files)

        features_file = f"{self.features}/{name}.npy"
        stored_frames, stored_proposals, _ = map_array(root / features_file, 3).shape
        found = self.detections["dets_labels"][index].reshape(FRAMES, stored_proposals, 7)
        count = min(self.detections["dets_num"][index].item(), stored_frames * stored_proposals)
        valid = np.arange(FRAMES * stored_proposals).reshape(FRAMES, -1) < count
        if (found[..., 4] != np.arange(FRAMES)[:, None])[valid].any():
            raise ValueError(f"row {index} of {self.detections.filename} is not in frame order")
        kept = None
        if self.chooses:
            scores = np.where(valid, found[..., 6], -np.inf)
            answers = [boxes[frames == frame] for frame in range(FRAMES)]
            kept = np.array(list(map(oracle_five, found[..., :4], scores, answers)))
            found = np.take_along_axis(found, kept[..., None], 1)
            valid = np.take_along_axis(valid, kept, 1)

        size = self.detections["hw"][index].reshape(2)[::-1]
        if not (size >= 2).all():
            raise ValueError(f"row {index} of {self.detections.filename} has no frame size")
        self.sizes[name] = size
        arrays = {
            "boxes": (found[..., :4] / canvas_scale(size)).astype(np.float32),
            "valid": valid,
            "size": size,
            "times": frame_times(start, end),
            "annotated": frames if len(frames) else None,
            "features_file": features_file,
            "features_rows": kept,
            "scene_files": scene_files,
            "scene_rows": scene_rows(start, end, rows),
        }
        write_clip(clip_path(self.out, name), arrays)


class _Row(dict[str, str]):
    """A table's row that names its file and line in errors."""

    where: str

    def field(self, column: str) -> Any:
        return _reading(f"{self.where}, field {column}")

    def literal(self, column: str) -> Any:
        """Lists, tuples and dicts in Python's notation. They are parsed, and never run."""
        with self.field(column):
            return ast.literal_eval(self[column])


def _rows(path: Path, columns: Sequence[str]) -> Iterator[_Row]:
    with _reading(str(path)), path.open(encoding="utf-8-sig", newline="") as file:
        reader = csv.DictReader(file, restval="")
        if missing := [column for column in columns if column not in (reader.fieldnames or ())]:
            raise ValueError(f"it has no column {missing[0]}")
        for cells in reader:
            row = _Row(cells)
            row.where = f"{path}, line {reader.line_num}"
            yield row


def _roles(row: _Row, boxes: np.ndarray, frames: np.ndarray) -> list[dict[str, Any]]:
    roles = []
    with row.field("req_cls_pats_mask"):
        pairs = zip(row.literal("req_pat_ix"), row.literal("req_cls_pats_mask"), strict=True)
        for (label, tokens), (_, grounded, indices) in pairs:
            column = f"lemma_{label.replace('-', '_')}"
            lemmas = row.literal(column) if row.get(column) else []
            own = [{"frame": int(frames[i]), "box": boxes[i].tolist()} for i in indices if grounded]
            lemma = row["lemma_verb"] if label == VERB else next(iter(lemmas), UNGROUNDED)
            roles.append({"role": label, "tokens": tokens, "lemma": lemma, "boxes": own})
    return roles


def _distractors(row: _Row, clips: list[str]) -> list[int]:
    """The first query on another clip, from each of the first three roles' lists."""
    with row.field("DS4_Inds"):
        pools = list(row.literal("DS4_Inds").values())[:MAX_DISTRACTORS]
        others = ([i for i in pool if clips[i] != row["vid_seg"]] for pool in pools)
        return [pool[0] for pool in others if pool]


def _reading(where: str) -> AbstractContextManager[None]:
    fix = "Name the release's data folder, or fetch that file again."
    return as_input_error(f"{where} is not as ActivityNet-SRL has it", fix)
