"""Running out of the device's memory, through PyTorch's real allocator."""

import gc
import json
from pathlib import Path

import pytest
import torch
from devices import EXACT
from helpers import assert_same_run, records
from tasks import Plain

import samestep

pytestmark = pytest.mark.gpu

PER_SAMPLE = 32 << 20


class Hungry(Plain):
    """A forward pass takes 32 MB for each sample."""

    def forward(self, batch):
        torch.empty(len(batch["x"]), PER_SAMPLE // 4, device=batch["x"].device)
        return self.net(batch["x"])


@pytest.fixture
def room_for():
    """`room_for(n)` leaves memory for a forward pass of n samples."""

    def limit(samples):
        gc.collect()
        torch.cuda.empty_cache()
        size = torch.cuda.memory_reserved() + samples * PER_SAMPLE
        torch.cuda.set_per_process_memory_fraction(size / torch.cuda.mem_get_info()[1])

    yield limit
    torch.cuda.set_per_process_memory_fraction(1.0)


def microbatch_of(run):
    return json.loads(Path(run, "run.json").read_text())["choices"]["microbatch"]


@pytest.fixture(autouse=True)
def workspaces():
    """A real GPU's libraries keep some memory from their first use on."""
    samestep.train(Plain, *EXACT, run="first", steps=1)


def test_the_microbatch_is_halved_until_it_fits_and_the_step_is_still_a_graph(room_for):
    samestep.train(Hungry, *EXACT, run="given", microbatch=4, cuda_graph=False)
    room_for(7.5)
    samestep.train(Hungry, *EXACT, run="found", cuda_graph=True)
    assert microbatch_of("found") == 4
    assert_same_run("given", "found")


def test_a_batch_of_another_shape_costs_the_graph_and_not_the_microbatch(room_for, capsys):
    class Task(Hungry):
        odd = None

        def collate(self, samples):
            width = 2 if samples[0]["index"] == self.odd else 1
            return super().collate(samples) | {"more": torch.zeros(len(samples), width)}

    samestep.train(Task, *EXACT, run="eager", val_samples=0, cuda_graph=False)
    Task.odd = samestep.replay("eager", 5).indices[0]
    room_for(14)
    samestep.train(Task, *EXACT, run="graph", val_samples=0, cuda_graph=True)
    assert "now runs without it" in capsys.readouterr().err
    assert microbatch_of("graph") is None
    assert_same_run("eager", "graph")


def test_an_evaluation_costs_the_graph_before_its_own_batch_size(room_for, capsys):
    samestep.train(Hungry, *EXACT, "evaluate.every=4", run="eager", cuda_graph=False)
    room_for(14)
    samestep.train(Hungry, *EXACT, "evaluate.every=4", run="graph", cuda_graph=True)
    said = capsys.readouterr().err
    assert "samples at a time" not in said
    assert "now runs without it" in said
    assert records("graph", "val") == records("eager", "val")
