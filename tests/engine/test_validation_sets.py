"""Named validation sets, the score at step 0, samples, and the rate of the loss's weight."""

import base64
import wave
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same_run, last_state, losses, records, summary
from oracle import batches, fresh
from PIL import Image
from tasks import Busy, Masked, Plain, Points, switch

import samestep


class Named(Plain):
    def dataset(self, split):
        if split == "train":
            return super().dataset(split)
        return {"near": Points(21, 1), "far": Points(switch("FAR", 13), 2), "absent": None}


def loss_on(task, points):
    return F.cross_entropy(task.net(points.x), points.x[:, :3].argmax(1)).item()


@pytest.mark.parametrize("words", [[], pytest.param(["processes=2"], marks=pytest.mark.slow)])
def test_each_set_is_scored_under_its_name_and_the_first_plainly_too(words):
    result = samestep.train(Named, *words)
    (record,), task = records(result.run, "val"), samestep.load(result.run)
    assert record["loss"] == record["near/loss"] == pytest.approx(loss_on(task, Points(21, 1)))
    assert record["far/loss"] == pytest.approx(loss_on(task, Points(13, 2)))
    assert (record["count"], record["far/count"]) == (21, 13)
    assert samestep.evaluate(result.run) == pytest.approx(result.metrics)
    files = [result.run / "predictions" / name for name in ("val.npz", "far/val.npz")]
    assert [len(np.load(file)["indices"]) for file in files] == [21, 13]


def test_the_test_split_may_have_named_sets_too():
    run = samestep.train(Named).run
    assert samestep.evaluate(run, split="test")["far/count"] == 13
    assert samestep.evaluate(run, split="train")["count"] == 64


def test_any_sets_score_may_choose_the_best_weights():
    words = "evaluate.every=1", "evaluate.best=max:far/loss"
    run = samestep.train(Named, *words).run
    worst = max(records(run, "val"), key=lambda record: record["far/loss"])
    assert summary(run)["best_step"] == worst["step"] < 12


def test_a_change_in_the_second_set_is_noticed(toy, caplog):
    samestep.train(Named, "evaluate.every=2", run="a", stop_after=5)
    toy(FAR=9)
    samestep.train("a")
    assert "The validation's samples have changed" in caplog.text


def test_check_finds_the_set_that_overlaps_with_training():
    class Leaking(Plain):
        def dataset(self, split):
            train = super().dataset("train")
            return train if split == "train" else {"good": Points(9, 1), "bad": [train[3]]}

    (fault,) = [finding for finding in samestep.check(Leaking) if finding.level == "fault"]
    assert "1 validation bad sample(s) are also in the training data" in fault.message


@pytest.mark.parametrize(
    ("sets", "message"),
    [
        ({"a": Points(4, 1), "b": []}, "The set 'b' has no samples"),
        ({"../a": Points(4, 1)}, "names a set '../a'"),
        ({"a": Points(4, 1), "b": "val.csv"}, "returned the str 'val.csv'"),
    ],
)
def test_wrong_sets_are_refused(sets, message):
    class Wrong(Plain):
        def dataset(self, split):
            return super().dataset(split) if split == "train" else sets

    with pytest.raises(samestep.InputError, match=message):
        samestep.train(Wrong)


def test_a_sweep_over_folds_ends_in_their_mean():
    class Folded(Plain):
        class Config(Plain.Config):
            fold: int = 0

        def dataset(self, split):
            return samestep.data.fold(Points(30, 0), self.config.fold, 3)[split != "train"]

    results = samestep.sweep(Folded, {"fold": [0, 1, 2]}, run="folds")
    held = [np.load(result.run / "predictions/val.npz")["index"] for result in results]
    assert sorted(np.concatenate(held)) == list(range(30))
    mean = np.mean([result.metrics["loss"] for result in results])
    assert samestep.runs("folds")[0]["over_folds"]["mean"]["loss"] == pytest.approx(mean)


def test_step_0_is_scored_once_and_changes_nothing_else(toy):
    toy(SCORES={0: 9, 12: 1})
    words = "evaluate.at_start=true", "evaluate.best=max:scripted"
    samestep.train(Plain, *words, run="scored", stop_after=3)
    samestep.train("scored")
    first, last = records("scored", "val")
    assert (first["step"], last["step"], summary("scored")["best_step"]) == (0, 12, 12)
    assert first["loss"] == pytest.approx(loss_on(fresh(Plain), Points(21, 1)))
    assert losses("scored") == losses(samestep.train(Plain).run)


