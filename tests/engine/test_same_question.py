"""A run's result answers the question that was asked, or the run says why it does not."""

import errno
import json
import shutil
from pathlib import Path

import pytest
import torch
from helpers import assert_same_run, last_state, records, saved_steps, summary
from tasks import PLAIN, Busy, Plain, Points

import samestep
from samestep.configuration.config_file import to_yaml

RELEASED = Path(__file__).parents[1] / "compatibility/format-1/run"


def record(run):
    return json.loads(Path(run, "run.json").read_text())


def as_released(run):
    """Takes out of the small files what samestep 0.1 did not write."""
    names = json.loads((RELEASED / "run.json").read_text())
    Path(run, "run.json").write_text(json.dumps({name: record(run)[name] for name in names}))
    config = Path(run, "config.yaml")
    config.write_text(config.read_text().replace("  # the default\n", "\n"))


@pytest.mark.slow
@pytest.mark.parametrize("released", [False, True])
def test_permanent_checkpoints_outlast_an_extension_and_another_interval(released):
    samestep.train(Plain, "checkpoint.keep_every=25%", "checkpoint.keep=1", run="a", steps=8)
    if released:
        as_released("a")
    samestep.train("a", steps=20)
    assert saved_steps("a") == [2, 4, 6, 8, 10, 15, 20]
    samestep.train("a", "checkpoint.keep_every=null", "evaluate.best=last", steps=22)
    assert saved_steps("a") == [2, 4, 6, 8, 10, 15, 20, 22]


@pytest.mark.parametrize("released", [False, True])
def test_auto_undoes_a_setting_that_was_given(released):
    def used():
        return [record("a")["choices"][name] for name in ("microbatch", "deterministic")]

    samestep.train(Plain, run="a", stop_after=2, microbatch=2, deterministic=False)
    assert used() == [2, False]
    if released:
        as_released("a")
    samestep.train("a", microbatch="auto", deterministic="auto")
    assert used() == [None, True]


def test_what_auto_chose_outlasts_a_setting_that_was_given(toy):
    toy(MEMORY=4)
    samestep.train(Plain, run="a", stop_after=2)
    toy()
    samestep.train(Plain, run="a", stop_after=4, microbatch=1)
    samestep.train(Plain, run="a")
    assert record("a")["choices"]["microbatch"] == 4


@pytest.mark.parametrize("name", ["summary.json", "config.yaml", "run.json"])
def test_an_extension_is_carried_out_after_a_failed_write(monkeypatch, name):
    def replace(path, target):
        if Path(target).name == name:
            raise OSError(errno.ENOSPC, "No space left on device")
        return path.rename(target)

    samestep.train(Plain, run="a", steps=4)
    with monkeypatch.context() as patch, pytest.raises(samestep.RunError, match=name):
        patch.setattr(Path, "replace", replace)
        samestep.train(Plain, run="a", steps=8)
    assert samestep.train(Plain, run="a", steps=8).step == 8


def test_an_extension_that_never_began_can_be_taken_back(toy):
    first = samestep.train(Plain, run="a", steps=4)
    toy(SAMPLES=65)
    with pytest.raises(samestep.InputError, match=r"data of .* has changed"):
        samestep.train(Plain, run="a", steps=8)
    toy()
    assert samestep.train(Plain, run="a", steps=4) == first


@pytest.mark.slow
@pytest.mark.parametrize("patience", [3, None])
def test_more_patience_continues_a_run_that_finished_early(toy, patience):
    toy(SCORES={"2": 0.1, "4": 0.5, "6": 0.4, "8": 0.4, "10": 0.9, "12": 0.1})
    words = "evaluate.every=2", "evaluate.best=max:scripted"
    assert samestep.train(Busy, *words, "evaluate.patience=1", run="a").step == 6
    result = samestep.train(Busy, *words, evaluate={"patience": patience}, run="a")
    assert (result.step, result.metrics["scripted"]) == (12, 0.9)
    samestep.train(Busy, *words, evaluate={"patience": patience}, run="straight")
    assert_same_run("straight", "a")


class Harder(Busy):
    """Its score is better with each step, and worse with each sample."""

    val_count = 10

    def dataset(self, split):
        return Points(self.val_count, 1) if split == "val" else super().dataset(split)

    def score(self, rows):
        return {"error": len(rows["index"]) + abs(int(self.step) - self.config.width)}


@pytest.mark.slow
@pytest.mark.parametrize("change", ["data", "evaluate.samples"])
@pytest.mark.parametrize("ideal", [4, 8])
def test_the_best_is_scored_again_when_the_samples_change(monkeypatch, capsys, change, ideal):
    words = "evaluate.every=2", "evaluate.best=min:error", "optimizer.ema=0.5", f"width={ideal}"
    limit = 3 if change == "evaluate.samples" else None
    samestep.train(Harder, *words, run="a", stop_after=5, evaluate={"samples": limit})
    if change == "data":
        monkeypatch.setattr(Harder, "val_count", 20)
    samestep.train(Harder, *words, run="a")
    assert "samples have changed since step 4" in capsys.readouterr().err
    samestep.train(Harder, *words, run="straight")
    assert summary("a")["best_step"] == summary("straight")["best_step"] == ideal
    torch.testing.assert_close(last_state("a"), last_state("straight"), rtol=0, atol=0)


