"""What keeps a step from being one CUDA graph, found on the CPU."""

import random
import re
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from tasks import Busy, Contrastive, Convolutional, Masked, Mixing, Plain
from torch import nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

import samestep
from samestep.checks.sandbox import StepSandbox
from samestep.engine.runtime import single_process_runtime
from samestep.engine.step.obstacles import find_obstacle
from samestep.engine.weights import build
from samestep.loading.splits import dataset_of


def obstacle_of(kind, **settings):
    task = build(kind, samestep.config(kind, device="cpu", **settings))
    dataset = dataset_of(task, "train")
    sandbox = StepSandbox(task, dataset, single_process_runtime(task, {}), True)
    sandbox.take(1)
    return find_obstacle(sandbox.step, sandbox.feed, 2)


def doing(extra):
    """A task whose forward pass also calls `extra(x)`."""

    class Task(Plain):
        def forward(self, batch):
            extra(batch["x"])
            return self.net(batch["x"])

    return Task


LENGTHS = torch.full((8,), 3)
OBSTACLES = {
    "reads a tensor on the host": {
        "item": lambda x: x.sum().item(),
        "float": lambda x: float(x.sum()),
        "if": lambda x: 1 if x.sum() > 0 else 0,
        "equal": lambda x: torch.equal(x, x),
        "a tensor as a bound": lambda x: x[: x.argmax()],
        "one_hot": lambda x: F.one_hot(x.argmax(1)),
        "packing": lambda x: nn.utils.rnn.pack_padded_sequence(x, LENGTHS, batch_first=True),
    },
    "copies a tensor to the host": {
        "tolist": lambda x: x.tolist(),
        "numpy": lambda x: x.numpy(),
        "asarray": lambda x: np.asarray(x),
        "cpu": lambda x: x.cpu(),
        "to": lambda x: x.to("cpu"),
        "print": lambda x: print(x),
    },
    "makes a tensor whose shape depends on the data": {
        "mask": lambda x: x[x > 0],
        "masked assignment": lambda x: x.clone().__setitem__(x > -99, x.flatten()),
        "where": lambda x: torch.where(x > 0),
        "unique": lambda x: x.unique(),
        "repeat_interleave": lambda x: x.repeat_interleave(LENGTHS, 0),
    },
    "makes a tensor from host values": {
        "tensor": lambda x: x * torch.tensor([1.0] * 6),
        "scalar": lambda x: x * torch.tensor(2.0, device=x.device),
        "new_tensor": lambda x: x.new_tensor(2.0),
        "from_numpy": lambda x: torch.from_numpy(np.ones(6)),
        "a list as an index": lambda x: x[:, [2, 0]],
    },
    "copies from the host to the device": {
        "to a device": lambda x: torch.arange(5).to(x.device),
        "to after arithmetic": lambda x: (torch.ones(6) / 2).sqrt().to(device=x.device),
        "to a tensor": lambda x: torch.eye(6).to(x),
        "type_as": lambda x: torch.eye(6).type_as(x),
        "as_tensor": lambda x: torch.as_tensor(torch.eye(6), device=x.device),
        "copy_": lambda x: x.clone().copy_(torch.ones(8, 6)),
        "a host index": lambda x: x[torch.arange(8), x.argmax(1)],
        "a host tensor in one place": lambda x: x.clone().__setitem__((0, 0), torch.zeros(())),
        "a scalar at an index": lambda x: x.clone().__setitem__(x.argmax(0), torch.tensor(0.0)),
    },
    "draws random numbers on the host": {"randperm": lambda x: torch.randperm(8).to(x.device)},
    "checks a factorisation on the host": {"inv": lambda x: torch.linalg.inv(x[:6])},
}


@pytest.mark.parametrize(
    ("cause", "extra"),
    [pytest.param(c, f, id=name) for c, cases in OBSTACLES.items() for name, f in cases.items()],
)
def test_an_obstacle_is_named_with_its_line(cause, extra):
    line = extra.__code__.co_firstlineno
    assert str(obstacle_of(doing(extra))).startswith(f"test_capture_obstacles.py:{line} {cause}")


