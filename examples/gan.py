"""A Wasserstein GAN with a gradient penalty (Gulrajani et al., arXiv:1704.00028), on 8x8 digits.

samestep train examples/gan.py:Gan run=runs/gan
samestep report runs/gan
"""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torchvision.utils import save_image

import samestep

NOISE, PIXELS = 32, 64


def layers(inputs, width, outputs):
    return nn.Sequential(
        *(nn.Linear(inputs, width), nn.LeakyReLU(0.2)),
        *(nn.Linear(width, width), nn.LeakyReLU(0.2)),
        nn.Linear(width, outputs, bias=False),  # It would cancel out of the critic's loss.
    )


class Gan(samestep.Task):
    class Config(samestep.Config):
        width: int = 256
        penalty: float = 10.0
        critic_steps: int = 5
        """For each step of the generator."""
        batch_size = 64
        steps = 15_000
        optimizer = {"name": "adam", "lr": 1e-3, "betas": (0.5, 0.9), "weight_decay": 0.0}
        schedule = {"name": "linear"}
        evaluate = {"best": "min:distance", "at_start": True}

    validation_loss = False  # Each player's loss depends on how good the other is.

    def __init__(self, config):
        super().__init__(config)
        self.generator = nn.Sequential(layers(NOISE, config.width, PIXELS), nn.Tanh())
        self.critic = layers(PIXELS, config.width, 1)

    def parameter_groups(self):
        every = self.config.critic_steps
        return [
            {"params": self.critic.parameters(), "phase": "critic"},
            {"params": self.generator.parameters(), "phase": "generator", "every": every},
        ]

    def dataset(self, split):
        pixels = torch.tensor(load_digits().data).float() / 8 - 1
        return {"train": pixels[:1500], "val": pixels[1500:]}.get(split)

    def augment(self, real, rng):
        """Drawn here, a sample's noise is the same on any number of processes and microbatches."""
        return {"real": real, "noise": rng.normal(0, 1, NOISE), "share": rng.uniform(0, 1, 1)}

    def forward(self, batch, phase):
        fake = self.generator(batch["noise"])
        if phase == "generator":
            return {"fake": self.critic(fake)}
        real, fake = batch["real"], fake.detach().float()
        between = torch.lerp(fake, real, batch["share"]).requires_grad_()
        (slope,) = torch.autograd.grad(self.critic(between).sum(), between, create_graph=True)
        return {"real": self.critic(real), "fake": self.critic(fake), "slope": slope.norm(dim=1)}

    def loss(self, output, batch, phase):
        if phase == "generator":
            return -output["fake"].mean()
        gap = output["real"].mean() - output["fake"].mean()
        penalty = (output["slope"] - 1).square().mean()
        return {"loss": self.config.penalty * penalty - gap, "gap": gap}

    def generate(self, count):
        return self.generator(torch.randn(count, NOISE, device=self.step.device)).float()

    def predict(self, real):
        return {"real": real, "fake": self.generate(len(real))}

    def score(self, rows):
        """The energy distance, which is near 0 for two samples of one distribution."""
        real, fake = rows["real"], rows["fake"]
        within = torch.pdist(real).mean() + torch.pdist(fake).mean()
        return {"distance": 2 * torch.cdist(real, fake).mean() - within}

    def write_samples(self, folder):
        pictures = (self.generate(100).view(-1, 1, 8, 8) + 1) / 2
        save_image(nn.functional.interpolate(pictures, 32), folder / "digits.png", nrow=10)
