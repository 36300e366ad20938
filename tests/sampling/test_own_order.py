"""What the engine does with a dataset's `index_at`, and with the datasets inside the helpers."""

import pickle
import random
from collections import Counter

import numpy as np
import pytest
import torch
from helpers import assert_resumes_exactly, last_state, records
from sampling_tasks import Composed
from shard_files import number_in, write_numbers
from tasks import Plain, Points
from torch.utils.data import ConcatDataset, Subset

import samestep
from samestep.data import Shards, by_length, fold, mix, pack
from samestep.engine.identity import note_training_data
from samestep.loading.feed import order_of
from samestep.loading.reading import TrainingReader
from samestep.run.folder import Record


class Ordered(list):
    def __init__(self, samples, index_at):
        super().__init__(samples)
        self.index_at = index_at


class Damaged(list):
    """Multiples of 3 cannot be read."""

    def __getitem__(self, index):
        if (sample := super().__getitem__(index)) % 3 == 0:
            raise OSError("bad header")
        return sample


class Holder:
    def __init__(self, inner):
        self.inner = inner

    def __len__(self):
        return len(self.inner)


def order(dataset, weights=None, **settings):
    task = Plain(Plain.Config(**settings))
    task.sample_weights = lambda: weights
    return order_of(task, dataset)


def reader(dataset, size=8):
    return TrainingReader(dataset, list, order(dataset, batch_size=size), [(0, size)], 100)


def task_on(train, val=None):
    class Given(Plain):
        def dataset(self, split):
            return {"train": train, "val": val}.get(split)

    return Given


@pytest.mark.parametrize("form", [np.int32, torch.tensor, np.ndarray.tolist])
@pytest.mark.parametrize("step", [1, 2, 700, 10**12])
def test_a_step_reads_its_own_positions_also_beyond_the_dataset(form, step):
    dataset = Ordered(range(5), lambda positions, seed: form((positions + seed) % 5))
    expected = [(position + 3) % 5 for position in range((step - 1) * 7, step * 7)]
    assert order(dataset, batch_size=7, seed=3).indices(step) == expected


@pytest.mark.parametrize(
    ("index_at", "message"),
    [
        (lambda positions, seed: positions, "returned 5 for position 5"),
        (lambda positions, seed: -(positions % 2), "returned -1 for position 1"),
        (lambda positions, seed: range(5), r"shape \(5,\)"),
        (lambda positions, seed: positions % 5.0, "float64"),
        (lambda positions, seed: None, "one whole number for each"),
        (lambda positions, seed: np.random.randint(5, size=len(positions)), "same positions"),
        (lambda at, seed: np.random.default_rng(seed).integers(5, size=len(at)), "same positions"),
    ],
)
def test_a_wrong_index_at_is_refused_before_any_step(index_at, message):
    for dataset in (Ordered(range(5), index_at), mix([Ordered(range(5), index_at)], [1])):
        with pytest.raises(samestep.InputError, match=message):
            order(dataset)


def test_a_method_of_that_name_for_another_purpose_is_not_the_order(caplog):
    dataset = Ordered(range(20), lambda time: 0)
    assert order(dataset).indices(3) == order(range(20)).indices(3)
    assert "does not take (positions, seed)" in caplog.text


def test_what_contradicts_an_order_is_refused():
    mixture = mix([range(9), range(9)], [3, 1])
    with pytest.raises(samestep.InputError, match=r"sample_weights\(\), but .* from mix"):
        order(mixture, weights=[1] * 18)
    with pytest.raises(samestep.InputError, match="batches of 4, but the run has batch_size=8"):
        order(fold(by_length(range(20), range(20), 4), 0, 2)[0])
    for wrapper in (Subset(mixture, range(9)), ConcatDataset([[0], Subset(mixture, range(9))])):
        with pytest.raises(samestep.InputError, match="Subset around mix would lose its order"):
            order(wrapper)


def test_a_fold_of_an_ordinary_dataset_takes_sample_weights():
    assert order(fold(range(6), 0, 2)[0], weights=[0, 1, 0]).indices(1) == [1] * 8


def test_a_wrapper_that_hides_an_order_is_named(caplog):
    shards = Shards(write_numbers("web", [9]))
    order(ConcatDataset([shards, shards]))
    order(holder := Holder(mix([shards], [1])))
    holder.index_at = None
    assert order(holder).indices(4) == order(range(9)).indices(4)
    holder.index_at = holder.inner.index_at
    assert order(holder).indices(4) == order(holder.inner).indices(4)
    first, second = caplog.messages
    assert "ConcatDataset around Shards" in first and "Holder has no index_at" in second


