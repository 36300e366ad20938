"""Reading and checking the numbers in label files."""

import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import samestep
from samestep.recipes.hand.skeleton import JOINTS, ROOT, WRIST

MAX_VERTICES = 10_000
MAX_ENTRY_CHARACTERS = 2**22
MAX_LIST_BYTES = 16 * 2**30

_FORMS = {
    "K": "a 3 × 3 camera matrix, [[fx, 0, cx], [0, fy, cy], [0, 0, 1]], in pixels",
    "xyz": f"{JOINTS} × 3 numbers",
    "vertices": f"n × 3 numbers, with n from {JOINTS} to {MAX_VERTICES:,}",
}
_OPENING, _SEPARATOR = re.compile(r"\s*\[\s*"), re.compile(r"\s*([,\]])\s*")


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
    """A JSON list of labels of one kind, as one array."""
    rows: list[np.ndarray] = []
    try:
        for entry in _entries(path):
            rows.append(as_label(entry, kind, f"{path}, entry {len(rows)}"))
            if rows[-1].shape != rows[0].shape:
                raise samestep.InputError(
                    f"{path}, entry {len(rows) - 1}: this mesh has {len(rows[-1])} vertices and "
                    f"the first has {len(rows[0])}. All must have the same."
                )
    except samestep.InputError:
        raise
    except (ValueError, RecursionError, OSError) as error:
        cause = getattr(error, "msg", None) or getattr(error, "strerror", None) or error
        raise samestep.InputError(
            f"{path}, entry {len(rows)}: {cause}. The file must be a JSON list with one entry for "
            f"each sample, each {_FORMS[kind]}. If it was cut short, copy it again."
        ) from error
    return np.stack(rows)


def _entries(path: Path) -> Iterator[Any]:
    """One at a time: all of FreiHAND's 76 million coordinates as Python lists take gigabytes."""
    if path.stat().st_size > MAX_LIST_BYTES:
        raise ValueError(f"the limit is {MAX_LIST_BYTES >> 30} GB")
    with path.open("rb") as raw, io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4))) as file:
        text, decoder = file.read(MAX_ENTRY_CHARACTERS), json.JSONDecoder()
        mark = _OPENING.match(text)
        while mark and mark[0].strip() != "]":
            at = mark.end()
            if len(text) - at < MAX_ENTRY_CHARACTERS and (more := file.read(MAX_ENTRY_CHARACTERS)):
                text, at = (text[at:] + more).lstrip(), 0
            entry, at = decoder.raw_decode(text, at)
            yield entry
            mark = _SEPARATOR.match(text, at)
        if not mark or (text[mark.end() :] + file.read(MAX_ENTRY_CHARACTERS)).strip():
            raise ValueError("the list does not begin or end as it should")


def unit_of(joints: np.ndarray, where: object) -> tuple[str, float]:
    """The unit of (n, 21, 3) joints and its length in metres, from the length of the palm."""
    palm = np.median(np.linalg.norm(joints[:, ROOT].astype(float) - joints[:, WRIST], axis=1))
    for name, metres in (("metres", 1.0), ("centimetres", 0.01), ("millimetres", 0.001)):
        if 0.03 <= palm * metres <= 0.2:
            return name, metres
    raise samestep.InputError(
        f"In {where}, joints {WRIST} and {ROOT} are typically {palm:.3g} apart, which is no palm "
        "in metres, centimetres or millimetres. Give metres, in FreiHAND's order of joints."
    )
