"""A batch or an output may be any holder of tensors."""

import dataclasses
from collections import OrderedDict, UserDict, namedtuple
from types import SimpleNamespace

import pytest
import torch
from helpers import last_state
from oracle import fresh, train_by_hand
from tasks import Contrastive, Plain
from torch.nn.utils.rnn import pack_sequence

import samestep
from samestep.engine.batches import to_device

SGD = {"optimizer": {"name": "sgd", "lr": 0.1}, "schedule": {"name": "constant"}}


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    x: torch.Tensor
    label: torch.Tensor

    @property
    def same(self):
        return self.label[:, None] == self.label


class Linked:
    def __init__(self, x, label):
        self.x, self.label, self.parts = x, label, [self]


class Wrapped(UserDict):
    def __getattr__(self, name):
        return self.data[name] if name in ("x", "label") else object.__getattribute__(self, name)


Pair = namedtuple("Pair", "x label")
HOLDERS = [Frozen, Linked, Wrapped, Pair, SimpleNamespace]


@pytest.mark.parametrize("holder", HOLDERS)
def test_a_holder_reaches_the_device_as_its_own_type_and_the_original_stays(holder):
    original = holder(x=torch.ones(2), label=torch.ones(2))
    moved = to_device(OrderedDict(inner=[original]), torch.device("meta"))["inner"][0]
    assert type(moved) is holder and moved.x.is_meta and moved.label.is_meta
    assert original.x.is_cpu


def test_an_object_that_moves_itself_decides_what_stays_on_the_host():
    moved = to_device({"text": pack_sequence([torch.ones(2)])}, torch.device("meta"))["text"]
    assert moved.data.is_meta and moved.batch_sizes.is_cpu


def assert_trains_as_by_hand(kind, rho=0.0, **settings):
    task = fresh(kind)
    train_by_hand(task, torch.optim.SGD(task.parameters(), 0.1, 0.9), rho)
    result = samestep.train(kind, f"optimizer.sam_rho={rho}", val_samples=0, **SGD, **settings)
    torch.testing.assert_close(last_state(result.run, "model"), task.state_dict())


@pytest.mark.parametrize("holder", HOLDERS)
def test_a_whole_batch_loss_gets_every_row_of_a_holder(holder):
    class Task(Contrastive):
        def collate(self, samples):
            batch = super().collate(samples)
            return holder(x=batch["x"], label=batch["label"])

        def forward(self, batch):
            return Frozen(*super().forward({"x": batch.x}).values())

        def loss(self, output, batch):
            assert holder is not Frozen or batch.same.shape == (8, 8)
            return super().loss({"a": output.x, "b": output.label}, {"label": batch.label})

        def after_step(self, output):
            self.seen.copy_(output.x)

    assert_trains_as_by_hand(Task, microbatch=3)


def with_entry(make, read):
    class Task(Contrastive):
        def collate(self, samples):
            batch = super().collate(samples)
            return batch | {"extra": make(batch)}

        def loss(self, output, batch):
            return super().loss(output, batch) * read(batch["extra"])

    return Task


@pytest.mark.parametrize(
    ("make", "read"),
    [
        (lambda b: [torch.ones(5 + int(i)) for i in b["label"]], lambda e: sum(map(len, e)) / 50),
        (lambda b: b["label"].tolist(), lambda extra: sum(extra) / 8),
        (lambda b: [b["x"], b["label"]], lambda extra: extra[1].float().mean()),
        (lambda b: torch.tensor(0.5), lambda extra: extra),
    ],
    ids=["boxes", "numbers", "pair", "constant"],
)
@pytest.mark.parametrize("microbatch", [2, 4])
def test_a_list_is_joined_by_sample_or_by_field_as_it_was_made(make, read, microbatch):
    assert_trains_as_by_hand(with_entry(make, read), microbatch=microbatch)


def test_an_entry_that_cannot_be_joined_is_refused_by_name():
    task = with_entry(lambda batch: batch["x"].sum(), lambda extra: extra)
    with pytest.raises(samestep.InputError, match=r"batch\['extra'\], which has no row"):
        samestep.train(task, microbatch=4)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [(Plain, ["optimizer.sam_rho=0.1"]), (Contrastive, ["microbatch=4"])],
    ids=["sam", "whole-batch"],
)
def test_a_pass_that_is_repeated_gets_the_batch_as_it_was(kind, settings):
    class InPlace(kind):
        def forward(self, batch):
            batch["x"] *= 2
            return super().forward(batch)

    class Copying(kind):
        def forward(self, batch):
            return super().forward(batch | {"x": batch["x"] * 2})

    first, second = (samestep.train(k, *settings, run=k.__name__).run for k in (InPlace, Copying))
    torch.testing.assert_close(last_state(first), last_state(second), rtol=0, atol=0)
