"""Warmup-stable-decay, a task's own shape, plateaus, and the range test."""

import re
from functools import partial

import pytest
import torch
from helpers import last_state, losses, records, saved_steps
from tasks import Busy, Plain
from torch.optim import lr_scheduler

import samestep

PLATEAU = ["schedule.name=plateau", "schedule.every=2", "schedule.patience=1", "steps=24"]
SCRIPT = dict(zip(range(2, 25, 2), [5, 4, 4, 4.5, 3, 2.9999, 3, 3, 3, 1, 1, 1], strict=True))


def rates(run):
    return [record["lr"] for record in records(run)]


def rates_by(make, steps, measure=None):
    optimizer = torch.optim.SGD([torch.zeros(1)], 0.02)
    scheduler, found = make(optimizer), []
    for step in range(1, steps + 1):
        found.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        if measure is None:
            scheduler.step()
        elif step in measure:
            scheduler.step(measure[step])
    return pytest.approx(found, abs=1e-12)


@pytest.mark.parametrize("shape", ["linear", "cosine"])
def test_warmup_stable_decay_is_three_of_pytorchs_schedules_in_a_row(shape):
    def make(optimizer):
        fall = {
            "linear": lambda: lr_scheduler.LinearLR(optimizer, 1, 0, 5),
            "cosine": lambda: lr_scheduler.CosineAnnealingLR(optimizer, 5),
        }
        parts = lr_scheduler.LinearLR(optimizer, 0.1, 1, 3), lr_scheduler.ConstantLR(optimizer, 1)
        return lr_scheduler.SequentialLR(optimizer, [*parts, fall[shape]()], [3, 15])

    schedule = {"name": shape, "warmup": 3, "start": 0.1, "decay": "25%"}
    assert rates(samestep.train(Plain, steps=20, schedule=schedule).run) == rates_by(make, 20)


def test_the_checkpoint_where_the_decay_begins_stays_also_when_the_run_is_extended():
    words = "schedule.decay=4", "checkpoint.keep=1", "checkpoint.every=3", "evaluate.best=last"
    assert saved_steps(samestep.train(Plain, *words, run="a").run) == [8, 12]
    assert saved_steps(samestep.train("a", steps=20).run) == [8, 16, 20]


class Rooted(Plain):
    def learning_rate_factor(self, step, steps):
        return step**-0.5 * (step < steps)


def test_a_tasks_own_factor_takes_the_place_of_the_shape():
    samestep.train(Rooted, run="a", stop_after=5)
    expected = rates_by(
        lambda o: lr_scheduler.LambdaLR(o, lambda n: (n + 1) ** -0.5 * (n < 11)), 12
    )
    assert rates(samestep.train("a").run) == expected


def test_a_schedule_setting_that_the_own_factor_overrules_is_named(command):
    assert "learning_rate_factor" in command("train", f"{__file__}:Rooted", "schedule.warmup=3")[2]


@pytest.mark.parametrize(
    ("factor", "message"),
    [
        (lambda self, step, steps: -1, r"learning_rate_factor\(1, 12\) returned -1"),
        (lambda self, step, steps: None if step == 9 else 1, r"\(9, 12\) returned None"),
        (lambda self, step, steps: torch.rand(()), "two answers for one step"),
    ],
)
def test_a_wrong_factor_is_refused_before_step_1(factor, message):
    class Wrong(Plain):
        learning_rate_factor = factor

    with pytest.raises(samestep.InputError, match=message):
        samestep.train(Wrong)


def test_a_plateau_lowers_the_rate_as_pytorch_does(toy):
    toy(SCORES=SCRIPT)
    run = samestep.train(
        Plain, *PLATEAU, "schedule.metric=min:scripted", "schedule.floor=0.005"
    ).run
    make = partial(lr_scheduler.ReduceLROnPlateau, patience=1, min_lr=1e-4)
    assert rates(run) == rates_by(make, 24, SCRIPT)
    assert len(set(rates(run))) == 4


