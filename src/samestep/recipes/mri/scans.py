"""Reading one scan: any 3D volume that nibabel reads, or a NumPy array."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import samestep
from samestep.data import Files
from samestep.recipes.common.errors import as_input_error

MAX_VOXELS = 2**29
"""About 812³: a whole head at 0.3 mm."""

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


def read_scan(path: Path) -> Scan:
    """Raises `InputError` with the file's name, the cause and what to do."""
    if is_dicom(path):
        raise samestep.InputError(
            f"{path} is DICOM. Convert each series to NIfTI first, for example with dcm2niix."
        )
    if not path.is_file():
        raise samestep.InputError(f"There is no file {path}. Correct its path, or leave it out.")
    problem, fix = f"{path} is damaged or is not a scan", "Restore the file, or leave it out."
    with as_input_error(problem, fix, MemoryError), np.errstate(all="ignore"):
        return _read_array(path) if path.suffix.lower() == ".npy" else _read_image(path)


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


def _read_array(path: Path) -> Scan:
    array = np.load(path, mmap_mode="r", allow_pickle=False)
    shape = array.shape[1:] if array.ndim == 4 and len(array) == 1 else array.shape
    _check_shape(path, shape)
    return Scan(_intensities(array).reshape(shape[:3]), None)


def _read_image(path: Path) -> Scan:
    nibabel = samestep.require("nibabel", "mri")
    is_ecat = path.suffix.lower() == ".v"  # which `nibabel.load` does not try
    image = samestep.require("nibabel.ecat", "mri").load(path) if is_ecat else nibabel.load(path)
    if not isinstance(image, nibabel.spatialimages.SpatialImage):
        raise samestep.InputError(f"{path} holds surface data. Give a 3D volume instead.")
    shape = tuple(map(int, image.shape))
    if isinstance(image, nibabel.Minc1Image):  # MINC puts time first
        shape = shape[-3:] + shape[:-3]
    _check_shape(path, shape)
    _check_length(image)
    if not np.isfinite(image.affine).all() or np.linalg.matrix_rank(image.affine[:3, :3]) < 3:
        raise ValueError("the affine in its header describes no volume")
    unit = "mm"
    if isinstance(image, nibabel.Nifti1Pair):
        unit = {1: "meter", 3: "micron"}.get(int(image.header["xyzt_units"]) % 8, "mm")
    return Scan(_intensities(image.dataobj).reshape(shape[:3]), image.affine, unit)


def _check_shape(path: Path, shape: tuple[int, ...]) -> None:
    described = " × ".join(map(str, shape))
    if len(shape) < 3 or min(shape) < 1:
        raise samestep.InputError(f"{path} has the shape ({described}). Give a 3D volume instead.")
    if (volumes := math.prod(shape[3:])) > 1:
        raise samestep.InputError(
            f"{path} is a time series of {volumes} volumes ({described}). Save one volume or "
            "their mean as its own file, for example with fslroi or fslmaths -Tmean."
        )
    if math.prod(shape) > MAX_VOXELS:
        raise samestep.InputError(
            f"{path} has {described} voxels, and the limit is {MAX_VOXELS:,}. "
            "Resample it to larger voxels first."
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
