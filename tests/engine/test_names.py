"""An attribute named like a member of `Task` is used, or refused by name."""

import pytest
import torch
from helpers import assert_same_run
from tasks import Plain
from torch import nn
from torch.utils.data import default_collate

import samestep


def task_with(**attributes):
    class Task(Plain):
        def __init__(self, config):
            super().__init__(config)
            for name, value in attributes.items():
                setattr(self, name, value)

    return Task


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("augment", nn.Identity()),
        ("loss", nn.MSELoss()),
        ("score", nn.Linear(1, 1)),
        ("predict", nn.Parameter(torch.ones(1))),
        ("dataset", [1, 2]),
        ("sample_weights", torch.ones(64)),
        ("config", {"width": 3}),
        ("step", nn.Identity()),
        ("step", 0),
    ],
)
def test_a_clash_is_refused_by_name(name, value):
    with pytest.raises(samestep.InputError, match=rf"self\.{name}\b.*another name"):
        samestep.train(task_with(**{name: value}))


@pytest.mark.parametrize("name", ["step", "progress"])
def test_a_method_in_the_place_of_the_clock_is_refused(name):
    with pytest.raises(samestep.InputError, match=f"defines '{name}'"):
        samestep.train(type("Task", (Plain,), {name: lambda self: None}))


def test_a_function_in_the_place_of_a_method_is_called():
    def collate(samples):
        return default_collate(samples[:1] * len(samples))

    class Overriding(Plain):
        def collate(self, samples):
            return collate(samples)

    samestep.train(task_with(collate=collate), run="attribute")
    samestep.train(Overriding, run="method")
    assert_same_run("attribute", "method")


@pytest.mark.parametrize("value", [True, lambda image: 1 / 0], ids=["switch", "transform"])
def test_an_attribute_that_cannot_be_the_method_is_left_to_the_task(value):
    samestep.train(task_with(augment=value), run="attribute")
    samestep.train(Plain, run="plain")
    assert_same_run("attribute", "plain")
