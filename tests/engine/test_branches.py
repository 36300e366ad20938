"""`branch` goes on from a checkpoint as a new run."""

from pathlib import Path

import pytest
import torch
from helpers import assert_same_run, last_state, listing, records, saved_steps
from tasks import BUSY, Busy, NoisyAdversarial, Orthogonal, Plain, Points, Thawing
from torch import nn

import samestep
from samestep.data import mix

KEEPING = "checkpoint.keep_every=5"


class Frozen(Plain):
    """Large enough for its frozen weights to be stored beside the checkpoints."""

    def layers(self, width):
        base = nn.Sequential(nn.Linear(6, 1100), nn.Linear(1100, 1100)).requires_grad_(False)
        return nn.Sequential(base, nn.Linear(1100, 5))


class OwnOptimiser(Plain):
    def make_optimizer(self, groups):
        return torch.optim.AdamW(groups)


class Mixed(Plain):
    class Config(Plain.Config):
        weights: tuple[int, int] = (1, 0)

    def dataset(self, split):
        sources = [Points(40, 0), [Points(1, 2)[0] | {"index": -1}]]
        return mix(sources, self.config.weights) if split == "train" else None

    def loss(self, output, batch):
        return super().loss(output, batch) | {"second": (batch["index"] == -1).float().mean()}


@pytest.mark.parametrize(
    "kind", [Busy, Thawing, Orthogonal, NoisyAdversarial, OwnOptimiser, Frozen]
)
def test_a_branch_without_a_change_ends_with_the_same_bits_and_leaves_the_run_alone(toy, kind):
    run = samestep.train(kind, KEEPING, "optimizer.ema=0.9", "evaluate.every=2", run="a").run
    before = listing(run)
    toy(INIT=0 if kind is Frozen else 3)
    result = samestep.branch(run, 5, run="b")
    assert (result.status, listing(run)) == ("finished", before)
    assert_same_run("a", "b")
    assert samestep.runs("b")[0]["origin"] == {"run": str(run), "step": 5}


def test_a_branch_fills_an_empty_folder_that_is_a_link():
    Path("scratch").mkdir()
    Path("b").symlink_to("scratch")
    samestep.train(Plain, KEEPING, run="a")
    samestep.branch("a", 5, run="b")
    assert_same_run("a", "scratch")


def test_a_branch_needs_nothing_of_its_origin():
    samestep.train(Frozen, KEEPING, run="a")
    samestep.branch("a", 5, run="b", stop_after=7)
    Path("a").rename("moved")
    samestep.train("b")
    assert_same_run("moved", "b")
    samestep.export("b", "head.safetensors", trained_only=True)
    assert Path("head.safetensors").stat().st_size < 30_000


@pytest.mark.parametrize("words", [[], pytest.param(["processes=2"], marks=pytest.mark.slow)])
def test_a_cool_down_from_the_middle_equals_a_run_that_was_planned_so(command, words):
    words = [*words, "schedule.decay=3"]
    samestep.train(Busy, *words, KEEPING, steps=20, run="long")
    samestep.train(Busy, *words, steps=8, run="planned")
    assert command("branch", "long", "--step", 5, "run=short", "steps=8")[0] == 0
    assert_same_run("planned", "short")


def test_training_on_from_where_the_decay_began_equals_a_longer_run():
    samestep.train(Busy, "schedule.decay=3", steps=8, run="short")
    samestep.branch("short", 5, run="longer", steps=20)
    planned = samestep.train(Busy, "schedule.decay=3", steps=20).run
    assert_same_run(planned, "longer")


def test_the_same_command_continues_a_branch_even_when_its_origin_has_gone_on():
    samestep.train(Busy, run="a", stop_after=4)
    assert samestep.branch("a", run="b", stop_after=6).status == "stopped"
    samestep.train("a")
    samestep.branch("a", run="b")
    assert_same_run("a", "b")


@pytest.mark.parametrize("kind", [Plain, OwnOptimiser])
def test_a_branch_takes_another_rate_and_decay(kind):
    samestep.train(kind, "schedule.name=constant", run="a", stop_after=4)
    settings = {"steps": 5, "optimizer": {"lr": 0.5, "weight_decay": 0.0}}
    plain = last_state(samestep.branch("a", run="b", **settings).run, "model")
    settings["optimizer"]["weight_decay"] = 0.2
    decayed = last_state(samestep.branch("a", run="c", **settings).run, "model")
    assert [record["lr"] for record in records("b")] == [0.02] * 4 + [0.5]
    key = "net.0.weight"
    torch.testing.assert_close(plain[key] - decayed[key], 0.1 * last_state("a", "model")[key])


def test_a_branch_takes_another_mixture_and_then_holds_to_it():
    samestep.train(Mixed, run="a", stop_after=4)
    samestep.branch("a", run="b", weights=(1, 3), stop_after=6)
    samestep.train("b")
    assert [record["second"] for record in records("b")] == [0] * 4 + [0.75] * 8
    with pytest.raises(samestep.InputError, match="started with other settings"):
        samestep.branch("a", run="b", weights=(1, 1))


def test_a_branch_may_begin_or_end_an_average():
    samestep.train(Plain, run="a", stop_after=4)
    samestep.branch("a", run="b", optimizer={"ema": 0.5}, stop_after=8)
    samestep.branch("b", run="c", optimizer={"ema": None})
    assert last_state("b", "ema")
    assert_same_run(samestep.train("a").run, "c")


def test_a_branch_keeps_the_best_weights_up_to_its_step(toy):
    toy(SCORES={1: 1, 2: 9, 3: 2, 4: 2, 5: 2, 6: 3, 7: 3})
    words = "evaluate.every=1", "evaluate.best=max:scripted", "steps=7"
    samestep.train(Plain, *words, KEEPING, run="a")
    assert samestep.branch("a", 5, run="b").metrics["scripted"] == 9
    assert 2 in saved_steps("b")


def test_a_step_before_the_branch_is_replayed_in_its_origin():
    samestep.train(Plain, KEEPING, run="a")
    samestep.branch("a", 5, run="b", optimizer={"lr": 0.5})
    assert samestep.replay("b", 7).indices == samestep.replay("a", 7).indices
    with pytest.raises(samestep.InputError, match="Replay it in"):
        samestep.replay("b", 3)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "Add run=FOLDER"),
        (["run=a/inside"], "outside the run"),
        (["run=other"], "already holds something else"),
        (["run=b", "--step", "4"], "no checkpoint of step 4. Its saved steps: 5, 10, 12"),
        (["run=b", "batch_size=4"], "cannot change batch_size"),
        (["run=b", "optimizer.name=sgd"], "cannot change optimizer.name"),
        (["run=b", "width=32"], "does not fit the branch's model"),
        (["run=b", "steps=7"], "is at step 12, but these settings make it 7"),
    ],
)
def test_a_branch_that_cannot_work_is_refused_and_leaves_nothing(command, words, message):
    samestep.train(BUSY, KEEPING, run="a")
    Path("other").mkdir()
    Path("other/notes.txt").write_text("mine")
    status, _, errors = command("branch", "a", *words)
    assert (status, message in " ".join(errors.split())) == (2, True), errors
    assert sorted(path.name for path in Path().iterdir()) == ["a", "other"]
