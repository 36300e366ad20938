"""`__getitems__` is used where it gives what `__getitem__` gives, and nowhere else."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import assert_same_run
from tasks import Plain, switch
from torch.utils.data import ConcatDataset, Subset

import samestep
from samestep.loading import hugging_face
from samestep.loading.order import Order
from samestep.loading.reading import EvaluationReader, TrainingReader

STEPS = 30


class Rows:
    def __init__(self):
        self.singly = 0

    def __len__(self):
        return 400

    def row(self, index):
        return {"x": torch.full((1 + index % 5,), float(index)), "name": f"row {index}"}

    def __getitem__(self, index):
        self.singly += 1
        return self.row(index)

    def __getitems__(self, indices):
        return [self.row(index) for index in indices]


class OneByOne:
    def __init__(self, dataset):
        self.dataset = dataset

    def __len__(self):
        return len(self.dataset)

    def __getitem__(self, index):
        return self.dataset[index]


def read(dataset):
    order = Order(len(dataset), 16, seed=0)
    training = TrainingReader(dataset, list, order, [(4, 10), (10, 16)], tolerated=9)
    evaluation = EvaluationReader(dataset, list, range(len(dataset)), 50, None, seed=0)
    batches = [*map(training, range(1, STEPS + 1)), *map(evaluation, range(len(dataset) // 50))]
    return repr([(b.microbatches, b.indices, [x.sample for x in b.unreadable]) for b in batches])


@pytest.mark.parametrize(
    "wrap", [lambda x: x, lambda x: Subset(x, range(399, 0, -1)), lambda x: ConcatDataset([x, x])]
)
def test_after_a_trial_samples_are_read_together(wrap):
    assert read(wrap(rows := Rows())) == read(wrap(OneByOne(Rows())))
    assert 2 * 64 <= rows.singly < 200


def drawing(draw):
    class Drawing(Rows):
        def row(self, index):
            return super().row(index) | ({"noise": float(draw())} if index > 390 else {})

    return Drawing


OWN = np.random.default_rng()


class Stored(Rows):
    generator = random.Random()

    def row(self, index):
        return self.generator.random() if index > 390 else 0.0


class Peeking(Rows):
    def row(self, index):
        return np.random.default_rng(torch.initial_seed()).random()


class Padding(Rows):
    def __getitems__(self, indices):
        rows = super().__getitems__(indices)
        padded = torch.nn.utils.rnn.pad_sequence([row["x"] for row in rows], batch_first=True)
        return [row | {"x": x} for row, x in zip(rows, padded, strict=True)]


class Collating(Rows):
    def __getitems__(self, indices):
        return {"name": [f"row {index}" for index in indices]}


class Overriding(Rows):
    def __getitem__(self, index):
        return self.row(index) | ({"name": "rare"} if index == 399 else {})


class Damaged(Rows):
    def row(self, index):
        if index in (7, 350):
            raise OSError("bad header")
        return super().row(index)


class Unfinished(Rows):
    def __getitems__(self, indices):
        raise NotImplementedError


DRAWS = [random.random, np.random.rand, lambda: torch.rand(()), lambda: OWN.random()]


@pytest.mark.parametrize(
    "kind",
    [*map(drawing, DRAWS), Stored, Peeking, Padding, Collating, Overriding, Damaged, Unfinished],
)
def test_samples_never_differ_from_those_read_one_by_one(kind):
    assert read(kind()) == read(OneByOne(kind()))


# Hugging Face


@pytest.fixture(scope="module")
def table():
    datasets = pytest.importorskip("datasets")

    def table(rows=400, **changed):
        x = np.random.default_rng(0).normal(size=(rows, 6)).astype(np.float32)
        columns = {"x": x, "label": x[:, :3].argmax(1), "index": np.arange(rows)}
        return datasets.Dataset.from_dict(columns | changed)

    return table


def pad_alike(rows):
    return {"longest": [max(rows["index"]) > 398] * len(rows["index"])}


@pytest.mark.slow
@pytest.mark.parametrize("form", [None, "torch", "numpy", "missing value", "transform"])
def test_a_hugging_face_dataset_gives_the_same_samples(table, form, monkeypatch):
    if form == "missing value":
        dataset = table(index=[*range(399), None]).with_format("numpy")
    else:
        dataset = table().with_transform(pad_alike) if form == "transform" else table()
        dataset = dataset if form == "transform" else dataset.with_format(form)
    expected, calls = read(OneByOne(dataset)), []
    fetch = type(dataset).__getitem__
    monkeypatch.setattr(type(dataset), "__getitem__", lambda *a: calls.append(a) or fetch(*a))
    assert read(dataset) == expected
    assert (len(calls) < 12 * STEPS) == (form != "transform")


@pytest.mark.slow
def test_a_table_is_digested_without_touching_its_transform(table):
    class Holder:
        held = None

        def transform(self, rows):
            return {"seen": rows["index"]}

    dataset = table().with_transform((holder := Holder()).transform)
    holder.held = (x for x in ())  # It cannot be copied.
    assert hugging_face.tables_in(dataset).rows == hugging_face.tables_in(table()).rows
    assert dataset[3] == {"seen": 3}


@pytest.fixture
def on_table(table):
    class OnTable(Plain):
        def dataset(self, split):
            if split != "train":
                return None
            labels = table(64)["label"][:]
            labels[41] = (labels[41] + switch("RELABELLED", 0)) % 3
            held = (x for x in ())  # It cannot be pickled, so the _fingerprint is random.
            rows = table(64, label=labels).map(lambda row: row if held else None)
            return Subset(rows.with_format("torch"), range(64))

    return OnTable


@pytest.mark.slow
def test_a_resume_refuses_a_changed_table_but_not_a_new_fingerprint_alone(on_table, toy):
    samestep.train(on_table, run="a", stop_after=3)
    toy(RELABELLED=1)
    with pytest.raises(samestep.InputError, match="_fingerprint differs, and so do its rows"):
        samestep.train(on_table, run="a")
    with pytest.raises(samestep.InputError, match="not what"):
        samestep.replay("a", 2)
    toy()
    before = json.loads(Path("a/run.json").read_text())["tables"]
    for run in ("a", "straight"):
        samestep.train(on_table, run=run)
    assert json.loads(Path("a/run.json").read_text())["tables"][0] != before[0]
    assert_same_run("straight", "a")


@pytest.mark.slow
def test_a_table_too_large_to_compare_goes_on_with_a_warning(on_table, monkeypatch, caplog):
    monkeypatch.setattr(hugging_face, "_RUNS", 4)
    monkeypatch.setattr(hugging_face, "_MOST_ROWS", 8)
    samestep.train(on_table, run="a", stop_after=3)
    samestep.train(on_table, run="a")
    assert "too large to compare them all" in caplog.text


@pytest.mark.slow
def test_a_run_from_before_tables_were_recorded_goes_on(on_table):
    samestep.train(on_table, run="a", stop_after=3)
    record = json.loads(Path("a/run.json").read_text())
    assert record.pop("tables") and record["fingerprint"] is None
    Path("a/run.json").write_text(json.dumps(record))
    assert samestep.train(on_table, run="a").status == "finished"


def test_any_other_dataset_with_a_private_fingerprint_is_held_to_it(toy):
    class Marked(Plain):
        def dataset(self, split):
            dataset = OneByOne(super().dataset(split))
            dataset._fingerprint = switch("FINGERPRINT", "first")
            return dataset

    samestep.train(Marked, run="a", stop_after=3)
    toy(FINGERPRINT="second")
    with pytest.raises(samestep.InputError, match="_fingerprint differs"):
        samestep.train(Marked, run="a")
