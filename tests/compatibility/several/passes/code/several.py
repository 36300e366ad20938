"""Was trained on two processes: sharded, or with passes that draw wherever they can."""

import torch
from torch import nn

import samestep


class Several(samestep.Task):
    class Config(samestep.Config):
        batch_size = 6
        steps = 8
        optimizer = {"lr": 0.05, "ema": 0.5}
        log = {"every": 1}
        evaluate = {"every": None}

    def __init__(self, config):
        super().__init__(config)
        self.noise = 0.3 if config.optimizer.passes else 0.0
        self.net = nn.Sequential(nn.Linear(2, 3), nn.Dropout(self.noise), nn.Linear(3, 1))
        self.scale = nn.Parameter(torch.tensor(1.5))

    def modules_to_shard(self):
        return [] if self.noise else [self.net[0]]

    def dataset(self, split):
        return torch.linspace(-1, 1, 48).view(24, 2) if split == "train" else None

    def augment(self, batch, rng):
        return batch + self.noise * torch.rand_like(batch)

    def forward(self, batch):
        return self.net(batch) * self.scale

    def loss(self, output, batch):
        return (output[:, 0] - batch.prod(1)).square().mean()

    def after_step(self, output):
        self.scale += 0.1 * self.noise * torch.rand(())
