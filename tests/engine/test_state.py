"""Whatever PyTorch keeps in a module trains as in a plain loop, resumes and loads."""

import pytest
import safetensors.torch
import torch
from helpers import last_state, records
from oracle import fresh, train_by_hand
from tasks import Busy, Embedded, Plain, Thawing
from torch import nn

import samestep

SGD = {"optimizer": {"name": "sgd", "lr": 0.1}, "schedule": {"name": "constant"}}


class Shifting(Plain):
    """Buffers that take each other's values, and one that begins as an integer."""

    def __init__(self, config):
        super().__init__(config)
        self.register_buffer("current", torch.zeros(()))
        self.register_buffer("previous", torch.zeros(()))
        self.register_buffer("mean", torch.tensor(0))

    def after_step(self, output):
        self.previous = self.current
        self.current = self.current + 1
        self.mean = 0.5 * self.mean + 0.4


class Growing(Plain):
    """Buffers that the first batch fills, that grow, and that are resized in place."""

    def __init__(self, config):
        super().__init__(config)
        self.register_buffer("first", None)
        self.register_buffer("history", torch.zeros(0))
        self.register_buffer("largest", torch.zeros(0))

    def forward(self, batch):
        if self.first is None:
            self.first = batch["x"].mean(0)
        if self.training:
            self.history = torch.cat([self.history, batch["x"][:1, 0]])
            self.largest.resize_(6).copy_(batch["x"].amax(0))
        return super().forward({"x": batch["x"] - self.first})


class Complex(Plain):
    def __init__(self, config):
        super().__init__(config)
        self.gain = nn.Parameter(torch.tensor(1 + 1j, dtype=torch.complex128))

    def forward(self, batch):
        return super().forward(batch) * self.gain.abs().float()


class Versioned(Plain):
    """Like torchvision's MNASNet, it cannot load weights without knowing their version."""

    _version = 2

    def _load_from_state_dict(self, state, prefix, metadata, *others):
        if metadata.get("version") != 2:
            raise ValueError("version should be set")
        super()._load_from_state_dict(state, prefix, metadata, *others)


class Clipped(Plain):
    def after_step(self, output):
        self.net[0].weight.data = self.net[0].weight.data.clamp(-0.2, 0.2)


class SelfInitialising(Plain):
    """Scales a layer by its first batch, behind a Python flag, as ActNorm does."""

    initialised = False

    def forward(self, batch):
        if self.training and not self.initialised:
            self.initialised = True
            with torch.no_grad():
                self.net[0].weight.div_(batch["x"].abs().amax())
        return super().forward(batch)


KINDS = [Shifting, Growing, Complex, Versioned, Clipped, SelfInitialising, Embedded, Thawing]


def by_hand(kind, **options):
    task = fresh(kind)
    if kind is Embedded:
        task.shift = samestep.train(kind, steps=1, run="first").task.shift
    train_by_hand(task, torch.optim.SGD(task.parameters(), 0.1, 0.9), **options)
    return task.state_dict()


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_it_trains_as_in_a_plain_loop_resumes_exactly_and_loads(toy, kind):
    expected, words = by_hand(kind), ["evaluate.best=last", "evaluate.every=5"]
    straight = samestep.train(kind, *words, run="straight", **SGD).task.state_dict()
    torch.testing.assert_close(straight, expected)
    for stop in (3, 7, 9, None):
        samestep.train(kind, *words, run="resumed", stop_after=stop, **SGD)
        toy(INIT=5)
    loaded = samestep.load("resumed", task=kind).state_dict()
    torch.testing.assert_close(loaded, straight, rtol=0, atol=0)
    again = samestep.train(kind, init_from="resumed", steps=1, optimizer={"lr": 0}).task
    assert torch.equal(again.net[2].weight, straight["net.2.weight"])


def test_a_skipped_step_takes_back_a_buffer_that_grew(toy):
    toy(NAN=[1, 4])
    assert len(samestep.train(Growing, "evaluate.best=last").task.history) == 10


@pytest.mark.parametrize("kind", [Thawing, Clipped])
def test_the_average_follows_weights_that_are_unfrozen_or_given_new_memory(kind):
    task = fresh(kind)
    average = [weight.detach().clone() for weight in task.parameters()]

    def update():
        for mean, weight in zip(average, task.parameters(), strict=True):
            mean.lerp_(weight.detach(), 0.5)

    train_by_hand(task, torch.optim.SGD(task.parameters(), 0.1, 0.9), after_update=update)
    result = samestep.train(kind, "optimizer.ema=0.5", "evaluate.best=last", **SGD)
    torch.testing.assert_close(list(result.task.parameters()), average)


def test_the_average_of_bfloat16_weights_moves_and_is_exported_in_their_type():
    class One(Plain):
        def layers(self, width):
            return nn.ParameterList([torch.ones(1, dtype=torch.bfloat16)])

        def forward(self, batch):
            return self.net[0].float()

        def loss(self, output, batch):
            return (output - 2).square().mean()

    # One step takes the weight to 2, where it stays.
    optimizer = {"name": "sgd", "momentum": 0, "lr": 0.5, "ema": 0.999}
    settings = {**SGD, "optimizer": optimizer, "steps": 100, "val_samples": 0}
    run = samestep.train(One, "evaluate.best=last", **settings).run
    weight = safetensors.torch.load_file(samestep.export(run, "a.safetensors"))["net.0"]
    assert weight.dtype == torch.bfloat16
    assert weight.item() == pytest.approx(2 - 0.999**100, abs=2**-7)


