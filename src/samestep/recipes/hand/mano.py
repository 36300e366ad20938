"""The faces and the joint regressor of a MANO file. No code in it is run."""

import io
import pickle
import pickletools
from pathlib import Path
from typing import Any

import numpy as np

from samestep.recipes.common.errors import as_input_error

MAX_BYTES = 64 * 2**20

_FINGERTIPS = [744, 320, 443, 555, 672]
_FREIHAND_ORDER = [0, 13, 14, 15, 16, 1, 2, 3, 17, 4, 5, 6, 18, 10, 11, 12, 19, 7, 8, 9, 20]
_SHAPE = (16, 778)


def read_regressor(path: Path, vertices: int) -> np.ndarray:
    """(21, 778): MANO's 16 joints, and five vertices as the fingertips, in FreiHAND's order."""
    with as_input_error(f"Cannot take joints from {path}", "Give mano= the file MANO_RIGHT.pkl."):
        if vertices != _SHAPE[1]:
            raise ValueError(f"MANO has {_SHAPE[1]} vertices, and the model has {vertices}")
        stored = _entry(path, "J_regressor")
        weights = _sparse(stored.state) if isinstance(stored.state, dict) else _array(stored)
        if weights.shape != _SHAPE or not np.allclose(weights.sum(1), 1, atol=0.01):
            raise ValueError(f"its J_regressor is not {_SHAPE}, with rows that sum to 1")
    return np.concatenate([weights, np.eye(vertices)[_FINGERTIPS]])[_FREIHAND_ORDER]


def read_triangles(path: Path) -> np.ndarray:
    faces = _array(_entry(path, "f"))
    return faces.reshape(len(faces), 3).astype(np.int64)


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


def _entry(path: Path, name: str) -> Any:
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"it is larger than {MAX_BYTES >> 20} MB")
    content = path.read_bytes()
    # The unpickler reserves memory for whatever length or memo index a damaged file states.
    for opcode, argument, _ in pickletools.genops(content):
        if opcode.name.endswith("PUT") and int(argument or 0) > len(content):
            raise ValueError("it is damaged")
    model = _InertUnpickler(io.BytesIO(content), encoding="latin1").load()
    if not isinstance(model, dict) or not hasattr(model.get(name), "state"):
        raise ValueError("it is not a MANO model")
    return model[name]


def _array(stored: Any) -> np.ndarray:
    _, shape, dtype, fortran, raw = stored.state
    raw = raw.arguments[0] if isinstance(raw, _Inert) else raw
    raw = raw.encode("latin1") if isinstance(raw, str) else raw
    return np.frombuffer(raw, dtype.arguments[0]).reshape(shape, order="F" if fortran else "C")


def _sparse(state: dict[str, Any]) -> np.ndarray:
    """SciPy's compressed columns, as the official file has them."""
    values, rows, starts = (_array(state[name]) for name in ("data", "indices", "indptr"))
    columns = starts.searchsorted(np.arange(len(rows)), "right") - 1
    dense = np.zeros(_SHAPE)
    np.add.at(dense, (rows, columns), values)
    return dense
