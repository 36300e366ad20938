import csv
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

import samestep
from samestep.data import find_files
from samestep.recipes.common.media.images import grey_scales, read_image, read_picture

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


@pytest.mark.parametrize("bits", [10, 12, 14, 16])
def test_grey_of_fewer_bits_than_its_container_fills_the_range(tmp_path, bits):
    ramp = np.linspace(0, 1, 256)[None]
    Image.fromarray(np.uint16((ramp * (2**bits - 1)).round())).save(tmp_path / "a.png")
    assert read_image(tmp_path / "a.png")[0, :, 0].tolist() == list(range(256))


def test_deep_grey_of_which_few_levels_remain_is_named(tmp_path, caplog):
    for name, (low, high) in {"thermal.png": (7900, 8100), "full.png": (0, 4000)}.items():
        Image.fromarray(np.uint16([[low, high]])).save(tmp_path / name)
    Image.fromarray(PICTURE).save(tmp_path / "colour.png")
    scales = grey_scales(find_files(tmp_path), lambda path: [path])
    assert {name: s.white for name, s in scales.items()} == {"full.png": 4095, "thermal.png": 16383}
    assert "few levels of grey remain of thermal.png (4)." in caplog.text


@pytest.mark.parametrize("suffix", ["png", "tif", "webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_each_orientation_is_turned_as_pillow_turns_it(tmp_path, orientation, suffix):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(PICTURE).save(path := tmp_path / f"a.{suffix}", exif=exif)
    with Image.open(path) as image:
        np.testing.assert_array_equal(read_image(path), ImageOps.exif_transpose(image))


def test_a_turned_photo_with_its_resolution_stored_as_text_is_read(tmp_path):
    turned = struct.pack("<HHII", 0x0112, 3, 1, 6)
    resolution = struct.pack("<HHI4s", 0x011A, 2, 3, b"72")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + turned + resolution + bytes(4)
    Image.fromarray(PICTURE).save(tmp_path / "odd.jpg", exif=exif)
    Image.fromarray(PICTURE).save(tmp_path / "plain.jpg")
    expected = np.rot90(read_image(tmp_path / "plain.jpg"), -1)
    np.testing.assert_array_equal(read_image(tmp_path / "odd.jpg"), expected)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "avif", "gif", "bmp", "tiff", "ppm"])
def test_a_picture_can_be_used_after_its_file_is_gone(tmp_path, suffix):
    Image.fromarray(PICTURE).save(path := tmp_path / f"a.{suffix}")
    with Image.open(path) as image:
        expected = np.array(image.convert("RGB").reduce(2))
    picture = read_picture(path)
    path.write_bytes(b"")
    np.testing.assert_array_equal(picture.reduce(2), expected)
