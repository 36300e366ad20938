import shutil
import signal
import time
from pathlib import Path

import pytest
import torch
from helpers import assert_same_run, last_state, records, saved_steps, summary
from tasks import Busy, Convolutional, Plain

import samestep
from samestep.loading.order import Order


@pytest.mark.slow
@pytest.mark.parametrize(
    "words",
    [
        [],
        ["optimizer.name=sgd", "microbatch=4"],
        ["optimizer.name=lars", "optimizer.sam_rho=0.05"],
        ["optimizer.ema=0.9", "optimizer.clip_norm=0.5"],
        ["precision=fp16"],
    ],
    ids=" ".join,
)
def test_a_resumed_run_ends_with_the_same_bits(toy, words):
    samestep.train(Convolutional, *words, "evaluate.every=4", run="straight")
    for launch, (stop, workers) in enumerate([(3, 2), (8, 0), (11, 1), (None, 0)]):
        toy(INIT=launch)  # Other initial weights, which a true resume never uses.
        result = samestep.train(
            Convolutional,
            *words,
            "evaluate.every=4",
            run="resumed",
            stop_after=stop,
            workers=workers,
        )
        assert (result.status, result.step) == (("stopped", stop) if stop else ("finished", 12))
    assert_same_run("straight", "resumed")


def test_a_resume_in_mid_epoch_reads_the_next_batch_and_nothing_earlier(toy):
    samestep.train(Plain, batch_size=4, steps=21, stop_after=19)
    toy(READ_LOG="read")
    samestep.train(Plain, batch_size=4, steps=21)
    order = Order(64, 4, 0)
    assert [int(line) for line in Path("read").read_text().split()] == order.indices(
        20
    ) + order.indices(21)


def test_the_rate_drops_on_time_after_a_resume():
    settings = {"steps": 7, "schedule": {"name": "step", "milestones": [5]}}
    samestep.train(Plain, stop_after=3, **settings)
    rates = [record["lr"] for record in records(samestep.train(Plain, **settings).run)]
    assert rates == pytest.approx([0.02] * 5 + [0.002] * 2)


def test_the_best_score_survives_a_resume_at_the_step_that_earned_it(toy):
    toy(SCORES={"2": 0.1, "4": 0.9, "6": 0.5, "8": 0.5, "10": 0.5, "12": 0.5})
    settings = {"evaluate": {"every": 2, "best": "max:scripted"}, "checkpoint": {"every": 2}}
    at_four = last_state(samestep.train(Plain, stop_after=4, **settings).run, "model")
    result = samestep.train(Plain, **settings)
    assert (summary(result.run)["best_step"], result.metrics["scripted"]) == (4, 0.9)
    assert saved_steps(result.run) == [4, 10, 12]
    for task in (result.task, samestep.load(result.run)):
        torch.testing.assert_close(task.state_dict(), at_four, rtol=0, atol=0)


@pytest.mark.parametrize("stop", [None, 4, 7])
def test_patience_ends_a_run_at_the_same_step_however_it_was_stopped(toy, stop):
    toy(SCORES={"2": 0.1, "4": 0.9, "6": 0.5, "8": 0.9, "10": 1.0})
    settings = {"evaluate": {"every": 2, "best": "max:scripted", "patience": 2}}
    samestep.train(Plain, stop_after=stop, **settings)
    result = samestep.train(Plain, **settings)
    assert (result.status, result.step, summary(result.run)["best_step"]) == ("finished", 8, 4)


def test_validation_never_changes_the_training():
    class Meddling(Busy):
        def predict(self, batch):
            self.centre += torch.rand(5)
            return super().predict(batch)

    samestep.train(Meddling, run="never", val_samples=0)
    samestep.train(Meddling, "evaluate.every=1", run="always")
    torch.testing.assert_close(last_state("never"), last_state("always"), rtol=0, atol=0)


def test_no_generator_repeats_across_samples_workers_or_epochs():
    draws = []

    class Watching(Plain):
        def loss(self, output, batch):
            if self.training and self.step > 1:
                draws.append((batch["x"] - self.dataset("train").x[batch["index"]])[:, :4])
            return super().loss(output, batch)

    samestep.train(Watching, noise=1.0, samples=16, steps=7, workers=2)
    samestep.train(Watching, noise=1.0, samples=16, steps=7, workers=2, seed=1)
    rounded = torch.cat(draws).mul(1e5).round()
    assert len(rounded) == 96 and len(rounded.unique()) >= rounded.numel() - 3


def test_a_sum_in_a_sample_rounds_the_same_with_and_without_workers():
    class Sums:
        def __len__(self):
            return 8

        def __getitem__(self, index):
            return {"x": torch.rand(6, 300_000).sum().frac().expand(6), "label": 0}

    class Summing(Plain):
        def dataset(self, split):
            return Sums() if split == "train" else None

    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        for workers in (0, 1):
            samestep.train(Summing, run=f"workers{workers}", workers=workers, steps=2)
    finally:
        torch.set_num_threads(threads)
    assert_same_run("workers0", "workers1")


