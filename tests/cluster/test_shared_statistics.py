"""BatchNorm over several ranks, beside the search for a microbatch and the compiler."""

import json
from pathlib import Path

import pytest
import torch
from helpers import last_state

import samestep

TASKS = '''
import torch
from tasks import Normed, rank
from torch import nn


class Deep(Normed):
    def layers(self, width):
        blocks = [(nn.Linear(w, width), nn.BatchNorm1d(width), nn.ReLU()) for w in (6, 16, 16)]
        return nn.Sequential(*(layer for block in blocks for layer in block), nn.Linear(width, 5))


class Tight(Deep):
    """Has memory for 10 kept activations of 4 samples: enough for PyTorch's own BatchNorm."""

    def forward(self, batch):
        kept = []

        def keep(tensor):
            if tensor.shape == (len(batch["x"]), 16) and len(tensor) != 16:
                kept.append(len(tensor))
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            output = self.net(batch["x"])
        if sum(kept) > 10 * 4:
            raise torch.OutOfMemoryError("out of memory")
        return output


class Counted(Deep):
    """Notes each graph that Dynamo hands to the compiler."""

    def __init__(self, config):
        super().__init__(config)

        def backend(graph, inputs):
            with open(f"graphs-{rank()}", "a") as file:
                print(len(graph.graph.nodes), file=file)
            return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

        compile = torch.compile
        torch.compile = lambda f: compile(f, backend=backend) if f is self else f

    def forward(self, batch):
        return self.net(batch["x"])
'''


@pytest.fixture(autouse=True)
def task_file():
    Path("normed.py").write_text(TASKS)


@pytest.mark.slow
def test_the_microbatch_is_sized_with_the_memory_that_shared_statistics_take():
    run = samestep.train("normed.py:Tight", processes=2, steps=2).run
    assert json.loads((run / "run.json").read_text())["choices"]["microbatch"] == 2


@pytest.mark.slow
def test_shared_statistics_leave_a_compiled_network_in_one_piece():
    words = "processes=2", "steps=3", "optimizer.name=sgd"
    samestep.train("normed.py:Counted", *words, run="compiled", compile=True)
    assert len(Path("graphs-0").read_text().splitlines()) == 1
    samestep.train("normed.py:Deep", *words, run="eager")
    torch.testing.assert_close(last_state("compiled"), last_state("eager"))
