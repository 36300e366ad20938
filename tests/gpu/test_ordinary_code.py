"""Batches and state of every kind give the same bits with a CUDA graph as without."""

import dataclasses

import pytest
import torch
from devices import EXACT
from helpers import assert_same_run, summary
from tasks import Masked, Plain
from torch import nn

import samestep

pytestmark = pytest.mark.gpu


@dataclasses.dataclass
class Batch:
    x: torch.Tensor
    label: torch.Tensor
    index: torch.Tensor

    def __getitem__(self, name):
        return getattr(self, name)


class Dataclass(Plain):
    def collate(self, samples):
        batch = super().collate(samples)
        return Batch(batch["x"], batch["label"], batch["index"])


class SelfInitialising(Plain):
    scale = None

    def forward(self, batch):
        if self.scale is None:
            self.scale = batch["x"].abs().amax()
            with torch.no_grad():
                self.net[0].weight.div_(self.scale)
        return super().forward(batch) / self.scale


class MaskedWithHead(Masked):
    def __init__(self, config):
        super().__init__(config)
        self.gain = nn.Parameter(torch.ones(()))

    def loss(self, output, batch):
        return super().loss(output * self.gain, batch)


class FilledBuffer(Plain):
    def __init__(self, config):
        super().__init__(config)
        self.register_buffer("first", None)

    def forward(self, batch):
        if self.first is None:
            self.first = batch["x"].mean(0)
        return super().forward({"x": batch["x"] - self.first})


class ThawingAtValidation(Plain):
    def train(self, mode=True):
        self.net[0].requires_grad_(bool(self.step >= 6))
        return super().train(mode)


class Momentum(Plain):
    def __init__(self, config):
        super().__init__(config)
        self.slow = nn.Parameter(torch.zeros(5), requires_grad=False)

    def after_step(self, output):
        self.slow.data = 0.9 * self.slow.data + 0.1 * self.net[2].bias.data


@pytest.mark.parametrize(
    ("kind", "words", "eager_because"),
    [
        (Dataclass, ["workers=1"], None),
        (SelfInitialising, [], None),
        (MaskedWithHead, ["microbatch=1"], None),
        (MaskedWithHead, ["microbatch=1", "precision=fp16"], None),
        (FilledBuffer, [], "From step 1 on"),
        (ThawingAtValidation, ["evaluate.every=6"], "From step 7 on"),
        (Momentum, [], "gives slow new memory"),
    ],
)
def test_the_graph_is_kept_or_given_up_and_changes_no_bit(capsys, kind, words, eager_because):
    samestep.train(kind, *EXACT, *words, run="eager", cuda_graph=False)
    samestep.train(kind, *EXACT, *words, run="auto")
    assert_same_run("eager", "auto")
    said = capsys.readouterr().err
    assert eager_because in said if eager_because else "without a CUDA graph" not in said
    assert summary("auto")["skipped_steps"] == 0