def test_an_average_that_would_mostly_be_the_initial_weights_is_warned_of(capsys):
    samestep.train(Plain, "optimizer.ema=0.9")
    assert "28% the initial weights after 12 steps" in capsys.readouterr().err
    samestep.train(Plain, "optimizer.ema=0.166667")
    assert "initial weights" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("prepare", "named"),
    [
        (lambda net: net[1].eval(), "net.1 was put in eval mode"),
        (lambda net: net.eval().requires_grad_(False), "net was put in eval mode"),
        (lambda net: net.eval(), None),  # As a pretrained model arrives.
    ],
)
def test_a_part_that_training_takes_out_of_eval_mode_is_named(capsys, prepare, named):
    class Task(Busy):
        def __init__(self, config):
            super().__init__(config)
            self.gain = nn.Parameter(torch.ones(()))
            prepare(self.net)

        def forward(self, batch):
            return super().forward(batch) * self.gain

    samestep.train(Task, steps=2)
    said = capsys.readouterr().err
    assert named in said if named else "eval mode" not in said


def test_weights_frozen_by_initialize_stay_frozen_at_a_resume():
    class Task(Plain):
        def initialize(self):
            self.net[0].requires_grad_(False)

    samestep.train(Task, run="a", stop_after=4)
    samestep.train(Task, run="a")
    assert torch.equal(last_state("a", "model")["net.0.weight"], fresh(Plain).net[0].weight)


def test_the_rehearsal_leaves_no_trace_in_python_attributes():
    class Task(Plain):
        def __init__(self, config):
            super().__init__(config)
            self.steps, self.total = [], torch.zeros(())
            self.generator = torch.Generator().manual_seed(1)

        def after_step(self, output):
            self.steps.append(int(self.step))
            self.total += torch.rand((), generator=self.generator)

    task, by_hand = samestep.train(Task).task, fresh(Task)
    train_by_hand(by_hand, torch.optim.SGD(by_hand.parameters()))
    assert task.steps == list(range(1, 13)) and task.total == by_hand.total


class LateLayer(Plain):
    def forward(self, batch):
        if not hasattr(self, "head"):
            self.head = nn.Linear(5, 5)
        return self.head(super().forward(batch))


class Unstorable(Plain):
    def get_extra_state(self):
        return {"seen": {1, 2}}

    def set_extra_state(self, state):
        pass


@pytest.mark.parametrize(
    ("kind", "message"),
    [(LateLayer, "A step adds head.bias"), (Unstorable, "_extra_state.seen' is a set")],
)
def test_state_that_no_checkpoint_could_hold_is_refused_before_the_first_step(kind, message):
    with pytest.raises(samestep.InputError, match=message):
        samestep.train(kind, run="a")
    assert records("a") == []


class Compiled(Plain):
    def layers(self, width):
        return torch.compile(super().layers(width), backend="eager")


@pytest.mark.slow
def test_weights_go_between_a_compiled_network_and_a_plain_one():
    trained = samestep.train(Compiled, run="a").task
    exported = safetensors.torch.load_file(samestep.export("a", "a.safetensors", module="net"))
    fresh(Plain).net.load_state_dict(exported)
    torch.save(trained.state_dict(), "a.pt")
    for kind, source in [(Compiled, "a.pt"), (Compiled, "a"), (Plain, "a")]:
        task = samestep.train(kind, init_from=source, steps=1, optimizer={"lr": 0}).task
        torch.testing.assert_close(list(task.parameters()), list(trained.parameters()))


def test_a_file_that_names_a_shared_weight_once_loads():
    class Tied(Plain):
        def layers(self, width):
            layers = nn.Sequential(nn.Linear(6, 5), nn.Linear(5, 5), nn.Linear(5, 5))
            layers[2].weight = layers[1].weight
            return layers

    source = fresh(Tied, seed=3)
    safetensors.torch.save_model(source, "a.safetensors")
    task = samestep.train(Tied, init_from="a.safetensors", steps=1, optimizer={"lr": 0}).task
    torch.testing.assert_close(task.state_dict(), source.state_dict())


def test_a_file_from_before_batchnorm_counted_its_batches_still_loads():
    state = {k: v for k, v in fresh(Busy).state_dict().items() if "num_batches" not in k}
    safetensors.torch.save_file(state, "a.safetensors")
    assert samestep.train(Busy, init_from="a.safetensors", steps=2).status == "finished"


def test_loading_a_run_leaves_the_callers_generators_alone():
    samestep.train(Plain, run="teacher", steps=1)

    class Student(Plain):
        def layers(self, width):
            samestep.load("teacher")
            return super().layers(width)

    assert torch.equal(fresh(Student, seed=2).net[0].weight, fresh(Plain, seed=2).net[0].weight)
