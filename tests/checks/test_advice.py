"""Each task has one flaw. Changed as its finding advises, it passes `check` and trains."""

import os
import re
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import assert_resumes_exactly
from tasks import Plain, Points
from torch import nn
from torch.utils.data import StackDataset, Subset, get_worker_info

import samestep
from samestep.api.checking import findings_of


def complaints(task, **settings):
    """Up to the resume. The later findings only ever warn, and take the most time."""
    found = []
    with closing(findings_of(task, [], settings, None)) as findings:
        for finding in findings:
            found.append(finding)
            if finding.name == "resume":
                break
    return [finding for finding in found if finding.level != "ok"]


def assert_advised(task, name, level, pattern, **settings):
    found = complaints(task, **settings)
    assert [(finding.name, finding.level) for finding in found] == [(name, level)], found
    assert re.search(pattern, found[0].message), found[0].message


def assert_mended(task, **settings):
    assert complaints(task, **settings) == []
    assert_resumes_exactly(task, **settings)


def changing(change):
    """`Plain`, whose samples go through `change(task, sample)`."""

    class Task(Plain):
        def dataset(self, split):
            task = self

            class Changed(Points):
                def __getitem__(self, index):
                    return change(task, super().__getitem__(index))

            return Changed(64, 0) if split == "train" else Changed(21, 1)

    return Task


def assert_independent_of_microbatch(task):
    runs = [samestep.train(task, run=f"by-{n}", workers=0, microbatch=n) for n in (8, 3)]
    assert runs[0].metrics["loss"] == pytest.approx(runs[1].metrics["loss"], rel=1e-4)


# Noise


class Denoising(Plain):
    def layers(self, width):
        return nn.Sequential(nn.Linear(6, width), nn.Tanh(), nn.Linear(width, 6))

    def forward(self, batch):
        return self.net(batch["x"] + batch["noise"]), batch["noise"]

    def loss(self, output, batch):
        return F.mse_loss(*output)

    predict, score = samestep.Task.predict, samestep.Task.score


def noisy(batch):
    return batch | {"noise": torch.randn_like(batch["x"])}


@pytest.mark.slow
def test_diffusion_noise_goes_into_the_dataset_and_then_validates():
    class InForward(Denoising):
        def forward(self, batch):
            return super().forward(noisy(batch))

    class InAugment(Denoising):
        def augment(self, batch, rng):
            return batch | {"noise": rng.normal(shape=6)}

    class InDataset(changing(lambda task, sample: noisy(sample)), Denoising):
        pass

    assert_advised(InForward, "splitting", "warning", "Cannot tell.*dataset's __getitem__")
    assert_advised(InAugment, "validation", "fault", "'noise'.*not run augment.*__getitem__")
    assert_mended(InDataset)
    assert_independent_of_microbatch(InDataset)


@pytest.mark.slow
def test_an_augmentation_draws_from_its_rng():
    def task(draw):
        class Task(Plain):
            def augment(self, batch, rng):
                return batch | {"x": batch["x"] + draw(batch["x"], rng)}

        return Task

    flawed = task(lambda x, rng: torch.randn_like(x))
    assert_advised(flawed, "splitting", "warning", "In augment, draw only from its rng")
    assert_mended(task(lambda x, rng: rng.normal(shape=6)))


class Masking(Plain):
    def collate(self, samples):
        return super().collate(samples) | {"mask": torch.rand(len(samples), 5) < 0.5}

    def loss(self, output, batch):
        errors = (output - 1).square()[batch["mask"]]
        return {"loss": errors.mean(), "weight": batch["mask"].sum()}


@pytest.mark.slow
def test_masks_drawn_in_collate_go_into_the_dataset():
    class InDataset(changing(lambda task, x: x | {"mask": torch.rand(5) < 0.5})):
        loss = Masking.loss

    assert_advised(Masking, "repeatability", "warning", "collate draws.*__getitem__")
    assert_resumes_exactly(Masking)
    assert_mended(InDataset)
    assert_independent_of_microbatch(InDataset)


