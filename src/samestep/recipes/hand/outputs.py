"""What is written from predictions: FreiHAND's pred.json, files for each photo, a picture."""

import json
import logging
from collections.abc import Mapping
from contextlib import suppress
from itertools import repeat
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import Subset

import samestep
from samestep.data import read_json, replacing
from samestep.recipes.common.images import read_image
from samestep.recipes.common.outputs import output_names
from samestep.recipes.hand.data import evenly_spaced
from samestep.recipes.hand.drawing import draw_skeleton, mesh_picture
from samestep.recipes.hand.geometry import warp_pixels
from samestep.recipes.hand.meshes import write_obj

log = logging.getLogger(__name__)

Rows = Mapping[str, Any]

_ENDINGS = (".json", ".obj", ".overlay.jpg")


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


def draw_examples(rows: Rows, samples: Subset, faces: np.ndarray | None, out: Path) -> None:
    """A few crops with their predicted skeletons, and below each its predicted mesh."""
    pillow = samestep.require("PIL.Image", "hand")
    chosen, tile = evenly_spaced(len(samples), 6), 400
    sheet = pillow.new("RGB", (len(chosen) * tile, (1 + ("vertices" in rows)) * tile))
    for column, row in enumerate(chosen.tolist()):
        sample = samples[row]
        crop = pillow.fromarray(sample["image"]).resize((tile, tile), pillow.BICUBIC)
        draw_skeleton(crop, (rows["crop_pixels"][row].numpy() + 0.5) * tile / len(sample["image"]))
        sheet.paste(crop, (column * tile, 0))
        if "vertices" in rows:
            vertices = rows["vertices"][row].numpy() @ sample["rotation"].T
            sheet.paste(mesh_picture(vertices, faces, tile), (column * tile, tile))
    sheet.reduce(2).save(out)


def _rounded(points: Tensor) -> list[list[float]]:
    """To the micrometre."""
    return points.double().numpy().round(6).tolist()
