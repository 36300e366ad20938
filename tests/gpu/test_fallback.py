"""A step that cannot be a graph runs eagerly, says why, and computes what it should."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from devices import EXACT
from helpers import assert_same_run
from tasks import Convolutional, Gated, Plain
from torch import nn

import samestep

pytestmark = pytest.mark.gpu


def reason_for_running_eagerly(kind, capsys):
    samestep.train(kind, *EXACT, run="eager", cuda_graph=False)
    samestep.train(kind, *EXACT, run="auto")
    assert_same_run("eager", "auto")
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    return re.search("without a CUDA graph, because (.*)", capsys.readouterr().err)[1]


def doing(extra):
    class Task(Convolutional):
        def forward(self, batch):
            output = super().forward(batch)
            extra(self, output)
            return output

    return Task


def test_a_step_that_reads_from_the_device(capsys):
    assert reason_for_running_eagerly(Gated, capsys).startswith("tasks.py")


def test_a_step_that_picks_weights_by_the_batchs_text(capsys):
    class Task(Plain):
        def __init__(self, config):
            super().__init__(config)
            self.bias = nn.ParameterDict({name: torch.zeros(5) for name in ("usual", "rare")})

        def collate(self, samples):
            names = ["rare" if sample["index"] == 5 else "usual" for sample in samples]
            return super().collate(samples) | {"source": names}

        def forward(self, batch):
            return self.net(batch["x"]) + torch.stack([self.bias[n] for n in batch["source"]])

    assert "reads text of the batch" in reason_for_running_eagerly(Task, capsys)
    assert samestep.load("auto", "last").bias["rare"].any()


@pytest.mark.parametrize(
    ("extra", "cause"),
    [
        (lambda task, x: setattr(task, "last", x), "keeps a tensor with its autograd history"),
        (lambda task, x: torch.arange(5).to(x.device), "{} copies from the host"),
        (lambda task, x: x.clone().__setitem__((0, 0), torch.ones(())), "{} copies from the host"),
        (lambda task, x: torch.cuda.current_stream().synchronize(), "{}: called a synchronizing"),
    ],
    ids=["kept", "upload", "assignment", "wait"],
)
def test_what_would_spoil_a_capture_is_named_before_it(extra, cause, capsys):
    line = f"test_fallback.py:{extra.__code__.co_firstlineno}"
    assert cause.format(line) in reason_for_running_eagerly(doing(extra), capsys)


SPOILER = """
import torch
from tasks import Convolutional

class Spoiler(Convolutional):
    def forward(self, batch):
        if torch.cuda.is_current_stream_capturing():
            torch.cuda.synchronize()
        assert self.training or torch.cuda.current_stream() == torch.cuda.default_stream()
        return super().forward(batch)
"""


def test_a_spoilt_capture_names_its_first_error_and_goes_on_or_names_the_way_out():
    Path("spoiler.py").write_text(SPOILER)
    # In a process of its own, since an older PyTorch does not recover.
    program = "simulated_gpu" if "simulated_gpu" in sys.modules else "samestep"
    command = [sys.executable, "-m", program, "train", "spoiler.py:Spoiler", *EXACT, "steps=2"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert re.search("capturing failed at spoiler.py:8: .*stream is capturing", done.stderr)
    if torch.__version__ >= "2.14" or done.returncode == 0:
        assert done.returncode == 0, done.stderr
    else:
        assert "cuda_graph=false" in done.stderr
        assert "Traceback" not in done.stderr


def test_a_batch_with_other_keys_or_a_none_is_not_replayed():
    class Task(Plain):
        def collate(self, samples):
            first = samples[0]["index"]
            late = first in self.late
            return (
                super().collate(samples)
                | {"flip" if late and first % 2 else "keep": None}
                | {"note": None if late and not first % 2 else "text"}
            )

        def forward(self, batch):
            sign = -1 if "flip" in batch or batch["note"] is None else 1
            return self.net(batch["x"]) * sign

    Task.late = ()
    run = samestep.train(Task, *EXACT, run="order", cuda_graph=False).run
    Task.late = {samestep.replay(run, step).indices[0] for step in range(3, 9)}
    assert {index % 2 for index in Task.late} == {0, 1}
    samestep.train(Task, *EXACT, run="eager", cuda_graph=False)
    samestep.train(Task, *EXACT, run="graph", cuda_graph=True)
    assert_same_run("eager", "graph")
