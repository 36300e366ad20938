"""The orders of `mix`, `by_length`, `pack` and `fold`, without training."""

import pickle
import tracemalloc
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from shard_files import number_in, write_numbers
from torch.utils.data import IterableDataset

from samestep import InputError
from samestep.data import Shards, by_length, fold, mix, pack

LENGTHS = np.random.default_rng(0).integers(1, 100, 1000)


class Backwards(list):
    def index_at(self, positions, seed):
        return (-1 - positions) % len(self)


class Stream(IterableDataset):
    def __iter__(self):
        return iter(range(3))

    def __len__(self):
        return 3


def drawn(dataset, count, seed=0, start=0):
    return [dataset[index] for index in dataset.index_at(start + np.arange(count), seed)]


def letters(*lengths):
    return [
        [(name, i) for i in range(length)] for name, length in zip("abcdef", lengths, strict=False)
    ]


@given(
    st.lists(st.integers(0, 9), min_size=1, max_size=6), st.integers(0, 99), st.integers(0, 10**12)
)
def test_every_block_of_a_mixture_has_the_exact_quotas(quotas, seed, first):
    assume(block := sum(quotas))
    dataset = mix(letters(*[5] * len(quotas)), quotas)
    names = [name for name, _ in drawn(dataset, 4 * block, seed, first * block)]
    for start in range(0, len(names), block):
        assert Counter(names[start : start + block]) == Counter(
            dict(zip("abcdef", quotas, strict=False))
        )


@pytest.mark.parametrize(
    ("weights", "quotas"),
    [
        ([0.7, 0.3], [7, 3]),
        (torch.tensor([0.7, 0.3]), [7, 3]),
        ([1 / 3, 2 / 3], [1, 2]),
        ([3e11, 1e11], [3, 1]),
    ],
)
def test_weights_count_as_the_fractions_that_they_stand_for(weights, quotas):
    floats, exact = mix(letters(5, 5), weights), mix(letters(5, 5), quotas)
    assert drawn(floats, 100) == drawn(exact, 100) and floats.fingerprint == exact.fingerprint
    assert floats.fingerprint != mix(letters(5, 5), [1, 1]).fingerprint


def test_awkward_weights_are_followed_closely_from_the_start():
    weights = np.array([np.pi, 2**0.5, 0.01, 1e-14])
    names = np.array([name for name, _ in drawn(mix(letters(5, 5, 5, 5), weights), 3000)])
    for name, share in zip("abcd", weights / weights.sum(), strict=True):
        assert abs(np.cumsum(names == name) - share * np.arange(1, 3001)).max() < 2


def test_each_source_goes_through_its_own_epochs_or_its_own_order():
    first, second, third = letters(10, 10, 4)
    samples = drawn(mix([first, second, Backwards(third)], [3, 1, 1]), 100)
    a, b, c = ([i for name, i in samples if name == each] for each in "abc")
    epochs = np.reshape(a + b, (8, 10))
    assert (np.sort(epochs) == np.arange(10)).all() and len(np.unique(epochs, axis=0)) == 8
    assert c == [3, 2, 1, 0] * 5


def test_no_row_of_the_batch_belongs_to_one_source():
    assert {name for name, _ in drawn(mix(letters(5, 5), [1, 1]), 60)[::2]} == {"a", "b"}


def test_a_mixture_of_mixtures_multiplies_the_shares():
    a, b, c = letters(7, 3, 5)
    dataset = mix([mix([a, b], [2, 1]), c], [3, 1])
    assert Counter(name for name, _ in drawn(dataset, 400)) == {"a": 200, "b": 100, "c": 100}
    assert list(dataset) == a + b + c


