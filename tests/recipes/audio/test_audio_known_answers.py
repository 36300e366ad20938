"""Answers that the published programs give, and plain PyTorch as the oracle for our rewrites."""

import copy
import math

import pytest
import torch
from pytest import approx
from torch import nn
from torch.nn import functional as F

import samestep
from samestep.recipes.audio import Pretrain, views
from samestep.recipes.audio.features import LogMel
from samestep.recipes.audio.model import Cnn, FirstStage, barlow_twins

WAVE = torch.sin(0.3 * torch.arange(64.0)[:, None] + 0.1 * torch.arange(96.0))[None]


def rng(samples):
    return samestep.Rng(torch.arange(samples))


def test_the_log_mel_of_a_tone_is_the_published_one():
    n = torch.arange(15_200, dtype=torch.float64)
    (mel,) = LogMel()(0.5 * torch.sin(2 * math.pi * 1000 * n / 16_000)[None])
    assert mel.shape == (64, 96)
    assert mel[19:22, 48].tolist() == approx([4.6601, 6.0145, 2.6532], abs=1e-3)
    assert mel[19:22, 0].tolist() == approx([5.0249, 5.4409, 4.3188], abs=1e-3)
    assert mel.mean().item() == approx(-14.1864, abs=1e-3)


def test_silence_gives_the_floor():
    assert LogMel()(torch.zeros(1, 15_200)).unique().tolist() == approx([-15.9424], abs=1e-3)


def test_the_log_mel_is_the_same_from_int16_and_under_autocast():
    sound = torch.randint(-9000, 9000, (2, 15_200), generator=torch.manual_seed(0)).short()
    with torch.autocast("cpu", torch.bfloat16):
        lowered = LogMel()(sound)
    assert torch.equal(lowered, LogMel()(sound / 32768))


def test_mixup_adds_powers():
    mixed = views.mixup(torch.tensor([0.0, 1, -2]), torch.tensor([1.0, -1, 3]), torch.tensor(0.25))
    assert mixed.tolist() == approx([0.357374, 0.756442, 1.633718], abs=1e-5)


