import tracemalloc
from collections import Counter

import numpy as np
import pytest
import scipy.stats
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

import samestep
from samestep.loading.division import BatchSplit
from samestep.loading.order import Order

lengths = st.integers(1, 300) | st.integers(4000, 20_000)


@given(lengths, st.integers(1, 700), st.integers(0, 2**40), st.integers(0, 10**6))
def test_an_epoch_has_no_sample_twice_and_drops_only_its_incomplete_batch(
    length, size, seed, epoch
):
    assume(length // 300 < size <= length)
    order, steps = Order(length, size, seed), length // size
    seen = [i for step in range(steps) for i in order.indices(epoch * steps + step + 1)]
    assert len(seen) == len(set(seen)) == steps * size
    assert set(seen) <= set(range(length))


@given(lengths, st.integers(1, 64), st.integers(1, 200), st.booleans())
def test_jumping_to_a_step_gives_what_walking_there_gives(length, size, step, weighted):
    assume(size <= length)
    weights = np.arange(1, length + 1) if weighted else None
    walker = Order(length, size, 7, weights)
    walked = [walker.indices(s) for s in range(1, step + 1)]
    assert Order(length, size, 7, weights).indices(step) == walked[-1]


@pytest.mark.parametrize("length", [5, 5000])
def test_every_sample_is_equally_likely_to_come_first(length):
    firsts = [Order(length, length, seed).indices(1)[0] * 5 // length for seed in range(300)]
    assert scipy.stats.chisquare(np.bincount(firsts, minlength=5)).pvalue > 0.001


def test_neighbours_in_a_large_set_do_not_stay_together():
    shuffled = np.array(Order(50_000, 50_000, 0).indices(1))
    assert abs(np.corrcoef(shuffled[:-1], shuffled[1:])[0, 1]) < 0.02
    assert abs(np.corrcoef(shuffled, np.arange(50_000))[0, 1]) < 0.02


def test_epochs_and_seeds_shuffle_differently():
    assert Order(64, 64, 0).indices(1) != Order(64, 64, 0).indices(2) != Order(64, 64, 1).indices(2)


def test_shuffling_a_trillion_samples_takes_no_memory():
    tracemalloc.start()
    indices = Order(10**12, 256, 0).indices(10**9)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(set(indices)) == 256 and max(indices) > 10**11
    assert peak < 1e6


def test_weighted_draws_follow_the_weights():
    order = Order(4, 100, 0, torch.tensor([1.0, 0, 3, 4]))
    counts = Counter(i for step in range(1, 81) for i in order.indices(step))
    assert counts[1] == 0
    assert scipy.stats.chisquare([counts[i] for i in (0, 2, 3)], [1000, 3000, 4000]).pvalue > 0.001


@pytest.mark.parametrize("weights", [[1, 2], [0, 0, 0], [1, -1, 1], [1, float("nan"), 1]])
def test_wrong_weights_are_refused(weights):
    with pytest.raises(samestep.InputError, match="sample_weights"):
        Order(3, 2, 0, weights)


@given(st.integers(1, 40), st.integers(1, 4), st.integers(1, 8), st.integers(1, 50))
def test_shares_cover_the_batch_evenly_in_whole_groups(groups, group_size, processes, microbatch):
    assume(processes <= groups and microbatch >= group_size)
    shares = BatchSplit(groups * group_size, group_size, processes, microbatch)
    parts = [shares.of_microbatches(rank) for rank in range(processes)]
    rows = [row for spans in parts for span in spans for row in range(*span)]
    assert rows == list(range(groups * group_size))
    for sizes in [[b - a for a, b in spans] for spans in [*parts, shares.of_ranks()]]:
        assert all(size > 0 and size % group_size == 0 for size in sizes)
        assert max(sizes) - min(sizes) <= group_size
    assert max(b - a for spans in parts for a, b in spans) <= microbatch
