import random
from collections import Counter

import numpy as np
import pytest
import torch
from helpers import assert_passes_check, assert_resumes_exactly, losses

import samestep

WORDS = ["amber", "birch", "cloud", "delta", "eagle", "frost", "grove", "heron"]


@pytest.fixture(scope="module")
def task(example):
    return example("language_model.py:LanguageModel")


@pytest.fixture(scope="module")
def lines():
    """All different, and some longer than the context. The last one has no newline."""
    rng = random.Random(0)
    drawn = [" ".join(rng.choices(WORDS, k=rng.randint(2, 6))) + "\n" for _ in range(400)]
    *whole, last = {line[:32]: line.encode() for line in drawn}.values()
    return [*whole, last.strip()]


@pytest.fixture(scope="module")
def settings(lines, tmp_path_factory):
    (corpus := tmp_path_factory.mktemp("text") / "corpus.txt").write_bytes(b"".join(lines))
    model = {"context": 32, "width": 32, "depth": 1, "optimizer": {"lr": 0.01}}
    return {"data": corpus, "batch_size": 8, "workers": 0, **model}


@pytest.fixture(scope="module")
def trained(task, settings, tmp_path_factory):
    run = tmp_path_factory.mktemp("run")
    return samestep.train(task, **settings, run=run, steps=120, evaluate={"every": None})


@pytest.mark.slow
def test_it_predicts_far_better_than_letter_frequencies(trained, lines):
    counts = np.array(list(Counter(b"".join(lines)).values()))
    entropy = -(counts / counts.sum() * np.log(counts / counts.sum())).sum()
    assert losses(trained.run)[0][1] > entropy / 2 > trained.metrics["loss"]


def test_the_validation_loss_is_the_mean_over_all_tokens(trained, lines):
    model, surprises = samestep.load(trained.run).eval(), []
    for line in lines[len(lines) * 19 // 20 :]:
        # Other filler than in training, which a model that sees only the past cannot notice.
        tokens = torch.tensor([list((b"\n" + line).ljust(33, b"x")[:33])])
        chances = model(tokens)[0].log_softmax(1)
        surprises += [-chances[place, byte].item() for place, byte in enumerate(line[:32])]
    scores = samestep.evaluate(trained.run, evaluate={"batch_size": 3})
    assert scores["loss"] == pytest.approx(np.mean(surprises), rel=1e-5)


def test_the_weights_stay_tied_in_a_loaded_run(trained):
    model = samestep.load(trained.run)
    assert model.head.weight is model.embedding.weight
    assert torch.equal(model.head.weight, trained.task.embedding.weight)


def test_it_resumes_exactly(task, settings):
    assert_resumes_exactly(task, **settings)


@pytest.mark.slow
def test_it_passes_check(task, settings):
    assert {finding.level for finding in assert_passes_check(task, **settings).values()} == {"ok"}