def test_each_view_mixes_in_another_member_of_the_group():
    own_band = torch.eye(8)[:, :, None] * 30 - 30
    partners = []
    for distance in (1, 2):
        shares = views.random_mixup(own_band, rng(8), distance).exp()[:, :, 0]
        assert (shares.diagonal() > 0.6).all()
        partners.append(shares.fill_diagonal_(0).argmax(1))
        assert torch.equal(partners[-1] // 4, torch.arange(8) // 4)
    assert (partners[0] != partners[1]).all()


def test_a_resized_crop_is_the_published_one():
    (crop,) = views.resized_crop(WAVE, *torch.tensor([[8], [10], [48], [120]]))
    found = [crop[0, 0], crop[10, 20], crop[32, 48], crop.mean()]
    assert found == approx([0, -0.512338, 1.000809, -0.017803], abs=1e-5)


def test_batched_crops_equal_bicubic_interpolation_of_each_box():
    boxes = torch.tensor([[0, 0, 64, 144], [26, 87, 38, 57], [3, 24, 60, 96], [0, 1, 39, 143]])
    images = torch.randn(4, 64, 96, generator=torch.manual_seed(0))
    crops = views.resized_crop(images, *boxes.T)
    for image, crop, (top, left, height, width) in zip(images, crops, boxes, strict=True):
        box = F.pad(image, (24, 24))[None, None, top : top + height, left : left + width]
        expected = F.interpolate(box, (64, 96), mode="bicubic", align_corners=True)[0, 0]
        torch.testing.assert_close(crop, expected, atol=1e-4, rtol=0)


def test_random_boxes_lie_on_the_canvas_and_span_the_published_sizes(monkeypatch):
    monkeypatch.setattr(views, "resized_crop", lambda _, *box: box)
    top, left, height, width = views.random_resized_crop(WAVE.expand(5000, -1, -1), rng(5000))
    assert (height.min(), height.max(), width.min(), width.max()) == (38, 64, 57, 143)
    assert (top.min(), (top + height).max(), left.min(), (left + width).max()) == (0, 64, 0, 144)


def test_spec_augment_equals_masking_each_sample_in_turn():
    class Recording(samestep.Rng):
        drawn = []

        def integers(self, *arguments):
            self.drawn.append(super().integers(*arguments))
            return self.drawn[-1]

    images = torch.randn(100, 64, 96, generator=torch.manual_seed(0))
    masked = views.spec_augment(images, Recording(torch.arange(100)))
    draws = torch.cat(Recording.drawn, 1).view(100, 2, 2, 3)  # sample, axis, mask
    assert (draws[:, :, 0, 0] == 0).any(), "the rule for a reach of zero is exercised"
    assert draws[..., 0].amax((0, 2)).tolist() == [29, 39]
    for image, sample in zip(images, draws.tolist(), strict=True):
        for axis, masks in enumerate(sample):
            for reach, start, width in masks:
                if reach == 0:
                    break
                assert width < reach and start < image.shape[axis] - reach
                image.narrow(axis, start, width).fill_(image.mean())
    torch.testing.assert_close(masked, images)


def test_the_level_view_spans_its_gains_tilts_and_noise_floors():
    loud = views.vary_level(torch.full((2000, 64, 2), 10.0), rng(2000)) - 10
    gain, tilt = loud.mean((1, 2)), (loud[:, -1, 0] - loud[:, 0, 0]) / 2
    assert [*gain.aminmax(), *tilt.aminmax()] == approx([-3, 3, -2, 2], abs=0.03)
    quiet = views.vary_level(torch.full((2000, 64, 2), -50.0), rng(2000))
    assert [*quiet.mean((1, 2)).aminmax()] == approx([-16, -7], abs=0.15)
    assert quiet.std((1, 2)).mean() == approx(0.5, abs=0.01)


@pytest.mark.parametrize(
    ("axis", "zoom", "shift"), [(2, (0.7, 1.4), 0.15), (1, (0.93, 1.07), 0.02)]
)
def test_the_mild_crop_spans_its_zooms_and_shifts(axis, zoom, shift):
    size = WAVE.shape[axis]
    ruler = torch.linspace(0, 1, size).unsqueeze(2 - axis).expand(1000, 64, 96)
    middle = views.mild_crop(ruler, rng(1000)).mean(3 - axis)[:, size // 2 - 1 : size // 2 + 1]
    assert [*(middle.diff() * (size - 1)).aminmax()] == approx(zoom, abs=0.005)
    assert [*(middle.mean(1) - 0.5).aminmax()] == approx([-shift, shift], abs=0.002)


def projections():
    b, j = torch.arange(8.0)[:, None], torch.arange(4.0)
    first = torch.sin((b + 1) * (j + 1))
    return first, first + 0.5 * torch.cos(b + 2 * j)


def test_the_loss_and_its_gradient_are_the_published_ones():
    first, second = projections()
    terms = barlow_twins(first.requires_grad_(), second, 0.0051)
    terms["loss"].backward()
    expected = {"loss": 0.042307, "diagonal": 0.037975, "off_diagonal": 0.849325}
    assert {name: term.item() for name, term in terms.items()} == approx(expected, abs=1e-5)
    assert first.grad.norm().item() == approx(0.097088, abs=1e-5)


def test_the_mean_loss_of_two_half_batches_is_another_objective():
    halves = zip(*(z.chunk(2) for z in projections()), strict=True)
    mean = sum(barlow_twins(*half, 0.0051)["loss"].item() for half in halves) / 2
    assert mean == approx(0.077268, abs=1e-5)


def test_the_loss_stays_in_float32_under_autocast():
    first, second = (z.bfloat16() for z in projections())
    with torch.autocast("cpu", torch.bfloat16):
        lowered = barlow_twins(first, second, 0.0051)["loss"]
    assert torch.equal(lowered, barlow_twins(first.float(), second.float(), 0.0051)["loss"])


def test_the_encoder_gives_the_published_embedding():
    encoder = Cnn(channels=64, width=16, dropout=0.3).eval()
    for layer in encoder.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            for tensor in layer.parameters():
                k = torch.arange(tensor.numel(), dtype=torch.float64)
                tensor.data = (0.1 * torch.sin(k**2 + len(k))).float().view(tensor.shape)
    (embedding,) = encoder(WAVE)
    assert embedding[:5].tolist() == approx([0.024555, 0, 0.086552, 0, 0.150940], abs=1e-5)
    assert embedding.sum().item() == approx(1.451098, abs=1e-5)


def test_the_first_stage_equals_the_plain_layers_in_values_gradients_and_statistics():
    torch.manual_seed(0)
    ours = FirstStage(1, 6).double()
    nn.init.normal_(ours.norm.weight)  # negative scales turn a maximum into a minimum
    nn.init.normal_(ours.norm.bias)
    twin = copy.deepcopy(ours)
    plain = nn.Sequential(twin.conv, twin.norm, nn.ReLU(), nn.MaxPool2d(2))
    switched_off = copy.deepcopy(ours)
    switched_off.rewritten = False
    x, direction = 2 + torch.randn(3, 1, 8, 12).double(), torch.randn(3, 6, 4, 6).double()
    found, expected = ours(x), plain(x)
    ((found + expected) * direction).sum().backward()
    torch.testing.assert_close(found, expected)
    assert torch.equal(switched_off(x), expected)
    torch.testing.assert_close(ours.state_dict(), twin.state_dict())
    torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (ours, twin)))


@pytest.mark.parametrize(
    ("settings", "encoder", "whole"),
    [
        ({}, 5_321_856, 13_714_560),
        ({"projector_width": 8192}, 5_321_856, 89_224_320),
        (Pretrain.presets["original"], 4_006_972, 81_617_980),
        ({"width": 128, "projector_width": 256}, 157_056, 255_872),
    ],
)
def test_the_models_have_the_published_parameter_counts(settings, encoder, whole):
    with torch.device("meta"):
        task = Pretrain(Pretrain.Config(data="unread", **settings))
    counts = [sum(p.numel() for p in module.parameters()) for module in (task.encoder, task)]
    assert counts == [encoder, whole]


def test_efficientnet_has_the_original_batch_norm_and_stochastic_depth():
    with torch.device("meta"):
        encoder = Pretrain(Pretrain.Config(data="unread", encoder="efficientnet")).encoder
    norms = [m for m in encoder.modules() if isinstance(m, nn.BatchNorm2d)]
    assert {(norm.eps, norm.momentum) for norm in norms} == {(1e-3, 0.01)}
    blocks = [block for stage in encoder.net.blocks for block in stage]
    rates = [getattr(block.drop_path, "drop_prob", 0) for block in blocks]
    assert rates == approx([0.2 * i / 16 for i in range(16)])
