"""NumPy's files as read-only views. Nothing is unpickled.

A sample needs about thirty arrays, and `numpy.load` takes longer to parse and copy them than a GPU
takes to train on them. Here a header is parsed once for all files that share it.
"""

import io
import math
import mmap
import struct
import zipfile
import zlib
from functools import lru_cache
from pathlib import Path

import numpy as np

import samestep
from samestep.recipes.common.errors import as_input_error

MAX_BYTES = 2**30

_ZIP_HEADER = struct.Struct("<26xHH")  # The lengths of the name and extra field that follow it.


def read_arrays(path: Path, is_sound: bool = False) -> dict[str, np.ndarray]:
    """An .npz file's arrays. If it is known to be sound, its checksums are not computed."""
    too_large = ValueError(f"it unpacks to more than {MAX_BYTES:,} bytes")
    problem, fix = f"{path} cannot be read as an .npz file", "Write it again with numpy.savez."
    with as_input_error(problem, fix), open(path, "rb", buffering=0) as file:
        if file.seek(0, io.SEEK_END) > MAX_BYTES:
            raise too_large
        file.seek(0)
        archive = zipfile.ZipFile(io.BytesIO(content := file.read()))
        if sum(member.file_size for member in archive.filelist) > MAX_BYTES:
            raise too_large
        arrays = {}
        for member in archive.filelist:
            data = _stored(member, content)
            if data is None or not (is_sound or zlib.crc32(data) == member.CRC):
                data = memoryview(archive.read(member))  # It unpacks, or says what is wrong.
            arrays[member.filename.removesuffix(".npy")] = _as_array(data)
        return arrays


def map_array(path: Path, dimensions: int) -> np.ndarray:
    """A feature file of ActivityNet-SRL, of which only the rows in use are read."""
    fix = "Restore it; if its folder has moved, change features_root in dataset.json."
    with as_input_error(f"{path} cannot be read as an .npy file", fix), open(path, "rb", 0) as file:
        array = _as_array(memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)))
    if array.ndim != dimensions or array.dtype.kind != "f" or not array.size:
        raise samestep.InputError(
            f"{path} holds {array.dtype} of shape {array.shape}, but features are floats in "
            f"{dimensions} dimensions. Restore the file."
        )
    return array


def _stored(member: zipfile.ZipInfo, content: bytes) -> memoryview | None:
    """A member where it lies, unless it is compressed."""
    if member.compress_type != zipfile.ZIP_STORED:
        return None
    start = member.header_offset + _ZIP_HEADER.size
    start += sum(_ZIP_HEADER.unpack_from(content, member.header_offset))
    return memoryview(content)[start : start + member.file_size]


def _as_array(data: memoryview) -> np.ndarray:
    """Of the bytes of an .npy file, whose first version gives its header's length in two bytes."""
    place = 10 if data[6:7] == b"\x01" else 12
    start = place + int.from_bytes(data[8:place], "little")
    shape, is_fortran, dtype = _parse(bytes(data[: min(start, 2**16)]))
    if len(data) - start < math.prod(shape) * dtype.itemsize:
        raise ValueError(f"it is cut short of its shape {shape}")
    return np.ndarray(shape, dtype, data, start, order="F" if is_fortran else "C")


@lru_cache(4096)
def _parse(header: bytes) -> tuple[tuple[int, ...], bool, np.dtype]:
    npy, file = np.lib.format, io.BytesIO(header)
    read = npy.read_array_header_1_0 if npy.read_magic(file)[0] == 1 else npy.read_array_header_2_0
    shape, is_fortran, dtype = read(file)
    if dtype.hasobject:
        raise ValueError("it holds Python objects, and allow_pickle is off")
    return shape, is_fortran, dtype
