"""The optimiser of `make_optimizer` holds the peak rates, and the schedule multiplies them."""

import pytest
import torch
from helpers import assert_same_run, last_state
from oracle import fresh, train_by_hand
from tasks import Plain, Thawing
from torch.optim import SGD, AdamW, Optimizer

import samestep


def task_with(make, base=Plain):
    return type("Own", (base,), {"make_optimizer": make, "__qualname__": "test.<locals>.Own"})


class Both(Optimizer):
    """Shares the groups of the optimisers that it wraps, and forgets to save their state."""

    def __init__(self, *inner):
        self.inner = inner
        super().__init__([group for each in inner for group in each.param_groups], {})

    def step(self, closure=None):
        for each in self.inner:
            each.step()


class SavingBoth(Both):
    def state_dict(self):
        return {"inner": [each.state_dict() for each in self.inner]}

    def load_state_dict(self, saved):
        for each, state in zip(self.inner, saved["inner"], strict=True):
            each.load_state_dict(state)


class Frugal(Optimizer):
    """Keeps its momentum in another type than the weights, and has a function as an option."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.02, "dtype": torch.bfloat16, "squash": torch.tanh})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for p in group["params"]:
                zero = torch.zeros_like(p, dtype=group["dtype"])
                mean = self.state[p].setdefault("mean", zero).mul_(0.9).add_(p.grad)
                p.sub_(group["squash"](mean), alpha=group["lr"])


class Layered(Optimizer):
    """Keeps its state in a list and a dict, in other types than the weights."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.02})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for p in group["params"]:
                state = self.state[p]
                state.setdefault("means", [torch.zeros_like(p, dtype=torch.bfloat16)])
                state.setdefault("sums", {"squares": torch.ones_like(p, dtype=torch.float64)})
                mean = state["means"][0].mul_(0.9).add_(p.grad)
                p.sub_(mean / state["sums"]["squares"].add_(p.grad**2).sqrt(), alpha=group["lr"])


def halves(task):
    return [{"params": task.net[0].parameters()}, {"params": task.net[2].parameters()}]


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        lambda task: Both(SGD(halves(task)[:1], 0.05, 0.9), AdamW(halves(task)[1:], 0.02)),
        lambda task: SavingBoth(SGD(halves(task)[:1], 0.05, 0.9), AdamW(halves(task)[1:], 0.02)),
        lambda task: Frugal(task.parameters()),
        lambda task: Layered(task.parameters()),
    ],
    ids=["forgetful wrapper", "wrapper", "odd state", "nested state"],
)
def test_it_follows_the_schedule_as_under_lambdalr_also_after_a_resume(toy, make):
    task = fresh(Plain)
    optimizer = make(task)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda done: 1 - done / 12)
    train_by_hand(task, optimizer, after_update=schedule.step)
    kind = task_with(lambda self, groups: make(self))
    samestep.train(kind, "schedule.name=linear", run="straight")
    torch.testing.assert_close(last_state("straight", "model"), task.state_dict())
    samestep.train(kind, "schedule.name=linear", run="resumed", stop_after=5)
    toy(INIT=3)
    samestep.train(kind, "schedule.name=linear", run="resumed")
    assert_same_run("straight", "resumed")


@pytest.mark.parametrize("applied", [{}, {"lr": 0.002}], ids=["as timm", "already applied"])
def test_a_groups_lr_scale_counts_once(applied):
    def make(task, first):
        return SGD([halves(task)[0] | first, halves(task)[1]], 0.02)

    task = fresh(Plain)
    train_by_hand(task, make(task, {"lr": 0.002}))
    kind = task_with(lambda self, groups: make(self, {"lr_scale": 0.1, **applied}))
    run = samestep.train(kind, "schedule.name=constant").run
    torch.testing.assert_close(last_state(run, "model"), task.state_dict())


@pytest.mark.parametrize(
    ("make", "words", "warning"),
    [
        (lambda s, g: AdamW(s.parameters(), 0.01), [], "optimizer.lr gives 0.02, but"),
        (lambda s, g: AdamW(g, 0.03), [], "AdamW lr=0.03, but its groups have lr=0.02"),
        (lambda s, g: AdamW(g, weight_decay=0.1), [], "Set optimizer.weight_decay=0.1"),
        (
            lambda s, g: SGD(s.parameters(), 0.02),
            ["optimizer.weight_decay=0.1"],
            "optimizer.weight_decay gives 0.1, but",
        ),
        (lambda s, g: AdamW(g), [], None),
        (lambda s, g: AdamW(s.parameters(), s.config.optimizer.lr, weight_decay=0.1), [], None),
    ],
)
def test_a_rate_or_decay_that_is_not_used_is_named(capsys, make, words, warning):
    samestep.train(task_with(make), *words, steps=1)
    said = capsys.readouterr().err
    assert warning in said if warning else "make_optimizer" not in said


@pytest.mark.parametrize(
    "make", [lambda s, g: AdamW(g), lambda s, g: AdamW(s.parameters(), 0.02, weight_decay=0)]
)
def test_it_trains_weights_that_are_unfrozen_later(toy, make):
    task = fresh(Thawing)
    train_by_hand(task, AdamW(task.parameters(), 0.02, weight_decay=0))
    for stop in (8, None):
        samestep.train(task_with(make, Thawing), "schedule.name=constant", run="a", stop_after=stop)
        toy(INIT=3)
    torch.testing.assert_close(last_state("a", "model"), task.state_dict(), rtol=0, atol=0)


def test_an_unfrozen_weight_that_no_group_lists_is_named(capsys):
    class Task(Thawing):
        def parameter_groups(self):
            return halves(self)[1:]

    samestep.train(Task, steps=5)
    assert "such as net.0.weight, will not be updated" in capsys.readouterr().err


def test_an_option_that_the_built_in_optimiser_lacks_is_refused():
    class Task(Plain):
        def parameter_groups(self):
            return [{"params": self.parameters(), "amsgrad": True}]

    with pytest.raises(samestep.InputError, match=r"'amsgrad'.*make_optimizer"):
        samestep.train(Task)
