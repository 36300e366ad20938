"""Files that claim or hold more than a stated limit, read with little memory to spare."""

import gzip
import json
import struct
import subprocess
import sys
import zipfile
import zlib
from pathlib import Path

import nibabel
import numpy as np
import pytest
from PIL import Image

READ_UNDER_A_CAP = """
import json, resource
from pathlib import Path
import av, nibabel, psutil, PIL.ImageOps, samestep
from samestep.recipes.common.media import images, video
from samestep.recipes.grounding import clips
from samestep.recipes.hand import labels, meshes
from samestep.recipes.mri import scans

readers = {
    "huge.png": images.read_image,
    "huge.y4m": video.probe,
    "huge.nii.gz": scans.read_scan,
    "short.nii.gz": scans.read_scan,
    "huge.npy": scans.read_scan,
    "huge.npz": clips.read_clip,
    "claims.npz": clips.read_clip,
    "huge.json": lambda path: labels.read_list(path, "xyz"),
    "deep.json": lambda path: labels.read_list(path, "xyz"),
    "huge.obj": lambda path: meshes.read_faces(path, 778),
}
cap = psutil.Process().memory_info().data + (200 << 20)
resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
for name, read in readers.items():
    try:
        read(Path(name))
    except samestep.InputError as error:
        print(json.dumps([name, str(error)]))
"""


def write_sparse(name, size):
    with open(name, "ab") as file:
        file.truncate(size)


def write_array_header(file, shape):
    header = {"descr": "|u1", "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file, header)


def write_files():
    Image.new("L", (1, 1)).save("huge.png")
    png = Path("huge.png").read_bytes()
    header = b"IHDR" + struct.pack(">II", 11_000, 11_000) + png[24:29]
    Path("huge.png").write_bytes(
        png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]
    )
    Path("huge.y4m").write_bytes(b"YUV4MPEG2 W16000 H16000 F25:1 C420\nFRAME\n")
    for name, side in (("huge.nii.gz", 2000), ("short.nii.gz", 800)):
        header = nibabel.Nifti1Header()
        header.set_data_shape([side] * 3)
        header["vox_offset"] = 352
        Path(name).write_bytes(gzip.compress(header.binaryblock + bytes(1000)))
    with open("huge.npy", "wb") as file:
        write_array_header(file, (1000,) * 3)
    write_sparse("huge.npy", 128 + 1000**3)
    for name in ("huge.npz", "claims.npz"):
        with zipfile.ZipFile(name, "w") as archive:
            with archive.open("boxes.npy", "w") as file:
                write_array_header(file, (2**31,))
            if name == "huge.npz":
                archive.getinfo("boxes.npy").file_size = 2**31 - 1
    write_sparse("huge.json", 2**34 + 1)
    Path("deep.json").write_text("[" * 100_000)
    write_sparse("huge.obj", 2**26 + 1)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces a cap on memory")
def test_a_file_past_a_limit_is_refused_by_name_without_the_memory_to_hold_it():
    write_files()
    done = subprocess.run([sys.executable, "-c", READ_UNDER_A_CAP], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    messages = dict(map(json.loads, done.stdout.splitlines()))
    causes = {
        "huge.png": "120 megapixels",
        "huge.y4m": "over the limit of 67,108,864 pixels",
        "huge.nii.gz": "the limit is 536,870,912",
        "short.nii.gz": "its header describes",
        "huge.npy": "the limit is 536,870,912",
        "huge.npz": "more than 1,073,741,824 bytes",
        "claims.npz": "Write it again",
        "huge.json": "the limit is 16 GB",
        "deep.json": "must be a JSON list",
        "huge.obj": "larger than 64 MB",
    }
    assert messages.keys() == causes.keys()
    wrong = {name: m for name, m in messages.items() if name not in m or causes[name] not in m}
    assert wrong == {}
