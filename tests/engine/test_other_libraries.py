"""Other people's code, stopped and resumed, ends with the bits of a plain loop."""

import pytest
import torch
import zoo
from helpers import losses
from oracle import batches, fresh

import samestep
from samestep.engine.step.seeds import Seeds

QUICK = {"spectral norm", "pruned", "quantisation aware", "lstm", "scripted", "NAdam", "Muon"}
SLOW = {"shufflenet", "timm vit", "gpt2 recomputed", "lora", "timm lookahead_adam", "timm lamb"}


def tiers(names):
    def marks(name):
        return [] if name in QUICK else [pytest.mark.slow if name in SLOW else pytest.mark.full]

    return [pytest.param(name, marks=marks(name)) for name in names]


def task_for(model, make=None):
    class Borrowed(samestep.Task):
        channels_last = False
        other_seed = None

        class Config(samestep.Config):
            batch_size = 4
            steps = 8 if make else 4  # Lookahead first acts in step 6.
            optimizer = {"lr": 0.01, "weight_decay": 0.0}
            schedule = {"name": "constant", "warmup": 0}
            log = {"every": 1}
            workers = 0

        def __init__(self, config):
            super().__init__(config)
            if self.other_seed:
                torch.manual_seed(self.other_seed)
            self.net, self.objective = model()

        def dataset(self, split):
            return zoo.Samples() if split == "train" else None

        def forward(self, batch):
            return self.objective(self.net, batch)

        def loss(self, output, batch):
            return output

        def make_optimizer(self, groups):
            return make and make(self.net)

    return Borrowed


def plain_loop(task):
    """Only the samples and the seeds of dropout are the engine's."""
    trained = [p for p in task.train().parameters() if p.requires_grad]
    adam = torch.optim.AdamW(trained, 0.01, weight_decay=0, fused=True)
    optimizer = task.make_optimizer([]) or adam
    seeds, seen = Seeds(task.config.seed, 0, torch.device("cpu")), []
    for step, batch in enumerate(batches(task), 1):
        seeds.begin(step)
        optimizer.zero_grad()
        loss = task(batch)
        loss.backward()
        optimizer.step()
        seen.append((step, loss.item()))
    return seen


def assert_as_in_a_plain_loop(kind):
    task = fresh(kind)
    expected = plain_loop(task)
    samestep.train(kind, run="a", stop_after=2)
    kind.other_seed = 1
    samestep.train(kind, run="a")
    assert losses("a") == [(step, pytest.approx(loss, rel=1e-6)) for step, loss in expected]
    loaded = samestep.load("a", task=kind)
    torch.testing.assert_close(loaded.state_dict(), task.state_dict(), rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("name", tiers(zoo.MODELS))
def test_a_model(name):
    if name in ("scripted", "traced") and not hasattr(torch.jit, "script"):
        pytest.skip("this PyTorch has no TorchScript")
    assert_as_in_a_plain_loop(task_for(zoo.MODELS[name]))


@pytest.mark.parametrize("name", tiers(zoo.OPTIMIZERS))
def test_an_optimiser(name):
    assert_as_in_a_plain_loop(task_for(zoo.mlp(), zoo.OPTIMIZERS[name]))
