"""Photos with their labels, in any layout, and the check that those are hands."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

import numpy as np

import samestep
from samestep.data import Files, Prepared, fingerprint
from samestep.recipes.common.errors import some_of
from samestep.recipes.hand.geometry import ROOT
from samestep.recipes.hand.labels import palm_lengths, unit_of

log = logging.getLogger(__name__)

PALM_METRES = (0.01, 0.5)
"""Far around any hand's, so that only placeholders and labels in another unit fall outside."""
_MESH_METRES = 0.3


@dataclass(frozen=True)
class Photos:
    """Photos with their labels as stored. Photo i has the labels numbered `rows[i]`."""

    files: Files
    rows: np.ndarray
    cameras: np.ndarray
    joints: np.ndarray | None
    meshes: Prepared | None
    """One array for each row, or a single array that stacks them all."""
    mesh_digest: str
    metres: float = 1.0
    """The length of the labels' unit."""
    listed: Sequence[str] | None = None
    """The names of a whole split's photos, those that were left out included."""
    without_hand: Sequence[str] = ()
    """The names of the photos that were left out because their labels are no hand."""

    def __len__(self) -> int:
        return len(self.files)

    def labels(self, index: int) -> tuple[np.ndarray, np.ndarray | None, np.ndarray | None]:
        """A photo's intrinsics, joints and vertices, in float64 and metres."""
        row, joints, vertices = self.rows[index], None, None
        if self.joints is not None:
            joints = self.joints[row].astype(float) * self.metres
        if self.meshes is not None:
            first = self.meshes[0]
            stored = first[row] if first.ndim == 3 else self.meshes[row]
            vertices = stored.astype(float) * self.metres
        return self.cameras[row].astype(float), joints, vertices

    @property
    def vertex_count(self) -> int:
        return 0 if self.meshes is None else self.meshes[0].shape[-2]

    @property
    def fingerprint(self) -> str:
        labels = self.rows, self.cameras, self.joints, self.mesh_digest
        return fingerprint(self.files.fingerprint, *labels)

    def take(self, indices: np.ndarray) -> "Photos":
        return replace(self, files=self.files.take(indices), rows=self.rows[indices], listed=None)

    def places(self) -> list[int | None]:
        """Indices in the order of the photos' numbers, if each has its own. None is left out."""
        names = list(self.listed or self.files.names)
        stems = [PurePosixPath(name).stem for name in names]
        if all(map(is_number, stems)) and len(set(map(int, stems))) == len(set(names)):
            names.sort(key=lambda name: int(PurePosixPath(name).stem))
        indices = {name: index for index, name in enumerate(self.files.names)}
        return [indices.get(name) for name in names]

    def sample_numbers(self) -> np.ndarray:
        """A number for each photo, which those that show the very same joints share."""
        assert self.joints is not None
        flat = self.joints.reshape(len(self.joints), -1)
        return np.unique(flat, axis=0, return_inverse=True)[1].ravel()[self.rows]


def is_number(stem: str) -> bool:
    return stem.isdecimal() and len(stem) < 16


def checked(photos: Photos, where: Path | None) -> Photos:
    """With their unit, and without those whose labels are no hand in front of the camera."""
    if photos.joints is None:
        return photos
    palms = palm_lengths(photos.joints)
    # A placeholder has every joint at one point, and must not have a say in the unit.
    real = photos.joints[palms > 0] if palms.any() else photos.joints
    unit, metres = unit_of(real, where)
    if metres != 1:
        log.info("The labels of %s are in %s. They are converted to metres.", where, unit)
    is_hand = (PALM_METRES[0] < palms * metres) & (palms * metres < PALM_METRES[1])
    is_hand = (is_hand & (photos.joints[..., 2] > 0).all(1))[photos.rows]
    if np.median(real[..., 2]) * metres < 0.05 or not is_hand.any():
        raise samestep.InputError(
            f"The joints of {where} are not in front of the camera. Give them in the camera's "
            "frame (x right, y down, z forward), not relative to a root joint."
        )
    photos = replace(photos, metres=metres)
    if photos.meshes is not None:
        is_hand &= _has_its_mesh(photos, is_hand)
    if is_hand.all():
        return photos
    names = list(photos.files.names.take(np.flatnonzero(~is_hand)))
    log.warning(
        f"Skipped {len(names):,} of {len(photos):,} photos in {photos.files.root}, whose labels "
        f"are placeholders, behind the camera or in another unit: {some_of(names)}."
    )
    listed = photos.listed or photos.files.names
    return replace(photos.take(np.flatnonzero(is_hand)), listed=listed, without_hand=names)


def _has_its_mesh(photos: Photos, is_hand: np.ndarray) -> np.ndarray:
    """For each photo, whether a vertex lies near its joints. Refuses data in which none does."""
    meshes, joints = photos.meshes, photos.joints
    assert meshes is not None and joints is not None
    stacked = meshes[0].ndim == 3
    vertex = meshes[0][:, 0] if stacked else np.array([meshes[i][0] for i in range(len(meshes))])
    distances = np.linalg.norm(vertex.astype(float) - joints[:, ROOT], axis=1) * photos.metres
    is_near = (distances < _MESH_METRES)[photos.rows]
    first = int((is_hand & is_near).argmax() if (is_hand & is_near).any() else is_hand.argmax())
    _, own, vertices = photos.labels(first)
    assert own is not None and vertices is not None
    if not is_near[first] or np.linalg.norm(vertices.mean(0) - own.mean(0)) > 0.1:
        raise samestep.InputError(
            f"The mesh of {photos.files[first]} is not where its joints are. Give both in the same "
            "unit and in the camera's frame."
        )
    return is_near
