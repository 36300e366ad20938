"""Data that would differ from a plain loop's is noticed before step 1, or made to work."""

import multiprocessing
from pathlib import Path

import pytest
import torch
from helpers import records
from tasks import Plain, Points
from torch.utils.data import StackDataset, random_split

import samestep
from samestep.loading.loader import load
from samestep.loading.reading import EvaluationReader


def points(count):
    x = torch.randn(count, 6)
    return StackDataset(x=x, label=x[:, :3].argmax(1), index=torch.arange(count))


def with_blanks(count):
    data = points(count + count // 32)
    data.datasets["x"][:2] = 0
    return data


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "workers", "overlaps"),
    [
        (lambda split: points(64 if split == "train" else 32), 0, True),
        (lambda split: points(64 if split == "train" else 32), 1, True),
        (lambda split: random_split(points(96), [64, 32])[split != "train"], 0, False),
        (lambda split: with_blanks(64 if split == "train" else 32), 0, False),
    ],
)
def test_a_validation_set_generated_like_the_training_set_is_named(make, workers, overlaps):
    class Task(Plain):
        def dataset(self, split):
            return make(split)

    log = (samestep.train(Task, steps=1, workers=workers).run / "log.txt").read_text()
    assert ("also in the training data" in log) == overlaps


class Growing(Points):
    def __init__(self, task, grows):
        super().__init__(64, 0)
        self.task, self.grows = task, grows

    def __getitem__(self, index):
        sample = super().__getitem__(index)
        return sample | {"x": sample["x"] * (1 + self.grows * self.task.progress)}


class Curriculum(Plain):
    grows = 1

    def dataset(self, split):
        return Growing(self, self.grows) if split == "train" else None


def test_a_dataset_that_reads_the_clock_is_refused_where_it_would_not_see_it():
    with pytest.raises(samestep.InputError, match=r"step or progress.*augment\(\)"):
        samestep.train(Curriculum, run="run", workers=1)
    assert records("run") == []


@pytest.mark.slow
def test_such_a_run_goes_on_with_a_warning_without_workers_or_once_it_has_begun():
    samestep.train(Curriculum, run="run", workers=0, stop_after=2)
    assert samestep.train(Curriculum, run="run", workers=1).status == "finished"
    assert Path("run/log.txt").read_text().count("A resume is not exact") == 2


def test_a_dataset_may_hold_the_task():
    class Task(Curriculum):
        grows = 0

    assert "not exact" not in (samestep.train(Task, workers=1).run / "log.txt").read_text()


@pytest.mark.skipif(multiprocessing.get_start_method() != "fork", reason="needs forked workers")
def test_workers_do_not_share_their_place_in_a_file_that_the_dataset_has_opened():
    both_have_sought = multiprocessing.Barrier(2)

    class Archive:
        def __init__(self, file):
            self.file = file

        def __getitem__(self, index):
            self.file.seek(index)
            both_have_sought.wait(60)
            return self.file.read(1)

    Path("letters").write_bytes(b"a..d")
    with open("letters", "rb", buffering=0) as file:
        reader = EvaluationReader(Archive(file), list, [0, 3], 1, None, 0)
        read = [batch.microbatches for batch in load(reader, range(2), workers=2, pin=False)]
    assert read == [[[b"a"]], [[b"d"]]]
