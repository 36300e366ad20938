import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

import samestep
from samestep.recipes.mri import Mri
from samestep.recipes.mri.mixing import cutmix_box, mix
from samestep.recipes.mri.model import build, cut, join
from samestep.recipes.mri.rollout import attention_maps
from samestep.recipes.mri.settings import Mixing, Model

KNOWN = Model(block=8, patch=4, width=16, depth=2, heads=2, mlp=24, dropout=0, embedding_dropout=0)


def known_network(name, rewritten):
    net = build(KNOWN.replace(name=name), 16, 2).eval()
    net.rewritten = rewritten
    with torch.no_grad():
        for key, tensor in net.named_parameters():
            if "norm" not in key:
                m = torch.arange(tensor.numel(), dtype=torch.float64)
                tensor.copy_((0.5 * torch.sin(m**2 + tensor.numel())).view_as(tensor))
    i, j, k = torch.meshgrid([torch.arange(16.0)] * 3, indexing="ij")
    return net, torch.sin(0.3 * i + 0.5 * j + 0.7 * k)[None]


def count(net):
    return sum(p.numel() for p in net.parameters())


@pytest.mark.parametrize("rewritten", [False, True])
def test_nit_gives_the_known_logits(rewritten):
    net, volume = known_network("nit", rewritten)
    assert count(net) == 5986
    assert net(volume)[0].tolist() == pytest.approx([-2.566982, 0.571868], abs=1e-4)


@pytest.mark.parametrize("rewritten", [False, True])
def test_minit_gives_the_known_logits_loss_and_gradient(rewritten):
    net, volume = known_network("minit", rewritten)
    logits = net(volume)
    loss = F.cross_entropy(logits, torch.tensor([1]))
    loss.backward()
    norm = torch.cat([p.grad.flatten() for p in net.parameters()]).norm()
    assert count(net) == 6276
    assert logits[0].tolist() == pytest.approx([1.464408, 4.186108], abs=1e-4)
    assert [loss.item(), norm.item()] == pytest.approx([0.063691, 1.260322], abs=1e-4)


@pytest.mark.parametrize(
    ("preset", "parameters"),
    [("nit", 1_798_826), ("minit", 3_632_962), (None, 3_632_962), ("small", 108_516)],
)
def test_presets_have_the_published_parameter_counts(preset, parameters):
    config = Mri.Config(data=".").replace(**Mri.presets.get(preset, {}))
    assert count(Mri(config)) == parameters


@pytest.mark.parametrize("name", ["nit", "minit"])
@pytest.mark.parametrize("pooling", ["class", "mean"])
def test_rewritten_layers_equal_the_plain_ones_in_output_and_gradient(name, pooling):
    torch.manual_seed(0)
    net = build(KNOWN.replace(name=name, pooling=pooling, mlp=309, depth=3), 16, 3).double()
    volumes = torch.randn(3, 16, 16, 16, dtype=torch.float64)
    kept = torch.tensor([[1, 1, 1], [1, 1, 0], [0, 1, 1]]).double()
    results = []
    for net.rewritten in (False, True):
        logits = net(volumes, kept)
        results.append([logits, *torch.autograd.grad(logits.square().sum(), net.parameters())])
    torch.testing.assert_close(*results, rtol=1e-10, atol=1e-12)


def test_the_rewritten_mlp_multiplies_at_an_aligned_width():
    mlp = build(KNOWN.replace(mlp=309), 16, 2).layers[0].mlp
    widths = []
    mlp.dropout.register_forward_hook(lambda _, inputs, __: widths.append(inputs[0].shape[-1]))
    mlp(torch.zeros(1, 1, 16), aligned=True)
    assert widths[0] == 320
    assert mlp.expand.weight.shape == (309, 16)


def test_under_class_pooling_the_last_layer_costs_almost_nothing():
    def flops(depth, rewritten):
        with torch.device("meta"), FlopCounterMode(display=False) as counter:
            net = build(Model(depth=depth, mlp=320), 64, 2)
            net.rewritten = rewritten
            net(torch.empty(1, 64, 64, 64))
        return counter.get_total_flops()

    layer = flops(6, False) - flops(5, False)
    assert flops(6, True) - flops(5, False) < 0.05 * layer


