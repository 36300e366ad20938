import itertools

import numpy as np
import pytest
import torch
from torch.nn import functional
from torchvision.transforms import v2

import samestep
from samestep.recipes.video import Pretrain, augment, windows


def test_test_clips_start_where_the_known_answer_says():
    assert windows.spread_starts(100, 16, 1, 10).tolist() == [0, 9, 19, 28, 37, 47, 56, 65, 75, 84]
    assert windows.spread_starts(100, 16, 1, 1).tolist() == [42]
    assert windows.spread_starts(21, 16, 1, 3).tolist() == [0, 2, 5]  # 2.5 goes to even


@pytest.mark.parametrize(
    ("count", "last", "expected"),
    [(1, 0, [0, 0, 0, 0]), (3, 0, [0, 1, 2, 0]), (8, 0, [0, 2, 5, 7]), (12, 2, [2, 5, 8, 11])],
)
def test_a_short_video_is_looped_or_taken_at_a_smaller_stride(count, last, expected):
    assert windows.last_start(count, 4, 3) == last
    assert windows.window(count, 4, 3, last).tolist() == expected


def test_a_change_of_rate_drops_or_repeats_frames():
    assert windows.at_rate(12, 30, 25).tolist() == [0, 1, 2, 3, 4, 6, 7, 8, 9, 10]
    assert windows.at_rate(3, 10, 20).tolist() == [0, 0, 1, 1, 2, 2]
    assert windows.at_rate(1, 60, 25).tolist() == [0]
    assert (
        windows.at_rate(3, None, 25).tolist() == windows.at_rate(3, 30, None).tolist() == [0, 1, 2]
    )


def test_contrast_gives_the_known_answer():
    x = torch.tensor([[0.9, 0.8, 0.7], [0.1, 0.2, 0.0]]).T.reshape(1, 3, 2, 1, 1)
    y = augment.jitter_(x, torch.tensor([[1, 0.6, 1]]), torch.zeros(1), torch.arange(4)[None])
    expected = torch.tensor([[0.73314, 0.67314, 0.61314], [0.25314, 0.31314, 0.19314]])
    torch.testing.assert_close(y.view(3, 2).T, expected, rtol=1e-4, atol=0)


def test_colour_changes_equal_torchvisions_in_every_order():
    torch.manual_seed(0)
    order = torch.tensor(list(itertools.permutations(range(4))))
    x = torch.rand(24, 3, 2, 6, 6)
    x[:, :, :, 0] = x[:, :1, :, 0]  # grey pixels have no hue
    amounts = torch.cat([torch.rand(24, 3) * 0.8 + 0.6, torch.rand(24, 1) * 0.8 - 0.4], 1)
    changes = ("brightness", "contrast", "saturation", "hue")
    ours = augment.jitter_(x.clone(), amounts[:, :3], amounts[:, 3], order)
    for window, result, own_order, amount in zip(x, ours, order, amounts, strict=True):
        picture = window.flatten(1, 2)  # one tall picture, so that contrast sees the whole window
        for k in own_order:
            picture = getattr(v2.functional, f"adjust_{changes[k]}")(picture, amount[k].item())
        torch.testing.assert_close(result.flatten(1, 2), picture, rtol=0, atol=1e-5)


@pytest.mark.parametrize("size", [5, 24])
def test_resizing_equals_cutting_the_box_out_and_interpolating(size):
    frames = torch.randint(256, (2, 3, 20, 30, 3), dtype=torch.uint8)
    boxes = torch.tensor([[6 / 30, 2 / 20, 15 / 30, 12 / 20]] * 2)
    cut = frames[:, :, 2:14, 6:21].permute(0, 4, 1, 2, 3).flatten(1, 2) / 255
    expected = functional.interpolate(cut, size, mode="bilinear").unflatten(1, (3, 3))
    expected[1] = expected[1].flip(-1)
    ours = augment.resize(frames, boxes, size, mirrored=torch.tensor([False, True]))
    torch.testing.assert_close(ours, expected, rtol=0, atol=1e-4)