@pytest.mark.slow
def test_a_random_collate_does_not_hide_a_missing_weight():
    class Unweighted(Masking):
        def loss(self, output, batch):
            return super().loss(output, batch)["loss"]

    class WithText(Masking):
        def collate(self, samples):
            return super().collate(samples) | {"text": ["a"] * len(samples)}

    assert [(f.name, f.level) for f in complaints(Unweighted)][1:] == [("splitting", "fault")]
    assert "Cannot tell, since collate draws" in complaints(WithText)[1].message


# Data that depends on where and when it is read


def scaled(batch, factor):
    return batch | {"x": batch["x"] * factor}


@pytest.mark.slow
def test_a_curriculum_goes_into_augment():
    class InCollate(Plain):
        def collate(self, samples):
            return scaled(super().collate(samples), 1 if self.step < 10 else 2)

    class InAugment(Plain):
        def augment(self, batch, rng):
            return scaled(batch, 0.5 + self.progress)

    for task in (changing(lambda task, x: scaled(x, 0.5 + task.progress)), InCollate):
        assert_advised(task, "repeatability", "fault", r"step or progress.*augment\(\)")
    assert_mended(InAugment)


@pytest.mark.slow
def test_data_that_training_changes_goes_into_augment():
    class Adapting(Plain):
        def __init__(self, config):
            super().__init__(config)
            self.register_buffer("scale", torch.ones(()))

        def after_step(self, output):
            self.scale.mul_(0.9)

    class InDataset(changing(lambda task, x: scaled(x, task.scale)), Adapting):
        pass

    class InAugment(Adapting):
        def augment(self, batch, rng):
            return scaled(batch, self.scale)

    assert_advised(InDataset, "resume", "fault", r"Training changes what the dataset.*augment\(\)")
    assert_mended(InAugment)


@pytest.mark.slow
def test_what_differs_or_fails_in_workers_is_sound_without_them():
    class Local:
        """As a connection that serves only the process that made it."""

        def __init__(self):
            self.owner = os.getpid()

        def __call__(self, task, sample):
            if os.getpid() != self.owner:
                raise OSError("connection lost")
            return sample

    by_worker = changing(lambda task, x: scaled(x, 2 if get_worker_info() else 1))
    for task, cause in ((by_worker, ""), (changing(Local()), ".*connection lost")):
        pattern = rf"train/\d+.dat{cause}.* not the same in a data worker.*workers=0"
        assert_advised(task, "repeatability", "fault", pattern)
        assert complaints(task, workers=0) == []


def test_a_file_that_is_opened_where_it_is_first_read_is_no_fault():
    class Lazy(Points):
        opened_by = None

        def __getitem__(self, index):
            self.opened_by = self.opened_by or os.getpid()
            assert self.opened_by == os.getpid()
            return super().__getitem__(index)

    class Task(Plain):
        def dataset(self, split):
            return Lazy(64, 0) if split == "train" else None

    assert complaints(Task) == []


def test_a_collate_with_a_generator_of_its_own_making_is_a_fault():
    class Task(Plain):
        def collate(self, samples):
            return scaled(super().collate(samples), np.random.default_rng().random())

    assert_advised(Task, "repeatability", "fault", "What collate makes differs.*global")


