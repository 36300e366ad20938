"""A rendered, articulated hand with a mesh, saved in FreiHAND's layout.

The hand is six tubes: a palm and five fingers. Each joint is the centre of one ring of vertices,
so the joints are a fixed linear map of the mesh, as they are in FreiHAND.
"""

import json
from pathlib import Path

import numpy as np

import samestep
from samestep.recipes.hand.drawing import SKIN, paint_mesh
from samestep.recipes.hand.geometry import ROOT, pinhole
from samestep.recipes.hand.meshes import FACES_FILE, write_obj

SIDE = 128

# Millimetres, for a right hand with its wrist at the origin, fingers along -y and palm towards -z.
# For each finger: its base, its angle from -y in degrees, its three bones, and its radius.
_FINGERS = (
    ((20, -22, -6), 50, (38, 32, 27), 11.5),
    ((28, -86, 0), 9, (40, 24, 21), 9.5),
    ((8, -91, 0), 0, (44, 28, 22), 9.5),
    ((-11, -86, 0), -8, (41, 26, 22), 9.0),
    ((-28, -77, 0), -19, (32, 19, 19), 8.0),
)
# For each ring of the palm: its y, half width and half depth.
_PALM = ((0, 27, 17), (-25, 36, 17), (-55, 39, 15), (-82, 38, 11))
_FINGER_SIDES, _PALM_SIDES = 8, 12


def write_hands(folder: Path, training: int = 800, evaluation: int = 100) -> None:
    """Render this many hands for each split. The same counts always give the same files."""
    rng = np.random.default_rng(0)
    faces = _faces()
    for split, count in (("training", training), ("evaluation", evaluation)):
        (folder / split / "rgb").mkdir(parents=True)
        labels: dict[str, list] = {"K": [], "xyz": [], "verts": []}
        for number in range(count):
            joints, vertices = _place(*_pose(rng), rng)
            focal = SIDE * rng.uniform(1.8, 2.2)
            camera = pinhole(focal, focal, SIDE / 2, SIDE / 2)
            _render(vertices, faces, camera, rng, folder / split / "rgb" / f"{number:08d}.jpg")
            for name, values in zip(labels, (camera, joints, vertices), strict=True):
                labels[name].append(values.round(6).tolist())
        for name, rows in labels.items():
            (folder / f"{split}_{name}.json").write_text(json.dumps(rows))
    write_obj(folder / FACES_FILE, vertices, faces)


def _rotation(axis: str, degrees: float) -> np.ndarray:
    i, j = {"x": (1, 2), "y": (2, 0), "z": (0, 1)}[axis]
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    matrix = np.eye(3)
    matrix[[i, i, j, j], [i, j, i, j]] = cos, -sin, sin, cos
    return matrix


def _ring(sides: int, width: float, depth: float) -> np.ndarray:
    angles = np.arange(sides) * 2 * np.pi / sides
    return np.column_stack([width * np.cos(angles), np.zeros(sides), depth * np.sin(angles)])


def _pose(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """The joints and vertices of a hand with each finger bent and spread at random."""
    joints = [np.zeros(3)]
    rings = [_ring(_PALM_SIDES, width, depth) + np.array([0, y, 0]) for y, width, depth in _PALM]
    vertices = [*rings, np.array([[0, 6, 0], [0, -92, 0]])]
    grip = rng.uniform(0, 40)
    for number, (base, angle, bones, radius) in enumerate(_FINGERS):
        frame = _rotation("z", angle + rng.uniform(-6, 6))
        if number == 0:  # the thumb closes across the palm
            frame = frame @ _rotation("y", 50)
        bend = max(0, grip + rng.uniform(-20, 20))
        chain = [np.array(base, dtype=float)]
        for bone, taper in zip(bones, (1.1, 1.0, 0.9), strict=True):
            half = _rotation("x", bend / 2)
            section = _ring(_FINGER_SIDES, radius * taper, radius * taper)
            vertices.append(section @ (frame @ half).T + chain[-1])
            frame = frame @ half @ half
            chain.append(chain[-1] - bone * frame[:, 1])
        tip = _ring(_FINGER_SIDES, radius * 0.7, radius * 0.7) @ frame.T + chain[-1]
        vertices += [tip, np.array([chain[0] + (0, 8, 0), chain[-1] - 4 * frame[:, 1]])]
        joints += chain
    return np.array(joints), np.concatenate(vertices)


def _faces() -> np.ndarray:
    """Outward triangles for `_pose`, whose tubes are each four rings and then two end points."""
    faces, first = [], 0
    for sides in (_PALM_SIDES, *[_FINGER_SIDES] * len(_FINGERS)):
        ring = first + np.arange(4 * sides).reshape(4, sides)
        beside = np.roll(ring, -1, axis=1)
        start, end = first + 4 * sides, first + 4 * sides + 1
        for corners in (
            (ring[:-1], ring[1:], beside[:-1]),
            (beside[:-1], ring[1:], beside[1:]),
            (start, ring[0], beside[0]),
            (end, beside[-1], ring[-1]),
        ):
            faces.append(np.stack(np.broadcast_arrays(*corners), axis=-1).reshape(-1, 3))
        first = end + 1
    return np.concatenate(faces)[:, ::-1]


def _place(
    joints: np.ndarray, vertices: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Turn the hand and hold it before the camera, in metres."""
    roll, pitch, yaw = rng.uniform(-1, 1, 3) * (90, 30, 40)
    matrix = _rotation("z", roll) @ _rotation("x", pitch) @ _rotation("y", yaw) / 1000
    place = rng.uniform((-0.015, -0.015, 0.48), (0.015, 0.015, 0.6))
    return (joints - joints[ROOT]) @ matrix.T + place, (vertices - joints[ROOT]) @ matrix.T + place


def _render(
    vertices: np.ndarray, faces: np.ndarray, camera: np.ndarray, rng: np.random.Generator, out: Path
) -> None:
    """The hand on blotches of colour, painted at twice the size to smooth its edges."""
    pillow = samestep.require("PIL.Image", "hand")
    blotches = rng.integers(30, 130, (4, 4, 3), dtype=np.uint8)
    picture = pillow.fromarray(blotches).resize((2 * SIDE, 2 * SIDE), pillow.BICUBIC)
    light = (*rng.uniform(-0.4, 0.4, 2), -0.9)
    doubled = pinhole(2, 2, 1, 1) @ camera
    paint_mesh(picture, vertices, faces, doubled, SKIN * rng.uniform(0.7, 1), light)
    picture.reduce(2).save(out, quality=92)