def test_a_dropped_layer_changes_only_its_own_scan_and_equals_its_removal():
    torch.manual_seed(0)
    net, volumes = build(KNOWN, 16, 2), torch.randn(2, 16, 16, 16)
    whole, dropped = net(volumes), net(volumes, torch.tensor([[1.0, 1], [0, 1]]))
    del net.layers[0]
    torch.testing.assert_close(dropped, torch.stack([whole[0], net(volumes)[1]]))


def test_join_undoes_cut():
    volumes = torch.arange(2 * 12**3).view(2, 12, 12, 12)
    assert torch.equal(cut(volumes, 4)[1, 5], volumes[1, :4, 4:8, 8:])
    assert torch.equal(join(cut(volumes, 4)), volumes)


def test_the_map_of_a_nit_is_the_class_row_of_its_rollout():
    net, volume = known_network("nit", False)
    x, flow = net.tokens(volume), torch.eye(65)
    for layer in net.layers:
        attention = torch.nn.MultiheadAttention(16, 2, bias=False, batch_first=True)
        attention.in_proj_weight = layer.attention.qkv.weight
        weights = attention(*[layer.attention_norm(x)] * 3)[1][0]
        flow, x = (weights + torch.eye(65)) / 2 @ flow, layer(x)
    found = attention_maps(net, volume, torch.zeros(16, 16, 16))
    torch.testing.assert_close(found.flatten(), flow[0, 1:] / flow[0, 1:].sum())


@pytest.mark.parametrize("outputs", [1, 3])
@pytest.mark.parametrize("pooling", ["class", "mean"])
def test_the_map_of_a_minit_lies_in_the_block_that_differs_from_the_reference(pooling, outputs):
    torch.manual_seed(0)
    net, reference = build(KNOWN.replace(pooling=pooling), 16, outputs), torch.randn(16, 16, 16)
    volumes = reference.repeat(2, 1, 1, 1)
    volumes[0, 8:, :8, :8] += 2
    volumes[1, :8, :8, 8:] += 2
    found = attention_maps(net, volumes, reference)
    assert found[0, 2:, :2, :2].sum() > 0.99
    assert found[1, :2, :2, 2:].sum() > 0.99


def test_cutmix_cuts_the_known_box():
    expected = torch.zeros(64, 64, dtype=torch.bool)
    expected[0:26, 24:56] = True
    box = cutmix_box(torch.tensor([0.75]), torch.tensor([[10, 40]]), 64)[0]
    assert torch.equal(box, expected)
    assert 1 - box.float().mean() == 0.796875


def test_the_loss_of_a_mixed_target_is_the_known_mixed_loss(tiny):
    task = Mri(Mri.Config(**tiny))
    target = 0.7 * torch.eye(2) + 0.3 * torch.eye(2).flip(0)
    loss = task.loss(torch.tensor([[2, 0], [0.5, 1.5]]), {"target": target})
    assert loss.item() == pytest.approx(0.670095, abs=1e-4)


def test_pairs_mix_at_the_stated_rates_and_their_targets_follow_their_voxels():
    values = torch.tensor([0.0, 1.0]).repeat(2000)
    volumes = values.view(-1, 1, 1, 1).expand(-1, 16, 16, 16)
    rng = samestep.Rng(torch.arange(4000))
    mixed, targets = mix(volumes, values[:, None], rng, Mixing(mixup=0.2, cutmix=0.5, alpha=4))
    first = mixed[::2].flatten(1)
    blended = ((first > 0) & (first < 1)).all(1)
    pasted = (first == 1).any(1) & (first == 0).any(1)
    assert blended.float().mean() == pytest.approx(0.2, abs=0.03)
    assert pasted.float().mean() == pytest.approx(0.5, abs=0.03)
    assert (first[~blended & ~pasted] == 0).all()
    assert torch.equal(mixed, mixed[..., :1].expand_as(mixed))
    torch.testing.assert_close(mixed[::2] + mixed[1::2], torch.ones(2000, 16, 16, 16))
    torch.testing.assert_close(targets[:, 0], mixed.mean((1, 2, 3)))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"grid_size": 40}, "grid_size=40 must be a multiple of model.block=16"),
        ({"model": {"heads": 7}}, "model.width=256 must be a multiple of model.heads=7"),
        ({"mixing": {"mixup": 0.9}}, "add up to at most 1"),
    ],
)
def test_settings_that_do_not_fit_together_are_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        Mri.Config(data=".", **settings)
