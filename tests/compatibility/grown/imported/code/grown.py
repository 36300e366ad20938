"""Tasks whose runs hold what samestep 0.1 did not store."""

import torch
from torch import nn

import samestep

POINTS = torch.linspace(-1, 1, 48).view(24, 2)


class Product(samestep.Task):
    """Its original program calls the layer "fc", and saves a tensor that is not used."""

    class Config(samestep.Config):
        width: int = 3
        batch_size = 6
        steps = 8
        optimizer = {"lr": 0.05}
        log = {"every": 1}
        evaluate = {"every": None}

    def __init__(self, config):
        super().__init__(config)
        self.net = nn.Sequential(nn.Linear(2, config.width), nn.Tanh(), nn.Linear(config.width, 1))

    def dataset(self, split):
        return POINTS if split == "train" else POINTS[::3].flip(1) * 0.9

    def forward(self, batch):
        return self.net(batch)

    def loss(self, output, batch):
        return (output[:, 0] - batch.prod(1)).square().mean()

    def load_original(self, checkpoint):
        self.net.load_state_dict(checkpoint["fc"])
        return {"spare": checkpoint["spare"]}

    def original_checkpoint(self, unused):
        return {"fc": self.net.state_dict(), **unused}


class Stream(torch.utils.data.IterableDataset):
    place = 0

    def __iter__(self):
        while self.place < 20:
            self.place += 1
            yield POINTS[self.place] + 0.1 * torch.rand(2)

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


class Streamed(Product):
    def dataset(self, split):
        return Stream() if split == "train" else None


class Phased(Product):
    """Two phases with two kinds of optimiser, on a mixture, whose rate falls on plateaus."""

    class Config(Product.Config):
        schedule = {"name": "plateau", "metric": "max:last/loss", "every": 1, "patience": 1}

    def dataset(self, split):
        mixture = samestep.data.mix([POINTS, POINTS[:5] / 2], [2, 1])
        return mixture if split == "train" else super().dataset(split)

    def parameter_groups(self):
        first, last = self.net[0].parameters(), self.net[2].parameters()
        return [
            {"params": first, "phase": "first", "optimizer": torch.optim.NAdam, "every": 2},
            {"params": last, "phase": "last"},
        ]

    def forward(self, batch, phase):
        return super().forward(batch + 0.1 * torch.rand_like(batch))

    def loss(self, output, batch, phase):
        return super().loss(output, batch)


class Ordered(Product):
    """A fold of packs, in batches by length."""

    def dataset(self, split):
        packs = samestep.data.pack(POINTS, [1 + i % 3 for i in range(24)], tokens=3)
        train, val = samestep.data.fold(packs, 1, 4)
        ordered = samestep.data.by_length(train, train.indices % 5, self.config.batch_size)
        return ordered if split == "train" else val

    def collate(self, samples):
        return torch.stack([sum(pack) for pack in samples])
