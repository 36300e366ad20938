"""What is written from predictions: FreiHAND's pred.json, files for each photo, pictures."""

import json
import logging
from contextlib import suppress
from itertools import repeat
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import Subset

import samestep
from samestep.data import read_json, replacing, write_csv
from samestep.recipes.common.media.images import read_image
from samestep.recipes.common.results.answers import Rows
from samestep.recipes.common.results.mistakes import worst
from samestep.recipes.common.results.outputs import output_names
from samestep.recipes.hand.data import evenly_spaced
from samestep.recipes.hand.drawing import draw_skeleton, mesh_picture
from samestep.recipes.hand.geometry import warp_pixels
from samestep.recipes.hand.meshes import write_obj
from samestep.recipes.hand.metrics import errors_mm

log = logging.getLogger(__name__)


_ENDINGS = (".json", ".obj", ".overlay.jpg")
_TILE = 400


def write_pred_json(rows: Rows, samples: Any, out: Path) -> None:
    """`[joints, vertices]`, with one entry in each for every photo, in the order of numbers.

    FreiHAND's scorer goes by position, so a photo that was left out keeps its place, as null.
    """
    columns, places = [], samples.dataset.photos.places()
    for name in ("joints", "vertices"):
        found = dict(zip(samples.indices, rows.get(name, repeat([])), strict=False))
        columns.append([found.get(index) for index in places])
    with replacing(out) as temporary, temporary.open("w") as file:
        json.dump(columns, file, default=_rounded, separators=(",", ":"))


def write_for_each_photo(rows: Rows, samples: Any, faces: np.ndarray | None, out: Path) -> None:
    """Write NAME.json, NAME.obj and NAME.overlay.jpg into the folder `out`."""
    photos = samples.dataset.files
    names = output_names(photos)
    _refuse_to_overwrite(out, names)
    pillow = samestep.require("PIL.Image", "hand")
    for row, index in enumerate(samples.indices):
        record, mesh, overlay = (out / f"{names[index]}{ending}" for ending in _ENDINGS)
        record.parent.mkdir(parents=True, exist_ok=True)
        to_photo = np.linalg.inv(rows["homography"][row].numpy())
        pixels = warp_pixels(rows["crop_pixels"][row].numpy(), to_photo)
        content = {
            "joints": _rounded(rows["joints"][row]) if "joints" in rows else None,
            "pixels": [None if np.isnan(p).any() else p.tolist() for p in pixels.round(2)],
            "assumed": [name for name in ("box", "intrinsics") if not rows[f"has_{name}"][row]],
        }
        record.write_text(json.dumps(content) + "\n")
        write_obj(mesh, rows["vertices" if "vertices" in rows else "joints"][row].numpy(), faces)
        picture = pillow.fromarray(read_image(photos[index]))
        draw_skeleton(picture, pixels)
        picture.save(overlay, quality=92, subsampling=0)
    _say_what_was_assumed(rows, faces)


def _refuse_to_overwrite(out: Path, names: list[str]) -> None:
    """Labels, boxes and meshes are named like predictions, so `out` may hold files that matter."""
    if out.exists() and not out.is_dir():
        raise samestep.InputError(f"{out} is a file. Give --out a folder.")
    for name in names:
        paths = [out / f"{name}{ending}" for ending in _ENDINGS]
        if (taken := list(filter(Path.exists, paths))) and not _is_prediction(paths[0]):
            raise samestep.InputError(
                f"{taken[0]} is not an earlier prediction, and would be overwritten. "
                "Give --out another folder."
            )


def _is_prediction(path: Path) -> bool:
    with suppress(samestep.InputError):
        content = read_json(path)
        return isinstance(content, dict) and content.keys() == {"joints", "pixels", "assumed"}
    return False


def _say_what_was_assumed(rows: Rows, faces: np.ndarray | None) -> None:
    total = len(rows["crop_pixels"])
    for column, message in (
        ("has_box", "no box=, so the hand is assumed to fill the whole photo."),
        ("has_intrinsics", "no intrinsics=, so a centred camera is assumed."),
    ):
        if count := total - int(rows[column].sum()):
            log.warning("%d of %d photos have %s", count, total, message)
    if "vertices" not in rows:
        log.info("This model was trained without meshes, so each OBJ holds the 21 joints.")
    elif faces is None:
        log.info("No faces are known, so each OBJ holds points. Give faces=FILE for a surface.")


def write_errors(rows: Rows, samples: Any, out: Path) -> None:
    """Each labelled photo's share in the scores."""
    columns = {}
    for points, name in (("joints", "mpjpe_mm"), ("vertices", "mpvpe_mm")):
        if f"true_{points}" in rows:
            errors = errors_mm(rows[points].numpy(), rows[f"true_{points}"].numpy())
            columns[name], columns[f"pa_{name}"] = errors.round(3)
    if columns:
        paths = map(samples.dataset.source, samples.indices)
        write_csv(out, ["path", *columns], zip(paths, *columns.values(), strict=True))


def draw_examples(rows: Rows, samples: Subset, faces: np.ndarray | None, out: Path) -> None:
    """A few crops: each with any true skeleton, below it with the predicted, then the mesh."""
    columns = []
    for row in evenly_spaced(len(samples), 6).tolist():
        columns.append(_skeletons(rows, sample := samples[row], row))
        if "vertices" in rows:
            vertices = rows["vertices"][row].numpy() @ sample["rotation"].T
            columns[-1].append(mesh_picture(vertices, faces, _TILE))
    _save_sheet(columns, out)


def draw_worst(rows: Rows, samples: Subset, out: Path) -> None:
    if "true_joints" in rows:
        errors = errors_mm(rows["joints"].numpy(), rows["true_joints"].numpy())[0]
        if chosen := worst(errors)[:6]:
            _save_sheet([_skeletons(rows, samples[row], row) for row in chosen], out)


def _skeletons(rows: Rows, sample: Any, row: int) -> list[Any]:
    pillow, side = samestep.require("PIL.Image", "hand"), len(sample["image"])
    skeletons, crops = {}, []
    if "uv" in sample:
        skeletons["true"] = np.where(sample["uv_mask"][:, None], sample["uv"] * side, np.nan)
    for name, pixels in (skeletons | {"predicted": rows["crop_pixels"][row].numpy()}).items():
        crops.append(pillow.fromarray(sample["image"]).resize((_TILE, _TILE), pillow.BICUBIC))
        draw_skeleton(crops[-1], (pixels + 0.5) * _TILE / side)
        pen = samestep.require("PIL.ImageDraw", "hand").Draw(crops[-1])
        pen.text((10, 6), name, "white", font_size=28, stroke_width=2, stroke_fill="black")
    return crops


def _save_sheet(columns: list[list[Any]], out: Path) -> None:
    sheet = np.hstack([np.vstack(column) for column in columns])
    samestep.require("PIL.Image", "hand").fromarray(sheet).reduce(2).save(out)


def _rounded(points: Tensor) -> list[list[float]]:
    """To the micrometre."""
    return points.double().numpy().round(6).tolist()
