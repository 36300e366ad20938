import csv
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

import samestep
from samestep.recipes.common.images import read_image

PICTURE = np.random.default_rng(0).integers(0, 256, (12, 20, 3), dtype=np.uint8)


def test_every_odd_file_is_read_upright_and_as_rgb(real_data):
    folder = real_data / "odd" / "image"
    hopper = read_image(folder / "hopper.jpg").astype(float)
    for row in csv.DictReader((folder / "expected.csv").read_text().splitlines()):
        image = read_image(folder / row["file"])
        assert (image.shape, image.dtype) == ((int(row["height"]), int(row["width"]), 3), np.uint8)
        if row["file"].startswith("hopper") and image.shape == hopper.shape:
            assert np.abs(image.mean(2) - hopper.mean(2)).mean() < 8, row["file"]
    assert read_image(folder / "i_trns.png").max() > 200


def test_a_photo_stored_on_its_side_is_turned(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(PICTURE)).save(tmp_path / "a.png", exif=exif)
    np.testing.assert_array_equal(read_image(tmp_path / "a.png"), PICTURE)


@pytest.mark.parametrize(
    ("name", "stored"),
    [("a.png", PICTURE[..., 0] * np.uint16(257)), ("a.tif", PICTURE[..., 0] / np.float32(255))],
)
def test_deep_grey_is_scaled_and_not_clipped(tmp_path, name, stored):
    Image.fromarray(stored).save(tmp_path / name)
    np.testing.assert_array_equal(read_image(tmp_path / name), PICTURE[..., [0, 0, 0]])


@pytest.mark.parametrize("side", [11_000, 60_000])
def test_a_huge_image_is_refused_from_its_header(tmp_path, side):
    Image.new("L", (1, 1)).save(path := tmp_path / "huge.png")
    content = path.read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + content[24:29]
    path.write_bytes(content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:])
    with pytest.raises(samestep.InputError, match=r"huge\.png.*120 megapixels"):
        read_image(path)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("suffix", ["jpg", "png", "gif", "webp", "tif", "bmp", "ppm"])
def test_a_damaged_image_is_read_or_refused_by_name(tmp_path, suffix):
    Image.fromarray(PICTURE).save(path := tmp_path / f"a.{suffix}")
    content, random, refused = path.read_bytes(), np.random.default_rng(0), 0
    for trial in range(30):
        damaged = bytearray(content[: random.integers(1, len(content))] if trial % 2 else content)
        damaged[random.integers(len(damaged))] ^= 1 << random.integers(8)
        path.write_bytes(damaged)
        try:
            assert read_image(path).shape[2] == 3
        except samestep.InputError as error:
            assert path.name in str(error)
            refused += 1
    assert refused >= 10
