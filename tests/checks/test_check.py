"""Each task here has exactly one fault, or only looks as if it had one."""

import itertools
import re
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from tasks import Busy, Contrastive, Gated, Masked, Mixing, Normed, Plain, Points
from torch import nn
from torch.utils.data import ConcatDataset, Subset

import samestep

NAMES = [
    "data",
    "repeatability",
    "overlap",
    "gradients",
    "splitting",
    "resume",
    "capture",
    "overfitting",
]


def complaints(task, **settings):
    return [finding for finding in samestep.check(task, **settings) if finding.level != "ok"]


def assert_only(name, level, pattern, task, **settings):
    found = complaints(task, **settings)
    assert [(finding.name, finding.level) for finding in found] == [(name, level)], found
    assert re.search(pattern, found[0].message), found[0].message


def with_data(train=lambda: Points(64, 0), val=lambda: Points(21, 1)):
    class Task(Plain):
        def dataset(self, split):
            return {"train": train, "val": val}[split]()

    return Task


@pytest.mark.slow
@pytest.mark.parametrize("task", [Plain, Busy, Masked, Contrastive, Normed, Mixing])
def test_a_sound_task_passes_every_examination(task):
    findings = samestep.check(task)
    assert [finding.name for finding in findings] == NAMES
    # The contrastive loss cannot fall below the entropy of its targets.
    examined = findings[:-1] if task is Contrastive else findings
    assert [finding for finding in examined if finding.level != "ok"] == []


# Data


@pytest.mark.parametrize(("switch", "split"), [("UNREADABLE", "train"), ("UNREADABLE_VAL", "val")])
def test_an_unreadable_sample_is_named_with_its_file(toy, switch, split):
    toy(**{switch: [17]})
    assert_only("data", "fault", rf"sample 17 \({split}/17.dat\).*bad header.*bad_samples", Plain)


def test_a_tolerated_unreadable_sample_only_warns(toy):
    toy(UNREADABLE=[17])
    assert_only("data", "warning", "train/17.dat", Plain, faults={"bad_samples": 1})


def test_a_dataset_that_cannot_be_built_is_a_fault_at_its_line():
    task = with_data(lambda: Path("labels.csv").read_text())
    assert_only("data", "fault", r"test_check.py:\d+ raised FileNotFoundError.*labels.csv", task)


def test_data_that_resolve_cannot_open_is_a_fault():
    class Task(Plain):
        @classmethod
        def resolve(cls, config, source):
            return config.replace(width=len(list(Path("pictures").iterdir())))

    assert_only("data", "fault", "FileNotFoundError.*pictures", Task)


def test_a_batch_that_a_run_would_refuse_is_a_fault():
    assert_only("data", "fault", "batch_size=100 is more than the 64", Plain, batch_size=100)
    assert_only("data", "fault", "groups of 2", Mixing, batch_size=31)


def test_an_empty_validation_set_is_a_fault():
    assert_only("data", "fault", "empty", with_data(val=list))


def test_a_sample_with_nan_is_named():
    def train():
        points = Points(64, 0)
        points.x[40, 5] = torch.nan
        return points

    assert_only("data", "warning", "NaN or infinity in train train/40.dat", with_data(train))


# Repeatability


class Unseeded(Points):
    def __getitem__(self, index):
        sample = super().__getitem__(index)
        return sample | {"x": sample["x"] + np.random.default_rng().normal()}


class Counting(Points):
    reads = 0

    def __getitem__(self, index):
        self.reads += 1
        return super().__getitem__(index) | {"label": self.reads % 3}


def listed_in_any_order():
    return Subset(Points(64, 0), np.random.default_rng().permutation(64))


@pytest.mark.slow
@pytest.mark.parametrize(
    "train", [lambda: Unseeded(64, 0), lambda: Counting(64, 0), listed_in_any_order]
)
def test_a_sample_that_differs_between_reads_is_a_fault(train):
    assert_only("repeatability", "fault", "differs between two reads.*global", with_data(train))


# Overlap


def leaky():
    return ConcatDataset([Points(20, 1), Subset(Points(64, 0), [33])])


