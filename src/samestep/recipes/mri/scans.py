"""Reading one scan: any 3D volume that nibabel reads, or a NumPy array."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import samestep
from samestep.data import Files
from samestep.recipes.common.errors import as_input_error

MAX_VOXELS = 2**29
"""About 812³: a whole head at 0.3 mm."""
MAX_SIDE = 4096
MAX_VOXELS_IN_SPAN = 10_000
"""A voxel's side lies between the grid's span and this part of it."""

UNUSABLE = "cannot be used:"
"""In the message about a scan that is not damaged, but would give the network nothing."""

MM_PER_UNIT = {"mm": 1.0, "meter": 1000.0, "micron": 0.001}

_COMPRESSIONS = ("", ".gz", ".bz2", ".zst")
_PARTNERS = {".hdr": ".img", ".par": ".rec", ".head": ".brik"}


@dataclass(frozen=True)
class Scan:
    voxels: np.ndarray
    """float32 in the file's own axis order, with the header's scaling applied."""
    affine: np.ndarray | None
    """Voxel indices to right, anterior and superior coordinates. A NumPy array has none."""
    unit: str = "mm"
    """Of those coordinates: a key of `MM_PER_UNIT`."""
    nifti_header: Any = None
    is_guessed: bool = False
    """The file records no orientation, so `affine` is nibabel's guess."""
    more_channels: Sequence[np.ndarray] = ()
    """Like `voxels`, which is the first."""

    @property
    def channels(self) -> list[np.ndarray]:
        return [self.voxels, *self.more_channels]

    @property
    def to_world(self) -> np.ndarray:
        """`affine`, or the identity where there is none."""
        return np.eye(4) if self.affine is None else self.affine

    @property
    def extent_mm(self) -> float | None:
        """The length of the longest side."""
        if self.affine is None:
            return None
        sides = np.linalg.norm(self.affine[:3, :3], axis=0) * self.voxels.shape
        return float(sides.max()) * MM_PER_UNIT[self.unit]


def read_scan(path: Path, span_mm: float | None = None, channels: int = 1) -> Scan:
    """Raises `InputError` with the file's name, the cause and what to do.

    span_mm: that of the grid, to refuse from the header a voxel size that cannot be meant for it.
    """
    if is_dicom(path):
        raise samestep.InputError(
            f"{path} is DICOM. Convert each series to NIfTI first, for example with dcm2niix."
        )
    if not path.is_file():
        raise samestep.InputError(f"There is no file {path}. Correct its path, or leave it out.")
    problem, fix = f"{path} is damaged or is not a scan", "Restore the file, or leave it out."
    with as_input_error(problem, fix, MemoryError), np.errstate(all="ignore"):
        return (
            _read_array(path, channels) if is_array(path) else _read_image(path, span_mm, channels)
        )


def finite(voxels: np.ndarray) -> np.ndarray:
    """A copy with 0 in the place of NaN and infinity."""
    return np.nan_to_num(voxels, nan=0, posinf=0, neginf=0)


def is_array(path: Path) -> bool:
    return path.suffix.lower() == ".npy"


def is_dicom(path: Path) -> bool:
    """Whether this is a DICOM file, or a folder that directly holds one."""
    if path.is_dir():
        return any(is_dicom(file) for file in path.iterdir() if file.is_file())
    if path.suffix.lower() in (".dcm", ".ima"):
        return True
    try:
        with path.open("rb") as file:
            return file.read(132)[128:] == b"DICM"
    except OSError:
        return False


def stem(name: str) -> str:
    """A scan's name without its suffixes."""
    return re.sub(r"\.[a-z]+(\.(gz|bz2|zst))?$", "", name, flags=re.IGNORECASE)


def files_of(path: Path) -> list[Path]:
    """The file, and the other half of a header and image pair."""
    base, kind = stem(path.name), _kind(path)
    other = (_PARTNERS | {image: header for header, image in _PARTNERS.items()}).get(kind.lower())
    if other is None:
        return [path]
    names = [base + (other.upper() if kind.isupper() else other) + end for end in _COMPRESSIONS]
    return [path, *(file for name in names if (file := path.with_name(name)).exists())]


def one_per_scan(files: Files) -> Files:
    """Keep the header of each pair, and one file of each DICOM series to refuse it by."""
    chosen: dict[object, int] = {}
    for index, path in enumerate(files):
        scan: object = path
        if len(pair := files_of(path)) > 1:
            scan = frozenset(pair)
        elif not re.search(r"\.(nii|gz|mg[hz]|npy)$", path.name) and is_dicom(path):
            scan = path.parent
        if scan not in chosen or _kind(path).lower() in _PARTNERS:
            chosen[scan] = index
    return files.take(sorted(chosen.values()))


def _kind(path: Path) -> str:
    """The suffix before any compression's."""
    return "." + path.name[len(stem(path.name)) + 1 :].partition(".")[0]


def _read_array(path: Path, channels: int) -> Scan:
    """Its channels may come first or last."""
    array = np.load(path, mmap_mode="r", allow_pickle=False)
    if array.ndim == 4 and len(array) == channels:
        array = np.moveaxis(array, 0, -1)
    _check_shape(path, array.shape, channels)
    first, *others = _channels(_intensities(array), array.shape)
    return Scan(first, None, more_channels=others)


