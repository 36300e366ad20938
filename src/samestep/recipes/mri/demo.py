"""Generated heads, half of them with a bright lesion in the left or right frontal lobe."""

from pathlib import Path

import numpy as np

import samestep

_SHAPE = (44, 52, 48)
_VOXEL_MM = 4.0


def write_scans(folder: Path, subjects: int = 200, seed: int = 0) -> None:
    """Write a BIDS tree. Its participants.tsv also gives each lesion's centre and radius in mm."""
    nibabel = samestep.require("nibabel", "mri")
    rng = np.random.default_rng(seed)
    affine = np.diag([-_VOXEL_MM, _VOXEL_MM, _VOXEL_MM, 1])
    affine[:3, 3] = -affine[:3, :3] @ np.divide(_SHAPE, 2)
    rows = [["participant_id", "label", "x", "y", "z", "radius"]]
    for index in range(subjects):
        subject = f"sub-{index + 1:03}"
        voxels, lesion = _head(rng, affine, has_lesion=index % 2 == 1)
        path = folder / subject / "anat" / f"{subject}_T1w.nii.gz"
        path.parent.mkdir(parents=True)
        nibabel.Nifti1Image(voxels, affine).to_filename(path)
        cells = ["lesion", *map(str, lesion)] if lesion else ["healthy", *["n/a"] * 4]
        rows.append([subject, *cells])
    (folder / "participants.tsv").write_text("".join("\t".join(row) + "\n" for row in rows))


def _head(
    rng: np.random.Generator, affine: np.ndarray, has_lesion: bool
) -> tuple[np.ndarray, list[float] | None]:
    indices = np.indices(_SHAPE, sparse=True)
    mm = [indices[i] * affine[i, i] + affine[i, 3] for i in range(3)]

    def distance(centre: np.ndarray, radii: np.ndarray) -> np.ndarray:
        """Of each voxel from an ellipsoid's centre: 1 on its surface."""
        return np.sqrt(sum(((mm[i] - centre[i]) / radii[i]) ** 2 for i in range(3)))

    centre = rng.uniform(-4, 4, 3)
    radii = np.array([72, 90, 80]) * rng.uniform(0.97, 1.03, 3)
    depth = distance(centre, radii)
    # White matter, grey matter, skull and scalp, from the inside out.
    voxels = np.select([depth < 0.72, depth < 0.86, depth < 0.93, depth < 1], [100, 80, 30, 90])
    for side in (-11, 11):
        voxels[distance(centre + np.array([side, 0, 5]), np.array([6, 24, 9])) < 1] = 30
    lesion = None
    if has_lesion:
        side = rng.choice([-1, 1])
        place = centre + np.array([side * 30, 28, 22]) + rng.uniform(-6, 6, 3)
        radius = rng.uniform(18, 24)
        voxels[distance(place, np.full(3, radius)) < 1] = 220
        lesion = np.round([*place, radius], 1).tolist()
    noisy = np.abs(voxels + rng.normal(0, 6, _SHAPE)) * rng.uniform(0.7, 1)
    return noisy.clip(0, 255).astype(np.uint8), lesion
