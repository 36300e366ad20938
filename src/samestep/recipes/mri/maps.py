"""Attention maps on a scan's own voxels, as NIfTI and as pictures."""

from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

import samestep
from samestep.recipes.common.pictures import figure
from samestep.recipes.mri import grid
from samestep.recipes.mri.data import Scans
from samestep.recipes.mri.scans import Scan, read_scan

_VIEWS = (("Sagittal", "P", "A"), ("Coronal", "L", "R"), ("Axial", "L", "R"))


def on_scan(dataset: Scans, index: int, patches: Tensor) -> tuple[Scan, np.ndarray]:
    """A sample's source scan, and its attention at each voxel. The strongest patch is 1."""
    scan = read_scan(dataset.scans.files[index])
    affine, size = np.array(dataset.volumes.meta(index)["affine"]), len(dataset.volumes[index])
    return scan, grid.to_scan((patches / patches.max()).numpy(), affine, size, scan)


def write_nifti(out: Path, scan: Scan, attention: np.ndarray) -> None:
    nibabel = samestep.require("nibabel", "mri")
    image = nibabel.Nifti1Image(attention, _affine(scan))
    image.header.set_xyzt_units(scan.unit)
    image.to_filename(out)


def draw(out: Path, scan: Scan, attention: np.ndarray, title: str) -> None:
    """Three slices through the strongest attention."""
    orientations = samestep.require("nibabel.orientations", "mri")
    to_ras = orientations.io_orientation(_affine(scan))
    voxels = np.nan_to_num(scan.voxels, nan=0, posinf=0, neginf=0)
    voxels, attention = (orientations.apply_orientation(v, to_ras) for v in (voxels, attention))
    spacing = np.linalg.norm(_affine(scan)[:3, :3], axis=0)[np.argsort(to_ras[:, 0])]
    peak = np.unravel_index(attention.argmax(), attention.shape)
    black, white = np.percentile(voxels, [0.5, 99.9])
    with figure(out, 9, 3.6) as canvas:
        canvas.suptitle(title)
        for axis, axes in enumerate(canvas.subplots(1, 3)):
            across, up = np.delete(spacing, axis)
            layout: dict[str, Any] = {"origin": "lower", "aspect": up / across}
            grey, heat = (v.take(peak[axis], axis).T for v in (voxels, attention))
            axes.imshow(grey, cmap="gray", vmin=black, vmax=white, **layout)
            opacity = 0.6 * heat.clip(0, 1)
            axes.imshow(heat, cmap="autumn_r", vmin=0, vmax=1, alpha=opacity, **layout)
            name, left, right = _VIEWS[axis]
            axes.set(xticks=[], yticks=[], xlabel=f"{left}  ←  {name}  →  {right}")


def _affine(scan: Scan) -> np.ndarray:
    return np.eye(4) if scan.affine is None else scan.affine