def test_a_change_in_what_is_computed_is_refused_with_both_ways_out():
    samestep.train(Plain, run="a", stop_after=3)
    before = Path("a/config.yaml").read_text()
    with pytest.raises(
        samestep.InputError, match=r"(?s)optimizer.lr: 0.02 → 0.1.*run=.*init_from="
    ):
        samestep.train(Plain, "optimizer.lr=0.1", run="a")
    with pytest.raises(samestep.InputError, match="steps: 12 → 5"):
        samestep.train("a", steps=5)
    with pytest.raises(samestep.InputError, match="task: "):
        samestep.train(Busy, run="a")
    assert (Path("a/config.yaml").read_text(), summary("a")["status"]) == (before, "stopped")


@pytest.mark.parametrize(
    ("change", "message"),
    [({"SAMPLES": 65}, "64 samples and now has 65"), ({"FINGERPRINT": "other"}, "fingerprint")],
)
def test_changed_data_is_refused(toy, change, message):
    samestep.train(Plain, stop_after=3)
    toy(**change)
    with pytest.raises(samestep.InputError, match=message):
        samestep.train(Plain)


@pytest.mark.slow
def test_moved_data_and_a_moved_run_continue():
    samestep.train(Busy, run="straight", data="here")
    samestep.train(Busy, run="old", data="here", stop_after=3)
    shutil.move("old", "new")
    samestep.train(Busy, run="new", data="there", stop_after=6)
    assert samestep.config("new").data == Path("there").absolute()
    assert samestep.train("new").status == "finished"
    assert_same_run("straight", "new")


def test_a_longer_length_extends_a_finished_run():
    samestep.train(Plain, run="a", steps=4, schedule={"name": "linear"})
    result = samestep.train("a", epochs=1)
    assert (result.status, result.step) == ("finished", 8)
    assert [r["lr"] / 0.02 for r in records("a")] == pytest.approx(
        [1, 0.75, 0.5, 0.25, 0.5, 0.375, 0.25, 0.125]
    )


def test_a_finished_run_is_left_as_it_is():
    def files():
        return {path: path.stat().st_mtime_ns for path in Path("a").rglob("*")}

    first = samestep.train(Plain, run="a")
    before = files()
    again = samestep.train(Plain, run="a", workers=1)
    assert (again.status, again.step, again.metrics, files()) == (
        "finished",
        12,
        first.metrics,
        before,
    )


def test_fresh_moves_the_old_run_aside():
    samestep.train(Plain, run="a")
    for _ in range(2):
        samestep.train(Plain, run="a", steps=3, fresh=True)
    assert [summary(run)["step"] for run in ("a.old", "a.old-2", "a")] == [12, 3, 3]


@pytest.mark.slow
def test_what_resolve_found_is_saved_and_not_looked_up_again():
    sources = []

    class Resolving(Plain):
        @classmethod
        def resolve(cls, config, source):
            sources.append(source)
            return config.replace(width=7, batch_size=4, evaluate={"best": "max:accuracy"})

    samestep.train(Resolving, run="a", stop_after=2)
    config = samestep.train(Resolving, run="a").task.config
    assert (config.width, config.batch_size, config.evaluate.best, sources) == (
        7,
        4,
        "max:accuracy",
        [None],
    )
    samestep.train(Resolving, run="b", init_from="a", steps=1)
    assert sources[1].width == 7


def test_a_stop_during_validation_is_made_up_for(toy):
    class Interrupted(Plain):
        def predict(self, batch):
            if self.at("INTERRUPT"):
                signal.raise_signal(signal.SIGTERM)
            return super().predict(batch)

    samestep.train(Interrupted, "evaluate.every=4", run="straight")
    for step in (4, 12):
        toy(INTERRUPT=[step])
        stopped = samestep.train(Interrupted, "evaluate.every=4", run="resumed")
        assert (stopped.status, stopped.step) == ("stopped", step)
        assert step not in [record["step"] for record in records("resumed", "val")]
    toy()
    result = samestep.train(Interrupted, "evaluate.every=4", run="resumed")
    assert_same_run("straight", "resumed")
    assert samestep.evaluate("resumed") == result.metrics == summary("straight")["val"]


def test_a_time_limit_stops_in_good_order_and_is_not_remembered(monkeypatch):
    class Late(Busy):
        """The clocks jump to just before the limit in step 5."""

        def after_step(self, output):
            super().after_step(output)
            if self.step == 5:
                wall, steady = time.time, time.monotonic
                monkeypatch.setattr(time, "time", lambda: wall() + 299)
                monkeypatch.setattr(time, "monotonic", lambda: steady() + 299)

    stopped = samestep.train(Late, run="a", time_limit="300s", workers=0)
    assert (stopped.status, stopped.step, saved_steps("a")) == ("stopped", 5, [5])
    assert samestep.config("a").time_limit is None
    assert samestep.train(Late, run="a").status == "finished"
    samestep.train(Busy, run="straight")
    assert_same_run("straight", "a")