def test_one_copied_sample_is_an_overlap():
    assert_only("overlap", "fault", "^1 validation sample.*sample 20", with_data(val=leaky))


def test_a_shared_file_is_an_overlap_however_it_is_augmented():
    task = with_data(lambda: Points(64, 0, noise=0.1), lambda: Subset(Points(64, 0), [5, 6]))
    assert_only("overlap", "fault", "^2 validation.*train/5.dat, train/6.dat", task)


def test_a_copy_is_found_through_the_unaugmented_training_set():
    def train():
        points = Points(64, 0, noise=0.1)
        points.for_evaluation = lambda: Points(64, 0)
        return points

    assert_only("overlap", "fault", "sample 20", with_data(train, leaky))


@pytest.mark.slow
def test_a_gallery_is_no_overlap_but_a_query_is():
    def probe(gallery):
        dataset = Subset(Points(64, 0), range(10)) if gallery == [0] else leaky()
        dataset.gallery = gallery
        return dataset

    assert complaints(with_data(val=lambda: probe([20]))) == []
    assert_only("overlap", "fault", "^9 validation", with_data(val=lambda: probe([0])))


def test_files_of_one_name_in_two_folders_are_no_overlap():
    class Numbered(Points):
        def source(self, index):
            return f"{index:04}.png"

    assert complaints(with_data(lambda: Numbered(64, 0), lambda: Numbered(21, 1))) == []


def test_blank_samples_in_both_splits_are_no_overlap():
    def with_blanks(count, seed):
        points = Points(count, seed)
        points.x[:3] = 0
        return points

    assert complaints(with_data(lambda: with_blanks(64, 0), lambda: with_blanks(21, 1))) == []


# Gradients


class Unused(Plain):
    def __init__(self, config):
        super().__init__(config)
        self.spare = nn.Linear(2, 2)


class Detached(Plain):
    def forward(self, batch):
        return self.net[2](self.net[:2](batch["x"]).detach())


class Ungrouped(Plain):
    def parameter_groups(self):
        return [{"params": self.net[2].parameters()}]


class Listed(Plain):
    def __init__(self, config):
        super().__init__(config)
        self.heads = [nn.Linear(5, 5)]

    def forward(self, batch):
        return self.heads[0](super().forward(batch))


class Rooted(Plain):
    def forward(self, batch):
        return super().forward(batch).sub(9).sqrt()


class Misshapen(Plain):
    def layers(self, width):
        return nn.Linear(7, 5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "pattern"),
    [
        (Unused, "^spare.weight, spare.bias got no gradient.*requires_grad_"),
        (Detached, "^net.0.weight, net.0.bias got no gradient"),
        (Ungrouped, "^net.0.weight, net.0.bias would never be updated.*parameter_groups"),
        (Listed, "in heads get a gradient, but are neither updated nor saved.*ModuleList"),
        (Rooted, r"None of the first \d+ steps is finite.*first seen in forward\(\)"),
    ],
)
def test_weights_that_would_not_be_trained_are_a_fault(task, pattern):
    assert_only("gradients", "fault", pattern, task)


def test_pytorchs_own_error_is_quoted_with_the_tasks_line():
    with pytest.raises(RuntimeError) as raised:
        nn.Linear(7, 5)(torch.zeros(8, 6))
    pattern = rf"tasks.py:\d+ raised RuntimeError: {re.escape(str(raised.value))}"
    assert_only("gradients", "fault", pattern, Misshapen)


def test_a_gradient_that_stays_zero_warns():
    class Task(Unused):
        def forward(self, batch):
            return super().forward(batch) + 0 * self.spare(batch["x"][:, :2]).sum(1, keepdim=True)

    assert_only("gradients", "warning", "spare.weight, spare.bias was zero", Task)


def test_a_frozen_layer_needs_no_gradient():
    class Task(Unused):
        def __init__(self, config):
            super().__init__(config)
            self.spare.requires_grad_(False)

    assert complaints(Task) == []


def test_a_layer_that_one_sample_in_hundreds_uses_gets_its_gradient():
    class Task(Gated):
        def forward(self, batch):
            return super().forward(batch | {"index": (batch["index"] != 7).long()})

    assert_only("capture", "warning", "on the host", Task, samples=400)