@pytest.mark.parametrize(
    "place",
    [lambda rows: rows, lambda rows: (rows, rows), lambda rows: (0, 0)],
    ids=["an index", "two indices", "one place"],
)
def test_an_assigned_number_is_an_obstacle_where_pytorch_would_upload_it(place):
    def assign(x):
        x.clone()[place(x.argmax(1))] = 0.0

    devices = set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            devices.update(x.fake_device.type for x in args if isinstance(x, FakeTensor))
            return func(*args, **(kwargs or {}))

    with FakeTensorMode(), Watch():
        assign(torch.ones(8, 6, device="cuda"))
    obstacle = obstacle_of(doing(assign))
    assert "copies from the host" in obstacle if "cpu" in devices else obstacle is None


def test_the_ways_around_those_obstacles_are_none():
    def extra(x):
        torch.where(x > 0, x, 0.0).masked_fill(x > 1, 1)
        F.one_hot(x.argmax(1), 6)
        x.repeat_interleave(2, 0).repeat_interleave(2, 1)
        x.repeat_interleave(LENGTHS, 0, output_size=24)
        x[torch.randperm(len(x), device=x.device)].to(x.device, torch.float64)
        torch.full((), 2.0, device=x.device)
        torch.linalg.inv_ex(x[:6])
        x[torch.arange(8, device=x.device), x.argmax(1)].to(x) * torch.ones(()).to(x.dtype)
        x.clone().scatter_(1, x.argmax(1, keepdim=True), 0.0)[:, 0] = 1.0

    assert obstacle_of(doing(extra)) is None


@pytest.mark.parametrize("sam_rho", [0, 0.05])
@pytest.mark.parametrize("draw", [random.random, np.random.rand])
def test_a_draw_from_a_host_generator_is_an_obstacle(draw, sam_rho):
    reason = obstacle_of(doing(lambda x: draw()), optimizer={"sam_rho": sam_rho})
    assert "Python's or NumPy's generator" in reason


def test_shapes_that_change_are_an_obstacle():
    class Task(Plain):
        def collate(self, samples):
            return super().collate(samples) | {"text": torch.ones(8, samples[0]["index"] + 1)}

        def forward(self, batch):
            return self.net(batch["x"]) * batch["text"].mean(1, keepdim=True)

    assert re.match(r"two steps differ at test_capture_obstacles.py:\d+.*mean", obstacle_of(Task))


def test_a_host_value_that_changes_is_an_obstacle():
    factors = iter(range(2, 9))
    assert "two steps differ" in obstacle_of(doing(lambda x: x * next(factors)))


def test_a_branch_that_changes_is_an_obstacle():
    turns = iter([torch.sin, torch.sin, torch.cos])
    assert re.search("runs sin.*next cos", obstacle_of(doing(lambda x: next(turns)(x))))


@pytest.mark.parametrize(
    ("first", "change"),
    [
        (lambda: 0, lambda task: setattr(task, "kept", task.kept + 1)),
        (list, lambda task: task.kept.append(1)),
        (lambda: {"calls": 0}, lambda task: task.kept.update(calls=task.kept["calls"] + 1)),
        (lambda: torch.zeros(()), lambda task: setattr(task, "kept", task.kept + 1)),
        (np.random.default_rng, lambda task: task.kept.random()),
    ],
    ids=["counter", "list", "dict", "tensor", "generator"],
)
def test_python_state_that_changes_is_an_obstacle(first, change):
    class Task(Plain):
        def __init__(self, config):
            super().__init__(config)
            self.kept = first()

        def after_step(self, output):
            change(self)

    assert "changes the Python attribute kept" in obstacle_of(Task)


