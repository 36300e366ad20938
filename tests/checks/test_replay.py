import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from helpers import records, saved_steps
from tasks import BUSY, Busy, Plain, Points
from torch import nn
from torch.utils.checkpoint import checkpoint

import samestep

CULPRIT, MARK = 41, 1e3


def train(task, **settings):
    return samestep.train(task, **{"run": "run", "workers": 0, **settings}).run


def skipped_steps(run):
    return [record["step"] for record in records(run) if record.get("skipped")]


def recording(kind):
    """`kind`, and by step the last batch that its `forward` was given in training."""
    seen = {}

    class Task(kind):
        def forward(self, batch):
            if self.training:
                seen[int(self.step)] = batch
            return super().forward(batch)

    return Task, seen


class Weighted(Busy):
    def sample_weights(self):
        return torch.arange(64.0)


class Standardised(Plain):
    """Its augmentation needs what `initialize` fits."""

    def __init__(self, config):
        super().__init__(config)
        self.register_buffer("mean", torch.zeros(6))

    def initialize(self):
        self.mean.copy_(self.dataset("train").x.mean(0))

    def augment(self, batch, rng):
        return batch | {"x": batch["x"] - self.mean}


@pytest.mark.parametrize("kind", [Busy, Weighted, Standardised])
def test_a_replayed_batch_is_the_one_that_training_saw(kind):
    task, seen = recording(kind)
    run = train(task, checkpoint={"every": 5})
    for step in (1, 8, 9, 12):
        replayed = samestep.replay(run, step)
        torch.testing.assert_close(replayed.batch, seen[step], rtol=0, atol=0)
        assert replayed.indices == seen[step]["index"].tolist()
        assert replayed.sources == [f"train/{index}.dat" for index in replayed.indices]
        assert replayed.diagnosis is None


def test_the_replacement_of_an_unreadable_sample_is_listed(toy):
    toy(UNREADABLE=[CULPRIT])
    task, seen = recording(Plain)
    run = train(task, faults={"bad_samples": 1}, steps=8)
    listed = [samestep.replay(run, step).indices for step in range(1, 9)]
    assert listed == [seen[step]["index"].tolist() for step in range(1, 9)]
    assert not any(CULPRIT in indices for indices in listed)


def test_a_step_still_to_come_can_be_looked_at():
    task, seen = recording(Busy)
    coming = samestep.replay(train(task, stop_after=2), 11)
    train(task)
    torch.testing.assert_close(coming.batch, seen[11], rtol=0, atol=0)


@pytest.mark.parametrize("step", [0, 13])
def test_a_step_outside_the_run_is_refused(step):
    with pytest.raises(samestep.InputError, match=f"no step {step}.*1 to 12"):
        samestep.replay(train(Plain), step)


def test_other_data_is_refused(toy):
    run = train(Plain)
    toy(FINGERPRINT="second")
    with pytest.raises(samestep.InputError, match=r"not what .* trained on"):
        samestep.replay(run, 1)


# Steps that were skipped


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Marked(Plain):
    """One sample's last number is `value`. Only the faults of the subclasses mind that."""

    value = MARK

    def __init__(self, config):
        super().__init__(config)
        self.gate = Apply(lambda x: x)

    def layers(self, width):
        return nn.Sequential(
            nn.Linear(6, width), nn.BatchNorm1d(width), nn.Dropout(0.1), nn.Linear(width, 5)
        )

    def dataset(self, split):
        points = Points(64, 0)
        points.x[CULPRIT, 5] = self.value
        return points if split == "train" else None

    def forward(self, batch):
        return self.net(self.gate(batch["x"]))


def is_sound(batch):
    return (batch["x"][:, 5:] != MARK).float()


class InData(Marked):
    value = torch.nan


class InLayer(Marked):
    def __init__(self, config):
        super().__init__(config)
        self.gate = Apply(torch.exp)


class BetweenLayers(Marked):
    def forward(self, batch):
        return self.net(batch["x"] / is_sound(batch))


class InLoss(Marked):
    def loss(self, output, batch):
        each = F.cross_entropy(output, batch["label"], reduction="none")
        return (each / is_sound(batch)[:, 0]).mean()


class InBackward(Marked):
    """The root of zero is finite, but its slope is not."""

    def __init__(self, config):
        super().__init__(config)
        self.root = Apply(torch.sqrt)

    def forward(self, batch):
        return self.root(super().forward(batch).square() * is_sound(batch))


class InLossBackward(Marked):
    whole_batch_loss = True

    def loss(self, output, batch):
        return (output.square() * is_sound(batch)).sqrt().mean()


