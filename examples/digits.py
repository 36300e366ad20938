"""A whole task. Train it with: samestep train examples/digits.py:Digits"""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn

import samestep


class Digits(samestep.Task):
    class Config(samestep.Config):
        width: int = 128
        epochs = 20
        evaluate = {"best": "max:accuracy"}

    def __init__(self, config):
        super().__init__(config)
        self.net = nn.Sequential(
            nn.Linear(64, config.width), nn.ReLU(), nn.Linear(config.width, 10)
        )

    def dataset(self, split):
        pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
        rows = {"train": slice(0, 1500), "val": slice(1500, None)}.get(split)
        return rows and torch.utils.data.TensorDataset(pixels[rows].float() / 16, labels[rows])

    def forward(self, batch):
        return self.net(batch[0])

    def loss(self, logits, batch):
        accuracy = (logits.argmax(1) == batch[1]).float().mean()
        return {"loss": F.cross_entropy(logits, batch[1]), "accuracy": accuracy}
