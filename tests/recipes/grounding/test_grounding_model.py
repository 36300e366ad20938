"""The networks and the loss, against the outputs of the original program."""

import numpy as np
import pytest
import torch
from torch import nn

from samestep.recipes.grounding import Grounding
from samestep.recipes.grounding.loss import grounding_loss, positives
from samestep.recipes.grounding.model import Grounder, SentenceEncoder, Transformer

ORIGINAL = Grounding.presets["original"]["keep_faults"]
SETTINGS = ["svsq", "sep", "temp", "spat"]
ANNOTATIONS = {0: ([0, 0, 100, 100], 0), 2: ([250, 100, 350, 200], 5)}


def configured(**settings):
    tiny = {
        "network": {"embedding": 4, "lstm": 4, "encoder": 4},
        "clip_shape": (10, 2, 4, 4),
        "vocabulary": list("abcd"),
    }
    return Grounding.Config(data="unused", **tiny | settings)


def example(config, clips=2):
    """Two clips of ten frames with two proposals. The first is the target."""
    clips = 1 if config.setting == "svsq" else clips
    axes = [torch.arange(float(length)) for length in (clips, 10, 2, 4)]
    v, f, j, k = torch.meshgrid(axes, indexing="ij")
    left, top = (200 * j + 10 * f)[..., 0], 100 * j[..., 0]
    boxes = torch.stack([left, top, left + 100, top + 100], -1)
    positive, annotated = np.zeros((5, 10, 2), bool), np.zeros((5, 10), bool)
    for slot, (box, frame) in ANNOTATIONS.items():
        positive[slot] = positives(
            boxes[0].numpy(), np.array([box]), np.array([frame]), config.keep_faults
        )
        annotated[slot, frame] = True
    sample = {
        "words": torch.tensor([1, 2, 3, 4] + [5] * 16),
        "spans": torch.tensor([[0, 1], [2, 2], [3, 3], [-1, -1], [-1, -1]]),
        "features": torch.sin(v + f + 2 * j + 3 * k),
        "scene": torch.cos(v + f + k)[:, :, 0],
        "boxes": boxes,
        "valid": torch.ones(clips, 10, 2, dtype=torch.bool),
        "real": torch.ones(clips, dtype=torch.bool),
        "target": torch.tensor(0),
        "same_verb": torch.arange(clips) == 0,
        "positive": torch.from_numpy(positive),
        "annotated": torch.from_numpy(annotated),
    }
    return {key: value[None] for key, value in sample.items()}


def loss_of_ones(config, batch):
    clips = batch["real"].shape[1]
    output = {"logits": torch.ones(1, 5, clips, 10, 2), "verb_logits": torch.ones(1, clips)}
    return grounding_loss(output, batch, config)


@pytest.mark.parametrize(
    ("model", "count"), [("imggrnd", 42_457_601), ("vidgrnd", 43_771_137), ("vognet", 46_724_517)]
)
def test_the_published_models_have_the_published_parameters(model, count):
    words = [str(i) for i in range(4904)]
    config = Grounding.Config(
        data="x", model=model, clip_shape=(10, 5, 2048, 3072), vocabulary=words
    )
    with torch.device("meta"):
        plain, with_verb = Grounder(config), Grounder(config.replace(setting="sep"))
    assert sum(p.numel() for p in plain.parameters()) == count
    assert sum(p.numel() for p in with_verb.parameters()) == count + 131_585


@pytest.mark.parametrize(
    ("model", "setting", "expected"),
    [
        ("imggrnd", "svsq", [[11.5817, 11.0585], [11.3559, 10.6854]]),
        ("vidgrnd", "svsq", [[8.5079, 10.8089], [8.0332, 10.4389]]),
        ("vognet", "svsq", [[-7.9723, -7.9208], [-7.9971, -7.9428]]),
        ("vognet", "spat", [[-7.5270, -7.5287], [-7.5422, -7.5354]]),
    ],
)
def test_the_logits_are_those_of_the_original(model, setting, expected):
    config = configured(model=model, setting=setting, keep_faults=ORIGINAL)
    net = Grounder(config).eval()
    for name, parameter in net.named_parameters():
        if "norm" not in name:
            i = torch.arange(1, parameter.numel() + 1, dtype=torch.float64)
            parameter.data.copy_(torch.sin(parameter.ndim * i**2).view_as(parameter))
    logits = net(example(config))["logits"][0, [0, 2], 0, 0]
    torch.testing.assert_close(logits, torch.tensor(expected), atol=1e-3, rtol=0)


def test_the_fixed_shape_lstm_equals_a_packed_one():
    torch.manual_seed(0)
    sizes = configured().network.replace(embedding=6, lstm=5)
    language = SentenceEncoder(9, sizes).eval()
    packed = nn.LSTM(6, 5, num_layers=2, bidirectional=True, batch_first=True)
    for depth, layer in enumerate(language.layers):
        for suffix, lstm in (("", layer.onward), ("_reverse", layer.reverse)):
            for name, parameter in lstm.named_parameters():
                getattr(packed, f"{name[:-1]}{depth}{suffix}").data.copy_(parameter)
    lengths = torch.tensor([20, 1, 7, 2])
    real = torch.arange(20) < lengths[:, None]
    words = torch.randint(0, 10, (4, 20)).where(real, 10)
    x = language.embedding(words).detach().requires_grad_()

    sequence = nn.utils.rnn.pack_padded_sequence(x, lengths, True, enforce_sorted=False)
    expected, (final, _) = packed(sequence)
    expected = nn.utils.rnn.pad_packed_sequence(expected, True)[0][real]
    ours = language.layers[1](language.layers[0](x, lengths), lengths)[real]
    torch.testing.assert_close(ours, expected)
    gradients = [torch.autograd.grad(y.square().sum(), x) for y in (ours, expected)]
    torch.testing.assert_close(*gradients)
    spans = torch.zeros(4, 1, 2, dtype=torch.int64)
    torch.testing.assert_close(language(words, spans)[1], torch.cat([final[2], final[3]], -1))


