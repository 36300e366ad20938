import math

import numpy as np
import pytest
import torch
from torch.nn.functional import grid_sample

import samestep
from samestep.recipes.hand import Hand
from samestep.recipes.hand.model import MeshDecoder, SimpleHand, TimmBackbone, sample_at
from samestep.recipes.hand.regressor import fit_regressor
from samestep.recipes.hand.task import losses


def count(module):
    return sum(parameter.numel() for parameter in module.parameters())


@pytest.mark.slow
def test_the_default_model_has_the_published_parameters():
    task = Hand(Hand.Config(data="unread"))
    net = task.net
    assert (net.backbone.channels, *net.backbone.grid) == (1216, 7, 7)
    assert [count(net.backbone), count(net.head), count(net.decoder)] == [
        42_851_004,
        51_114,
        6_488_885,
    ]
    decay, no_decay = ({id(p) for p in group["params"]} for group in task.parameter_groups())
    for name, parameter in task.named_parameters():
        multiplies = name.endswith(".weight") and parameter.ndim > 1
        assert (id(parameter) in decay, id(parameter) in no_decay) == (multiplies, not multiplies)


@torch.no_grad()
def test_the_decoder_gives_the_known_answer():
    decoder = MeshDecoder(8, (7, 7), 778, 0.1).eval()
    assert count(decoder) == 1_540_917
    for name, parameter in decoder.named_parameters():
        if parameter.ndim > 1:
            i = torch.arange(parameter.numel())
            scale = math.sqrt(3 * len(parameter) / parameter.numel())
            parameter.copy_(((i * i % 1009 / 504 - 1) * scale).reshape(parameter.shape))
        elif name.endswith("bias"):
            parameter.zero_()
    j = torch.arange(21.0)
    places = torch.stack([j / 20, 1 - j / 40], dim=1)[None]
    vertices = decoder(torch.arange(8 * 49.0).sin().reshape(1, 8, 7, 7), places)[0]
    assert vertices[0].tolist() == pytest.approx([4.48514, -0.50731, -12.88590], rel=1e-3)
    assert vertices[777].tolist() == pytest.approx([-0.17306, 0.22786, 0.06406], rel=1e-3)
    assert vertices.abs().mean().item() == pytest.approx(1.969917, rel=1e-3)


def test_sampling_has_the_values_and_gradients_of_grid_sample():
    torch.manual_seed(0)
    features = torch.randn(2, 5, 8, 12, dtype=torch.float64, requires_grad=True)
    points = (torch.rand(2, 21, 2, dtype=torch.float64) * 1.4 - 0.2).requires_grad_()
    grid = points.clamp(0, 1)[:, None] * 2 - 1
    expected = grid_sample(features, grid, align_corners=True)[:, :, 0].mT
    sampled, weights = sample_at(features, points), torch.randn_like(expected)
    torch.testing.assert_close(sampled, expected)
    torch.testing.assert_close(
        torch.autograd.grad(sampled, (features, points), weights),
        torch.autograd.grad(expected, (features, points), weights),
    )


def test_the_losses_give_the_known_answers():
    guess, zero = torch.arange(126.0).sin().reshape(2, 21, 3), torch.zeros(2, 21, 3)
    names = ("uv", "joints", "vertices")

    def means(uv_mask, xyz_mask):
        batch = dict.fromkeys(names, zero) | {"uv_mask": uv_mask, "xyz_mask": xyz_mask}
        return {k: v.mean().item() for k, v in losses(dict.fromkeys(names, guess), batch).items()}

    assert means(torch.ones(2, 21), torch.ones(2))["loss"] == pytest.approx(21 * 1.906119)
    assert means(torch.arange(21) % 2 == 0, torch.tensor([1.0, 0.0])) == pytest.approx(
        {"loss_uv": 0.999365, "loss_joints": 0.954016, "loss_vertices": 0.954016}
        | {"loss_uv_weighted": 0.999365}
        | {"loss_joints_weighted": 9.54016, "loss_vertices_weighted": 9.54016}
        | {"loss": 0.999365 + 20 * 0.954016},
        rel=1e-5,
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "side"),
    [
        ("test_convnext", 64),
        ("test_vit", 64),
        ("mobilenetv3_small_050", 64),
        ("swin_tiny_patch4_window7_224", 64),
    ],
)
def test_each_kind_of_backbone_trains_every_parameter_that_is_not_frozen(name, side):
    net = SimpleHand(TimmBackbone(name, side, drop_path=0.1), vertices=40)
    output = net(torch.rand(2, 3, side, side) * 255)
    assert net.backbone.channels == net.backbone.net.num_features
    assert [value.shape[1:] for value in output.values()] == [(21, 2), (21, 3), (40, 3)]
    output["joints"].sum().backward()
    assert all((p.grad is not None) == p.requires_grad for p in net.parameters())
    assert net.head.weight.grad.any(), "the 3D loss must reach the 2D head through the sampling"


def test_a_backbone_that_cannot_take_the_settings_is_refused():
    with pytest.raises(samestep.InputError, match="drop_path=0,"):
        TimmBackbone("densenet121", 64, drop_path=0.2)


def test_coordinates_stay_float32_under_autocast():
    net = SimpleHand(TimmBackbone("test_resnet", 64, drop_path=0), vertices=40)
    with torch.autocast("cpu", torch.bfloat16):
        output = net(torch.rand(2, 3, 64, 64))
    assert {value.dtype for value in output.values()} == {torch.float32}


def meshes(count, joint_noise=0.0):
    """Meshes with 60 shape modes, and their joints under a sparse map."""
    random = np.random.default_rng(0)
    modes = random.normal(0, 0.002, (60, 778 * 3))
    vertices = random.normal(0, 0.03, 778 * 3) + random.normal(size=(count, 60)) @ modes
    vertices = (vertices.reshape(count, 778, 3) + random.normal(0, 0.3, (count, 1, 3))).round(6)
    joints = random.dirichlet(np.full(778, 0.01), 21) @ vertices
    return vertices, joints + random.normal(0, joint_noise, joints.shape)


def test_the_fitted_regressor_finds_the_joints_of_unseen_meshes():
    vertices, joints = meshes(550)
    weights, error_mm = fit_regressor(vertices[:500], joints[:500])
    np.testing.assert_allclose(weights.sum(axis=1), 1)
    assert 1000 * np.linalg.norm(weights @ vertices[500:] - joints[500:], axis=-1).mean() < 0.001
    assert error_mm < 0.001


def test_noisy_joints_are_reported_and_do_not_blow_up_the_regressor():
    weights, error_mm = fit_regressor(*meshes(300, joint_noise=0.001))
    assert 1 < error_mm < 3
    assert np.linalg.norm(weights, axis=1).max() < 1
