"""clips/<id>.npz: the proposals and features of a clip's F frames."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

import samestep
from samestep.data import replacing
from samestep.recipes.grounding.arrays import map_array, read_arrays
from samestep.recipes.grounding.boxes import fits

_KINDS = {"numbers": "fiu", "whole numbers": "iu", "true or false": "biu", "text": "U"}


@dataclass(frozen=True, eq=False)
class Clip:
    """The P proposed boxes on each of F frames of a video, with their features."""

    boxes: np.ndarray
    """(F, P, 4), in source pixels."""
    features: np.ndarray
    """(F, P, D)."""
    scene: np.ndarray
    """(F, S)."""
    valid: np.ndarray
    """(F, P), false for padding."""
    size: np.ndarray
    """The source's width and height."""
    times: np.ndarray
    """(F,), seconds into the source."""
    annotated: np.ndarray | None = None
    """The frame of each of the clip's annotations, where some belong to no query."""
    video: str | None = None
    """The source, from which pictures are drawn if it is still there."""

    @property
    def shape(self) -> tuple[int, int, int, int]:
        """(F, P, D, S)."""
        frames, proposals, width = self.features.shape
        return frames, proposals, width, self.scene.shape[1]


def clip_path(folder: Path, name: str) -> Path:
    return folder / f"clips/{name}.npz"


def clip_names(files: Iterable[str]) -> list[str]:
    """A name inside clips/ for each video: its path where that is plain, else its file name."""
    files, names, used = list(files), {}, Counter[str]()
    for file in dict.fromkeys(files):
        path = PurePosixPath(file)
        name = path.name if path.is_absolute() or ".." in path.parts or ":" in file else file
        used[name] += 1
        names[file] = name if used[name] == 1 else f"{name}~{used[name]}"
    return [names[file] for file in files]


def make_folder(out: Path) -> None:
    try:
        (out / "clips").mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise samestep.InputError(
            f"The folder {out} cannot be written: {error.strerror}. Choose another --out."
        ) from error


def write_clip(path: Path, arrays: Mapping[str, Any]) -> None:
    with replacing(path) as partial:
        np.savez(partial, **{name: array for name, array in arrays.items() if array is not None})


def read_clip(path: Path, features_root: Path | None = None, is_sound: bool = False) -> Clip:
    """Of a clip that is known to be sound, only the shapes are checked, and not every value."""
    fields = _Fields(path, read_arrays(path, is_sound), is_sound)
    boxes = fields.take("boxes", "numbers", ("F", "P", 4)).astype(np.float32)
    valid = fields.take("valid", "true or false", ("F", "P")).astype(bool)
    size = fields.take("size", "numbers", (2,)).astype(np.float32)
    if "features_file" in fields.arrays:
        fields.arrays |= _follow_references(fields, features_root)
    clip = Clip(
        boxes=boxes,
        features=fields.take("features", "numbers", ("F", "P", "D")),
        scene=fields.take("scene", "numbers", ("F", "S")),
        valid=valid,
        size=size,
        times=fields.take("times", "numbers", ("F",)),
        annotated=fields.indices("annotated", ("K",), len(boxes)),
        video=str(fields.take("video", "text", ())) if "video" in fields.arrays else None,
    )
    if is_sound:
        return clip
    if (size < 2).any():
        raise fields.error("size", f"it is {size.tolist()}. Write the width and height in pixels")
    wrong = valid & (~fits(boxes, size) | (boxes[..., 2:] < boxes[..., :2]).any(-1))
    if wrong.any():
        raise fields.error(
            "boxes",
            f"{boxes[wrong][0].tolist()} is not a box in a frame of {size[0]:g}×{size[1]:g}. "
            "Write x1, y1, x2, y2 in source pixels",
        )
    return clip


class _Fields:
    """A clip file's arrays, checked as they are taken. A letter in a shape is one length."""

    def __init__(self, path: Path, arrays: dict[str, np.ndarray], is_sound: bool) -> None:
        self.path, self.arrays, self._is_sound = path, arrays, is_sound
        self.lengths: dict[str | int, int] = {}

    def error(self, name: str, cause: str) -> Exception:
        return samestep.InputError(f"{self.path}, field {name}: {cause}.")

    def take(self, name: str, kind: str, shape: tuple[str | int, ...]) -> np.ndarray:
        if name not in self.arrays:
            raise self.error(name, f"it is missing. Add it, with the shape {list(shape)}")
        array = self.arrays[name]
        wanted = [self.lengths.get(axis, axis) for axis in shape]
        if array.dtype.kind not in _KINDS[kind]:
            raise self.error(name, f"it holds {array.dtype}. Save it as {kind}")
        if array.ndim != len(shape) or not all(
            length > 0 if isinstance(axis, str) else length == axis
            for axis, length in zip(wanted, array.shape, strict=True)
        ):
            raise self.error(name, f"its shape is {list(array.shape)}. Make it {wanted}")
        if not self._is_sound and array.dtype.kind == "f" and not np.isfinite(array).all():
            raise self.error(name, "it holds NaN or infinity. Pad with zeros, and valid=False")
        self.lengths |= dict(zip(shape, array.shape, strict=True))
        return array

    def indices(self, name: str, shape: tuple[str, ...], limit: int) -> np.ndarray | None:
        if name not in self.arrays:
            return None
        array = self.take(name, "whole numbers", shape)
        if array.min() < 0 or array.max() >= limit:
            raise self.error(name, f"its values must be from 0 to {limit - 1}")
        return array


def _follow_references(fields: _Fields, root: Path | None) -> dict[str, np.ndarray]:
    """The features and scene of an imported clip, from the files where they lie."""
    if root is None:
        raise fields.error("features_file", "dataset.json needs a features_root to find it in")
    stored = map_array(root / str(fields.take("features_file", "text", ())), 3)
    stored = stored[: fields.lengths["F"]]
    kept = fields.indices("features_rows", ("F", "P"), stored.shape[1])
    if kept is not None:
        stored = stored[np.arange(len(stored))[:, None], kept[: len(stored)]]
    features = stored.astype(np.float32, copy=kept is None)  # A map would hold its file open.
    if missing := fields.lengths["F"] - len(stored):
        features = np.pad(features, [(0, missing), (0, 0), (0, 0)])

    tracks = [map_array(root / name, 2) for name in fields.take("scene_files", "text", ("N",))]
    fields.take("scene_rows", "whole numbers", ("F",))
    rows = fields.indices("scene_rows", ("F",), min(map(len, tracks)))
    return {"features": features, "scene": np.concatenate([track[rows] for track in tracks], 1)}
