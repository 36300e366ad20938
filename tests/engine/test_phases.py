"""Groups with a "phase" get a gradient and an update of their own."""

from functools import partial

import pytest
import torch
from helpers import (
    assert_same_run,
    assert_trains_on_two_processes,
    last_state,
    records,
    summary,
)
from oracle import batches, fresh
from tasks import Adversarial, NoisyAdversarial, Plain
from torch import nn

import samestep

SETTINGS = ["schedule.name=constant", "optimizer.weight_decay=0"]


def by_hand(task, clip=None):
    """Returns the losses of each step, by phase."""
    players = {"critic": task.critic, "generator": task.net}
    adam = {
        key: torch.optim.AdamW(net.parameters(), 0.02, weight_decay=0, fused=True)
        for key, net in players.items()
    }
    history = []
    for step, batch in enumerate(batches(task), 1):
        history.append({})
        for phase in ["critic"] + ["generator"] * (step % 2 == 0):
            task.zero_grad()
            loss = task.loss(task(batch, phase), batch, phase)
            loss.backward()
            if clip:
                nn.utils.clip_grad_norm_(players[phase].parameters(), clip)
            adam[phase].step()
            history[-1][f"{phase}/loss"] = loss.item()
    return history


def changed(before, after):
    return {key.split(".")[0] for key in before if not torch.equal(before[key], after[key])}


def test_phases_give_the_bits_and_the_losses_of_a_hand_written_loop():
    history = by_hand(task := fresh(Adversarial))
    run = samestep.train(Adversarial, *SETTINGS).run
    torch.testing.assert_close(last_state(run, "model"), task.state_dict(), rtol=0, atol=0)
    assert [{k: v for k, v in r.items() if k.endswith("/loss")} for r in records(run)] == history
    assert [r["loss"] for r in records(run)] == [step["critic/loss"] for step in history]
    assert {"critic/loss", "generator/loss"} < records(run, "val")[0].keys()


@pytest.mark.parametrize(
    "words",
    [["microbatch=3"], pytest.param(["processes=2", "microbatch=3"], marks=pytest.mark.slow)],
)
def test_a_gradient_penalty_is_the_same_however_the_batch_is_divided(words):
    by_hand(task := fresh(Adversarial), clip=0.5)
    run = samestep.train(Adversarial, *SETTINGS, *words, "optimizer.clip_norm=0.5").run
    torch.testing.assert_close(last_state(run, "model"), task.state_dict(), rtol=0, atol=1e-5)


class SharingStatistics(NoisyAdversarial):
    def __init__(self, config):
        super().__init__(config)
        self.net[-1].p = self.critic[-2].p = 0


@pytest.mark.slow
def test_a_gradient_penalty_goes_through_statistics_that_processes_share():
    settings = {"steps": 4, "optimizer": {"name": "sgd"}}
    one = samestep.train(SharingStatistics, run="one", **settings).run
    two = assert_trains_on_two_processes(SharingStatistics, **settings).run
    torch.testing.assert_close(*(last_state(r, "model") for r in (one, two)), rtol=0, atol=1e-5)


class OwnOptimisers(NoisyAdversarial):
    def make_optimizer(self, groups):
        return torch.optim.RMSprop(groups)


@pytest.mark.parametrize(
    ("kind", "words"),
    [
        (NoisyAdversarial, []),
        (NoisyAdversarial, ["optimizer.ema=0.9", "optimizer.sam_rho=0.05", "microbatch=4"]),
        (OwnOptimisers, []),
        pytest.param(NoisyAdversarial, ["processes=2"], marks=pytest.mark.slow),
    ],
)
def test_phases_resume_with_the_same_bits(toy, kind, words):
    samestep.train(kind, *words, run="straight")
    samestep.train(kind, *words, run="resumed", stop_after=5)
    toy(INIT=3)
    samestep.train(kind, *words, run="resumed")
    assert_same_run("straight", "resumed")


def test_each_phase_has_its_own_random_numbers():
    drawn = {}

    class Drawing(Adversarial):
        def forward(self, batch, phase):
            if self.training:
                drawn[int(self.step), phase] = torch.rand(()).item()
            return super().forward(batch, phase)

    samestep.train(Drawing, steps=4)
    assert len(set(drawn.values())) == len(drawn) >= 6


