"""One task with a setting for each feature of the engine, so that any of them can be combined."""

import os
import signal
from typing import Literal

import torch
import torch.nn.functional as F
from tasks import Points, rank, switch
from torch import nn

import samestep
from samestep.data import by_length, mix


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, points):
        self.points, self.place = points, 0

    def __iter__(self):
        while self.place < len(self.points):
            self.place += 1
            sample = self.points[self.place - 1]
            yield sample | {"x": sample["x"] + 0.1 * torch.rand(6)}

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


class Combined(samestep.Task):
    """TOY_END=[signal, step, in training] interrupts it. TOY_INIT gives other first weights."""

    class Config(samestep.Config):
        phases: int = 0
        """If set, a second phase runs in every so many steps."""
        order: Literal["shuffle", "mixture", "lengths", "weights", "stream"] = "shuffle"
        mean: Literal["samples", "weight", "batch"] = "samples"
        frozen: Literal["none", "always", "thawed"] = "none"
        first_optimizer: Literal["same", "muon", "own"] = "same"
        sharded: bool = False
        shared_statistics: bool = False
        bad_step: int = 0
        batch_size = 12
        steps = 12
        device = "cpu"
        optimizer = {"lr": 0.02, "weight_decay": 0.01}
        log = {"every": 1}

    def __init__(self, config):
        super().__init__(config)
        if other_seed := switch("INIT"):
            torch.manual_seed(other_seed)
        self.whole_batch_loss = config.mean == "batch"
        self.sync_batch_norm = config.shared_statistics
        # Once frozen, it is large enough to be stored beside the checkpoints.
        self.table = nn.Embedding(64 if config.frozen == "none" else 2**18, 6)
        self.table.requires_grad_(config.frozen == "none")
        self.body = nn.Sequential(nn.Linear(6, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.2))
        self.body[0].requires_grad_(config.frozen == "none")
        self.middle, self.head = nn.Linear(16, 16), nn.Linear(16, 5)
        self.register_buffer("centre", torch.zeros(5))

    def modules_to_shard(self):
        return [self.body, self.middle] if self.config.sharded else []

    def parameter_groups(self):
        optimizer = {"same": None, "muon": "muon", "own": torch.optim.NAdam}
        rest = [self.middle.bias, *self.table.parameters(), *self.body.parameters()]
        groups = [
            {"params": self.middle.weight, "optimizer": optimizer[self.config.first_optimizer]},
            {"params": rest},
            {"params": self.head.parameters(), "lr_scale": 0.5},
        ]
        if not (every := self.config.phases):
            return groups
        phases = [{"phase": "body"}, {"phase": "body"}, {"phase": "head", "every": every}]
        return [group | phase for group, phase in zip(groups, phases, strict=True)]

    def dataset(self, split):
        if split != "train":
            return {"near": Points(17, 1), "far": Points(9, 2)} if split == "val" else None
        order, points = self.config.order, Points(50, 0, noise=0.1)
        if order == "stream":
            return Stream(Points(50, rank()))
        if order == "lengths":
            return by_length(points, points.mask.sum(1), self.config.batch_size)
        return mix([points, Points(7, 3, noise=0.1)], [2, 1]) if order == "mixture" else points

    def sample_weights(self):
        return torch.arange(50) if self.config.order == "weights" else None

    def augment(self, batch, rng):
        return batch | {"x": batch["x"] + rng.normal(0, 0.1, 6)}

    def forward(self, batch, phase=None):
        if (end := switch("END")) and end[1:] == [int(self.step), self.training] and rank() == 0:
            os.kill(os.getpid(), signal.Signals[end[0]])
        hidden = self.body(batch["x"] + 0.1 * self.table(batch["index"]))
        return self.head(self.middle(hidden).tanh()) - self.centre

    def loss(self, output, batch, phase=None):
        is_bad = (self.step == self.config.bad_step) & self.training
        spoilt = torch.where(is_bad, torch.nan, 1.0)
        if self.config.mean == "weight":
            weight = batch["mask"].sum()
            loss = ((output - 1).square() * batch["mask"]).sum() / weight
            return {"loss": loss * spoilt, "weight": weight}
        logits = output - output.mean(0) if self.whole_batch_loss else output
        return F.cross_entropy(logits, batch["label"]) * spoilt

    def after_step(self, output):
        self.centre.lerp_(output.float().mean(0), 0.1)
        if self.config.frozen == "thawed" and self.step >= 5:
            self.body.requires_grad_(True)

    def predict(self, batch):
        return {"logits": self(batch)}

    def score(self, rows):
        """It follows the weights' last digits, so it soon fails to improve."""
        return {"wobble": rows["logits"].double().sum().mul(1000).frac()}
