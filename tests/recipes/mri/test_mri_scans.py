import csv
import gzip
import itertools
from pathlib import Path

import nibabel
import numpy as np
import pytest
from nibabel import ecat
from scipy import ndimage

import samestep
from samestep.data import find_files
from samestep.recipes.mri import grid
from samestep.recipes.mri.scans import Scan, one_per_scan, read_scan

VOXELS = np.arange(60, dtype=np.float32).reshape(3, 4, 5)


def head(spacing=(2, 2, 2), shape=(100, 100, 100), radius=70):
    """A ball with a bright spot 30 mm to the right of its centre, and 14 mm above."""
    affine = np.diag([*spacing, 1.0])
    affine[:3, 3] = -(np.array(shape) - 1) / 2 * spacing
    x, y, z = ((np.indices(shape, sparse=True)[i] * spacing[i] + affine[i, 3]) for i in range(3))
    spot = (x - 30) ** 2 + y**2 + (z - 14) ** 2 < 20**2
    return Scan(((x**2 + y**2 + z**2 < radius**2) + 2 * spot).astype(np.float32), affine)


def spot_of(volume, affine):
    return affine[:3] @ [*ndimage.center_of_mass(volume > volume.max() / 2), 1]


def test_files_from_other_projects_match_mrtrix_or_are_refused_with_advice(real_data):
    folder = real_data / "odd" / "mri"
    rows = list(csv.DictReader((folder / "expected.csv").read_text().splitlines()))
    refused = 0
    for row in rows:
        path, shape = folder / row["file"], tuple(map(int, row["shape"].split("x")))
        if path.is_dir() or shape[3:] not in [(), (1,)]:
            advice = "DICOM.*dcm2niix" if path.is_dir() else f"time series of {shape[3]}.*fslroi"
            with pytest.raises(samestep.InputError, match=f"{path.name} is (a )?{advice}"):
                read_scan(path)
            refused += 1
            continue
        scan = read_scan(path)
        spacing = [float(mm) for mm in row["spacing_mm"].split("x")]
        assert scan.voxels.shape == shape[:3]
        assert row["orientation"] in ("", "".join(nibabel.aff2axcodes(scan.affine)))
        assert np.linalg.norm(scan.affine[:3, :3], axis=0) == pytest.approx(spacing, rel=1e-3)
        assert np.nanmean(scan.voxels) == pytest.approx(float(row["mean"]), rel=1e-4)
        volume, _ = grid.to_grid(scan, 64, 224)
        assert (volume.mean(), volume.std()) == pytest.approx((0, 1), abs=1e-3)
    assert (len(rows), refused) == (12, 4)
    assert len(one_per_scan(find_files(folder, "volume"))) == len(rows)


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        (nibabel.Nifti1Image, "a.nii.bz2"),
        (nibabel.Nifti1Image, "A.NII"),
        (nibabel.Nifti2Image, "a.nii.gz"),
        (nibabel.Nifti1Pair, "a.img"),
        (nibabel.AnalyzeImage, "a.hdr"),
        (nibabel.MGHImage, "a.mgz"),
    ],
)
def test_each_format_is_found_once_and_gives_its_voxels(tmp_path, kind, name):
    kind(VOXELS, np.eye(4)).to_filename(tmp_path / name)
    (found,) = one_per_scan(find_files(tmp_path, "volume"))
    assert np.array_equal(read_scan(found).voxels, VOXELS)
    assert np.array_equal(read_scan(tmp_path / name).voxels, VOXELS)


@pytest.mark.parametrize("name", ["tiny.mnc", "minc2_1_scale.mnc", "scaled+tlrc.HEAD", "tinypet.v"])
def test_minc_afni_and_ecat_files_from_nibabels_own_tests_are_read(name):
    path = Path(nibabel.__file__).parent / "tests" / "data" / name
    if not path.exists():
        pytest.skip("this nibabel was installed without its test files")
    expected = (ecat.load if name.endswith(".v") else nibabel.load)(path).get_fdata().squeeze()
    np.testing.assert_allclose(read_scan(path).voxels, expected, rtol=1e-6)


def test_header_scaling_colours_complex_numbers_and_spare_axes_are_understood(tmp_path):
    colours = np.zeros(VOXELS.shape, [(channel, "u1") for channel in "RGB"])
    colours["G"] = 3 * VOXELS
    scaled = nibabel.Nifti1Image((2 * VOXELS - 6).astype(np.int16), np.eye(4))
    scaled.header.set_slope_inter(0.5, 3)
    arrays = (colours, (VOXELS * 1j).astype(np.complex64), VOXELS[..., None, None])
    for image in (scaled, *(nibabel.Nifti1Image(array, np.eye(4)) for array in arrays)):
        image.to_filename(tmp_path / "a.nii")
        assert np.array_equal(read_scan(tmp_path / "a.nii").voxels, VOXELS)


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.zeros((4, 4)), "Give a 3D volume"),
        (np.zeros((4, 4, 4, 3)), "time series of 3"),
        (np.full((2, 2, 2), "a"), "not numbers"),
        (np.full((2, 2, 2), None), "damaged or is not a scan"),
    ],
)
def test_arrays_that_are_no_volume_are_refused(tmp_path, array, message):
    np.save(tmp_path / "a.npy", array)
    with pytest.raises(samestep.InputError, match=message):
        read_scan(tmp_path / "a.npy")


@pytest.mark.parametrize(("side", "message"), [(800, "header describes"), (30_000, "the limit is")])
def test_a_header_that_claims_a_huge_volume_is_refused_before_it_is_read(tmp_path, side, message):
    header = nibabel.Nifti1Header()
    header.set_data_shape([side] * 3)
    header["vox_offset"] = 352
    (tmp_path / "a.nii.gz").write_bytes(gzip.compress(header.binaryblock + bytes(1000)))
    with pytest.raises(samestep.InputError, match=message):
        read_scan(tmp_path / "a.nii.gz")


