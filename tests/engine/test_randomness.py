import copy
import random
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import scipy.stats
import torch
from helpers import assert_same_run
from tasks import Busy, Plain
from torch.utils.data import ConcatDataset, Subset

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


# Generators that a dataset keeps somewhere

GLOBAL = np.random.default_rng()


class Drawing:
    def __init__(self, draw, length=40):
        self.draw, self.length = draw, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return float(self.draw())


class Noise:
    def __init__(self):
        self.generator = np.random.default_rng()

    def __call__(self):
        return self.generator.random()


class Slotted:
    __slots__ = ("generator",)
    __init__, __call__ = Noise.__init__, Noise.__call__


class OfTheClass:
    generator = random.Random()
    __call__ = Noise.__call__


def in_a_closure():
    generator = torch.Generator()
    generator.seed()
    return lambda: torch.rand((), generator=generator)


def wrapped(dataset, times):
    return wrapped(Subset(dataset, range(40)), times - 1) if times else dataset


def read(dataset, step, collate=list):
    return TrainingReader(dataset, collate, Order(40, 4, seed=0), [(0, 4)], 0)(step).microbatches[0]


KEEPERS = {
    "deep": lambda: wrapped(ConcatDataset([Drawing(Noise())]), 9),
    "many parts": lambda: Subset(
        ConcatDataset([Drawing(Noise(), 1) for _ in range(100)]), range(-40, 0)
    ),
    "slots": lambda: Drawing(Slotted()),
    "class": lambda: Drawing(OfTheClass()),
    "closure": lambda: Drawing(in_a_closure()),
    "partial": lambda: Drawing(partial(Noise.__call__, Noise())),
    "method": lambda: Drawing(np.random.RandomState().rand),
    "global": lambda: Drawing(lambda: GLOBAL.random() + 1),
}


@pytest.mark.parametrize("make", KEEPERS.values(), ids=KEEPERS)
def test_a_generator_is_seeded_for_each_sample_wherever_it_is_kept(make):
    dataset = make()
    walked = [read(dataset, step) for step in (1, 2, 3)]
    GLOBAL.random(), OfTheClass.generator.random()
    assert walked[2] == read(make(), 3)
    assert len({value for batch in walked for value in batch}) == 12


def test_a_generator_that_collate_uses_is_seeded_for_each_batch():
    class Base(Plain):
        def collate(self, samples):
            return self.masker()

    class Task(Base):
        def collate(self, samples):
            return super().collate(samples)

    def mask(step):
        task = Task(samestep.config(Task))
        task.masker = Noise()
        return read(range(40), step, task.collate)

    assert mask(1) == mask(1) != mask(2)


def test_a_global_variables_generator_goes_on_for_its_other_users():
    expected = copy.deepcopy(GLOBAL).random()
    read(KEEPERS["global"](), 1)
    assert GLOBAL.random() == expected


def test_further_generators_leave_the_draws_of_format_1_as_they_are():
    class Mixed(Drawing):
        def __init__(self):
            self.far, self.near, self.length = in_a_closure(), Noise(), 40
            self.draws = random.random, np.random.rand, torch.default_generator

        def __getitem__(self, index):
            self.far()
            return [self.near(), self.draws[0](), self.draws[1](), torch.rand(()).item()]

    released = [0.9391806, 0.4366565, 0.4485244, 0.5725123]
    assert read(Mixed(), 2)[1] == pytest.approx(released, abs=1e-7)


# The global generators


def next_draws():
    return random.random(), np.random.random(), torch.rand(()).item()


def test_the_callers_random_streams_go_on_as_if_samestep_had_not_run():
    seed_host(5)
    expected = next_draws()
    seed_host(5)
    run = samestep.train(Busy, steps=2, workers=0).run
    samestep.load(run)
    samestep.evaluate(run)
    samestep.replay(run, 1)
    samestep.export(run, "weights.safetensors")
    samestep.check(Busy, overfit=1)
    assert next_draws() == expected


@pytest.mark.slow
def test_runs_in_threads_are_the_runs_that_each_would_be_alone():
    def train(name, seed):
        return samestep.train(Busy, run=f"{name}{seed}", seed=seed, steps=30, workers=0).run

    alone = [train("alone", seed) for seed in (0, 1)]
    with ThreadPoolExecutor(2) as pool:
        together = list(pool.map(partial(train, "thread"), (0, 1)))
    for pair in zip(alone, together, strict=True):
        assert_same_run(*pair)


def test_a_task_may_load_another_run():
    teacher = samestep.train(Plain, steps=1, workers=0).run

    class Student(Plain):
        def initialize(self):
            self.net.load_state_dict(samestep.load(teacher).net.state_dict())

    assert samestep.train(Student, steps=1, workers=0).status == "finished"