# Splitting


class Coupled(Contrastive):
    whole_batch_loss = False

    def loss(self, output, batch):
        logits = output["a"] @ output["b"].T / self.temperature
        return F.cross_entropy(logits, torch.arange(len(logits)))

    def after_step(self, output):
        pass


class Unweighted(Masked):
    def loss(self, output, batch):
        return super().loss(output, batch)["loss"]


class ClassWeighted(Plain):
    def loss(self, output, batch):
        return F.cross_entropy(output, batch["label"], torch.arange(1.0, 6))


class Summed(Plain):
    def loss(self, output, batch):
        return F.cross_entropy(output, batch["label"], reduction="sum")


class MixedInTraining(Plain):
    def forward(self, batch):
        x = batch["x"]
        return self.net(x + 0.1 * x.roll(1, 0) if self.training else x)


class CoupledWithDropout(Coupled):
    def forward(self, batch):
        return super().forward({"x": F.dropout(batch["x"], 0.1, self.training)})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "fix"),
    [
        (Coupled, "whole_batch_loss = True"),
        (CoupledWithDropout, "whole_batch_loss = True"),
        (Unweighted, '"weight"'),
        (ClassWeighted, '"weight"'),
        (Summed, "make it a mean"),
        (MixedInTraining, "group_size"),
    ],
)
def test_a_gradient_that_depends_on_the_split_is_a_fault(task, fix):
    assert_only("splitting", "fault", f"^Splitting the batch changes the gradient.*{fix}", task)


def test_the_fix_that_is_named_mends_a_coupled_loss():
    class Task(Coupled):
        whole_batch_loss = True

    assert complaints(Task) == []


def test_a_part_with_nothing_to_average_is_a_fault():
    class Task(Unweighted):
        def collate(self, samples):
            batch = super().collate(samples)
            return batch | {"mask": (torch.arange(len(samples)) > 3)[:, None].expand(-1, 5)}

    assert_only("splitting", "fault", "non-finite", Task)


def test_randomness_that_cannot_be_turned_off_leaves_splitting_undecided():
    class Task(Plain):
        def forward(self, batch):
            return self.net(batch["x"] + 0.1 * torch.randn_like(batch["x"]))

    assert_only("splitting", "warning", "Cannot tell", Task)


# Resuming


def assert_resume_finding(level, pattern, task):
    """A tensor in a plain attribute also keeps the step from being captured."""
    (found,) = [finding for finding in complaints(task) if finding.name != "capture"]
    assert (found.name, found.level) == ("resume", level)
    assert re.search(pattern, found.message), found.message


class Centred(Plain):
    """Its running centre is a plain tensor."""

    def __init__(self, config):
        super().__init__(config)
        self.centre = torch.zeros(5)

    def forward(self, batch):
        return super().forward(batch) - self.centre

    def after_step(self, output):
        self.centre.lerp_(output.mean(0), 0.1)


class NotPersistent(Centred):
    def __init__(self, config):
        super().__init__(config)
        del self.centre
        self.register_buffer("centre", torch.zeros(5), persistent=False)


class Fitted(Plain):
    def initialize(self):
        self.scale = self.dataset("train").x.std()

    def forward(self, batch):
        return self.net(batch["x"] / self.scale)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "pattern"),
    [
        (Centred, "centre changes outside the state_dict.*register_buffer"),
        (NotPersistent, "centre changes outside the state_dict"),
        (Fitted, r"initialize\(\).* sets scale outside the state_dict.*register_buffer"),
    ],
)
def test_state_outside_the_state_dict_is_a_fault(task, pattern):
    assert_resume_finding("fault", pattern, task)


def test_a_global_counter_is_a_fault():
    calls = itertools.count()

    class Task(Busy):
        def after_step(self, output):
            self.centre.fill_(next(calls))

    found = {finding.name: finding for finding in complaints(Task)}
    assert found["resume"].level == "fault"
    assert "a global variable" in found["resume"].message