@pytest.mark.parametrize("stop", [7, 8, 13])
def test_a_plateau_resumes_exactly_whatever_becomes_of_the_evaluate_settings(toy, stop):
    words = *PLATEAU, "optimizer.lr=0.3", "schedule.factor=0.8", "schedule.patience=0"
    samestep.train(Busy, *words, run="straight")
    assert len(set(rates("straight"))) > 3
    samestep.train(Busy, *words, run="resumed", stop_after=stop, evaluate={"every": 1})
    toy(INIT=3)
    samestep.train("resumed", evaluate={"every": 3, "samples": 4, "batch_size": 5})
    torch.testing.assert_close(last_state("straight"), last_state("resumed"), rtol=0, atol=0)
    assert (rates("straight"), losses("straight")) == (rates("resumed"), losses("resumed"))


@pytest.mark.slow
def test_all_processes_find_the_same_plateaus(toy):
    toy(SCORES=SCRIPT)
    words = *PLATEAU, "schedule.metric=min:scripted"
    one, two = (samestep.train(Plain, *words, run=f"on{n}", processes=n).run for n in (1, 2))
    assert rates(one) == rates(two)
    torch.testing.assert_close(*(last_state(r, "model") for r in (one, two)), rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("kind", "words", "message"),
    [
        (Plain, ["schedule.decay=10", "schedule.warmup=3"], "more than the run's 12 steps"),
        (Plain, ["schedule.decay=20%", "schedule.name=step"], "needs schedule.name=cosine"),
        (Plain, [*PLATEAU, "val_samples=0"], "gives no data"),
        (Plain, [*PLATEAU, "schedule.metric=max:acuracy"], "the scores are loss, size, accuracy"),
        (Plain, [*PLATEAU, "schedule.metric=loss"], "write max:SCORE or min:SCORE"),
        (Rooted, PLATEAU, "takes the place of schedule.name=plateau"),
    ],
)
def test_a_schedule_that_cannot_work_is_refused_before_step_1(kind, words, message):
    with pytest.raises(samestep.InputError, match=message):
        samestep.train(kind, *words, run="a")
    assert records("a") == []


class Bowl(samestep.Task):
    """Gradient descent on it converges fastest at 1 / curvature, and diverges at twice that."""

    class Config(samestep.Config):
        curvature: float = 10.0
        batch_size = 4
        optimizer = {"name": "sgd", "momentum": 0.0, "weight_decay": 0.0}

    def __init__(self, config):
        super().__init__(config)
        self.point = torch.nn.Parameter(torch.ones(3))

    def dataset(self, split):
        return torch.zeros(8) if split == "train" else None

    def forward(self, batch):
        return self.point.square().sum() * self.config.curvature / 2

    def loss(self, output, batch):
        return output


@pytest.mark.parametrize("curvature", [10, 1000])
def test_the_range_test_suggests_a_rate_below_that_which_diverges(command, tmp_path, curvature):
    status, shown, _ = command("check", f"{__file__}:Bowl", "--find-lr", f"curvature={curvature}")
    suggested = float(re.search(r"optimizer.lr=([\d.e-]+\d)", shown)[1])
    assert status == 0
    assert 0.05 < suggested * curvature < 0.5
    assert shown.count("*") > 20
    assert list(tmp_path.iterdir()) == []


def test_the_range_test_suggests_nothing_where_the_loss_does_not_fall():
    (finding,) = samestep.check(Bowl, find_lr=True, curvature=0)
    assert (finding.level, "did not clearly fall" in finding.message) == ("warning", True)


def test_the_range_test_survives_a_loss_that_is_never_finite(toy):
    toy(NAN=list(range(200)))
    (finding,) = samestep.check(Plain, find_lr=True)
    assert (finding.level, "diverged after 0 steps" in finding.message) == ("fault", True)


def test_a_setting_called_find_lr_stays_a_setting():
    class Own(Plain):
        class Config(Plain.Config):
            find_lr: bool

    assert "resume" in {finding.name for finding in samestep.check(Own, find_lr=True)}
