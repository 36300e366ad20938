"""The task of the stored run. Its frozen weight is small, but was stored as a large one is."""

import random

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import samestep


class Waves:
    fingerprint = "waves"

    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        noise = torch.tensor([random.random(), np.random.rand(), torch.rand(()).item()])
        return torch.sin(index * torch.arange(1.0, 4.0)) + 0.3 * noise, index % 2


class Lasting(samestep.Task):
    class Config(samestep.Config):
        samples: int = 5000
        width: int | None = None

    @classmethod
    def resolve(cls, config, source):
        return config.replace(width=4)

    def __init__(self, config):
        super().__init__(config)
        width = config.width
        self.mix = nn.Linear(3, 3, bias=False).requires_grad_(False)
        self.again = nn.Linear(3, 3, bias=False)
        self.again.weight = self.mix.weight
        self.net = nn.Sequential(
            nn.Linear(3, width, bias=False), nn.BatchNorm1d(width), nn.Tanh(), nn.Linear(width, 2)
        )

    def dataset(self, split):
        return Waves(self.config.samples if split == "train" else 11)

    def augment(self, batch, rng):
        return batch[0] * rng.uniform(0.5, 1.5, 1) + rng.normal(0, 0.1, 3), batch[1]

    def forward(self, batch):
        kept = torch.rand(batch[0].shape) > 0.2 if self.training else 1
        return self.net(self.again(self.mix(batch[0] * kept)) + batch[0])

    def loss(self, output, batch):
        return F.cross_entropy(output, batch[1])
