import math
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import samestep
from samestep.recipes.hand import data, warping
from samestep.recipes.hand.geometry import Crop, inside, pinhole, project, warp_pixels

CAMERA = pinhole(500, 500, 112, 112)
SIZE = np.array([224.0, 224.0])


def test_the_crop_gives_the_known_answer():
    crop = Crop.facing(CAMERA, ((140, 100), (100, 80)), 224, math.pi / 6)
    point = np.array([[0.05, -0.02, 0.6]])
    turned = point @ crop.rotation.T
    assert crop.intrinsics[0, 0] == pytest.approx(1121.653, rel=1e-6)
    assert turned[0] == pytest.approx([0.016971, 0.003346, 0.602163], abs=1e-6)
    assert project(turned, crop.intrinsics)[0] == pytest.approx([143.612, 118.233], abs=1e-3)
    assert warp_pixels(project(point, CAMERA), crop.homography)[0] == pytest.approx(
        [143.612, 118.233], abs=1e-3
    )


def test_the_whole_of_a_centred_photo_is_cropped_unchanged():
    photo = np.random.default_rng(0).integers(0, 256, (224, 224, 3), dtype=np.uint8)
    crop = data.plain_crop(CAMERA, None, SIZE, 224)
    np.testing.assert_allclose(crop.rotation, np.eye(3), atol=1e-12)
    np.testing.assert_allclose(crop.picture(Image.fromarray(photo)), photo.astype(int), atol=1)


@given(st.integers(0, 2**32 - 1), st.sampled_from([1, 3]))
def test_augmented_joints_project_onto_their_2d_labels_and_onto_the_picture(seed, scale):
    np.random.seed(seed)
    size = np.array([240.0, 180.0]) * scale
    camera = pinhole(
        *np.random.uniform(250, 400, 2) * scale, *np.random.uniform(0.3, 0.7, 2) * size
    )
    rays = np.column_stack([np.random.uniform(0.2, 0.8, (21, 2)) * size, np.ones(21)])
    rays[5, :2] = np.random.uniform(0.45, 0.55, 2) * size
    joints = rays @ np.linalg.inv(camera).T * np.random.uniform(0.4, 0.6, (21, 1))
    # The photo shows joint 5 as a soft spot, which must end up where its label says.
    y, x = np.mgrid[: int(size[1]), : int(size[0])]
    spot = 255 * np.exp(-((x - rays[5, 0]) ** 2 + (y - rays[5, 1]) ** 2) / (5 * scale) ** 2)
    photo = np.repeat(spot.astype(np.uint8)[..., None], 3, axis=2)

    box = data.box_around(rays[:, :2], size)
    crop = data.random_crop(camera, box, size, 96, data.Augment())
    labels = data.targets(crop, inside(rays[:, :2], size), joints, joints[::-1])

    seen = labels["uv_mask"] > 0
    lifted = labels["joints"] + crop.rotation @ joints[9]
    np.testing.assert_allclose(
        project(lifted, crop.intrinsics)[seen], 96 * labels["uv"][seen], atol=1e-3
    )
    np.testing.assert_allclose(
        warp_pixels(rays[seen, :2], crop.homography), 96 * labels["uv"][seen], atol=1e-3
    )
    np.testing.assert_allclose(labels["vertices"][::-1], labels["joints"], atol=1e-6)
    np.testing.assert_allclose(labels["joints"] @ crop.rotation, joints - joints[9], atol=1e-6)
    shown = crop.picture(Image.fromarray(photo))[..., 0].astype(float)
    centre = (np.mgrid[:96, :96][::-1] * shown).sum(axis=(1, 2)) / shown.sum()
    np.testing.assert_allclose(centre, 96 * labels["uv"][5], atol=0.15)


def test_training_crops_cover_the_circle_and_both_hands():
    np.random.seed(0)
    box = (SIZE / 2, SIZE / 2)
    crops = [data.random_crop(CAMERA, box, SIZE, 224, data.Augment()) for _ in range(400)]
    rotations = np.stack([crop.rotation for crop in crops])
    angles = np.arctan2(rotations[:, 1, 0], rotations[:, 1, 1])
    assert np.histogram(angles, 4, (-np.pi, np.pi))[0].min() > 75
    assert 0.4 < (np.linalg.det(rotations) < 0).mean() < 0.6
    margins = [2 * 500 / crop.intrinsics[0, 0] for crop in crops]
    assert (min(margins), max(margins)) == pytest.approx((1, 1.5), abs=0.02)


def test_a_large_photo_is_not_aliased():
    stripes = np.zeros((1024, 1024, 3), dtype=np.uint8)
    stripes[:, ::2] = 254
    crop = Crop.facing(pinhole(900, 900, 512, 512), ((512, 512), (800, 800)), 96)
    assert np.abs(crop.picture(Image.fromarray(stripes)).astype(int) - 127).max() < 10


def test_joints_out_of_view_are_masked():
    joints = np.random.default_rng(0).uniform(-0.03, 0.03, (21, 3)) + np.array([0, 0, 0.5])
    crop = data.plain_crop(CAMERA, None, SIZE, 224)

    def labels():
        return data.targets(crop, inside(project(joints, CAMERA), SIZE), joints, None)

    joints[0, 0], joints[4, 2] = 1, -0.5
    assert np.flatnonzero(labels()["uv_mask"] == 0).tolist() == [0, 4]
    assert labels()["xyz_mask"] == 1
    joints[9, 1] = 1
    assert labels()["xyz_mask"] == 0
    joints[:, 0] = 1
    assert data.box_around(project(joints, CAMERA), SIZE) is None
    assert all(np.isfinite(value).all() for value in labels().values())


def test_intrinsics_that_are_not_in_pixels_are_refused():
    with pytest.raises(samestep.InputError, match="in pixels"):
        Crop.facing(pinhole(1.2, 1.2, 0.5, 0.5), ((10, 10), (200, 200)), 224)


def test_colour_changes_span_the_published_range():
    grey = torch.full((4000, 1, 1, 3), 200, dtype=torch.uint8)
    changed = data.change_colours(grey, samestep.Rng(torch.arange(4000)), 1.0)
    assert changed.min() < 10 and changed.max() == 255
    assert changed.std(dim=3).mean() > 20
    assert torch.equal(data.change_colours(grey, samestep.Rng(torch.arange(4000)), 0.0), grey)


@pytest.mark.slow
def test_the_compiled_warp_gives_pillows_bytes():
    generator, fast = np.random.default_rng(0), warping.warp_for_training()
    assert fast is not warping.warp
    exact = [[1, 0, 0, 0, 1, 0, 0, 0], [0.5, 0, -3, 0, 2, 0.25, 0, 0], [1, 0, 0, 0, 1, 0, -0.4, 0]]
    drawn = generator.normal(size=(300, 8)) * [1, 1, 30, 1, 1, 30, 0.01, 0.01]
    for coefficients in [*np.array(exact, float).tolist(), *drawn.tolist()]:
        height, width, side = generator.integers(1, 70, 3).tolist()
        photo = generator.integers(256, size=(height, width, 3), dtype=np.uint8)
        photo[: height // 2, :, 1] = 200  # Flat parts are where rounding down is most delicate.
        arguments = Image.fromarray(photo), coefficients, side
        assert np.array_equal(fast(*arguments), warping.warp(*arguments)), coefficients


def test_without_numba_training_warps_with_pillow(monkeypatch):
    monkeypatch.setitem(sys.modules, "numba", None)
    assert warping.warp_for_training() is warping.warp
