"""Reading and checking the numbers in label files."""

from collections.abc import Iterator, Sized
from pathlib import Path
from typing import Any

import chardet
import numpy as np

import samestep
from samestep.recipes.hand.geometry import JOINTS, ROOT, WRIST

MAX_VERTICES = 10_000
MAX_ENTRY_CHARACTERS = 2**22
MAX_LIST_BYTES = 16 * 2**30
MAX_NESTING = 100

_NOT_MARKS = bytes(set(range(256)) - set(b'[]{"\\'))
_FORMS = {
    "K": "a 3 × 3 camera matrix, [[fx, 0, cx], [0, fy, cy], [0, 0, 1]], in pixels",
    "xyz": f"{JOINTS} × 3 numbers",
    "vertices": f"n × 3 numbers, with n from {JOINTS} to {MAX_VERTICES:,}",
}


def as_label(value: Any, kind: str, where: object) -> np.ndarray:
    """A JSON value as a float32 "K", "xyz" or "vertices". `where` names it in the error."""
    try:
        with np.errstate(over="ignore"):
            array = np.array(value, dtype=np.float32)
    except (TypeError, ValueError, OverflowError):
        array = np.array(np.nan)
    rows = {"K": (3, 3), "xyz": (JOINTS, JOINTS), "vertices": (JOINTS, MAX_VERTICES)}[kind]
    if not np.isfinite(array).all():
        found = "values that are missing, uneven or not finite numbers"
    elif array.shape[1:] != (3,) or not rows[0] <= len(array) <= rows[1]:
        found = f"the shape {array.shape}"
    elif kind == "K" and not _is_camera(array):
        found = str(array.round(2).astype(str).tolist()).replace("'", "")
    else:
        return array
    raise samestep.InputError(f"{where}: {kind} must be {_FORMS[kind]}. Found {found}.")


def _is_camera(matrix: np.ndarray) -> bool:
    lower = matrix[[1, 2, 2, 2], [0, 0, 1, 2]]
    return bool(matrix.diagonal().min() > 0 and np.abs(lower - (0, 0, 0, 1)).max() < 1e-5)


def read_list(path: Path, kind: str) -> np.ndarray:
    """A JSON list of labels of one kind, as one array.

    It is streamed: all of FreiHAND's 76 million coordinates as Python lists take gigabytes.
    """
    ijson = samestep.require("ijson", "hand")
    rows: list[np.ndarray] = []
    try:
        for entry in ijson.items(ijson.from_iter(_pieces(path, rows)), "item", use_float=True):
            rows.append(as_label(entry, kind, f"{path}, entry {len(rows)}"))
            if rows[-1].shape != rows[0].shape:
                raise samestep.InputError(
                    f"{path}, entry {len(rows) - 1}: this mesh has {len(rows[-1])} vertices and "
                    f"the first has {len(rows[0])}. All must have the same."
                )
        if not rows:
            raise ValueError("there is none")
    except samestep.InputError:
        raise
    except (ijson.JSONError, ValueError, OSError) as error:
        cause = getattr(error, "strerror", None) or str(error).partition("\n")[0].rstrip(".")
        raise samestep.InputError(
            f"{path}, entry {len(rows)}: {cause}. The file must be a JSON list with one entry for "
            f"each sample, each {_FORMS[kind]}. If it was cut short, copy it again. If it has "
            "values that are not finite, such as NaN, replace them."
        ) from error
    return np.stack(rows)


def _pieces(path: Path, rows: Sized) -> Iterator[bytes]:
    """The file as UTF-8, within limits that ijson lacks. Each full piece must add to `rows`."""
    if path.stat().st_size > MAX_LIST_BYTES:
        raise ValueError(f"the limit is {MAX_LIST_BYTES >> 30} GB")
    with path.open("rb") as raw:
        encoding = chardet.detect(raw.read(4096))["encoding"]
    with path.open(encoding=encoding) as file:
        unclosed = b""
        while piece := file.read(MAX_ENTRY_CHARACTERS).encode():
            before = len(rows)
            unclosed += piece.translate(None, _NOT_MARKS)
            for pair in (b'""', *[b"[]"] * 5):
                unclosed = unclosed.replace(pair, b"")
            if len(unclosed) > MAX_NESTING:
                raise ValueError("this or a later one holds objects, or is nested too deeply")
            yield piece
            if len(rows) == before and len(piece) >= MAX_ENTRY_CHARACTERS:
                raise ValueError(f"the limit is {MAX_ENTRY_CHARACTERS:,} characters")


def palm_lengths(joints: np.ndarray) -> np.ndarray:
    """From the wrist to the root joint, for each of (n, 21, 3) joints."""
    return np.linalg.norm(joints[:, ROOT].astype(float) - joints[:, WRIST], axis=1)


def unit_of(joints: np.ndarray, where: object) -> tuple[str, float]:
    """The unit of (n, 21, 3) joints and its length in metres, from the length of the palm."""
    palm = np.median(palm_lengths(joints))
    for name, metres in (("metres", 1.0), ("centimetres", 0.01), ("millimetres", 0.001)):
        if 0.03 <= palm * metres <= 0.2:
            return name, metres
    raise samestep.InputError(
        f"In {where}, joints {WRIST} and {ROOT} are typically {palm:.3g} apart, which is no palm "
        "in metres, centimetres or millimetres. Give metres, in FreiHAND's order of joints."
    )
