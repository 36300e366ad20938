"""Writing a mesh as OBJ, and reading its faces from an OBJ or a MANO file."""

from itertools import pairwise
from pathlib import Path

import numpy as np

from samestep.data import read_text
from samestep.recipes.common.errors import as_input_error
from samestep.recipes.hand.mano import MAX_BYTES, read_triangles

FACES_FILE = "faces.obj"
"""The mesh whose faces are used, if the data folder has one."""


def write_obj(path: Path, vertices: np.ndarray, faces: np.ndarray | None) -> None:
    """Write (n, 3) vertices with (m, 3) faces, counted from 0, or as points without any."""
    lines = [f"v {x:.6f} {y:.6f} {z:.6f}" for x, y, z in vertices.tolist()]
    if faces is None:
        lines += [f"p {number}" for number in range(1, len(vertices) + 1)]
    else:
        lines += [f"f {a} {b} {c}" for a, b, c in (faces + 1).tolist()]
    path.write_text("\n".join(lines) + "\n")


def read_faces(path: Path, vertices: int) -> np.ndarray:
    """The (m, 3) triangles, counted from 0, of a mesh that must have this many vertices."""
    fix = "Give an OBJ mesh in the training data's vertex order, or MANO_RIGHT.pkl."
    with as_input_error(f"Cannot take faces from {path}", fix):
        if path.stat().st_size > MAX_BYTES:
            raise ValueError(f"it is larger than {MAX_BYTES >> 20} MB")
        count, faces = _read_mano(path) if path.suffix.lower() == ".pkl" else _read_obj(path)
        if len(faces) == 0:
            raise ValueError("it has no faces")
        if count != vertices:
            raise ValueError(f"it has {count} vertices, and the model has {vertices}")
        if faces.min() < 0 or faces.max() >= count:
            raise ValueError("a face names a vertex that does not exist")
    return faces


def _read_obj(path: Path) -> tuple[int, np.ndarray]:
    count, faces = 0, []
    for line in read_text(path, limit=MAX_BYTES).splitlines():
        kind, *fields = line.partition("#")[0].split() or [""]
        count += kind == "v"
        if kind == "f":
            numbers = [int(field.partition("/")[0]) for field in fields]
            first, *others = (n + count if n < 0 else n - 1 for n in numbers)
            faces += [(first, *edge) for edge in pairwise(others)]
    return count, np.array(faces, dtype=np.int64)


def _read_mano(path: Path) -> tuple[int, np.ndarray]:
    faces = read_triangles(path)
    return int(faces.max()) + 1, faces