class BehindAMask(InLoss):
    """Every step has minus infinity in a layer and NaN in its batch, which do no harm."""

    def __init__(self, config):
        super().__init__(config)
        self.mask = Apply(lambda x: F.pad(x, (0, 1), value=-torch.inf))

    def collate(self, samples):
        return super().collate(samples) | {"age": torch.full((len(samples),), torch.nan)}

    def forward(self, batch):
        return self.mask(super().forward(batch))


class Recomputed(InBackward):
    def forward(self, batch):
        return checkpoint(super().forward, batch, use_reentrant=False)


@pytest.mark.parametrize(
    "settings",
    [{}, {"microbatch": 3, "optimizer": {"clip_norm": 1.0, "sam_rho": 0.05}}],
    ids=["plain", "divided"],
)
@pytest.mark.parametrize(
    ("task", "stage", "layer"),
    [
        (InData, "data", "forward"),
        (InLayer, "forward", "gate"),
        (BetweenLayers, "forward", "forward"),
        (InLoss, "loss", "loss"),
        (InBackward, "backward", "root"),
        (InLossBackward, "backward", "loss"),
        (BehindAMask, "loss", "loss"),
        (Recomputed, "backward", "root"),
    ],
)
def test_the_sample_and_the_first_layer_are_named(task, stage, layer, settings):
    run = train(task, steps=8, **settings)
    (step,) = skipped_steps(run)
    found = samestep.replay(run, step)
    assert (found.culprits, found.stage, found.layer) == ([CULPRIT], stage, layer)
    assert f"It starts with sample {CULPRIT} (train/{CULPRIT}.dat)." in found.diagnosis


class Drifting(Busy):
    """Fails only from the state that nine updates lead to."""

    def forward(self, batch):
        return super().forward(batch) / (self.updates != 9)


@pytest.mark.parametrize(("every", "steps_taken"), [(4, [9]), (100, range(1, 10))])
def test_training_is_taken_up_from_the_nearest_checkpoint(every, steps_taken):
    task, seen = recording(Drifting)
    run = train(task, checkpoint={"every": every, "keep": 9})
    seen.clear()
    found = samestep.replay(run, 10)
    assert [step for step in seen if step < 10] == list(steps_taken)
    assert found.culprits == found.indices
    assert "Every sample is affected" in found.diagnosis


def test_a_failed_run_can_be_replayed_at_the_step_that_its_error_names():
    with pytest.raises(samestep.RunError, match=r"replay .* --step 10"):
        train(Drifting, faults={"bad_steps": 2}, log={"every": 100})
    assert samestep.replay("run", 10).stage == "forward"


def test_a_step_that_is_finite_the_second_time_is_not_explained_away(toy):
    toy(NAN=[5])
    run = train(Plain)
    toy()
    found = samestep.replay(run, 5)
    assert (found.culprits, found.layer) == ([], None)
    assert "is finite when taken again" in found.diagnosis


def test_the_folder_is_unchanged_even_with_a_damaged_checkpoint():
    def files():
        return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}

    run = train(Drifting, checkpoint={"every": 4, "keep": 9})
    assert saved_steps(run) == [4, 8, 12]
    (run / "checkpoints" / "step-00000008" / "model.safetensors").write_bytes(b"damaged")
    before = files()
    assert samestep.replay(run, 10).stage == "forward"
    assert files() == before


def test_a_run_of_two_processes_is_replayed_in_their_parts():
    run = train(InLayer, steps=8)
    record = json.loads((run / "run.json").read_text())
    record["choices"]["hardware"] = record["choices"]["hardware"].replace("1 ×", "2 ×")
    (run / "run.json").write_text(json.dumps(record))
    sizes = set()
    with nn.modules.module.register_module_forward_pre_hook(
        lambda module, inputs: sizes.add(len(inputs[0])) if isinstance(module, Apply) else None
    ):
        found = samestep.replay(run, skipped_steps(run)[0])
    assert (sizes, found.culprits, len(found.batch["x"])) == ({4}, [CULPRIT], 8)


def test_the_command_lists_the_samples_and_the_cause(command):
    run = train(f"{__file__}:InLayer", steps=8)
    (step,) = skipped_steps(run)
    status, out, _ = command("replay", run, "--step", step)
    *samples, cause = out.splitlines()
    assert status == 0
    assert samples == [f"{i} train/{i}.dat" for i in samestep.replay(run, step).indices]
    assert "first seen in the layer gate" in cause


def test_json_is_one_object(command, toy):
    toy(READ_LOG="read.txt")
    run = train(BUSY, steps=3)
    read = [int(line) for line in Path("read.txt").read_text().split()]
    status, out, _ = command("replay", run, "--step", 3, "--json")
    printed = json.loads(out)
    assert (status, printed["step"], printed["indices"]) == (0, 3, read[16:24])
    assert printed["sources"][0] == f"train/{read[16]}.dat"