def test_a_run_that_fails_before_its_first_checkpoint_scores_step_0_once(toy):
    toy(RAISE=[4])
    with pytest.raises(KeyError):
        samestep.train(Plain, "evaluate.at_start=true", run="a")
    toy()
    assert [record["step"] for record in records(samestep.train("a").run, "val")] == [0, 12]


class Sampling(Busy):
    class Config(Busy.Config):
        evaluate = {"every": 4}

    def write_samples(self, folder):
        noise = torch.rand(()).item()
        Path(folder, "text.txt").write_text(f"<b>{self.net[0].bias[0]:.6f} {noise} {self.training}")
        Image.new("L", (4, 4), int(self.step)).save(folder / "picture.png")
        with wave.open(str(folder / "sound.wav"), "wb") as sound:
            sound.setparams((1, 2, 8000, 0, "NONE", ""))
            sound.writeframes(bytes(160))


def texts(run):
    return {int(p.parent.name[5:]): p.read_text() for p in Path(run).glob("samples/*/text.txt")}


@pytest.mark.parametrize(
    "words", [["val_samples=0"], pytest.param(["processes=2"], marks=pytest.mark.slow)]
)
def test_samples_have_the_evaluations_weights_and_one_seed(words):
    run = samestep.train(Sampling, *words, "optimizer.ema=0.9", "evaluate.at_start=true").run
    written = {step: text.removeprefix("<b>").split() for step, text in texts(run).items()}
    assert sorted(written) == [0, 4, 8, 12]
    assert float(written[12][0]) == pytest.approx(
        last_state(run, "ema")["net.0.bias"][0].item(), abs=1e-6
    )
    assert len({noise for _, noise, _ in written.values()}) == 1
    assert {training for *_, training in written.values()} == {"False"}


def test_samples_change_no_training_and_are_written_again_after_a_crash(toy):
    samestep.train(Busy, "evaluate.every=4", run="without")
    samestep.train(Sampling, run="straight")
    toy(RAISE=[10])
    with pytest.raises(KeyError):
        samestep.train(Sampling, "checkpoint.every=5", "evaluate.best=last", run="resumed")
    toy()
    samestep.train("resumed")
    assert_same_run("without", "resumed")
    assert texts("resumed") == texts("straight")


def test_a_mistake_in_write_samples_shows_before_step_1():
    class Wrong(Plain):
        def write_samples(self, folder):
            return self.generatr

    with pytest.raises(AttributeError, match="generatr"):
        samestep.train(Wrong, run="a")
    assert records("a") == []


def test_a_samples_folder_of_a_task_without_the_method_is_left_alone():
    samestep.train(Plain, run="a", stop_after=2)
    (own := Path("a/samples/step-00000009")).mkdir(parents=True)
    samestep.train("a")
    assert own.exists()


@pytest.mark.slow
def test_samples_reach_the_report_and_the_trackers():
    accumulator = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    pytest.importorskip("wandb")
    run = samestep.train(Sampling, log={"tensorboard": True, "wandb": "samples"}).run
    picture = (run / "samples/step-00000012/picture.png").read_bytes()
    page = samestep.report(run).read_text()
    assert base64.b64encode(picture).decode() in page
    assert ("<audio" in page, "&lt;b&gt;" in page) == (True, True)
    (file,) = run.rglob("events.out.*")
    events = accumulator.EventAccumulator(str(file), {"images": 0, "audio": 0, "tensors": 0})
    tags = events.Reload().Tags()
    assert [event.step for event in events.Images(*tags["images"])] == [4, 8, 12]
    assert len(tags["audio"]) == len(tags["tensors"]) == 1
    assert len(list(run.glob("wandb/**/media/**/*.png"))) == 3


@pytest.mark.parametrize(
    "words", [[], pytest.param(["processes=2", "microbatch=3"], marks=pytest.mark.slow)]
)
def test_the_summed_weight_is_logged_with_its_rate(words):
    counts = [int(batch["mask"].sum()) for batch in batches(fresh(Masked))]
    logged = records(samestep.train(Masked, *words, "log.every=3").run)
    assert [record["weight"] for record in logged] == counts[2::3]
    per_sample = [record["weight_per_second"] / record["samples_per_second"] for record in logged]
    assert per_sample == pytest.approx(np.reshape(counts, (4, 3)).sum(1) / 24, rel=0.02)