@pytest.mark.slow
def test_classes_from_a_set_are_sorted(monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    source = """
import string, tasks
class Task(tasks.Plain):
    def dataset(self, split):
        numbers = {name: n for n, name in enumerate(ORDER(set(string.ascii_letters)))}
        points = tasks.Points(52, 0)
        rows = [points[i] | {"label": numbers[x] % 5} for i, x in enumerate(string.ascii_letters)]
        return rows if split == "train" else None
"""
    for order in ("list", "sorted"):
        Path(f"in_{order}.py").write_text(source.replace("ORDER", order))
    assert_advised("in_list.py:Task", "repeatability", "fault", "new Python process.*Sort.*set")
    assert complaints("in_sorted.py:Task") == []


def generating(make):
    class Task(Plain):
        def dataset(self, split):
            return make(split)

    return Task


def points(count, generator=None):
    x = torch.randn(count, 6, generator=generator)
    return StackDataset(x=x, label=x[:, :3].argmax(1), index=torch.arange(count))


@pytest.mark.slow
def test_generated_splits_are_cut_from_one_set_or_seeded_apart():
    sizes, parts = {"train": 64, "val": 32}, {"train": range(64), "val": range(64, 96)}
    alike = generating(lambda split: points(sizes[split]))
    assert_advised(alike, "overlap", "fault", "^32 validation.*same seed for every split")
    assert_mended(generating(lambda split: Subset(points(96), parts[split])))
    assert_mended(generating(lambda s: points(sizes[s], torch.Generator().manual_seed(len(s)))))


# Gradients and splitting


@pytest.mark.slow
def test_unused_weights_are_frozen_and_listed_ones_registered():
    def task(container, trained):
        class Task(Plain):
            def __init__(self, config):
                super().__init__(config)
                self.heads = container([nn.Linear(5, 5)])
                self.spare = nn.Linear(2, 2).requires_grad_(trained)

            def forward(self, batch):
                return self.heads[0](super().forward(batch))

        return Task

    assert_advised(task(nn.ModuleList, True), "gradients", "fault", r"requires_grad_\(False\)")
    assert "ModuleList" in complaints(task(list, False))[0].message
    assert_mended(task(nn.ModuleList, False))


@pytest.mark.slow
def test_samples_are_mixed_within_their_groups():
    class Anywhere(Plain):
        group_size = 2

        def augment(self, batch, rng):
            return batch | {"x": batch["x"] + batch["x"].roll(1, 0)}

    class InGroups(Anywhere):
        def augment(self, batch, rng):
            others = batch["x"].unflatten(0, (-1, 2)).roll(1, 1).flatten(0, 1)
            return batch | {"x": batch["x"] + others}

    assert_advised(Anywhere, "splitting", "fault", "mix only within those groups")
    assert_mended(InGroups)


@pytest.mark.slow
def test_class_weights_are_returned_as_the_weight():
    weights = torch.arange(1.0, 6)

    class Flawed(Plain):
        def loss(self, output, batch):
            return F.cross_entropy(output, batch["label"], weights)

    class Mended(Flawed):
        def loss(self, output, batch):
            return {"loss": super().loss(output, batch), "weight": weights[batch["label"]].sum()}

    assert_advised(Flawed, "splitting", "fault", 'denominator as "weight"')
    assert complaints(Mended) == []
    assert_independent_of_microbatch(Mended)


def sized(size):
    class Task(Plain):
        def forward(self, batch):
            return self.net(batch["x"].view(size(self, batch), 6))

    return Task


@pytest.mark.slow
def test_the_number_of_samples_is_taken_from_the_batch():
    flawed = sized(lambda task, batch: task.config.batch_size)
    assert_advised(flawed, "splitting", "fault", r"test_advice.py:\d+ raised.*from the batch")
    assert_mended(sized(lambda task, batch: len(batch["x"])))


def test_the_command_that_is_said_to_show_a_traceback_does():
    task = sized(lambda task, batch: 32)
    assert_advised(task, "gradients", "fault", "train` with batch_size=8 shows", batch_size=32)
    with pytest.raises(RuntimeError, match="invalid for input"):
        samestep.train(task, batch_size=8, workers=0)


@pytest.mark.slow
def test_the_microbatch_that_is_named_fits_and_is_not_named_again(toy):
    class Paired(Plain):
        group_size = 2

    toy(MEMORY=4)
    assert_advised(Paired, "gradients", "fault", "Give microbatch=4 ")
    assert complaints(Paired, microbatch=4) == []
    toy(MEMORY=3)
    assert_advised(Paired, "gradients", "fault", "even with 4 samples", microbatch=4)


# Resuming


class Based(Plain):
    def __init__(self, config):
        super().__init__(config)
        self.base = nn.Linear(6, 6).requires_grad_(False)

    def initialize(self):
        nn.init.eye_(self.base.weight)

    def forward(self, batch):
        return self.net(self.base(batch["x"]))


@pytest.mark.slow
def test_weights_from_initialize_stay_in_the_state_dict():
    class Trimmed(Based):
        def state_dict(self, *arguments, **options):
            state = super().state_dict(*arguments, **options)
            return {name: value for name, value in state.items() if not name.startswith("base.")}

        def load_state_dict(self, state, **options):
            return super().load_state_dict(state, strict=False)

    pattern = r"initialize\(\).* sets base.weight outside.*leave it in what state_dict\(\) returns"
    assert_advised(Trimmed, "resume", "fault", pattern)
    assert_mended(Based)


def test_a_fitted_buffer_is_registered_in_init():
    class Late(Plain):
        def initialize(self):
            self.register_buffer("scale", self.dataset("train").x.std())

        def forward(self, batch):
            return self.net(batch["x"] / self.scale)

    class Early(Late):
        def __init__(self, config):
            super().__init__(config)
            self.register_buffer("scale", torch.ones(()))

    assert_advised(Late, "resume", "fault", "sets scale outside.*in __init__")
    assert_mended(Early)


@pytest.mark.slow
def test_a_generator_of_the_model_gives_way_to_the_global_one():
    class Global(Plain):
        generator = None

        def after_step(self, output):
            with torch.no_grad():
                self.net[0].bias += torch.rand((), generator=self.generator)

    class Own(Global):
        def __init__(self, config):
            super().__init__(config)
            self.generator = torch.Generator().manual_seed(0)

    assert_advised(Own, "resume", "fault", "generator changes.*the global generators")
    assert_mended(Global)


@pytest.mark.slow
def test_what_dataset_leaves_on_the_task_is_there_as_in_a_run():
    class Task(Plain):
        def dataset(self, split):
            data = super().dataset(split)
            if split == "train":
                self.count, self.spread = len(data), float(data.x.std())
            return data

        def sample_weights(self):
            return torch.arange(1.0, self.count + 1)

        def forward(self, batch):
            return self.net(batch["x"] / self.spread)

    assert_mended(Task)


# Replaying and printing


def test_replay_names_the_data_setting_only_where_there_is_one(toy):
    class Fixed(Plain):
        class Config(samestep.Config):
            steps = 2
            workers = 0
            batch_size = 8
            samples: int = 64
            val_samples: int = 0
            noise: float = 0.0
            width: int = 4

    run = samestep.train(Fixed).run
    toy(SAMPLES=60)
    with pytest.raises(samestep.InputError, match=r"Put that back\.$"):
        samestep.replay(run, 1)
    toy()
    assert len(samestep.replay(run, 1).indices) == 8


@pytest.mark.parametrize("microbatch", ["auto", 4])
def test_replay_says_when_a_random_collate_drew_otherwise_in_the_run(capsys, microbatch):
    run = samestep.train(Masking, steps=2, workers=0, microbatch=microbatch).run
    samestep.replay(run, 1)
    assert ("other draws" in capsys.readouterr().err) == (microbatch == 4)


def test_a_finding_comes_before_the_later_ones_are_looked_for():
    calls = []

    class Task(Plain):
        def forward(self, batch):
            calls.append(1)
            return super().forward(batch)

    so_far = {finding.name: len(calls) for finding in findings_of(Task, [], {}, None)}
    assert 0 == so_far["overlap"] < so_far["gradients"] < so_far["resume"] < so_far["overfitting"]