def test_an_unreadable_sample_is_replaced_from_its_own_source():
    inner = mix([Damaged(range(100, 110)), Damaged(range(200, 290)), [300]], [1, 2, 0])
    mixture = mix([Damaged(range(10)), inner], [5, 3])
    for dataset in (mixture, by_length(mixture, np.arange(111) % 5, 8)):
        batches = list(map(reader(dataset), range(1, 14)))
        counts = Counter(sample // 100 for batch in batches for sample in batch.microbatches[0])
        assert counts == {0: 65, 1: 13, 2: 26} and any(batch.unreadable for batch in batches)


def test_a_replacement_is_a_sample_that_the_order_has_reached():
    dataset = Damaged(range(10_000))
    dataset.index_at = lambda positions, seed: 2 * positions % 10_000
    for step in (2, 50, 400):
        samples = reader(dataset)(step).microbatches[0]
        assert len(samples) == 8 and all(x % 2 == 0 and x < 16 * step for x in samples)


def test_the_optional_members_of_the_parts_show_through(toy):
    noisy, plain = Points(8, 0, noise=1.0), Points(8, 0)
    noisy.for_evaluation, noisy.if_slow = lambda: plain, "Pack them."

    def whole(part):
        packs = pack(part, [1] * 8, 1)
        return fold(by_length(mix([[[0]] * 2, packs], [1, 1]), [1] * 10, 2), 0, 2)[0]

    dataset = whole(noisy)
    (sample,) = dataset.for_evaluation()[-1]
    assert torch.equal(sample["x"], plain.x[sample["index"]]) and dataset.if_slow == "Pack them."
    assert dataset.source(len(dataset) - 1) == f"train/{sample['index']}.dat"
    toy(FINGERPRINT="second")
    assert dataset.fingerprint == whole(plain).fingerprint != whole(Points(8, 0)).fingerprint


class Drawing(list):
    def __init__(self):
        super().__init__([0])
        self.generator = random.Random()

    def __getitem__(self, index):
        return self.generator.random()


@pytest.mark.parametrize("count", [2, 100])
@pytest.mark.parametrize(
    "join",
    [
        lambda parts: mix(parts, [1] * len(parts)),
        lambda parts: mix([pack(ConcatDataset(parts), [1] * len(parts), 2)], [1]),
    ],
)
def test_generators_inside_the_helpers_are_seeded_for_each_sample(count, join):
    first, second = (reader(join([Drawing() for _ in range(count)]))(3) for _ in range(2))
    assert first == second and len(set(draws := np.ravel(first.microbatches))) == len(draws)


def test_the_parts_of_a_mixture_are_read_in_batches():
    class Counted(list):
        calls = 0

        def __getitems__(self, indices):
            self.calls += 1
            return [self[index] for index in indices]

    dataset = fold(mix(parts := [Counted(range(50)), Counted(range(50, 99))], [1, 1]), 0, 3)[0]
    batch = reader(dataset)(1)
    assert batch.microbatches == [[dataset[index] for index in batch.indices]]
    assert [part.calls for part in parts] == [1, 1]


@pytest.mark.slow
def test_a_changed_hugging_face_table_is_noticed_through_the_helpers():
    datasets = pytest.importorskip("datasets")

    def mixture(last):
        table = datasets.Dataset.from_dict({"x": [1, 2, last], "length": [1, 1, 2]})
        return mix([pack(table, table["length"], 2), [[0]]], [1, 1])

    record = Record.model_construct(samples=None, fingerprint=None, tables=None)
    note_training_data(record, mixture(3))
    assert note_training_data(record, mixture(3)) is None
    assert "its rows" in note_training_data(record, mixture(4))


def test_a_reader_of_shards_reads_the_same_after_pickling():
    here = reader(mix([Shards(write_numbers("web", [5, 5]), number_in), range(3)], [1, 1]))
    assert here(2) == pickle.loads(pickle.dumps(here))(2)


@pytest.mark.parametrize("split", ["train", "val"])
def test_packs_need_a_collate(split):
    splits = {"train": Points(64, 0), split: pack(Points(64, 1), [1] * 64, 2)}
    with pytest.raises(samestep.InputError, match="method collate"):
        samestep.train(task_on(**splits), run="a")
    assert not records("a")


def test_validation_reads_each_sample_of_a_mixture_once():
    val = mix([Points(5, 1), Points(16, 1)], [1, 0])
    samestep.train(task_on(Points(64, 0), val), run="a", steps=1)
    samestep.train(task_on(Points(64, 0), ConcatDataset(val.parts)), run="b", steps=1)
    assert records("a", "val") == records("b", "val") and records("a", "val")[0]["count"] == 21


def test_other_weights_are_other_data():
    def train(weights, **settings):
        samestep.train(task_on(mix([Points(9, 0), Points(9, 2)], weights)), run="a", **settings)

    train([3, 1], stop_after=1)
    with pytest.raises(samestep.InputError, match="fingerprint differs"):
        train([1, 1])


@pytest.mark.slow
def test_all_helpers_together_resume_exactly_and_pass_the_check():
    write_numbers("web", [8] * 12)
    assert_resumes_exactly(Composed, steps=14, microbatch=3)
    assert [each for each in samestep.check(Composed) if each.level == "fault"] == []


@pytest.mark.slow
def test_two_processes_and_replay_read_the_batches_of_one_process():
    write_numbers("web", [8] * 12)
    for processes in (1, 2):
        samestep.train(Composed, run=f"on-{processes}", processes=processes, seed=3)
    torch.testing.assert_close(last_state("on-2", "model"), last_state("on-1", "model"))
    dataset, replay = Composed(Composed.Config()).dataset("train"), samestep.replay("on-2", 9)
    assert replay.indices == dataset.index_at(range(64, 72), 3).tolist()
    assert replay.batch["index"].tolist() == [dataset[i][0]["index"] for i in replay.indices]
    assert any(".tar:" in source for source in replay.sources)