@pytest.mark.parametrize(("words", "changed"), [([], False), (["evaluate.samples=3"], True)])
def test_a_released_runs_best_is_checked_against_the_samples(capsys, words, changed):
    samestep.train(shutil.copytree(RELEASED, "run"), *words)
    assert ("samples have changed" in capsys.readouterr().err) == changed


class Scripted(Plain):
    """Of the stretches of three steps, the second has the lowest mean training loss."""

    class Config(Plain.Config):
        val_samples = 0
        evaluate = {"every": 3}

    def loss(self, output, batch):
        return output.sum() * 0 + [5, 5, 5, 1, 1, 4, 9, 9, 0, 3, 3, 3][self.step - 1]


class ValidatesWithoutLoss(Scripted):
    class Config(Scripted.Config):
        val_samples = 5

    validation_loss = False


@pytest.mark.slow
@pytest.mark.parametrize("kind", [Scripted, ValidatesWithoutLoss])
@pytest.mark.parametrize(
    ("words", "step", "said"),
    [
        ([], 12, "give the last weights"),
        (["evaluate.best=min:loss"], 6, "chosen by the training loss"),
        (["evaluate.patience=9"], 6, "chosen by the training loss"),
    ],
)
def test_the_training_loss_chooses_only_when_asked_to(capsys, kind, words, step, said):
    samestep.train(kind, *words, run="a", stop_after=4)
    assert capsys.readouterr().err.count(said) == 1
    samestep.train("a", stop_after=8)
    assert samestep.train(kind, *words, run="a").task.step == samestep.load("a").step == step


def test_a_task_may_ask_for_the_training_loss_and_a_settings_file_asks_only_if_its_writer_did():
    class Asking(Scripted):
        class Config(Scripted.Config):
            evaluate = {"best": "min:loss"}

    assert samestep.train(Asking).task.step == 6
    for words, step in (([], 12), (["evaluate.best=min:loss"], 6)):
        config = samestep.config(Scripted, *words)
        Path("job.yaml").write_text(to_yaml(config, f"{__file__}:Scripted"))
        assert samestep.train("job.yaml", run=f"run{step}").task.step == step


@pytest.mark.parametrize("target", [Scripted, "a"])
def test_a_released_run_goes_on_choosing_by_its_training_loss(target):
    samestep.train(Scripted, run="a", stop_after=2)
    as_released("a")
    assert samestep.train(target, run="a").task.step == 6


def test_a_training_loss_is_never_compared_with_a_validation_loss(monkeypatch, capsys):
    words = "evaluate.every=3", "evaluate.best=min:loss"
    samestep.train(Plain, *words, run="a", stop_after=3)
    monkeypatch.setattr(Plain, "validation_loss", False)
    samestep.train("a")
    assert "validation gives no loss" in capsys.readouterr().err
    assert records("a")[-1]["loss"] < records("a", "val")[0]["loss"]
    assert summary("a")["best_step"] == 3


def changes(capsys, *arguments, **settings):
    """What a finished run says has changed."""
    capsys.readouterr()
    samestep.train(*arguments, run="a", **settings)
    said = capsys.readouterr().err
    assert "is finished" in said
    return [line.strip() for line in said.splitlines() if line.startswith("  ")]


def test_a_finished_run_names_the_settings_and_data_that_have_changed(capsys, toy):
    samestep.train(PLAIN, run="a")
    assert changes(capsys, PLAIN, workers=1, evaluate={"every": None}) == []
    assert changes(capsys, PLAIN, "evaluate.best=max:accuracy", "evaluate.patience=1") == [
        "evaluate.best: min:loss → max:accuracy",
        "evaluate.patience: None → 1",
    ]
    toy(FINGERPRINT="other")
    assert changes(capsys, PLAIN) == ["the training data", "the validation data"]


SOURCE = """
import tasks
class Mine(tasks.Plain):
    def forward(self, batch):
        return helper(super().forward(batch))
def helper(output):
    return output * 2
"""


def test_a_finished_run_names_its_edited_file(capsys):
    Path("edited.py").write_text(SOURCE)
    samestep.train("edited.py:Mine", run="a")
    Path("edited.py").write_text(SOURCE.replace("* 2", "* 3"))
    assert changes(capsys, "edited.py:Mine") == ["the source: edited.py"]


def test_a_finished_run_names_what_was_edited_in_a_notebook(capsys):
    def cell(source):
        exec(source, names := {"__name__": "notebook"})
        return names["Mine"]

    samestep.train(cell(SOURCE), run="a")
    assert changes(capsys, cell(f"# A comment.\n{SOURCE}")) == []
    assert changes(capsys, cell(SOURCE.replace("* 2", "* 3"))) == ["the source: helper"]


@pytest.mark.parametrize("folds", [(0, 1), torch.arange(64).view(2, 32)], ids=["number", "tensor"])
def test_a_finished_run_names_the_variable_of_a_loop_over_folds(capsys, folds):
    def task_for(fold):
        class Fold(Plain):
            def dataset(self, split):
                return Points(32, int(torch.as_tensor(fold).sum()))

        return Fold

    samestep.train(task_for(folds[0]), run="a")
    assert changes(capsys, task_for(folds[0])) == []
    assert changes(capsys, task_for(folds[1])) == ["the source: fold"]
