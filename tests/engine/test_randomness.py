import random

import numpy as np
import pytest
import scipy.stats
import torch

import samestep
from samestep.loading.order import Order
from samestep.loading.reading import TrainingReader
from samestep.randomness import seed_host


@pytest.mark.parametrize(
    ("draw", "distribution"),
    [
        (lambda rng: rng.uniform(-1, 3, 4), scipy.stats.uniform(-1, 4)),
        (lambda rng: rng.normal(2, 0.5, (2, 2)), scipy.stats.norm(2, 0.5)),
        (lambda rng: rng.beta(0.62, 0.62, 4), scipy.stats.beta(0.62, 0.62)),
        (lambda rng: rng.beta(2, 5, 4), scipy.stats.beta(2, 5)),
    ],
)
def test_draws_follow_their_distribution(draw, distribution):
    values = draw(samestep.Rng(torch.arange(5000))).flatten()
    assert scipy.stats.kstest(values, distribution.cdf).pvalue > 0.001


def test_integers_cover_their_range_without_its_end():
    values = samestep.Rng(torch.arange(6000)).integers(-2, 4)
    assert values.unique().tolist() == [-2, -1, 0, 1, 2, 3]
    assert scipy.stats.chisquare((values + 2).bincount()).pvalue > 0.001


def test_a_samples_row_does_not_depend_on_its_companions():
    whole, part = samestep.Rng(torch.arange(10)), samestep.Rng(torch.arange(6, 9))
    for _ in range(2):
        assert torch.equal(whole.uniform(shape=5)[6:9], part.uniform(shape=5))


def test_rows_columns_and_calls_are_uncorrelated():
    rng = samestep.Rng(torch.arange(20_001))
    first, second = rng.uniform(shape=2), rng.uniform()
    series = torch.stack([first[1:, 0], first[:-1, 0], first[1:, 1], first[:-1, 1], second[1:]])
    assert (torch.corrcoef(series) - torch.eye(5)).abs().max() < 0.03


def test_numpy_and_torch_do_not_share_a_stream():
    seed_host(2**40 + 12345)
    from_numpy = np.random.randint(2**32, size=8, dtype=np.uint32) % 2**16
    from_torch = torch.randint(2**16, (16,)).tolist()
    assert not set(from_numpy.tolist()) & {
        *from_torch,
        *(random.getrandbits(32) % 2**16 for _ in range(8)),
    }


@pytest.mark.parametrize("draw", [random.random, np.random.random, np.random.normal])
def test_a_dataset_that_seldom_draws_gives_the_same_wherever_reading_begins(draw):
    class Seldom:
        def __len__(self):
            return 40

        def __getitem__(self, index):
            return draw() if index == 17 else 0.0

    def reader():
        return TrainingReader(Seldom(), list, Order(40, 4, seed=0), [(0, 4)], tolerated=0)

    walking = reader()
    walked = [walking(step).microbatches[0] for step in range(1, 31)]
    assert not any(walked[0])
    assert walked == [reader()(step).microbatches[0] for step in range(1, 31)]
    assert len({value for batch in walked for value in batch}) == 4  # Zero, and one for each epoch.
