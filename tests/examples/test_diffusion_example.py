import pytest
import torch
from helpers import assert_passes_check, assert_survives_a_kill, last_state, records
from safetensors.torch import load_file

import samestep

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def words(example):
    sizes = ["width=96", "depth=1", "batch_size=64", "steps=300", "sampling_steps=5", "workers=0"]
    return [example("diffusion.py:Diffusion"), *sizes, "optimizer.lr=5e-3", "optimizer.ema=0.95"]


@pytest.fixture(scope="module")
def trained(words, tmp_path_factory):
    return samestep.train(*words, run=tmp_path_factory.mktemp("run")).run


def test_it_learns_to_draw_the_digit_that_is_asked_for(trained):
    first, *_, last = records(trained, "val")
    assert first["recognised"] < 0.2 < 0.7 < last["recognised"]
    assert len(list(trained.glob("samples/*/digits.png"))) == 11


@pytest.mark.parametrize(("raw", "part"), [(False, "ema"), (True, "model")])
def test_it_exports_the_average_or_the_weights_behind_it(trained, raw, part):
    samestep.export(trained, "weights.safetensors", raw=raw)
    exported = load_file("weights.safetensors")
    torch.testing.assert_close(exported, last_state(trained, part), rtol=0, atol=0)


def test_it_ends_with_the_same_bits_after_a_kill(words, trained):
    assert_survives_a_kill(words, trained)


def test_it_passes_check(words):
    assert_passes_check(*words)
