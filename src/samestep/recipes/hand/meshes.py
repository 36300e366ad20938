"""Writing a mesh as OBJ, and reading its faces from an OBJ or a MANO file."""

import io
import pickle
import pickletools
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from samestep.data import read_text
from samestep.recipes.common.errors import as_input_error

FACES_FILE = "faces.obj"
"""The mesh whose faces are used, if the data folder has one."""

MAX_BYTES = 64 * 2**20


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


class _Inert:
    """A stand-in for each class and function that a pickle names. It keeps what it is given."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _InertUnpickler(pickle.Unpickler):
    """An unpickler that runs no code, and so needs none of the libraries that saved MANO."""

    def find_class(self, module: str, name: str) -> type:
        return type(name, (_Inert,), {})


def _read_mano(path: Path) -> tuple[int, np.ndarray]:
    content = path.read_bytes()
    # The unpickler reserves memory for whatever length or memo index a damaged file states.
    for opcode, argument, _ in pickletools.genops(content):
        if opcode.name.endswith("PUT") and int(argument or 0) > len(content):
            raise ValueError("it is damaged")
    model = _InertUnpickler(io.BytesIO(content), encoding="latin1").load()
    if not isinstance(model, dict) or not hasattr(model.get("f"), "state"):
        raise ValueError("it is not a MANO model")
    _, shape, dtype, fortran, raw = model["f"].state
    raw = raw.arguments[0] if isinstance(raw, _Inert) else raw
    raw = raw.encode("latin1") if isinstance(raw, str) else raw
    numbers = np.frombuffer(raw, dtype.arguments[0])
    faces = numbers.reshape((shape[0], 3), order="F" if fortran else "C").astype(np.int64)
    return int(faces.max()) + 1, faces
