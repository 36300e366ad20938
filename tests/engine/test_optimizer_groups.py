"""Each group of `parameter_groups` may name its own optimiser."""

from functools import partial

import pytest
import torch
from helpers import assert_same_run, assert_trains_on_two_processes, last_state, records
from oracle import fresh, train_by_hand
from tasks import Orthogonal, Plain, Thawing

import samestep

CONSTANT = {"schedule": {"name": "constant"}}


class Together:
    def __init__(self, *optimizers):
        self.optimizers = optimizers

    def __getattr__(self, name):
        return lambda: [getattr(optimizer, name)() for optimizer in self.optimizers]


def with_groups(groups, base=Plain):
    return type("Own", (base,), {"parameter_groups": groups, "__qualname__": "test.<locals>.Own"})


def by_layer(first, second=None):
    return lambda task: [
        {"params": task.net[0].parameters(), "optimizer": first},
        {"params": task.net[2].parameters(), "optimizer": second},
    ]


@pytest.mark.parametrize("clip", [None, 0.1])
def test_muon_beside_adamw_is_pytorchs_pair_under_one_clip(clip):
    task = fresh(Orthogonal)
    first, *rest = task.parameters()
    muon = torch.optim.Muon([first], 0.02, weight_decay=0.1, adjust_lr_fn="match_rms_adamw")
    adamw = torch.optim.AdamW(rest, 0.02, weight_decay=0.1, fused=True)
    train_by_hand(task, Together(muon, adamw), clip=clip)
    settings = {"optimizer": {"weight_decay": 0.1, "clip_norm": clip}, **CONSTANT}
    weights = last_state(samestep.train(Orthogonal, **settings).run, "model")
    # Muon rounds to bfloat16, which magnifies the last bit of a clipped gradient.
    torch.testing.assert_close(weights, task.state_dict(), rtol=0, atol=2e-3 if clip else 0)


def test_a_function_makes_a_groups_optimiser():
    task = fresh(Plain)
    rmsprop = torch.optim.RMSprop(task.net[0].parameters(), 0.02, momentum=0.5)
    sgd = torch.optim.SGD(task.net[2].parameters(), 0.02, momentum=0.9, fused=True)
    train_by_hand(task, Together(rmsprop, sgd))
    kind = with_groups(by_layer(partial(torch.optim.RMSprop, momentum=0.5), "sgd"))
    run = samestep.train(kind, optimizer={"weight_decay": 0.0}, **CONSTANT).run
    torch.testing.assert_close(last_state(run, "model"), task.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    "kind",
    [
        Orthogonal,
        with_groups(by_layer(torch.optim.NAdam, torch.optim.Adagrad)),
        with_groups(by_layer("lars", torch.optim.RMSprop)),
        with_groups(by_layer(torch.optim.RMSprop), Thawing),
        with_groups(by_layer("sgd"), Thawing),
    ],
)
@pytest.mark.parametrize("stop", [2, 8])
def test_several_optimisers_resume_with_the_same_bits(toy, kind, stop):
    samestep.train(kind, run="straight")
    samestep.train(kind, run="resumed", stop_after=stop)
    toy(INIT=5)
    samestep.train(kind, run="resumed")
    assert_same_run("straight", "resumed")


def test_the_state_is_numbered_as_if_there_were_one_optimiser():
    state = last_state(samestep.train(Orthogonal).run, "optimizer")
    kinds = {key: tuple(value.shape) for key, value in state.items() if "step" not in key}
    assert {key: shape for key, shape in kinds.items() if "_sq" not in key} == {
        "state.0.exp_avg": (16,),
        "state.1.momentum_buffer": (16, 6),
        "state.2.exp_avg": (5, 16),
        "state.3.exp_avg": (5,),
    }


def test_one_schedule_and_one_skip_serve_all(toy):
    before = last_state(samestep.train(Orthogonal, run="a", stop_after=3).run)
    toy(NAN=[4])
    torch.testing.assert_close(last_state(samestep.train("a", stop_after=4).run), before)
    rates = [{r["lr/0"], r["lr/1"], r["lr/2"]} for r in records("a")]
    assert [len(each) for each in rates] == [1] * 4
    assert min(rates[0]) > min(rates[-1])


@pytest.mark.slow
def test_muon_gives_the_same_weights_on_two_processes_and_in_microbatches():
    one = samestep.train(Orthogonal, steps=4, run="one").run
    two = assert_trains_on_two_processes(Orthogonal, microbatch=2).run
    torch.testing.assert_close(*(last_state(r, "model") for r in (one, two)), rtol=0, atol=2e-3)


def test_check_finds_no_fault_and_says_why_muon_has_no_graph():
    findings = {finding.name: finding for finding in samestep.check(Orthogonal)}
    assert "fault" not in {finding.level for finding in findings.values()}
    assert "Muon" in findings["capture"].message


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        (by_layer("moun"), "gives 'moun' as \"optimizer\". Name one of adamw"),
        (by_layer("muon"), r"Muon trains only matrices, but net.0.bias has the shape \(16,\)"),
        (by_layer(lambda groups: None), "parameter_groups"),
        (
            lambda task: [
                {"params": task.parameters()},
                {"params": task.net[0].weight, "optimizer": "muon"},
            ],
            "net.0.weight is in more than one optimiser",
        ),
        (
            lambda task: [
                {"params": task.parameters(), "optimizer": torch.optim.SGD(task.parameters())}
            ],
            'gives a SGD as "optimizer"',
        ),
    ],
)
def test_a_wrong_optimiser_is_refused(groups, message):
    with pytest.raises(samestep.InputError, match=message):
        samestep.train(with_groups(groups))
