"""From a scan to the network's cubic grid, and back."""

import numpy as np

import samestep
from samestep.recipes.mri.scans import MAX_VOXELS, MM_PER_UNIT, UNUSABLE, Scan, finite

_MAX_SIGMA = 16
"""In voxels. Enough for a grid 33 times coarser than the scan; it bounds the work for any file."""
_RARE = 10_000
"""At most one voxel in this many can be wild, at either end."""


def to_grid(scan: Scan, size: int, span_mm: float) -> tuple[np.ndarray, np.ndarray]:
    """The standardised volume (size, size, size) in RAS order, and its affine.

    The grid spans `span_mm` around the foreground's centre. A scan without an affine is padded to
    a cube and resized, and the affine returned leads to its voxel indices. Several channels become
    a last axis: the first places the grid, and each is standardised by itself.
    """
    channels = [_from_black(voxels) for voxels in scan.channels]
    first = channels[0]
    if scan.affine is None:
        source, step, centre = np.eye(4), max(first.shape) / size, _middle(first)
    else:
        source, step = scan.affine, span_mm / MM_PER_UNIT[scan.unit] / size
        centre = source[:3] @ [*_foreground_centre(first), 1]
    affine = np.diag([step, step, step, 1.0])
    affine[:3, 3] = centre - step * (size - 1) / 2
    return _joined([_standardise(_resample(c, source, affine, size)) for c in channels]), affine


def as_it_is(scan: Scan) -> tuple[np.ndarray, np.ndarray]:
    """As `to_grid`, for an array that is a grid already."""
    return finite(_joined(scan.channels)), np.eye(4)


def _joined(channels: list[np.ndarray]) -> np.ndarray:
    return np.stack(channels, -1) if len(channels) > 1 else channels[0]


def _from_black(voxels: np.ndarray) -> np.ndarray:
    voxels = finite(voxels)
    if bounds := tame_range(voxels):
        voxels.clip(*bounds, out=voxels)
    voxels /= np.abs(voxels).max() or 1
    voxels -= voxels.min()  # so that what lies outside the scan is as dark as its background
    return voxels


def tame_range(voxels: np.ndarray) -> tuple[float, float] | None:
    """What to clip finite voxels to, if wild ones would decide the background or the foreground.

    The darkest voxel is taken for the background, and the mean divides it from the foreground.
    """
    flat = voxels.ravel("K")
    darkest, brightest = float(flat.min()), float(flat.max())
    if darkest < 0 and len(rest := flat[flat > darkest]):
        # A value such as -32768 that fills all that lies outside the field of view.
        second = float(rest.min())
        if second - darkest > 10 * (brightest - second) > 0:
            return tame_range(voxels.clip(second)) or (second, brightest)
    rare = min(1 + len(flat) // _RARE, len(flat) - 1)
    low, high = np.partition(flat, (rare, -1 - rare))[[rare, -1 - rare]].tolist()
    excess = (flat[flat > high].astype(np.float64) - high).sum() / len(flat)
    is_wild = low - darkest > (high - low) / 2 or excess > (high - low) / 20
    return (low, high) if is_wild and low < high else None


def to_scan(cells: np.ndarray, affine: np.ndarray, size: int, scan: Scan) -> np.ndarray:
    """Values for equal cubic cells of `to_grid`'s grid, at each voxel of the scan. Zero outside."""
    ndimage = samestep.require("scipy.ndimage", "mri")
    ratio = len(cells) / size
    grid_to_cells = np.diag([ratio, ratio, ratio, 1.0])
    grid_to_cells[:3, 3] = (ratio - 1) / 2
    matrix, shape = grid_to_cells @ np.linalg.inv(affine) @ scan.to_world, scan.voxels.shape
    values = ndimage.affine_transform(cells, matrix, output_shape=shape, order=1, mode="nearest")
    inside = ndimage.affine_transform(
        np.ones(cells.shape, np.uint8), matrix, output_shape=shape, order=0, mode="grid-constant"
    )
    return values * inside


def _middle(voxels: np.ndarray) -> np.ndarray:
    return (np.array(voxels.shape) - 1) / 2


def _foreground(voxels: np.ndarray) -> np.ndarray:
    return voxels > voxels.mean(dtype=np.float64)


def _foreground_centre(voxels: np.ndarray) -> np.ndarray:
    mask = _foreground(voxels)
    if not mask.any():
        return _middle(voxels)
    profiles = [mask.sum(axis=others) for others in ((1, 2), (0, 2), (0, 1))]
    return np.array([np.average(np.arange(len(counts)), weights=counts) for counts in profiles])


def _resample(voxels: np.ndarray, source: np.ndarray, target: np.ndarray, size: int) -> np.ndarray:
    ndimage = samestep.require("scipy.ndimage", "mri")
    shrinkage = target[0, 0] / np.linalg.norm(source[:3, :3], axis=0)
    sigmas = np.clip((shrinkage - 1) / 2, 0, _MAX_SIGMA)
    # The blur needs room beyond the edges, or a thin slab could fall between the grid's planes.
    margins = np.ceil(2 * sigmas).astype(int)
    if (voxels.shape + 2 * margins).prod() > 2 * MAX_VOXELS:
        raise samestep.InputError(
            f"The scan {UNUSABLE} it is a wide, thin slab of very small voxels, and smoothing it "
            f"would take more than {2 * MAX_VOXELS:,}. Resample it to larger voxels first."
        )
    smooth = np.pad(voxels, margins[:, None])
    ndimage.gaussian_filter(smooth, sigmas, output=smooth, mode="constant", truncate=3)
    matrix = np.linalg.inv(source) @ target
    matrix[:3, 3] += margins
    return ndimage.affine_transform(
        smooth, matrix, output_shape=(size,) * 3, order=1, mode="grid-constant"
    )


def _standardise(volume: np.ndarray) -> np.ndarray:
    foreground = volume[_foreground(volume)]
    if foreground.size == 0:
        return np.zeros_like(volume)
    low, high = np.percentile(foreground, [0.5, 99.5])
    # A binary mask has a foreground of one value, and clipping to that would erase it.
    clipped = volume.astype(np.float64).clip(low if low < high else None, high)
    return ((clipped - clipped.mean()) / clipped.std()).astype(np.float32)
