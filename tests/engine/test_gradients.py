import copy
import json

import pytest
import torch
import torch.nn.functional as F
from helpers import last_state, losses, records, summary
from oracle import batches, fresh, train_by_hand
from safetensors.torch import load_file
from tasks import Busy, Contrastive, Convolutional, Gated, Masked, Mixing, Normed, Plain
from torch import nn

import samestep

SGD = {"optimizer": {"name": "sgd", "lr": 0.1}, "schedule": {"name": "constant"}}


def assert_matches(run, task, expected_losses, tolerance=1e-5):
    torch.testing.assert_close(last_state(run, "model"), task.state_dict(), rtol=0, atol=tolerance)
    assert [loss for _, loss in losses(run)] == pytest.approx(expected_losses, abs=tolerance)


@pytest.mark.parametrize("kind", [Plain, Masked, Contrastive, Gated])
@pytest.mark.parametrize("microbatch", ["auto", 3, 1])
@pytest.mark.parametrize("rho", [0.0, 0.1])
def test_microbatches_give_the_gradient_of_the_whole_batch(kind, microbatch, rho):
    task = fresh(kind)
    expected = train_by_hand(task, torch.optim.SGD(task.parameters(), 0.1, 0.9), rho)
    result = samestep.train(kind, f"optimizer.sam_rho={rho}", microbatch=microbatch, **SGD)
    assert_matches(result.run, task, expected)


def test_sam_updates_statistics_in_its_first_pass_only():
    task = fresh(Normed)
    expected = train_by_hand(task, torch.optim.SGD(task.parameters(), 0.1, 0.9), rho=0.1)
    assert_matches(samestep.train(Normed, "optimizer.sam_rho=0.1", **SGD).run, task, expected)


