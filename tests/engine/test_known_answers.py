"""Figures computed with the code of Barlow Twins and of SAM."""

import pytest
import torch
from helpers import records
from tasks import Plain
from torch import nn

import samestep
from samestep.optim.schedules import Schedule


class Bare(samestep.Task):
    class Config(samestep.Config):
        batch_size = 1
        schedule = {"name": "constant"}
        evaluate = {"best": "last"}

    def dataset(self, split):
        return [0.0] if split == "train" else None

    def forward(self, batch):
        return batch


def test_lars():
    class Constant(Bare):
        def __init__(self, config):
            super().__init__(config)
            self.weight = nn.Parameter(torch.tensor([[1.0, 2], [3, 4]]))
            self.bias = nn.Parameter(torch.tensor([1.0, -1]))

        def parameter_groups(self):
            return [
                {"params": [self.weight]},
                {"params": [self.bias], "lr_scale": 0.01, "name": "bias"},
            ]

        def loss(self, output, batch):
            return (
                self.weight * torch.tensor([[0.5, -0.5], [1, 0]])
            ).sum() + self.bias @ torch.tensor([0.5, 0.25])

    result = samestep.train(
        Constant, steps=2, optimizer={"name": "lars", "lr": 10, "weight_decay": 0.1}
    )
    assert result.task.weight.flatten().tolist() == pytest.approx(
        [0.937301, 2.031349, 2.864153, 3.958201], abs=1e-5
    )
    assert result.task.bias.tolist() == pytest.approx([0.855, -1.0725], abs=1e-5)
    assert records(result.run)[-1]["lr/bias"] == pytest.approx(0.1)


def test_sam_around_adam():
    class Bowl(Bare):
        def __init__(self, config):
            super().__init__(config)
            self.point = nn.Parameter(torch.tensor([[1.0, -2]]))

        def loss(self, output, batch):
            return 1.5 * self.point[0, 0] ** 2 + self.point[0, 1] ** 2

    optimizer = {"name": "adam", "lr": 0.5, "weight_decay": 0.125, "sam_rho": 0.05}
    point = samestep.train(Bowl, steps=3, optimizer=optimizer).task.point
    assert point[0].tolist() == pytest.approx([-0.337744, -0.535028], abs=1e-4)


def test_the_barlow_twins_schedule():
    config = samestep.Config(
        batch_size=1024,
        epochs=100,
        optimizer={"lr": 0.2, "reference_batch": 256},
        schedule={"warmup": "10ep", "floor": 0.001},
    )
    rates = [Schedule(config, 20)(done + 1) for done in (0, 100, 200, 1100, 1999)]
    assert rates == pytest.approx([0, 0.4, 0.8, 0.4004, 0.00080061], abs=1e-8)


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ({"name": "constant", "warmup": 2, "start": 0.5}, [0.5, 0.75, 1, 1]),
        ({"name": "linear"}, [1, 0.75, 0.5, 0.25]),
        ({"name": "cosine", "warmup": 1}, [0, 1, 0.75, 0.25]),
        ({"name": "step", "milestones": [1, "75%"]}, [1, 0.1, 0.1, 0.01]),
    ],
)
def test_each_schedule(schedule, expected):
    run = samestep.train(Plain, "optimizer.lr=1", steps=4, schedule=schedule).run
    assert [record["lr"] for record in records(run)] == pytest.approx(expected)


def test_lars_without_momentum_moves_a_matrix_by_its_trusted_share():
    class Linear(Bare):
        def __init__(self, config):
            super().__init__(config)
            self.weight = nn.Parameter(torch.tensor([[3.0, 4]]))

        def loss(self, output, batch):
            return 7 * self.weight[0, 0]

    settings = {"name": "lars", "lr": 1, "momentum": 0, "trust": 0.1}
    result = samestep.train(Linear, steps=1, optimizer=settings)
    assert result.task.weight.flatten().tolist() == pytest.approx([3 - 0.1 * 5, 4])


@pytest.mark.parametrize("name", ["sgd", "lars"])
@pytest.mark.parametrize("momentum", [0.9, 0])
def test_nesterov_momentum(name, momentum):
    """LARS leaves a vector to plain SGD."""

    class Bowl(Bare):
        def __init__(self, config):
            super().__init__(config)
            self.place = nn.Parameter(torch.tensor([1.0]))

        def loss(self, output, batch):
            return self.place.square().sum() / 2

    place, velocity = 1.0, 0.0
    for _ in range(3):
        velocity = momentum * velocity + place
        place -= 0.1 * (place + momentum * velocity)
    optimizer = {"name": name, "lr": 0.1, "momentum": momentum, "nesterov": True}
    assert samestep.train(Bowl, steps=3, optimizer=optimizer).task.place.item() == pytest.approx(
        place
    )
