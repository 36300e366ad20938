import importlib
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_resumes_exactly, records
from oracle import batches, fresh
from torch import nn
from torch.utils.data import ChainDataset, DataLoader, TensorDataset, WeightedRandomSampler

import samestep

pytestmark = pytest.mark.slow
L = pytest.importorskip("lightning")


def signs(count):
    x = torch.randn(count, 6, generator=torch.Generator().manual_seed(count))
    return TensorDataset(x, (x.sum(1) > 0).long())


class Classifier(L.LightningModule):
    def __init__(self, root=Path("data/signs"), lr=0.03):
        super().__init__()
        self.save_hyperparameters()
        self.fixed = nn.BatchNorm1d(6).eval()
        self.net = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 2))

    def forward(self, x):
        return self.net(self.fixed(x))

    def training_step(self, batch, batch_idx):
        loss = F.cross_entropy(self(batch[0]), batch[1])
        self.log_dict({"twice": 2 * loss, "weight": 0.0})
        return loss

    def validation_step(self, batch):
        self.log("val_loss", F.cross_entropy(self(batch[0]), batch[1]), prog_bar=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), self.hparams.lr)

    def train_dataloader(self):
        return DataLoader(signs(40), 8, shuffle=True)

    def val_dataloader(self):
        return DataLoader(signs(21), 8)


@pytest.fixture
def adapted(example, monkeypatch):
    monkeypatch.syspath_prepend(example(""))

    def adapt(kind, ignored=()):
        base = importlib.import_module("lightning_adapter").LightningTask

        class Adapted(base):
            ignored_hooks = ignored

            class Config(base.Config):
                batch_size = 8
                steps = 12
                workers = 0

            def make_module(self):
                return kind()

        return Adapted

    return adapt


def test_it_reaches_the_weights_and_the_score_of_lightnings_trainer(adapted):
    task = fresh(adapted(Classifier))
    module = Classifier()
    module.load_state_dict(task.lightning.state_dict())
    quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
    trainer = L.Trainer(accelerator="cpu", max_epochs=1, **quiet)
    trainer.fit(module, DataLoader(list(batches(task)), None), module.val_dataloader())

    result = samestep.train(type(task), evaluate={"every": None})
    ours = result.task.lightning.state_dict()
    torch.testing.assert_close(ours, module.state_dict(), rtol=0, atol=0)
    assert result.metrics["loss"] == pytest.approx(trainer.callback_metrics["val_loss"].item())
    assert records(result.run)[-1]["twice"] == 2 * records(result.run)[-1]["loss"]

    trainer.save_checkpoint("last.ckpt")
    for source in ("last.ckpt", result.run):
        still = samestep.train(type(task), "optimizer.lr=0", seed=1, steps=1, init_from=source)
        assert torch.equal(still.task.lightning.net[0].weight, module.net[0].weight)


def test_it_resumes_exactly_and_passes_check(adapted):
    assert_resumes_exactly(adapted(Classifier))
    findings = samestep.check(adapted(Classifier))
    assert [finding for finding in findings if finding.level == "fault"] == []


def stepping(use):
    return {"training_step": lambda self, b, i: (use(self, i), self(b[0]).sum())[1]}


def optimizing(wrap):
    return {"configure_optimizers": lambda self: wrap(torch.optim.SGD(self.parameters()))}


def loading(make):
    return {"train_dataloader": lambda self: make(signs(40))}


StepLR = torch.optim.lr_scheduler.StepLR
REFUSED = {
    "on_train_epoch_end, setup": dict.fromkeys(["setup", "on_train_epoch_end"], lambda self: None),
    "automatic_optimization": {"automatic_optimization": False},
    "lr_scheduler": optimizing(lambda one: ([one], [StepLR(one, 1)])),
    "an lr_scheduler": optimizing(lambda one: {"optimizer": one, "lr_scheduler": StepLR(one, 1)}),
    "several optimisers": optimizing(lambda one: [one, one]),
    "trainer.current_epoch": stepping(lambda self, index: self.current_epoch),
    "trainer.logger": stepping(lambda self, index: self.logger),
    "batch_idx": stepping(lambda self, index: index == 0),
    "reduce_fx": stepping(lambda self, index: self.log("most", 1.0, reduce_fx="max")),
    "metric object": stepping(lambda self, index: self.log("accuracy", nn.Identity())),
    "without a loss": {"validation_step": lambda self, batch: None},
    "IterableDataset": loading(lambda data: DataLoader(ChainDataset([]), 8)),
    "WeightedRandomSampler": loading(
        lambda data: DataLoader(data, 8, sampler=WeightedRandomSampler([1] * 40, 40))
    ),
    "batch_sampler": loading(lambda data: DataLoader(data, batch_sampler=[[0, 1]])),
    "collate_fn": loading(lambda data: DataLoader(data, 8, collate_fn=list)),
    "batch_size=4": loading(lambda data: DataLoader(data, 4)),
    "a list as the val loader": {"val_dataloader": lambda self: [DataLoader(signs(9))]},
}


@pytest.mark.parametrize("name", REFUSED)
def test_anything_else_is_refused_by_name_before_step_1(adapted, name):
    with pytest.raises(samestep.InputError, match=f"does not support .*{name}"):
        samestep.train(adapted(type("Other", (Classifier,), REFUSED[name])), run="a")
    assert records("a") == []


def test_a_hook_that_is_named_as_ignored_is_let_through(adapted):
    tested = type("Tested", (Classifier,), {"test_step": Classifier.validation_step})
    assert samestep.train(adapted(tested, ignored=["test_step"])).status == "finished"
