import copy
import math

import pytest
import torch
from torch import nn

from samestep.recipes.video import Pretrain, objective
from samestep.recipes.video.backbones import build_backbone
from samestep.recipes.video.layers import GroupedBatchNorm, MaxPool, Stem
from samestep.recipes.video.retrieval import recalls

# Parameters, input side, output shape, and the output's mean for the patterned weights below.
PUBLISHED = {
    "resnet18": (33_203_904, 112, (512, 1, 4, 4), 9.409414),
    "resnet34": (63_513_536, 112, (512, 1, 4, 4), 143.4028),
    "resnet50": (46_198_976, 112, (2048, 1, 4, 4), 4525.046),
    "c3d": (27_661_440, 112, (512, 2, 7, 7), 0.1416745),
    "r2plus1d": (14_365_303, 112, (512, 2, 7, 7), 2.697742),
    "s3dg": (8_675_744, 224, (1024, 2, 7, 7), 0.1678724),
}
POOLS = [
    ((3, 3, 3), (2, 2, 2), (1, 1, 1)),
    ((3, 3, 3), (1, 1, 1), (1, 1, 1)),
    ((2, 2, 2), (2, 2, 2), (0, 0, 0)),
    ((1, 3, 3), (1, 2, 2), (0, 1, 1)),
]


@pytest.mark.slow
@pytest.mark.parametrize("name", PUBLISHED)
@torch.no_grad()
def test_a_backbone_has_the_published_parameters_shape_and_answer(name):
    parameters, side, shape, mean = PUBLISHED[name]
    with torch.device("meta"):
        backbone = build_backbone(name).eval()
        assert backbone(torch.empty(1, 3, 16, side, side)).shape[1:] == shape
    assert sum(p.numel() for p in backbone.parameters()) == parameters
    assert backbone.channels == shape[0]

    period = ((torch.arange(1009) ** 2 % 1009) / 504 - 1).float()
    for layer in backbone.to_empty(device="cpu").modules():
        if isinstance(layer, nn.BatchNorm3d):
            layer.reset_parameters()
        elif isinstance(layer, nn.Conv3d):
            count, fan_in = layer.weight.numel(), layer.weight[0].numel()
            pattern = (period * math.sqrt(6 / fan_in)).repeat(count // 1009 + 1)[:count]
            layer.weight.copy_(pattern.view_as(layer.weight))
            if layer.bias is not None:
                layer.bias.zero_()
    clip = torch.arange(3 * 16 * 48 * 48).double().sin().float().view(1, 3, 16, 48, 48)
    assert backbone.features(clip).mean().item() == pytest.approx(mean, rel=1e-4)


@pytest.mark.parametrize(("name", "frames", "size"), [("c3d", 8, 16), ("s3dg", 5, 17)])
def test_the_smallest_clip_that_is_allowed_is_the_smallest_that_works(name, frames, size):
    with torch.device("meta"):
        backbone = build_backbone(name).eval()
        backbone(torch.empty(1, 3, frames, size, size))
        Pretrain.Config(data=".", backbone=name, frames=frames, image_size=size)
        for t, side in ((frames - 1, size), (frames, size - 1)):
            with pytest.raises(RuntimeError):
                backbone(torch.empty(1, 3, t, side, side))
            with pytest.raises(ValueError, match=f"at least frames={frames} and image_size={size}"):
                Pretrain.Config(data=".", backbone=name, frames=t, image_size=side)


def results_and_gradients(function, x, *parameters):
    y = function(x)
    weights = torch.arange(y.numel(), device=y.device).view(y.shape).sin().to(y.dtype)
    return y, *torch.autograd.grad((y * weights).sum(), (x, *parameters))


@pytest.mark.parametrize(("frames", "frame_stride"), [(7, 1), (1, 1), (1, 2)])
@pytest.mark.parametrize(("height", "width"), [(16, 12), (11, 13)])
def test_the_rewritten_stem_equals_the_plain_convolution(frames, frame_stride, height, width):
    stem = Stem(5, frames, frame_stride).double()
    plain = nn.Conv3d(3, 5, (frames, 7, 7), (frame_stride, 2, 2), (frames // 2, 3, 3), bias=False)
    plain.double().load_state_dict(stem.state_dict())
    x = torch.randn(2, 3, 6, height, width, dtype=torch.float64, requires_grad=True)
    torch.testing.assert_close(
        results_and_gradients(stem.on_patches, x, stem.weight),
        results_and_gradients(plain, x, plain.weight),
        rtol=1e-12,
        atol=1e-12,
    )


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last_3d])
@pytest.mark.parametrize("pool", POOLS)
def test_the_rewritten_pooling_equals_the_plain_one_ties_included(pool, layout):
    x = torch.randint(4, (2, 3, 5, 7, 8)).double().contiguous(memory_format=layout).requires_grad_()
    torch.testing.assert_close(
        results_and_gradients(MaxPool(*pool).in_two_passes, x),
        results_and_gradients(nn.MaxPool3d(*pool), x),
        rtol=0,
        atol=1e-12,
    )


def test_one_attribute_switches_every_rewritten_layer_off():
    with torch.device("meta"):
        task = Pretrain(Pretrain.Config(data="."))
    layers = [layer for layer in task.modules() if isinstance(layer, Stem | MaxPool)]
    assert task.rewritten and len(layers) == 4
    task.rewritten = False
    assert not task.rewritten and not any(layer.rewritten for layer in layers)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["resnet18", "c3d", "r2plus1d", "s3dg"])
