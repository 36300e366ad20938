"""What `dataset(split)` returns in the place of a dataset is refused at once, with a fix."""

import pytest
import torch
from tasks import Plain, Points
from torch.utils.data import ConcatDataset, DataLoader, StackDataset, Subset

import samestep

POINTS = Points(21, 1)
PART = Subset(POINTS, range(10))
ROWS = [POINTS[index] for index in range(21)]
COLUMNS = {"x": POINTS.x, "label": POINTS.x[:, :3].argmax(1), "index": torch.arange(21)}


def validating_on(data, base=Plain):
    class Task(base):
        def dataset(self, split):
            return data if split == "val" else super().dataset(split)

    return Task


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([PART, PART], "a list of 2 Subsets.*ConcatDataset"),
        ((POINTS, POINTS), "a tuple of 2 Points.*ConcatDataset"),
        ([DataLoader(PART)], "a list of 1 DataLoaders"),
        (DataLoader(PART), r"a DataLoader. Return its \.dataset"),
        (COLUMNS, "a dict with the keys 'x', 'label', 'index'.*StackDataset"),
        ((COLUMNS["x"], COLUMNS["label"]), "a tuple of 2 arrays.*StackDataset"),
        ("val.csv", "the str 'val.csv'"),
        (Points, "the class Points"),
        (iter(ROWS), "a list_iterator.*__len__ and __getitem__"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_no_dataset_is_refused_before_any_step(toy, data, message):
    toy(RAISE=[1])
    with pytest.raises(samestep.InputError, match=rf"dataset\('val'\) returned {message}"):
        samestep.train(validating_on(data), workers=0)


def test_a_dict_of_datasets_is_refused_for_training():
    class Named(Plain):
        def dataset(self, split):
            return {"web": PART, "code": POINTS}

    with pytest.raises(samestep.InputError, match=r"a dict of datasets \('web', 'code'\).*mix"):
        samestep.train(Named)


@pytest.mark.parametrize(
    ("data", "count"),
    [
        (ConcatDataset([PART, POINTS]), 31),
        (StackDataset(**COLUMNS), 21),
        (dict(enumerate(ROWS)), 21),
        (ROWS[:2], 2),
    ],
)
def test_the_fixes_and_plain_containers_of_samples_are_datasets(data, count):
    assert samestep.train(validating_on(data), steps=1, workers=0).metrics["count"] == count


def test_with_its_own_collate_a_task_may_have_datasets_for_samples():
    class Episodes(Plain):
        def dataset(self, split):
            return [Subset(POINTS, [index]) for index in range(21)]

        def collate(self, samples):
            return super().collate([episode[0] for episode in samples])

    assert samestep.train(Episodes, steps=1, workers=0).metrics["count"] == 21
    with pytest.raises(samestep.InputError, match="a list of 2 Subsets"):
        samestep.train(validating_on([PART, PART], Episodes), workers=0)