def _channels(voxels: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """(channels, x, y, z)."""
    return np.moveaxis(voxels.reshape(*shape[:3], -1), -1, 0)


def _read_image(path: Path, span_mm: float | None, channels: int) -> Scan:
    nibabel = samestep.require("nibabel", "mri")
    is_ecat = path.suffix.lower() == ".v"  # which `nibabel.load` does not try
    image = samestep.require("nibabel.ecat", "mri").load(path) if is_ecat else nibabel.load(path)
    if not isinstance(image, nibabel.spatialimages.SpatialImage):
        raise samestep.InputError(f"{path} holds surface data. Give a 3D volume instead.")
    shape = tuple(map(int, image.shape))
    if is_minc := isinstance(image, nibabel.Minc1Image):  # MINC puts time first
        shape = shape[-3:] + shape[:-3]
    _check_shape(path, shape, channels)
    if not np.isfinite(image.affine).all() or np.linalg.matrix_rank(image.affine[:3, :3]) < 3:
        raise ValueError("the affine in its header describes no volume")
    unit, header, is_guessed = "mm", None, False
    if isinstance(image, nibabel.Nifti1Pair):
        header = image.header
        unit = {1: "meter", 3: "micron"}.get(int(header["xyzt_units"]) % 8, "mm")
        is_guessed = not (header["qform_code"] or header["sform_code"])
    elif isinstance(image, nibabel.AnalyzeImage):  # SPM keeps an orientation in a third file
        is_guessed = not path.with_name(f"{stem(path.name)}.mat").exists()
    if span_mm is not None:
        _check_voxel_size(path, image.affine * MM_PER_UNIT[unit], span_mm)
    _check_length(image)
    voxels = _intensities(image.dataobj)
    first, *others = voxels.reshape(-1, *shape[:3]) if is_minc else _channels(voxels, shape)
    return Scan(first, image.affine, unit, header, is_guessed, others)


def _check_voxel_size(path: Path, affine_mm: np.ndarray, span_mm: float) -> None:
    sides, smallest = np.linalg.norm(affine_mm[:3, :3], axis=0), span_mm / MAX_VOXELS_IN_SPAN
    if sides.min() < smallest or sides.max() > span_mm:
        raise samestep.InputError(
            f"{path} {UNUSABLE} its voxels are {' × '.join(f'{mm:.3g}' for mm in sides)} mm, and "
            f"with span_mm={span_mm:g} the limits are {smallest:.3g} and {span_mm:g} mm. Correct "
            "the voxel size or the unit in its header, or change span_mm."
        )


def _check_shape(path: Path, shape: tuple[int, ...], channels: int) -> None:
    described = " × ".join(map(str, shape))
    if len(shape) < 3 or min(shape) < 1:
        raise samestep.InputError(f"{path} has the shape ({described}). Give a 3D volume instead.")
    if (volumes := math.prod(shape[3:])) != channels > 1:
        raise samestep.InputError(
            f"{path} has {volumes} volume(s) ({described}), and channels={channels}. Save the "
            "channels in one file, along a fourth axis, for example with fslmerge -t."
        )
    if volumes > channels:
        raise samestep.InputError(
            f"{path} is a time series of {volumes} volumes ({described}). Save one volume or "
            "their mean as its own file, for example with fslroi or fslmaths -Tmean. If they are "
            f"channels, give channels={volumes}."
        )
    if math.prod(shape) > MAX_VOXELS:
        raise samestep.InputError(
            f"{path} has {described} voxels, and the limit is {MAX_VOXELS:,}. "
            "Resample it to larger voxels first."
        )
    if max(shape) > MAX_SIDE:
        raise samestep.InputError(
            f"{path} {UNUSABLE} it has {described} voxels, and the limit is {MAX_SIDE:,} along an "
            "axis. Resample it to larger voxels first."
        )


def _check_length(image: Any) -> None:
    """nibabel allocates whatever the header claims, and stops reading before gzip's checksum."""
    nibabel = samestep.require("nibabel", "mri")
    proxy = image.dataobj
    if isinstance(proxy, nibabel.arrayproxy.ArrayProxy):
        needed = proxy.offset + math.prod(map(int, proxy.shape)) * proxy.dtype.itemsize
        with nibabel.openers.ImageOpener(proxy.file_like) as file:
            found = sum(map(len, iter(lambda: file.read(2**20), b"")))
        if found < needed:
            raise ValueError(f"it holds {found:,} bytes, and its header describes {needed:,}")


def _intensities(data: Any) -> np.ndarray:
    """Colours become their mean, and complex numbers their magnitude."""
    array: Any = np.asarray(data)
    if array.dtype.names:
        array = np.mean([array[name] for name in array.dtype.names[:3]], axis=0, dtype=np.float32)
    if array.dtype.kind not in "biufc":
        raise ValueError(f"it holds {array.dtype} values, which are not numbers")
    return np.array(np.abs(array) if array.dtype.kind == "c" else array, dtype=np.float32)