def test_on_a_gpu_the_rewritten_backbone_equals_the_plain_one(name):
    task = Pretrain(Pretrain.Config(data=".", backbone=name)).cuda().double().eval()
    x = torch.randn(2, 3, 16, 48, 48, dtype=torch.float64, device="cuda", requires_grad=True)
    first = next(task.backbone.parameters())
    rewritten = results_and_gradients(task.backbone.features, x, first)
    task.rewritten = False
    torch.testing.assert_close(rewritten, results_and_gradients(task.backbone.features, x, first))


def test_grouped_batch_norm_equals_one_layer_on_each_device():
    grouped = GroupedBatchNorm(3)
    nn.init.normal_(grouped.weight)
    devices = [copy.deepcopy(grouped) for _ in range(4)]
    grouped.groups = 4
    x = torch.randn(8, 3, 2, 4, 4) + 5
    expected = torch.cat([norm(part) for norm, part in zip(devices, x.chunk(4), strict=True)])
    torch.testing.assert_close(grouped(x), expected)
    mean = torch.stack([norm.running_mean for norm in devices]).mean(0)
    torch.testing.assert_close(grouped.running_mean, mean, rtol=0.01, atol=0)


def unit(*degrees):
    angles = torch.tensor(degrees).deg2rad()
    return torch.stack([angles.cos(), angles.sin()], 1)


def test_the_loss_and_the_queue_give_the_known_answer():
    vectors = {
        "query": torch.stack([unit(0, 90), unit(0, 90)], 1),
        "same": torch.stack([unit(20, 100), unit(10, 120)], 1),
        "other": torch.stack([unit(40, 60), unit(20, 180)], 1),
    }
    queue = objective.Queue(4, width=2)
    queue.keys.copy_(unit(30, 80, 180, 270))
    figures = objective.rspnet_loss(vectors, queue.keys, temperature=0.07, motion_weight=1)
    assert figures["appearance_loss"] == pytest.approx(2.251153, rel=1e-4)
    assert figures["motion_loss"] == pytest.approx(0.677749, rel=1e-4)
    assert figures["loss"] == pytest.approx(2.928902, rel=1e-4)

    queue.push(vectors["other"][:, objective.APPEARANCE])
    torch.testing.assert_close(queue.keys, unit(40, 60, 180, 270))
    assert queue.position == 2


def test_the_meters_count_ranks_and_speeds():
    # The three keys of the same speed have 0, 2 and 6 queue entries nearer than themselves.
    vectors = {
        "query": torch.stack([unit(0, 0, 0), unit(0, 0, 0)], 1),
        "same": torch.stack([unit(5, 25, 65), unit(10, 10, 30)], 1),
        "other": torch.stack([unit(90, 90, 90), unit(20, 20, 20)], 1),
    }
    figures = objective.rspnet_loss(vectors, unit(10, 20, 30, 40, 50, 60), 0.07, 1)
    meters = [figures[key] for key in ("appearance_top1", "appearance_top5", "speed_accuracy")]
    assert meters == pytest.approx([1 / 3, 2 / 3, 2 / 3])


def test_the_queue_wraps_around_within_a_batch():
    queue = objective.Queue(4, width=2)
    queue.push(unit(1, 2, 3))
    queue.push(unit(4, 5, 6))
    torch.testing.assert_close(queue.keys, unit(5, 6, 3, 4))
    assert queue.position == 2


@pytest.mark.parametrize(("hidden", "parameters"), [(False, 65_664), (True, 328_320)])
def test_both_kinds_of_head_give_unit_vectors(hidden, parameters):
    heads = objective.Heads(512, hidden)
    assert sum(p.numel() for p in heads.parameters()) == 2 * parameters
    torch.testing.assert_close(heads(torch.randn(3, 512)).norm(dim=2), torch.ones(3, 2))


def test_retrieval_gives_the_known_answer():
    i, j = torch.arange(60), torch.arange(20)
    gallery = (1 + i[:, None]) * torch.stack([i.cos(), i.sin()], 1)
    queries = torch.stack([(j + 0.003).cos(), (j + 0.003).sin()], 1)
    found = recalls(queries, j**2 % 23, gallery, i % 23)
    assert found == pytest.approx({1: 2 / 20, 5: 8 / 20, 10: 11 / 20, 20: 18 / 20, 50: 1})
