"""A diffusion model that draws the 8x8 digit it is asked for, with an average of its weights.

samestep train examples/diffusion.py:Diffusion run=runs/diffusion
samestep report runs/diffusion

It predicts the velocity (Salimans and Ho, arXiv:2202.00512). Validation, the samples, `load` and
`export` use the average; `export --raw` gives the weights behind it.
"""

import math
from itertools import pairwise

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torchvision.utils import save_image

import samestep

PIXELS, WAVES = 64, 16


class Diffusion(samestep.Task):
    class Config(samestep.Config):
        width: int = 256
        depth: int = 3
        sampling_steps: int = 25
        batch_size = 128
        steps = 5000
        optimizer = {"lr": 1e-3, "ema": 0.995}
        schedule = {"name": "constant", "warmup": "2%"}
        evaluate = {"best": "last", "at_start": True}

    def __init__(self, config):
        super().__init__(config)
        width = config.width
        self.pixels, self.time = nn.Linear(PIXELS, width), nn.Linear(WAVES, width)
        self.label, self.head = nn.Embedding(10, width), nn.Linear(width, PIXELS)
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.LayerNorm(width), nn.Linear(width, width), nn.SiLU(), nn.Linear(width, width)
            )
            for _ in range(config.depth)
        )

    def dataset(self, split):
        pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
        rows = {"train": slice(0, 1500), "val": slice(1500, None)}.get(split)
        return rows and torch.utils.data.TensorDataset(pixels[rows].float() / 8 - 1, labels[rows])

    def velocity(self, noisy, angle, labels):
        """angle: (batch, 1), from 0 for a clean picture to π/2 for pure noise."""
        waves = (angle * torch.arange(1, WAVES + 1, device=angle.device)).cos()
        x, condition = self.pixels(noisy), self.time(waves) + self.label(labels)
        for block in self.blocks:
            x = x + block(x + condition)
        return self.head(x).float()

    def forward(self, batch):
        clean, labels = batch
        noise, angle = torch.randn_like(clean), torch.rand_like(clean[:, :1]) * math.pi / 2
        noisy = angle.cos() * clean + angle.sin() * noise
        return self.velocity(noisy, angle, labels), angle.cos() * noise - angle.sin() * clean

    def loss(self, output, batch):
        return F.mse_loss(*output)

    def generate(self, labels):
        x = torch.randn(len(labels), PIXELS, device=labels.device)
        angles = torch.linspace(math.pi / 2, 0, self.config.sampling_steps + 1, device=x.device)
        for now, then in pairwise(angles):
            velocity = self.velocity(x, now.expand(len(x), 1), labels)
            x = (now - then).cos() * x - (now - then).sin() * velocity
        return x

    def predict(self, batch):
        return {"real": batch[0], "label": batch[1], "drawn": self.generate(batch[1])}

    def score(self, rows):
        """How often the real digit nearest to a drawn one is of the kind that was asked for."""
        nearest = torch.cdist(rows["drawn"], rows["real"]).argmin(1)
        return {"recognised": (rows["label"][nearest] == rows["label"]).float().mean()}

    def write_samples(self, folder):
        labels = torch.arange(100, device=self.step.device) % 10
        pictures = (self.generate(labels).view(-1, 1, 8, 8) + 1) / 2
        save_image(F.interpolate(pictures, 32), folder / "digits.png", nrow=10)