def test_the_test_view_is_the_central_square_of_the_true_shape():
    frames = torch.randint(256, (2, 1, 8, 8, 3), dtype=torch.uint8)
    ours = augment.central_view(frames, torch.tensor([2.0, 0.5]), 4)
    normalise = v2.Normalize(augment.MEAN, augment.STD)
    for view, cut in zip(ours, (frames[0, :, :, 2:6], frames[1, :, 2:6]), strict=True):
        square = functional.interpolate(cut.permute(0, 3, 1, 2) / 255, 4, mode="bilinear")
        torch.testing.assert_close(view.transpose(0, 1), normalise(square), rtol=0, atol=1e-4)


@pytest.mark.parametrize(("width", "height"), [(400, 300), (360, 640), (2000, 200)])
def test_crops_are_distributed_like_torchvisions(width, height):
    torch.manual_seed(0)
    aspect = torch.full((2000,), width / height)
    boxes = augment.random_boxes(aspect, 0.4, samestep.Rng(torch.arange(2000)))
    assert (boxes >= 0).all() and (boxes[:, :2] + boxes[:, 2:] <= 1 + 1e-6).all()
    picture, draw = torch.empty(1, height, width), v2.RandomResizedCrop.get_params
    theirs = torch.tensor([draw(picture, (0.4, 1), (3 / 4, 4 / 3)) for _ in range(2000)])
    theirs = theirs[:, [1, 0, 3, 2]] / torch.tensor([width, height] * 2)
    torch.testing.assert_close(
        torch.std_mean(boxes, 0), torch.std_mean(theirs, 0), rtol=0, atol=0.012
    )


def test_a_fifth_of_views_are_grey_and_half_are_mirrored():
    frames = torch.zeros(1000, 1, 2, 2, 3, dtype=torch.uint8)
    frames[:, :, :, 0, 0] = 200

    def view(flip):
        rng = samestep.Rng(torch.arange(1000))
        config = Pretrain.Config(data=".", image_size=2, min_area=1.0, mirror=flip)
        x = augment.random_view(frames, torch.ones(1000), rng, config, colour=True)
        return (
            x[:, :, 0, 0] * torch.tensor(augment.STD)[:, None] + torch.tensor(augment.MEAN)[:, None]
        )

    def mirrored(x):
        return (x[:, :, 1].sum(1) > x[:, :, 0].sum(1)).float().mean()

    assert (view(True).std(1).amax(1) < 1e-3).float().mean() == pytest.approx(0.2, abs=0.04)
    assert mirrored(view(True)) == pytest.approx(0.5, abs=0.05)
    assert mirrored(view(False)) == 0


@pytest.mark.parametrize("speed", [2, 4])
def test_the_query_and_one_key_share_a_speed_and_half_are_fast(speed, monkeypatch):
    def unchanged(frames, *_, **__):
        return frames.permute(0, 4, 1, 2, 3)

    monkeypatch.setattr(augment, "random_view", unchanged)
    task = Pretrain(Pretrain.Config(data=".", backbone="tiny", speed=speed))
    used, _ = windows.speed_clips(16, speed)
    numbers = torch.from_numpy(np.stack([used, used + 100])).view(1, 2, -1, 1, 1, 1)
    batch = {"frames": numbers.expand(4, -1, -1, 1, 1, 3), "aspect": torch.ones(4)}
    clips = task.augment(batch, samestep.Rng(torch.arange(4)))
    slow, fast = torch.arange(16), speed * torch.arange(16)
    own, other = torch.stack([slow, fast] * 2), torch.stack([fast, slow] * 2)
    assert torch.equal(clips["query"][:, 0, :, 0, 0], own)
    assert torch.equal(clips["same"][:, 0, :, 0, 0], own + 100)
    assert torch.equal(clips["other"][:, 0, :, 0, 0], other + 100)


@pytest.mark.parametrize("shape", [(5, 3, 31, 45, 3), (5, 3, 48, 46)], ids=["rgb", "yuv"])
def test_resizing_window_by_window_gives_the_bits_of_the_whole_batch(shape, monkeypatch):
    windows = torch.randint(256, shape, generator=torch.Generator().manual_seed(0)).byte()
    boxes = augment.random_boxes(torch.full((5,), 1.4), 0.2, rng := samestep.Rng(torch.arange(5)))
    arguments = windows, boxes, 23, rng.uniform() < 0.5
    each = augment.resize(*arguments)
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: True)
    assert torch.equal(each, augment.resize(*arguments))
