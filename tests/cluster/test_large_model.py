"""A transformer of 100 million parameters, sharded. It needs about 8 GB of memory and of disk."""

import gc
import os
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same_run, losses, records, summary
from torch import nn

import samestep

WORDS, WIDTH = 20_000, 768


def bytes_in_tensors():
    """Of all that this process holds, whoever holds them."""
    gc.collect()
    tensors = [x for x in gc.get_objects() if issubclass(type(x), torch.Tensor)]
    tensors += [x.grad for x in tensors if x.is_leaf and x.grad is not None]
    storages = (getattr(x, "_local_tensor", x).untyped_storage() for x in tensors)
    return sum({each.data_ptr(): each.nbytes() for each in storages if each.nbytes()}.values())


class Large(samestep.Task):
    class Config(samestep.Config):
        batch_size = 6
        steps = 6
        optimizer = {"lr": 1e-4, "clip_norm": 1.0}
        log = {"every": 1}
        evaluate = {"every": None}
        checkpoint = {"keep": 1}

    def __init__(self, config):
        super().__init__(config)
        self.words = nn.Embedding(WORDS, WIDTH)
        nn.init.normal_(self.words.weight, std=0.02)
        self.blocks = nn.Sequential(
            *(
                nn.TransformerEncoderLayer(WIDTH, 12, 4 * WIDTH, 0.0, "gelu", batch_first=True)
                for _ in range(12)
            )
        )

    def modules_to_shard(self):
        return self.blocks

    def dataset(self, split):
        rows = torch.randint(WORDS, (69, 16))
        return rows[:60] if split == "train" else rows[60:]

    def forward(self, batch):
        return self.blocks(self.words(batch)) @ self.words.weight.T

    def loss(self, output, batch):
        return F.cross_entropy(output.flatten(0, 1), batch.flip(1).flatten())

    def after_step(self, output):
        if self.step == 2:
            rank = os.environ.get("RANK", 0)
            (self.config.run / f"held-{rank}").write_text(str(bytes_in_tensors()))


def weights(run):
    return nn.utils.parameters_to_vector(samestep.load(run, "last").parameters()).detach()


@pytest.mark.full
def test_two_processes_each_hold_half_and_the_run_continues_on_any_number():
    samestep.train(Large, run="one", processes=1)
    samestep.train(Large, run="two", processes=2)
    whole = int(Path("one/held-0").read_text())
    shares = [int(Path(f"two/held-{rank}").read_text()) / whole for rank in (0, 1)]
    resident = [records(run)[1]["memory_mb"] for run in ("one", "two")]
    print(f"\n{whole / 1e6:.0f} MB of tensors; each of two holds {shares}. Resident: {resident}")
    assert whole > 16 * 100e6 and max(shares) <= 0.6

    samestep.train(Large, run="stopped", processes=2, stop_after=3)
    torch.manual_seed(0)
    wanted = weights("one")
    moved = (wanted - nn.utils.parameters_to_vector(Large(Large.Config()).parameters())).norm()
    for count in (2, 1, 3):
        run = shutil.copytree("stopped", f"on-{count}")
        samestep.train(run, processes=count, stop_after=None)
        assert [start["processes"] for start in summary(run)["starts"]] == [2, count]
        if count == 2:
            assert_same_run("two", run)
        off = float((weights(run) - wanted).norm() / moved.detach())
        errors = [abs(a / b - 1) for (_, a), (_, b) in zip(losses(run), losses("one"), strict=True)]
        print(f"2 → {count}: weights off by {off:.1e} of their move, losses by {max(errors):.1e}")
        assert off < 1e-3 and max(errors) < 1e-5
        shutil.rmtree(run)