@pytest.mark.parametrize(("phase", "updated"), [("critic", set()), ("generator", {"critic"})])
def test_a_non_finite_phase_skips_itself_and_the_later_ones(toy, phase, updated):
    before = last_state(samestep.train(Adversarial, run="a", stop_after=3).run, "model")
    toy(NAN=[4], PHASE=phase)
    samestep.train("a", stop_after=4)
    assert changed(before, last_state("a", "model")) == updated
    assert summary("a")["skipped_steps"] == 1
    assert f"in the phase {phase!r}" in samestep.replay("a", 4).diagnosis


def test_running_out_of_memory_in_the_first_phase_halves_the_microbatch(toy):
    toy(LATE_OOM=[4], PHASE="critic")
    by_hand(task := fresh(Adversarial))
    run = samestep.train(Adversarial, *SETTINGS).run
    torch.testing.assert_close(last_state(run, "model"), task.state_dict(), rtol=0, atol=1e-5)


def test_running_out_of_memory_after_an_update_never_takes_that_update_twice(toy):
    toy(LATE_OOM=[4], PHASE="generator")
    with pytest.raises(samestep.RunError, match="microbatch=4"):
        samestep.train(Adversarial, *SETTINGS, "checkpoint.every=1", run="a")
    samestep.train("a", microbatch=2)
    by_hand(task := fresh(Adversarial))
    torch.testing.assert_close(last_state("a", "model"), task.state_dict(), rtol=0, atol=1e-5)


def test_a_rare_phase_is_rehearsed_before_step_1(toy):
    toy(RAISE=[1], PHASE="generator", EVERY=10)
    with pytest.raises(KeyError) as raised:
        samestep.train(Adversarial, run="a")
    assert raised.value.__notes__ == ["This was in the phase 'generator'."]
    assert records("a") == []


def test_check_passes_a_task_with_phases_and_refuses_a_range_test():
    assert [f for f in samestep.check(Adversarial) if f.level == "fault"] == []
    (finding,) = samestep.check(Adversarial, find_lr=True)
    assert (finding.level, "one for each phase" in finding.message) == ("fault", True)


@pytest.mark.slow
def test_a_compiled_gradient_penalty_is_right_or_refused(monkeypatch):
    """PyTorch 2.16 can differentiate compiled code twice, and 2.14 cannot."""
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    try:
        compiled = samestep.train(Adversarial, compile=True, run="compiled").run
    except samestep.InputError as error:
        assert str(error).endswith("double backward\nSet compile=false.")
    else:
        assert_same_run(compiled, samestep.train(Adversarial).run)


class Table(Adversarial):
    def loss(self, output, batch, phase):
        return {"critic": output["fake"].mean(), "gen": output["fake"].mean()}[phase]


class Chain(Adversarial):
    def loss(self, output, batch, phase):
        return super().loss(output, batch, phase) if phase == "critic" else None


class Detached(Adversarial):
    def forward(self, batch, phase):
        return super().forward({**batch, "x": batch["x"]}, phase) | {
            "fake": self.critic(self.net(batch["x"]).detach())
        }


@pytest.mark.parametrize("kind", [Table, Chain, Detached])
def test_an_unknown_phase_is_named_before_step_1(kind):
    with pytest.raises(samestep.InputError, match="does not seem to know the phase 'generator'"):
        samestep.train(kind, run="a")
    assert records("a") == []


@pytest.mark.parametrize(
    ("base", "first", "second", "message"),
    [
        (Adversarial, {"phase": "critic"}, {}, 'Group 1 of parameter_groups.. has no "phase"'),
        (Adversarial, {}, {}, "takes a phase, but no group"),
        (Adversarial, {"phase": 0}, {"phase": 1}, 'gives 0 as "phase"'),
        (Adversarial, {"phase": "a"}, {"phase": "b", "every": 0}, 'gives 0 as "every"'),
        (Adversarial, {"phase": "a"}, {"phase": "a", "every": 2}, 'differ in "every"'),
        (Adversarial, {"phase": "a", "every": 2}, {"phase": "b", "every": 3}, "update nothing"),
        (Plain, {"phase": "a"}, {"phase": "b"}, r"Write forward\(self, batch, phase\)"),
        (Plain, {}, {"every": 2}, 'gives 2 as "every"'),
    ],
)
def test_wrong_phases_are_refused(base, first, second, message):
    class Wrong(base):
        def parameter_groups(self):
            layers = self.net[0].parameters(), self.net[2].parameters()
            return [{"params": layers[0], **first}, {"params": layers[1], **second}]

    with pytest.raises(samestep.InputError, match=message):
        samestep.train(Wrong)