def test_state_that_has_no_effect_yet_only_warns():
    class Task(Centred):
        def forward(self, batch):
            return self.net(batch["x"]) - self.centre * (self.step > 1000)

    assert_resume_finding("warning", "A resume loses centre", Task)


def test_a_cache_filled_by_the_first_step_is_no_state():
    class Task(Plain):
        table = None

        def forward(self, batch):
            if self.table is None:
                self.table = torch.arange(5) / 10
            return super().forward(batch) + self.table

    assert complaints(Task) == []


# Capture and overfitting


class Reading(Plain):
    def loss(self, output, batch):
        return super().loss(output, batch) | {"peak": output.max().item()}


class Squashed(Plain):
    def forward(self, batch):
        return super().forward(batch).softmax(1)


def test_a_step_that_cannot_be_captured_warns():
    assert_only("capture", "warning", r"CUDA graph: test_check.py:\d+ reads a tensor", Reading)


def test_a_batch_that_cannot_be_overfitted_warns(monkeypatch):
    monkeypatch.setattr("samestep.checks.steps._OVERFIT_SECONDS", 600)
    assert_only("overfitting", "warning", "in 200 steps.*optimizer.lr", Squashed)


def test_a_slow_step_leaves_overfitting_undecided(monkeypatch):
    monkeypatch.setattr("samestep.checks.steps._OVERFIT_SECONDS", 0)
    assert_only("overfitting", "warning", "too few steps to tell. --overfit 200", Plain)


def test_overfit_does_only_that_for_as_long_as_asked():
    (finding,) = samestep.check(Unused, overfit=300)
    assert (finding.name, finding.level) == ("overfitting", "ok")
    assert float(re.search(r"to (\S+) in 300 steps", finding.message)[1]) < 0.01


def test_overfit_needs_a_step():
    with pytest.raises(samestep.InputError, match="overfit=0"):
        samestep.check(Plain, overfit=0)


# The command


def test_microbatch_limits_the_memory_that_a_check_needs(toy):
    toy(MEMORY=4)
    assert_only("gradients", "fault", "Out of memory.*microbatch=", Plain)
    assert complaints(Plain, microbatch=4) == []


@pytest.mark.slow
def test_a_fault_exits_2_and_every_finding_is_printed(command):
    status, out, errors = command("check", f"{__file__}:Summed")
    assert (status, errors.splitlines()[-1]) == (2, "Error: The check found faults: splitting.")
    assert re.findall(r"^(?:ok|fault) +(\w+):", out, re.MULTILINE) == NAMES


@pytest.mark.parametrize("arguments", [["Reading"], ["Squashed", "--overfit", "20"]])
def test_a_warning_exits_0(command, arguments):
    status, out, _ = command("check", f"{__file__}:{arguments[0]}", *arguments[1:])
    assert (status, out.count("warning ")) == (0, 1)


@pytest.mark.slow
def test_no_run_folder_is_made_or_touched():
    def files():
        return {path: path.stat().st_mtime_ns for path in Path().rglob("*")}

    samestep.check(Busy)
    samestep.check(Busy, run="new")
    assert files() == {}
    samestep.train(Busy, run="old", stop_after=3, workers=0)
    before = files()
    assert complaints("old") == complaints(Busy, run="old") == []
    assert files() == before


def test_the_rounding_of_bfloat16_weights_is_no_fault_of_the_loss():
    class Halved(Plain):
        def layers(self, width):
            return super().layers(width).bfloat16()

        def forward(self, batch):
            return self.net(batch["x"].bfloat16()).float()

        def predict(self, batch):
            return super().predict(batch | {"x": batch["x"].bfloat16()})

    class Summed(Halved):
        def loss(self, output, batch):
            return F.cross_entropy(output, batch["label"], reduction="sum")

    assert complaints(Halved) == []
    assert_only("splitting", "fault", "make it a mean", Summed)


def test_it_gives_the_warnings_of_train():
    slow_average = {"ema": 0.999}
    assert_only("settings", "warning", "99% the initial weights", Plain, optimizer=slow_average)


def test_a_misspelt_criterion_is_a_fault():
    assert_only("validation", "fault", "the scores are", Plain, evaluate={"best": "max:acuracy"})
