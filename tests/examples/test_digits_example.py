import pytest
from helpers import assert_passes_check, assert_resumes_exactly

import samestep


@pytest.fixture
def task(example):
    return example("digits.py:Digits")


@pytest.mark.slow
def test_it_learns_to_read_digits(task):
    result = samestep.train(task, workers=0)
    assert result.metrics["accuracy"] > 0.85
    assert samestep.evaluate(result.run) == result.metrics


def test_it_resumes_exactly(task):
    assert_resumes_exactly(task)


@pytest.mark.slow
def test_it_passes_check(task):
    assert {finding.level for finding in assert_passes_check(task).values()} == {"ok"}