def test_a_flipped_bit_in_a_compressed_scan_is_noticed(tmp_path):
    image = nibabel.Nifti1Image(np.ones((40, 40, 40), np.float32), np.eye(4))
    data = bytearray(gzip.compress(image.to_bytes(), compresslevel=0))
    data[len(data) // 2] ^= 1
    (tmp_path / "a.nii.gz").write_bytes(data)
    with pytest.raises(samestep.InputError, match=r"a\.nii\.gz is damaged.*Restore"):
        read_scan(tmp_path / "a.nii.gz")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz", "a.mgh", "a.npy"])
def test_a_damaged_file_gives_a_finite_volume_or_an_error_with_its_name(tmp_path, name):
    path, rng, refused = tmp_path / name, np.random.default_rng(0), 0
    if name == "a.npy":
        np.save(path, VOXELS)
    else:
        nibabel.save(nibabel.Nifti1Image(VOXELS, np.eye(4)), path)
    sound = np.frombuffer(path.read_bytes(), np.uint8)
    for _ in range(150):
        data = sound[: rng.integers(1, len(sound)) if rng.random() < 0.2 else None].copy()
        data[rng.integers(len(data), size=4)] = rng.integers(256, size=4)
        path.write_bytes(data.tobytes())
        try:
            scan = read_scan(path)
        except samestep.InputError as error:
            assert name in str(error)
            refused += 1
        else:
            assert np.isfinite(grid.to_grid(scan, 8, 8)[0]).all()
    assert refused > 10


def test_all_48_orientations_of_a_scan_give_the_same_volume():
    scan = head((8, 9, 10), (24, 22, 20))
    expected, expected_affine = grid.to_grid(scan, 16, 224)
    image = nibabel.Nifti1Image(scan.voxels, scan.affine)
    for axes in itertools.permutations(range(3)):
        for flips in itertools.product([1, -1], repeat=3):
            turned = image.as_reoriented(np.transpose([axes, flips]))
            volume, affine = grid.to_grid(Scan(np.asarray(turned.dataobj), turned.affine), 16, 224)
            np.testing.assert_allclose(volume, expected, atol=1e-4)
            np.testing.assert_allclose(affine, expected_affine, atol=1e-4)


def test_an_oblique_and_shifted_scan_keeps_its_world_coordinates_there_and_back():
    scan = head((2, 3, 4), (90, 60, 46))
    move = nibabel.affines.from_matvec(nibabel.eulerangles.euler2mat(0.6, 0.2), [90, -40, 10])
    scan = Scan(scan.voxels, move @ scan.affine)
    volume, affine = grid.to_grid(scan, 32, 224)
    spot = move[:3] @ [30, 0, 14, 1]
    assert affine[:3] @ [15.5, 15.5, 15.5, 1] == pytest.approx([90, -40, 10], abs=0.5)
    assert spot_of(volume, affine) == pytest.approx(spot, abs=2)
    cells = volume.reshape(16, 2, 16, 2, 16, 2).mean((1, 3, 5))
    restored = grid.to_scan(cells, affine, 32, scan)
    assert restored.shape == scan.voxels.shape
    assert spot_of(restored, scan.affine) == pytest.approx(spot, abs=2)


@pytest.mark.parametrize("radius", [60, 80])
def test_a_head_keeps_its_size(radius):
    volume, _ = grid.to_grid(head(radius=radius), 64, 224)
    inside = volume > (volume.min() + volume[24, 32, 32]) / 2
    assert inside.sum() * 3.5**3 == pytest.approx(4 / 3 * np.pi * radius**3, rel=0.05)


def test_coordinates_in_microns_give_the_same_volume_as_in_millimetres(tmp_path):
    scan = head((8, 8, 8), (24, 24, 24))
    image = nibabel.Nifti1Image(scan.voxels, np.diag([1000, 1000, 1000, 1]) @ scan.affine)
    image.header.set_xyzt_units("micron")
    image.to_filename(tmp_path / "a.nii")
    found, expected = (grid.to_grid(s, 16, 224)[0] for s in (read_scan(tmp_path / "a.nii"), scan))
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_stripes_finer_than_the_grid_do_not_alias():
    scan = head()
    striped = Scan(scan.voxels * np.float32([0.5, 1.5] * 50), scan.affine)
    smooth, found = (grid.to_grid(s, 32, 224)[0] for s in (scan, striped))
    assert np.abs(found - smooth).mean() < 0.01


def test_an_array_is_padded_to_a_cube_and_not_reoriented():
    voxels = np.zeros((16, 8, 16), np.float32)
    voxels[2:6, :2, 12:] = 5
    volume, _ = grid.to_grid(Scan(voxels, None), 16, 224)
    assert np.array_equal(volume > 0, np.pad(voxels, [(0, 0), (4, 4), (0, 0)]) > 0)


def test_gain_offset_and_non_finite_voxels_do_not_matter_and_a_constant_scan_is_zero():
    scan = head((8, 8, 8), (24, 24, 24))
    expected, _ = grid.to_grid(scan, 16, 224)
    holed = scan.voxels.copy()
    holed[0, 0, :3] = np.nan, np.inf, -np.inf
    for voxels in (holed, scan.voxels * 1e30, scan.voxels * 300 - 1000):
        volume, _ = grid.to_grid(Scan(voxels, scan.affine), 16, 224)
        np.testing.assert_allclose(volume, expected, atol=1e-4)
    assert not grid.to_grid(Scan(np.full_like(holed, 7), scan.affine), 16, 224)[0].any()