@pytest.mark.parametrize("holder", [lambda x: x, lambda x: {"features": [x]}])
def test_a_tensor_that_each_step_makes_anew_is_no_obstacle_once_detached(holder):
    def keeping(convert):
        class Task(Plain):
            def forward(self, batch):
                output = self.net(batch["x"])
                self.latest = holder(convert(output))
                return output

        return Task

    assert obstacle_of(keeping(torch.Tensor.detach)) is None
    assert "with its autograd history in latest" in obstacle_of(keeping(lambda x: x))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("use", "cause"),
    [
        (lambda kept, x: kept.to(x.device), "copies from the host to the device"),
        (lambda kept, x: x * kept.add_(1), "changes a tensor that stays on the host"),
    ],
)
def test_check_knows_that_a_plain_tensor_stays_on_the_host_and_a_buffer_does_not(use, cause):
    def capture(keep):
        class Task(Plain):
            def __init__(self, config):
                super().__init__(config)
                keep(self, "kept", torch.ones(()))

            def forward(self, batch):
                use(self.kept, batch["x"])
                return self.net(batch["x"])

        return next(finding for finding in samestep.check(Task) if finding.name == "capture")

    assert cause in capture(setattr).message
    assert capture(nn.Module.register_buffer).level == "ok"


def swallowing(text):
    try:
        return {"web": 1}[text]
    except Exception:
        return 0


@pytest.mark.parametrize(
    ("text", "use"),
    [
        ("web", lambda text: {"web": 1}[text]),
        ("web", lambda text: text == "books"),
        ("web", lambda text: text.startswith("w")),
        ("web", lambda text: text in "cobweb"),
        ("web", lambda text: "/".join([text])),
        ("web", lambda text: re.match("w", text)),
        ("web", lambda text: isinstance(text, str) and len(text)),
        ("web", lambda text: f"{text}"),
        ("web", swallowing),
        ("7", lambda text: int(text)),
        (Path("a.wav"), lambda path: path.suffix),
    ],
)
def test_any_use_of_the_batchs_text_is_an_obstacle_even_if_it_never_varies(text, use):
    class Task(Plain):
        def collate(self, samples):
            return super().collate(samples) | {"source": [text] * len(samples)}

        def forward(self, batch):
            use(batch["source"][0])
            return self.net(batch["x"])

    assert re.match(r"test_capture_obstacles.py:\d+ reads text of the batch", obstacle_of(Task))


def test_text_may_be_counted_and_passed_along():
    class Task(Contrastive):
        def collate(self, samples):
            return super().collate(samples) | {"source": ["web"] * len(samples)}

        def loss(self, output, batch):
            return super().loss(output, batch) / len(batch["source"])

    assert obstacle_of(Task, microbatch=4) is None


@pytest.mark.parametrize(("entry", "fine"), [(3, False), (np.ones(8), False), (["a.wav"], True)])
def test_a_batch_may_hold_only_tensors_and_text(entry, fine):
    class Task(Plain):
        def collate(self, samples):
            return super().collate(samples) | {"more": entry}

    reason = obstacle_of(Task)
    assert reason is None if fine else f"holds a Python {type(entry).__name__}" in reason


def test_the_tasks_own_optimiser_is_an_obstacle():
    class Task(Plain):
        def make_optimizer(self, groups):
            return torch.optim.RMSprop(groups)

    assert "own optimiser" in obstacle_of(Task)


@pytest.mark.parametrize(
    "settings",
    [
        *(
            {"optimizer": {"name": n, "weight_decay": 0.1}}
            for n in ("adamw", "adam", "sgd", "lars")
        ),
        {"optimizer": {"name": "sgd", "momentum": 0}},
        {"optimizer": {"sam_rho": 0.05}},
        {"optimizer": {"clip_norm": 0.1}},
        {"optimizer": {"ema": 0.9}},
        {"precision": "bf16"},
        {"precision": "fp16"},
        {"microbatch": 3},
    ],
    ids=str,
)
def test_no_setting_of_the_engine_is_an_obstacle(settings):
    assert obstacle_of(Busy, **settings) is None


@pytest.mark.parametrize("microbatch", ["auto", 4])
@pytest.mark.parametrize("task", [Masked, Contrastive, Mixing, Convolutional])
def test_no_kind_of_loss_is_an_obstacle_with_everything_on(task, microbatch):
    optimizer = {"name": "lars", "sam_rho": 0.05, "clip_norm": 1.0, "ema": 0.9}
    assert obstacle_of(task, microbatch=microbatch, optimizer=optimizer, precision="fp16") is None