@pytest.mark.parametrize(("count", "size"), [(1000, 4), (1000, 7), (96, 8)])
def test_by_length_pads_little_and_makes_other_batches_in_each_epoch(count, size):
    lengths = np.random.default_rng(0).permutation(count)
    dataset, steps = by_length(range(count), lengths, size), count // size
    epochs = np.reshape(drawn(dataset, 3 * steps * size), (3, steps, size))
    for epoch in epochs:
        assert len(np.unique(epoch)) == epoch.size
        assert np.ptp(lengths[epoch], axis=1).mean() < count * (0.2 if count < 100 else 0.03)
    batches = {frozenset(batch) for batch in epochs.reshape(-1, size)}
    assert len(batches) > 0.95 * 3 * steps
    assert 0.2 < (np.diff(lengths[epochs].max(2).ravel()) > 0).mean() < 0.7


def test_by_length_keeps_the_shares_of_a_mixture():
    dataset = by_length(mix(letters(500, 500), [3, 1]), LENGTHS, 12)
    assert Counter(name for name, _ in drawn(dataset, 1992)) == {"a": 1494, "b": 498}


@given(st.lists(st.integers(0, 30), min_size=1, max_size=80), st.integers(30, 70))
def test_every_sample_is_in_one_pack_and_no_pack_exceeds_the_budget(lengths, tokens):
    packs = list(pack(range(len(lengths)), lengths, tokens))
    assert sorted(sample for each in packs for sample in each) == list(range(len(lengths)))
    assert all(each and sum(lengths[i] for i in each) <= tokens for each in packs)


def test_packs_are_nearly_full():
    assert LENGTHS.sum() / (128 * len(pack(range(1000), LENGTHS, 128))) > 0.98