@pytest.mark.parametrize(
    ("name", "kind"),
    [("adamw", torch.optim.AdamW), ("adam", torch.optim.Adam), ("sgd", torch.optim.SGD)],
)
def test_each_optimiser_with_decay_and_clipping_is_pytorchs(name, kind):
    task = fresh(Plain)
    groups = [
        {"params": [p for p in task.parameters() if p.ndim > 1], "weight_decay": 0.3},
        {"params": [p for p in task.parameters() if p.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer = kind(groups, lr=0.02, **({"momentum": 0.9} if name == "sgd" else {}))
    expected = train_by_hand(task, optimizer, clip=0.5)
    settings = {"name": name, "weight_decay": 0.3, "clip_norm": 0.5}
    result = samestep.train(Plain, optimizer=settings, schedule={"name": "constant"})
    assert_matches(result.run, task, expected)
    assert max(record["grad_norm"] for record in records(result.run)) > 0.5


@pytest.mark.parametrize(
    "make",
    [
        lambda groups: torch.optim.NAdam(groups, 0.02),
        lambda groups: torch.optim.Rprop(groups, 0.02),
        lambda groups: torch.optim.ASGD(groups, 0.02),
        lambda groups: torch.optim.Adagrad(groups, 0.02, initial_accumulator_value=0.1),
        lambda groups: torch.optim.SGD(groups, 0.02, momentum=0.9, dampening=0.5),
    ],
)
def test_a_tasks_own_optimiser_survives_the_rehearsal_and_a_resume(make):
    class Own(Plain):
        def make_optimizer(self, groups):
            return make(groups)

    task = fresh(Plain)
    expected = train_by_hand(task, make(task.parameters()))
    samestep.train(Own, "schedule.name=constant", stop_after=5)
    assert_matches(samestep.train(Own, "schedule.name=constant").run, task, expected, tolerance=0)


@pytest.mark.parametrize("rho", [0.0, 0.1])
def test_every_pass_over_a_microbatch_has_the_same_dropout_and_statistics_move_once(rho):
    masks = []

    class Watched(Contrastive):
        def layers(self, width):
            return nn.Sequential(nn.BatchNorm1d(6), nn.Linear(6, 5))

        def forward(self, batch):
            masks.append((int(self.step), tuple(F.dropout(torch.ones(64)).tolist())))
            return super().forward(batch)

    result = samestep.train(
        Watched, f"optimizer.sam_rho={rho}", microbatch=4, steps=2, val_samples=0
    )
    second = [mask for step, mask in masks if step == 2]
    assert second == second[:2] * (4 if rho else 2) and second[0] != second[1]
    assert masks[0][1] not in second
    assert result.task.net[0].num_batches_tracked == 2 * 2 * 2  # steps, microbatches, views


def test_groups_stay_together_and_augment_alike_in_any_microbatch():
    whole = samestep.train(Mixing, run="whole", noise=0.1, **SGD)
    parts = samestep.train(Mixing, run="parts", noise=0.1, microbatch=3, **SGD)
    torch.testing.assert_close(last_state(whole.run), last_state(parts.run), rtol=0, atol=1e-5)
    assert losses(whole.run) != losses(samestep.train(Plain, noise=0.1, **SGD).run)


def test_after_step_runs_once_for_each_applied_step(toy):
    toy(NAN=[4])
    assert samestep.train(Busy, microbatch=4, optimizer={"sam_rho": 0.05}).task.updates == 11


def test_a_whole_batch_loss_refuses_outputs_without_rows():
    class Scalar(Contrastive):
        def forward(self, batch):
            return {**super().forward(batch), "scale": self.temperature.exp()}

    with pytest.raises(samestep.InputError, match="one row per sample"):
        samestep.train(Scalar, microbatch=4)


def test_a_whole_batch_loss_joins_only_the_entries_that_it_reads():
    class Ragged(Contrastive):
        def collate(self, samples):
            batch = super().collate(samples)
            return {**batch, "unjoinable": torch.zeros(len(samples), int(batch["index"][0]) + 1)}

    assert samestep.train(Ragged, microbatch=4).status == "finished"


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_follows_full_precision(precision):
    dtypes = set()

    class Watched(Plain):
        def loss(self, output, batch):
            dtypes.add(output.dtype)
            return super().loss(output, batch)

    task = fresh(Plain)
    expected = train_by_hand(task, torch.optim.SGD(task.parameters(), 0.1, 0.9))
    result = samestep.train(Watched, precision=precision, microbatch=4, **SGD)
    assert_matches(result.run, task, expected, tolerance=0.02)
    assert dtypes == {torch.bfloat16 if precision == "bf16" else torch.float16}


def test_fp16_finds_its_scale_without_counting_faults():
    class Steep(Plain):
        def loss(self, output, batch):
            return super().loss(output, batch)["loss"] * 1000

    result = samestep.train(Steep, precision="fp16", steps=30, faults={"bad_steps": 2})
    assert summary(result.run)["skipped_steps"] == 0
    assert last_state(result.run)["loss_scale/value"] <= 2**10
    assert 15 < last_state(result.run)["optimizer/state.0.step"] < 25


def test_loss_scaling_saves_gradients_that_fp16_would_lose():
    class Faint(Plain):
        def loss(self, output, batch):
            return super().loss(output, batch)["loss"] * 1e-7

    norms = [
        records(samestep.train(Faint, precision=p, steps=1).run)[0]["grad_norm"]
        for p in ("fp32", "fp16")
    ]
    assert norms[1] == pytest.approx(norms[0], rel=0.02)


def test_the_moving_average_is_what_is_evaluated_and_exported():
    task = fresh(Plain)
    average = copy.deepcopy(task)

    def update():
        for mean, weight in zip(average.parameters(), task.parameters(), strict=True):
            mean.data = 0.8 * mean.data + 0.2 * weight.data

    expected = train_by_hand(
        task, torch.optim.SGD(task.parameters(), 0.1, 0.9), after_update=update
    )
    result = samestep.train(
        Plain, "optimizer.ema=0.8", "evaluate.every=3", "evaluate.best=last", **SGD
    )
    assert_matches(result.run, task, expected)
    exported = load_file(samestep.export(result.run, "a.safetensors"))
    for weights in (exported, result.task.state_dict(), samestep.load(result.run).state_dict()):
        torch.testing.assert_close(weights, average.state_dict())
    val = torch.utils.data.default_collate([task.dataset("val")[i] for i in range(21)])
    assert result.metrics["loss"] == pytest.approx(average.loss(average(val), val)["loss"].item())


def test_sample_weights_decide_what_is_drawn(toy):
    class Weighted(Plain):
        def sample_weights(self):
            return [float(index in (3, 9)) for index in range(64)]

    toy(READ_LOG="read")
    samestep.train(Weighted)
    with open("read") as file:
        assert set(file.read().split()) == {"3", "9"}


def test_a_frozen_part_stays_frozen_through_validation():
    class Frozen(Busy):
        def train(self, mode=True):
            super().train(mode)
            self.net[1].eval().requires_grad_(False)
            return self

    layer = samestep.train(Frozen, "evaluate.every=2").task.net[1]
    assert layer.num_batches_tracked == 0 and torch.equal(layer.weight, torch.ones(16))


def test_a_model_that_cannot_take_channels_last_falls_back(capsys):
    class Viewing(Convolutional):
        def forward(self, batch):
            return self.net[-1](self.net[:5](batch["x"]).view(len(batch["x"]), -1))

    assert (
        samestep.train(Convolutional)
        .task.net[4]
        .weight.is_contiguous(memory_format=torch.channels_last)
    )
    result = samestep.train(Viewing)
    assert result.task.net[4].weight.is_contiguous() and "plain layout" in capsys.readouterr().err
    assert samestep.evaluate(result.run) == result.metrics


def test_the_first_batch_reaches_the_first_step_unspoilt_by_the_rehearsal():
    class InPlace(Plain):
        def augment(self, batch, rng):
            batch["x"] *= 2
            return batch

    task = fresh(Plain)
    batch = next(batches(task))
    expected = task.loss(task({"x": batch["x"] * 2}), batch)["loss"].item()
    assert losses(samestep.train(InPlace, steps=1).run) == [(1, expected)]


def test_adam_on_channels_last_weights_is_pytorchs_on_plain_ones():
    class Image(Plain):
        def layers(self, width):
            convolutions = nn.Conv2d(3, 4, 3, padding=1), nn.Tanh(), nn.Conv2d(4, 5, (1, 2))
            return nn.Sequential(nn.Unflatten(1, (3, 1, 2)), *convolutions, nn.Flatten())

    task = fresh(Image)
    expected = train_by_hand(task, torch.optim.Adam(task.parameters(), lr=0.02))
    result = samestep.train(Image, schedule={"name": "constant"})
    assert not result.task.net[1].weight.is_contiguous()
    assert_matches(result.run, task, expected)


@pytest.mark.parametrize("where", ["loss", "forward"])
def test_a_microbatch_with_an_empty_mask_adds_nothing_to_any_parameter(where):
    class Task(Plain):
        def __init__(self, config):
            super().__init__(config)
            self.gain = nn.Parameter(torch.ones(()))

        def mean(self, output, batch):
            return ((output * self.gain - 1).square() * batch["mask"]).sum() / batch["mask"].sum()

        def forward(self, batch):
            output = self.net(batch["x"])
            return self.mean(output, batch) if where == "forward" else output

        def loss(self, output, batch):
            loss = output if where == "forward" else self.mean(output, batch)
            return {"loss": loss, "weight": batch["mask"].sum()}

    task = fresh(Task)
    assert not task.dataset("train").mask.any(1).all()
    expected = train_by_hand(task, torch.optim.SGD(task.parameters(), 0.1, 0.9))
    assert_matches(samestep.train(Task, microbatch=1, **SGD).run, task, expected)


def test_a_weight_of_many_pixels_does_not_overflow_in_fp16():
    class Pixels(Plain):
        def loss(self, output, batch):
            return {"loss": super().loss(output, batch)["loss"], "weight": len(output) * 512**2}

    task = fresh(Plain)
    expected = train_by_hand(task, torch.optim.SGD(task.parameters(), 0.1, 0.9))
    run = samestep.train(Pixels, precision="fp16", microbatch=4, **SGD).run
    assert_matches(run, task, expected, tolerance=0.02)


def test_a_weight_that_is_used_many_times_is_cast_once():
    kept = set()

    class Looped(Plain):
        def forward(self, batch):
            def note(tensor):
                if tensor.numel() == 6 * 16:
                    kept.add((int(self.step), tensor.data_ptr()))
                return tensor

            kept.clear()
            with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
                return sum(self.net(batch["x"].requires_grad_()) for _ in range(10))

    samestep.train(Looped, precision="bf16", steps=1, val_samples=0)
    assert len(kept) == 1


def test_a_term_that_is_none_is_not_logged_and_one_that_is_text_is_refused():
    def task_with(term):
        return type("Task", (Plain,), {"loss": lambda s, o, b: Plain.loss(s, o, b) | {"aux": term}})

    assert "aux" not in records(samestep.train(task_with(None), run="a").run)[0]
    with pytest.raises(samestep.InputError, match="a str as 'aux'"):
        samestep.train(task_with("high"), run="b")


def test_a_strided_pointwise_convolution_over_rgb_stays_out_of_channels_last():
    """oneDNN would write past its workspace, and end the process or give a wrong gradient."""

    class Thin(Plain):
        def layers(self, width):
            picture = [nn.Linear(6, 3 * 32 * 32), nn.Unflatten(1, (3, 32, 32))]
            return nn.Sequential(
                *picture, nn.Conv2d(3, 5, 1, stride=2), nn.AvgPool2d(16), nn.Flatten()
            )

    result = samestep.train(
        Thin, steps=2, device="cpu", optimizer={"name": "sgd"}, schedule={"name": "constant"}
    )
    assert json.loads((result.run / "run.json").read_text())["choices"]["channels_last"] is False
    task = fresh(Thin, steps=2)
    train_by_hand(task, torch.optim.SGD(task.parameters(), 0.02, momentum=0.9))
    torch.testing.assert_close(samestep.load(result.run, "last").state_dict(), task.state_dict())
