"""Scans that are whole, but would show the network something else than a head."""

import gzip
from pathlib import Path

import nibabel
import numpy as np
import pytest

import samestep
from samestep.data import Files, fingerprint, prepare
from samestep.recipes.mri import Mri, grid
from samestep.recipes.mri.preparation import prepare_scans
from samestep.recipes.mri.scans import Scan, files_of, read_scan

CONFIG = Mri.Config(data=".", grid_size=16)
AFFINE = np.diag([6.0, 6, 6, 1])
X, Y, Z = np.mgrid[-1:1:30j, -1:1:32j, -1:1:28j]
HEAD = np.float32((X**2 + Y**2 + Z**2 < 0.6) * (100 + 40 * np.sin(5 * X)))


def save(name, voxels, affine=AFFINE):
    nibabel.Nifti1Image(voxels, affine).to_filename(name)
    return name


def prepared(*names):
    return prepare_scans(Files(Path.cwd(), names), CONFIG)[0]


def with_voxels(where, value):
    voxels = HEAD.copy()
    voxels[where] = value
    return voxels


@pytest.mark.parametrize(
    "voxels",
    [
        with_voxels(([15, 12], 16, 14), [-32767, 32516]),
        with_voxels((15, 16, 14), 1e30),
        with_voxels((0, 0, 0), -3e38),
        with_voxels(X**2 + Y**2 > 1, -32768),
    ],
    ids=["overflow", "bright", "dark", "filled corners"],
)
def test_wild_voxels_are_named_and_leave_the_head_as_it_is(voxels, caplog):
    volumes = prepared(save("clean.nii", HEAD), save("wild.nii", voxels))
    assert np.corrcoef(volumes[0].ravel(), volumes[1].ravel())[0, 1] > 0.99
    assert "which are clipped: wild.nii." in caplog.text


def test_masks_noise_vessels_and_real_scans_are_not_wild(real_data):
    noise = np.random.default_rng(0).normal(size=HEAD.shape)
    lesion = with_voxels((15, 16, 14), 900) > 800
    odd = ("nibabel/anatomical.nii", "nifti-js/air.hdr.gz", "i2nii/mgh.mgz")
    real = [read_scan(real_data / "odd/mri" / name).voxels for name in odd]
    for voxels in (HEAD > 0, lesion, noise, HEAD + noise, with_voxels((15, 16, 14), 900), *real):
        assert grid.tame_range(np.float32(voxels)) is None


@pytest.mark.parametrize("value", [0, 7, np.nan])
def test_a_blank_scan_is_refused_by_name(value):
    volumes = prepared(save("head.nii", HEAD), save("failed.nii", np.full_like(HEAD, value)))
    with pytest.raises(samestep.InputError, match=r"failed\.nii cannot be used: it is blank"):
        volumes[1]


@pytest.mark.parametrize("sides", [[0.001] * 3, [1000] * 3, [1, 1, 1e-7]])
def test_an_absurd_voxel_size_is_refused_from_the_header_alone(sides):
    header = nibabel.Nifti1Image(HEAD, np.diag([*sides, 1])).to_bytes()[:352]
    Path("a.nii.gz").write_bytes(gzip.compress(header))
    with pytest.raises(samestep.InputError, match=r"a\.nii\.gz .*limits are 0\.0224 and 224 mm"):
        prepared("a.nii.gz")


def test_a_needle_and_a_slab_are_refused_before_they_are_smoothed():
    np.save("needle.npy", np.arange(10**6, dtype=np.uint8).reshape(1, 1, -1))
    with pytest.raises(samestep.InputError, match="limit is 4,096 along an axis"):
        prepared("needle.npy")
    with pytest.raises(samestep.InputError, match="thin slab"):
        grid.to_grid(Scan(np.eye(4096, dtype=np.float32)[..., None], None), 16, 224)


def test_a_scan_that_records_no_orientation_is_named(caplog):
    image = nibabel.Nifti1Image(HEAD, None)
    image.header.set_zooms([6, 6, 6])
    image.to_filename("bare.nii")
    nibabel.AnalyzeImage(HEAD, AFFINE).to_filename("analyze.hdr")
    nibabel.Spm2AnalyzeImage(HEAD, AFFINE).to_filename("spm.hdr")
    prepared("analyze.hdr", "bare.nii", "spm.hdr", save("oriented.nii", HEAD))
    assert "may be mirrored or turned: analyze.hdr, bare.nii. Their axes" in caplog.text


def test_of_the_first_releases_cache_only_what_it_read_rightly_is_used(caplog):
    marked = np.ones((16, 16, 16), np.float16)

    def as_then(path):
        volume = marked * (path.name != "blank.nii")
        return volume, {"affine": AFFINE, "digest": fingerprint(volume)[:16], "extent_mm": 200}

    names = [save("head.nii", HEAD), save("wild.nii", with_voxels((0, 0, 0), -32767))]
    names += [save("blank.nii", HEAD * 0), save("metres.nii", HEAD, AFFINE * [1e-3, 1, 1, 1])]
    settings = {"version": 2, "grid_size": 16, "span_mm": 224.0}
    prepare(Files(Path.cwd(), names), as_then, name="scans", settings=settings, companions=files_of)
    volumes = prepared(*names)
    assert np.array_equal(volumes[0], marked)
    assert np.array_equal(volumes[1], prepared(save("new.nii", HEAD))[0])
    assert list(volumes.failures) == [2, 3]
    assert "which are clipped: wild.nii." in caplog.text