@pytest.mark.parametrize(
    "wrap",
    [
        lambda shards: pack(shards, LENGTHS, 128),
        lambda shards: by_length(shards, LENGTHS, 2),
        lambda shards: mix([shards, [0]], [1, 0]),
        lambda shards: fold(shards, 1, 5)[0],
    ],
)
def test_shards_keep_their_reads_local_inside_a_wrapper(wrap):
    dataset = wrap(Shards(write_numbers("web", [25] * 40), number_in))
    assert len(set(np.hstack(drawn(dataset, 50)) // 25)) <= 8


@given(st.integers(2, 60), st.integers(2, 7))
def test_each_sample_validates_once_in_folds_of_equal_size(length, count):
    assume(count <= length)
    folds = [fold(range(length), index, count) for index in range(count)]
    assert sorted(i for _, val in folds for i in val) == list(range(length))
    assert all(sorted([*train, *val]) == list(range(length)) for train, val in folds)
    assert np.ptp([len(val) for _, val in folds]) <= 1


@pytest.mark.parametrize("form", [np.array, torch.tensor, lambda x: [f"patient {i}" for i in x]])
def test_groups_stay_together_and_the_folds_stay_balanced(form):
    groups = np.random.default_rng(0).geometric(0.05, 1000)
    folds = [fold(range(1000), index, 5, form(groups)) for index in range(5)]
    assert all(not set(groups[train.indices]) & set(groups[list(val)]) for train, val in folds)
    assert np.ptp([len(val) for _, val in folds]) <= 1


@pytest.mark.parametrize("groups", [[None, None, 1, 1], ["", "", "a", "a"], [np.nan, np.nan, 1, 1]])
def test_samples_without_a_group_are_no_group(groups):
    assert sorted(len(fold(range(4), index, 3, groups)[1]) for index in range(3)) == [1, 1, 2]


def test_folds_are_scattered_and_will_always_be_these():
    held = [list(fold(range(12), index, 3)[1]) for index in range(3)]
    assert held == [[0, 4, 5, 10], [1, 2, 6, 8], [3, 7, 9, 11]]


def test_the_training_part_of_a_mixture_keeps_its_weights():
    train, val = fold(mix(letters(20, 40), [3, 1]), 0, 4)
    samples = drawn(train, 400)
    assert Counter(name for name, _ in samples) == {"a": 300, "b": 100}
    assert set(samples) == set(train) and not set(samples) & set(val)


def test_a_source_that_is_held_out_leaves_the_mixture():
    train, val = fold(mix(letters(4, 4, 4), [1, 1, 1]), 1, 3, groups=np.arange(12) // 4)
    assert sorted(drawn(train, 8) + list(val)) == [x for part in letters(4, 4, 4) for x in part]


def composed():
    packs = pack(Shards(write_numbers("web", [50] * 20), number_in), LENGTHS, 128)
    mixture = mix([packs, mix([range(5000), range(3)], [1, 2])], [0.6, 0.4])
    return fold(by_length(mixture, np.arange(len(mixture)) % 50, 8), 0, 3)[0]


def test_a_position_has_one_index_however_it_is_reached():
    dataset = composed()
    walked, jumps = dataset.index_at(np.arange(9000), 5), np.array([8999, 0, 4242, 17, 4242])
    assert (pickle.loads(pickle.dumps(dataset)).index_at(jumps, 5) == walked[jumps]).all()
    assert (dataset.index_at(np.arange(9000), 6) != walked).mean() > 0.8


def test_the_orders_will_always_be_these():
    indices = composed().index_at(10**6 * np.arange(8), 5)
    assert indices.tolist() == [247, 3617, 3617, 26, 259, 1248, 138, 1]


def test_mixing_a_trillion_samples_takes_no_memory():
    tracemalloc.start()
    indices = mix([range(10**12), range(10**9)], [3, 1]).index_at(10**14 + np.arange(256), 0)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(set(indices)) == 256 and (indices < 10**12).sum() == 192 and peak < 1e6


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: mix(letters(2, 2), [0, 0]), "all zero"),
        (lambda: mix(letters(2, 2), [2, -1]), "number 1 is -1"),
        (lambda: mix(letters(2, 2), [float("nan"), 1]), "number 0 is nan"),
        (lambda: mix(letters(2, 2), [1]), "each of the 2 datasets, not 1"),
        (lambda: mix(letters(2, 2), None), "each of the 2 datasets"),
        (lambda: mix(letters(2, 2), ["3", "1"]), "must be numbers"),
        (lambda: mix(letters(2, 0), [1, 1]), "Source 1 of mix is empty"),
        (lambda: mix([Stream(), [1]], [1, 1]), "Source 0 of mix is of type IterableDataset"),
        (lambda: mix(["web/", [1]], [1, 1]), "of type str"),
        (lambda: mix({"web": [1]}, [1]), "list of datasets, not a dict"),
        (lambda: mix([], []), "no datasets"),
        (lambda: mix([by_length([1], [1], 1)], [1]), "by_length around the mixture"),
        (lambda: by_length([1, 2], [1], 1), "each of the 2 samples"),
        (lambda: by_length([1, 2], len, 1), "each of the 2 samples"),
        (lambda: by_length([1, 2], [1, 1], 0), "batch_size must be a whole number"),
        (lambda: by_length(by_length([1], [1], 1), [1], 1), "by_length once"),
        (lambda: pack([1, 2], [3, 9], 8), "tokens=8: sample 1 has 9"),
        (lambda: pack(mix([[1]], [1]), [1], 8), "mix around the packs"),
        (lambda: pack(Backwards([1]), [1], 8), "order of Backwards.index_at"),
        (lambda: fold([1, 2], 2, 2), "no fold 2 of 2"),
        (lambda: fold([1, 2], 0, 1), "count must be a whole number from 2"),
        (lambda: fold([1, 2], 0, 2, ["a", "a"]), "1 groups cannot fill 2"),
        (lambda: fold([1, 2], 0, 2, ["a"]), "each of the 2 samples"),
        (lambda: fold(Backwards([1, 2]), 0, 2), "Fold the samples first"),
    ],
)
def test_bad_use_is_refused(make, message):
    with pytest.raises(InputError, match=message):
        make()