@pytest.mark.parametrize("corrected", [False, True])
def test_attention_equals_its_formula_with_uneven_heads(corrected):
    torch.manual_seed(0)
    layer = Transformer(20, 1, 3, 0.2, relative=True, masked=corrected).eval()
    x, positions = torch.randn(2, 6, 20), torch.randn(2, 6, 5)
    real = torch.arange(6) < torch.tensor([[6], [4]])
    biases = layer.position(positions[:, :, None] - positions[:, None]).relu().unbind(-1)
    heads = []
    parts = (linear(x).split([7, 7, 6], -1) for linear in (layer.query, layer.key, layer.value))
    for q, k, v, bias in zip(*parts, biases, strict=True):
        logits = (q @ k.mT + bias) / 20**0.5
        if corrected:
            logits = (q @ k.mT / 20**0.5 + bias).masked_fill(~real[:, None], -torch.inf)
        heads.append(logits.softmax(-1) @ v)
    middle = layer.attention_norm(x + layer.out(torch.cat(heads, -1)))
    expected = layer.feed_forward_norm(middle + layer.feed_forward(middle))
    torch.testing.assert_close(layer(x, positions, real), expected)


@pytest.mark.parametrize("setting", ["temp", "spat"])
@pytest.mark.parametrize("faults", [(), ("padding",)])
def test_a_padding_clip_changes_the_logits_only_with_the_padding_fault(setting, faults):
    torch.manual_seed(0)
    config = configured(setting=setting, keep_faults=faults)
    net, padded = Grounder(config).eval(), example(config)
    padded["valid"][:, 1] = False
    alone = net(example(config, clips=1))["logits"]
    assert torch.allclose(net(padded)["logits"][:, :, :1], alone, atol=1e-6) == (not faults)


def test_temp_is_one_long_clip_and_sep_is_separate_clips():
    torch.manual_seed(0)
    nets = {setting: Grounder(configured(setting=setting)).eval() for setting in SETTINGS}
    for net in nets.values():
        net.load_state_dict(nets["svsq"].state_dict(), strict=False)
    batch = example(configured(setting="temp"))
    video = ("features", "scene", "boxes", "valid")
    long = batch | {key: batch[key].flatten(1, 2)[:, None] for key in video}
    second = batch | {key: batch[key][:, 1:] for key in video}
    temp, sep = (nets[setting](batch)["logits"] for setting in ("temp", "sep"))
    torch.testing.assert_close(temp.flatten(2, 3), nets["svsq"](long)["logits"][:, :, 0])
    torch.testing.assert_close(sep[:, :, 1:], nets["svsq"](second)["logits"])


def test_the_original_labels_other_frames_and_the_correction_does_not():
    original = example(configured(keep_faults=ORIGINAL))["positive"][0].nonzero().tolist()
    assert original == [[0, f, 0] for f in range(4)] + [[2, f, 1] for f in range(2, 9)]
    assert example(configured())["positive"][0].nonzero().tolist() == [[0, 0, 0], [2, 5, 1]]


def test_the_original_reads_four_boxes_of_a_role_and_the_correction_all():
    boxes = np.array([[100.0 * i, 0, 100 * i + 50, 50] for i in range(6)])
    frames = np.zeros(6, int)
    assert positives(boxes[None], boxes, frames, ORIGINAL).sum() == 4
    assert positives(boxes[None], boxes, frames, ()).sum() == 6


@pytest.mark.parametrize(
    ("setting", "expected"),
    [("svsq", 24.0652), ("sep", 25.1652), ("temp", 47.0305), ("spat", 47.0305)],
)
def test_the_loss_is_that_of_the_original(setting, expected):
    config = configured(setting=setting, keep_faults=ORIGINAL)
    assert loss_of_ones(config, example(config))["loss"].item() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("setting", "counted", "shown"), [("svsq", 4, 20), ("sep", 42, 20), ("spat", 42, 40)]
)
def test_the_corrected_loss_counts_annotated_frames_and_valid_distractors(setting, counted, shown):
    config = configured(setting=setting)
    batch = example(config)
    batch["valid"][:, 1:, 0, 0] = False
    terms = loss_of_ones(config, batch)
    negative = np.log(1 + np.e)  # a positive costs one less
    verb = negative - 1 / 2 if setting == "sep" else 0
    assert terms["weight"] == counted
    assert terms["loss"].item() == pytest.approx((negative - 2 / counted) * shown + verb, rel=1e-6)


@pytest.mark.parametrize("setting", SETTINGS)
def test_weighted_parts_of_a_batch_add_up_to_its_loss(setting):
    torch.manual_seed(0)
    config = configured(setting=setting)
    net, parts = Grounder(config).eval(), [example(config) for _ in range(3)]
    parts[1]["annotated"][:, 2] = False
    parts[1]["real"][:, 1:] = parts[1]["valid"][:, 1:] = False
    parts[2]["annotated"][:] = False
    whole = {key: torch.cat([part[key] for part in parts]) for key in parts[0]}
    total, *terms = (grounding_loss(net(batch), batch, config) for batch in (whole, *parts))
    assert terms[2]["weight"] == 0 and terms[2]["loss"] == 0
    weighted = sum(term["loss"] * term["weight"] for term in terms)
    torch.testing.assert_close(weighted / sum(term["weight"] for term in terms), total["loss"])
