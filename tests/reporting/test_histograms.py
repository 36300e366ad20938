"""What is logged beside a single step's metrics: the mean loss, and histograms."""

import statistics

import numpy as np
import pytest
import torch
from helpers import assert_same_run, last_state, losses, records
from oracle import batches, fresh
from tasks import Adversarial, Busy, Embedded, Plain
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import samestep


def histograms(run):
    events = EventAccumulator(f"{run}/tensorboard", {"histograms": 0}).Reload()
    return {
        name: {event.step: event.histogram_value for event in events.Histograms(name)}
        for name in events.Tags()["histograms"]
    }


def test_the_mean_loss_covers_the_good_steps_since_the_last_record_across_a_stop(toy):
    toy(NAN=[7])
    samestep.train(Plain, run="each")
    for end in (3, None):
        samestep.train(Plain, run="some", log={"every": 5}, stop_after=end)
    each = dict(losses("each"))
    spans = {5: range(1, 6), 7: [6], 10: [8, 9, 10], 12: [11, 12]}
    expected = {step: statistics.mean(each[s] for s in span) for step, span in spans.items()}
    assert {r["step"]: r["mean_loss"] for r in records("some")} == pytest.approx(expected)


def test_a_tasks_own_mean_loss_keeps_its_name():
    class Own(Plain):
        def loss(self, output, batch):
            return super().loss(output, batch) | {"mean_loss": 7.0}

    assert records(samestep.train(Own, steps=1).run)[0]["mean_loss"] == 7


def test_histograms_hold_the_unclipped_gradient_and_the_weights_that_the_step_leaves():
    settings = {"steps": 1, "optimizer": {"name": "lars", "clip_norm": 1e-3}}
    samestep.train(Plain, run="a", log={"tensorboard": True, "histograms": 1}, **settings)
    task = fresh(Plain, **settings)
    batch = next(iter(batches(task)))
    task.loss(task(batch), batch)["loss"].backward()
    expected = {f"gradients/{name}": p.grad for name, p in task.named_parameters()}
    expected |= {f"weights/{name}": value for name, value in last_state("a", "model").items()}
    found = histograms("a")
    assert found.keys() == expected.keys()
    for name, values in expected.items():
        histogram, values = found[name][1], values.double().numpy()
        assert histogram.bucket == np.histogram(values, 64)[0].tolist()
        ends = [values.min(), values.max(), np.square(values).sum()]
        assert [histogram.min, histogram.max, histogram.sum_squares] == pytest.approx(ends)


@pytest.mark.parametrize("kind", [Busy, Adversarial, Embedded])
def test_histograms_change_no_training(kind):
    samestep.train(kind, run="plain", steps=4)
    samestep.train(kind, "log.histograms=50%", "log.tensorboard=true", run="watched", steps=4)
    assert_same_run("plain", "watched")
    trained = [name for name, p in samestep.load("plain").named_parameters() if p.requires_grad]
    expected = {f"{part}/{name}": [2, 4] for name in trained for part in ("weights", "gradients")}
    assert {name: list(steps) for name, steps in histograms("watched").items()} == expected


def test_a_constant_tensor_has_one_bin_and_a_non_finite_one_none(toy):
    class Zeroed(Plain):
        def initialize(self):
            torch.nn.init.zeros_(self.net[0].bias)

    toy(NAN=[1])
    samestep.train(Zeroed, "log.histograms=true", "log.tensorboard=true", run="a", steps=2)
    found = histograms("a")
    assert (list(found["gradients/net.0.bias"]), found["weights/net.0.bias"][1].bucket) == (
        [2],
        [16],
    )


def test_histograms_without_a_tracker_are_named(caplog):
    samestep.train(Plain, "log.histograms=true", steps=1)
    assert "log.histograms needs log.tensorboard or log.wandb" in caplog.text
